"""How far to shrink a covariance, as estimated from the data."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._core import checks
from mvjax._core.compiled import compiled
from mvjax._estimation.regularisation import Regularisation, shrink_to_sphere
from mvjax._linalg.arithmetic import diagonal, from_diagonal, safe_divide, safe_sqrt
from mvjax._passes.fourth_powers import ScaledMeans, fourth_powers
from mvjax._rows.batch import Batch
from mvjax._rows.staging import HostBatch, reduce_rows
from mvjax.moments import Moments


def with_intensity(
    options: Regularisation, moments: Moments, rows: Batch | HostBatch | None
) -> Regularisation:
    """``options``, with a shrinkage that is named replaced by the intensity that it estimates."""
    if not isinstance(options.shrinkage, str):
        return options
    checks.choice("A named shrinkage", options.shrinkage, ["auto"])
    options = options.replace(shrinkage=ledoit_wolf_intensity(moments, rows))
    return _pool_single_rows(options, moments) if moments.weight.ndim else options


@compiled()
def _pool_single_rows(options: Regularisation, moments: Moments) -> Regularisation:
    """A class of one row has no variance to shrink toward, so it takes the pooled covariance."""
    pooling = checks.per_class("pooling", options.pooling, len(moments.count), moments.mean.dtype)
    return options.replace(pooling=jnp.where(moments.count == 1, 1, pooling))


def ledoit_wolf_intensity(
    moments: Moments, rows: Batch | HostBatch | None, *, standardise: bool = False
) -> Array:
    """Ledoit and Wolf's intensity: one for pooled or classless moments, and else one a class.

    It takes a second pass over ``rows``. With ``standardise``, it is that of standardised columns.
    """
    if moments.diagonal:
        raise ValueError(
            "shrinkage='auto' is not supported: it needs kind 'quadratic' or 'linear'."
        )
    if rows is None:
        raise ValueError(
            "shrinkage='auto' is not supported: it reads the rows again, which from_moments and "
            "partial_fit cannot."
        )
    scales = _unit_scales(moments, standardise)
    fourth = reduce_rows(_fourth_powers, rows, moments.mean, scales)
    return _ledoit_wolf(moments, scales, fourth, standardise)


def shrink_standardised(moments: Moments, rows: Batch | HostBatch | None) -> Moments:
    """Each class's scatter, shrunk as Ledoit and Wolf would shrink its standardised rows'."""
    return _shrink_standardised(moments, ledoit_wolf_intensity(moments, rows, standardise=True))


@compiled()
def oas_intensity(moments: Moments) -> Array:
    """The oracle approximating intensity, without the paper's 2/d terms, as in scikit-learn."""
    covariance = moments.covariance()
    unit = safe_divide(covariance, jnp.trace(covariance))
    ratio = safe_divide(jnp.square(unit).sum() + 1, (moments.weight + 1) * _off_sphere(unit))
    return jnp.clip(ratio, 0, 1)


@compiled("standardise")
def _unit_scales(moments: Moments, standardise: bool) -> Float[Array, "#k d"]:
    """Factors that bring fourth powers into range: one for all features, or one for each."""
    variance = jnp.atleast_2d(jnp.nan_to_num(moments.variance()))
    if not standardise:
        variance = jnp.broadcast_to(variance.mean(1, keepdims=True), variance.shape)
        variance = lax.stop_gradient(variance)  # the intensity does not depend on it
    return 1 / safe_sqrt(jnp.where(variance > 0, variance, 1))


@compiled()
def _fourth_powers(batch: Batch, mean: Array, scales: Array) -> Float[Array, " k"]:
    means = jnp.atleast_2d(mean)
    return fourth_powers(
        ScaledMeans(means=means, scales=jnp.broadcast_to(scales, means.shape)), batch
    )


@compiled("standardise")
def _ledoit_wolf(
    moments: Moments, scales: Array, fourth: Float[Array, " k"], standardise: bool
) -> Array:
    weight = jnp.atleast_1d(moments.weight)
    if moments.pooled:
        weight, fourth = weight.sum(keepdims=True), fourth.sum(keepdims=True)
    scatter = moments.scatter.reshape(len(weight), *moments.scatter.shape[-2:])
    covariance = safe_divide(scatter, weight) * scales[:, :, None] * scales[:, None]
    error = safe_divide(safe_divide(fourth, weight) - jnp.square(covariance).sum((1, 2)), weight)
    chosen = jnp.clip(safe_divide(error, _off_sphere(covariance)), 0, 1)
    # Two rows always lie equally far from their mean, so the formula sees no error in them.
    # scikit-learn's standardised form is left as scikit-learn has it.
    count = moments.count.sum(keepdims=True) if moments.pooled else jnp.atleast_1d(moments.count)
    chosen = jnp.where((count <= 2) & (moments.weight.ndim == 1) & (not standardise), 1, chosen)
    return chosen[0] if moments.pooled or moments.weight.ndim == 0 else chosen


@compiled()
def _shrink_standardised(moments: Moments, intensity: Float[Array, " k"]) -> Moments:
    scales = _unit_scales(moments, True)
    pairs = scales[:, :, None] * scales[:, None]
    return moments.replace(scatter=shrink_to_sphere(moments.scatter * pairs, intensity) / pairs)


def _off_sphere(covariance: Array) -> Array:
    """‖S − (tr S / d)·I‖²."""
    variance = diagonal(covariance)
    target = jnp.ones_like(variance) * variance.mean(-1, keepdims=True)
    return jnp.square(covariance - from_diagonal(target)).sum((-2, -1))
