"""Covariances shrunk toward a multiple of the identity, by a given or an estimated intensity.

>>> estimate = mv.shrinkage.ledoit_wolf(X)
>>> round(float(estimate.shrinkage), 4)
0.0076
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax import _checks, _status
from mvjax import moments as _moments
from mvjax._checks import Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.distances import fourth_powers
from mvjax._kernels.products import divide, sqrt
from mvjax._record import Record
from mvjax._status import Status
from mvjax.moments import Moments

__all__ = ["Shrunk", "ledoit_wolf", "oas", "oas_from_moments", "shrink"]


class Shrunk(Record):
    """A mean, a shrunk covariance, and the intensity in [0, 1] that was chosen for it."""

    mean: Float[Array, " d"]
    covariance: Float[Array, "d d"]
    shrinkage: Float[Array, ""]


@compiled()
def shrink(covariance: Real[ArrayLike, "*k d d"], shrinkage: ArrayLike) -> Float[Array, "*k d d"]:
    """(1 − shrinkage)·S + shrinkage·(tr S / d)·I, or NaN for an intensity outside [0, 1]."""
    (covariance,) = _checks.floats(covariance=covariance)
    if covariance.ndim < 2 or covariance.shape[-1] != covariance.shape[-2]:
        raise ValueError(f"covariance must be square; got shape {covariance.shape}.")
    shrinkage = jnp.broadcast_to(jnp.asarray(shrinkage, covariance.dtype), covariance.shape[:-2])
    shrunk = regularise(covariance, shrinkage, jnp.zeros_like(shrinkage))
    return _status.spoil(_status.of_options(blends=[shrinkage]), shrunk)


@compiled()
def ledoit_wolf(X: Rows, *, weights: Weights = None) -> Shrunk:
    """Ledoit and Wolf's (2004) estimate, whose intensity minimises the expected squared error."""
    moments = _moments.compute(_checks.rows(X), weights=weights)
    return with_intensity(moments, resolve("auto", moments, X, None, weights))


@compiled()
def oas(X: Rows, *, weights: Weights = None) -> Shrunk:
    """The oracle approximating estimate of Chen et al. (2010), which assumes normal rows."""
    return oas_from_moments(_moments.compute(_checks.rows(X), weights=weights))


@compiled()
def oas_from_moments(moments: Moments) -> Shrunk:
    """:func:`oas`, from moments. Like scikit-learn, it drops the paper's 2/d terms."""
    _moments.require(moments, classes=False, full=True)
    covariance = moments.covariance()
    unit = divide(covariance, jnp.trace(covariance))
    ratio = divide(jnp.square(unit).sum() + 1, (moments.weight + 1) * _off_target(unit))
    return with_intensity(moments, jnp.clip(ratio, 0, 1))


@compiled()
def with_intensity(moments: Moments, shrinkage: Array) -> Shrunk:
    """The moments' covariance, shrunk by ``shrinkage``."""
    fault = _status.first(moments.fault, _status.flag(moments.weight <= 0, Status.TOO_FEW_ROWS))
    covariance = regularise(moments.covariance(), shrinkage, jnp.zeros_like(shrinkage))
    return Shrunk(mean=moments.mean, covariance=covariance, shrinkage=shrinkage, fault=fault)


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
    chosen = jnp.clip(divide(error, _off_target(covariance)), 0, 1)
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


def _off_target(covariance: Array) -> Array:
    """‖S − (tr S / d)·I‖²."""
    variance = linalg.diagonal(covariance)
    target = jnp.ones_like(variance) * variance.mean(-1, keepdims=True)
    return jnp.square(covariance - linalg.from_diagonal(target)).sum((-2, -1))
