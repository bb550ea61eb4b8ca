"""How far to shrink, and the blends that models share."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax import _checks
from mvjax import moments as _moments
from mvjax._checks import Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.distances import fourth_powers
from mvjax._kernels.products import divide, sqrt
from mvjax.moments import Moments


def regularise(
    covariance: Array, shrinkage: Array, ridge: Array, *, diagonal: bool = False
) -> Array:
    """Shrink, then add ``ridge`` to the variances. Both have the covariances' leading axes."""
    variance = covariance if diagonal else linalg.diagonal(covariance)
    added = jnp.ones_like(variance) * (shrinkage * variance.mean(-1) + ridge)[..., None]
    if diagonal:
        return (1 - shrinkage)[..., None] * covariance + added
    return (1 - shrinkage)[..., None, None] * covariance + linalg.from_diagonal(added)


def resolve(shrinkage: Any, moments: Moments, X: Rows, y: Any, weights: Weights) -> Any:
    """``shrinkage`` itself, or for ``"auto"`` Ledoit and Wolf's intensity for each scatter."""
    if not isinstance(shrinkage, str):
        return shrinkage
    _checks.choice("A named shrinkage", shrinkage, ["auto"])
    scales = unit_scales(moments, standardise=False)
    return intensity(moments, scales, fourth_sums(moments, scales, X, y, weights))


@compiled("standardise")
def unit_scales(moments: Moments, *, standardise: bool) -> Float[Array, "#k d"]:
    """Factors that bring fourth powers into range: one for all features, or one for each."""
    variance = jnp.atleast_2d(jnp.nan_to_num(moments.variance()))
    if not standardise:
        variance = jnp.broadcast_to(variance.mean(1, keepdims=True), variance.shape)
        variance = lax.stop_gradient(variance)  # the intensity does not depend on it
    return 1 / sqrt(jnp.where(variance > 0, variance, 1))


@compiled()
def fourth_sums(moments: Moments, scales: Array, X: Rows, y: Any, weights: Weights) -> Array:
    """The second pass of Ledoit and Wolf's estimate. Those of several batches add up."""
    return fourth_powers((X, y, weights), jnp.atleast_2d(moments.mean), scales)


@compiled()
def intensity(moments: Moments, scales: Array, fourth: Float[Array, " k"]) -> Array:
    """Ledoit and Wolf's intensity: one for pooled or classless moments, and else one a class."""
    weight = jnp.atleast_1d(moments.weight)
    if moments.pooled:
        weight, fourth = weight.sum(keepdims=True), fourth.sum(keepdims=True)
    scatter = moments.scatter.reshape(len(weight), *moments.scatter.shape[-2:])
    covariance = divide(scatter, weight) * scales[:, :, None] * scales[:, None]
    error = divide(divide(fourth, weight) - jnp.square(covariance).sum((1, 2)), weight)
    chosen = jnp.clip(divide(error, off_target(covariance)), 0, 1)
    return chosen[0] if moments.pooled or moments.weight.ndim == 0 else chosen


@compiled()
def toward_diagonal(moments: Moments, scales: Array, fourth: Float[Array, " k"]) -> Moments:
    """Each class's scatter, shrunk as Ledoit and Wolf would shrink its standardised rows'."""
    chosen, pairs = intensity(moments, scales, fourth), scales[:, :, None] * scales[:, None]
    shrunk = regularise(moments.scatter * pairs, chosen, jnp.zeros_like(chosen))
    return moments.replace(scatter=shrunk / pairs)


@compiled()
def shrink_centroids(moments: Moments, threshold: ArrayLike) -> tuple[Array, Array, Array]:
    """Shrunken centroids (Tibshirani et al., 2002), their t values, and the pooled deviations."""
    (threshold,) = _checks.scalars(moments.mean, threshold=threshold)
    overall = _moments.total(moments)
    deviation = sqrt(jnp.nan_to_num(moments.variance(ddof=1)[0]))
    spread = sqrt(divide(1.0, moments.weight) - 1 / overall.weight)
    error = spread[:, None] * (deviation + jnp.median(deviation))[None]
    t = divide(moments.mean - overall.mean[None], error)
    t = jnp.sign(t) * jnp.maximum(jnp.abs(t) - threshold, 0)
    return (
        jnp.where(threshold * error > 0, overall.mean[None] + error * t, moments.mean),
        t,
        deviation,
    )


def off_target(covariance: Array) -> Array:
    """‖S − (tr S / d)·I‖²."""
    variance = linalg.diagonal(covariance)
    target = jnp.ones_like(variance) * variance.mean(-1, keepdims=True)
    return jnp.square(covariance - linalg.from_diagonal(target)).sum((-2, -1))
