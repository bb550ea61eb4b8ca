"""How far to shrink a covariance, as estimated from the data."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.core import checks
from mvjax._src.io.staging import HostBatch, reduce_rows
from mvjax._src.linalg.arithmetic import (
    diagonal,
    from_diagonal,
    matmul,
    row_gram,
    safe_divide,
    safe_sqrt,
)
from mvjax._src.moments.record import Moments, diagonal_of
from mvjax._src.ops.fourth_powers import ScaledMeans, fourth_powers
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.regularisation import Regularisation, target_units
from mvjax._src.solvers.targets import (
    SPHERICAL,
    Target,
    is_diagonal_target,
    is_scaled_target,
    shrink_toward,
    target_matrix,
    target_variances,
)
from mvjax._src.solvers.wide import WideScatter

Scatters = Moments | WideScatter


def with_intensity(
    options: Regularisation, scatters: Scatters, rows: Batch | HostBatch | None
) -> Regularisation:
    """``options``, with a shrinkage that is named replaced by the intensity that it estimates."""
    if not isinstance(options.shrinkage, str):
        return options
    checks.choice("A named shrinkage", options.shrinkage, ["auto", "oas"])
    if options.shrinkage == "oas":
        intensity, too_few = oas_intensity(scatters, options.target), 1
    else:  # two rows lie equally far from their mean, so this formula sees no error in them
        intensity, too_few = ledoit_wolf_intensity(scatters, rows, options.target), 2
    options, moments = options.replace(shrinkage=intensity), moments_of(scatters)
    return (
        _serve_tiny_classes(options, moments, too_few)
        if moments.weight.ndim and len(moments.weight) > 1
        else options
    )


def moments_of(scatters: Scatters) -> Moments:
    """The moments themselves, or the diagonal ones that go with wide rows."""
    return scatters.moments if isinstance(scatters, WideScatter) else scatters


def ledoit_wolf_intensity(
    scatters: Scatters,
    rows: Batch | HostBatch | None,
    target: Target = SPHERICAL,
    *,
    standardise: bool = False,
) -> Array:
    """Ledoit and Wolf's intensity: one for a single scatter, and otherwise one for each class.

    It takes a second pass over ``rows``. With ``standardise``, and for a target that is free of
    units, it is that of standardised columns.
    """
    if isinstance(scatters, Moments) and scatters.diagonal:
        raise ValueError(
            "shrinkage='auto' is not supported: it needs kind 'quadratic' or 'linear'."
        )
    if rows is None:
        raise ValueError(
            "shrinkage='auto' is not supported: it reads the rows again, which from_moments and "
            "partial_fit cannot. Use 'oas'."
        )
    moments = moments_of(scatters)
    scales = _unit_scales(moments, True) if standardise else _scales_for(target, moments)
    fourth = reduce_rows(_fourth_powers, rows, moments.mean, scales)
    return _ledoit_wolf(scatters, scales, fourth, target)


@jax.jit
def oas_intensity(scatters: Scatters, target: Target = SPHERICAL) -> Array:
    """The oracle approximating intensity, without the paper's 2/d terms, as in scikit-learn.

    Entry ij of a normal's covariance has a variance of (Sᵢⱼ² + SᵢᵢSⱼⱼ) / n. That is summed over the
    entries that ``scatters`` hold. For a target free of units, the columns are first standardised.
    """
    norms = _norms(scatters, _scales_for(target, moments_of(scatters)), target)
    variances_alone = isinstance(scatters, Moments) and scatters.diagonal
    products = norms.squared if variances_alone else jnp.square(norms.trace)
    return _as_intensity((norms.squared + products) / (norms.weight + 1), norms)


def shrink_standardised(scatters: Scatters, rows: Batch | HostBatch | None) -> Scatters:
    """Each class's scatter, shrunk as Ledoit and Wolf would shrink its standardised rows'."""
    intensity = ledoit_wolf_intensity(scatters, rows, standardise=True)
    return _shrink_standardised(scatters, intensity)


class _Norms(NamedTuple):
    """Of each scaled covariance S: its weight, tr S, ‖S‖², and ‖S − T‖² for its target T."""

    weight: Float[Array, "#k"]
    trace: Float[Array, "#k"]
    squared: Float[Array, "#k"]
    off_target: Float[Array, "#k"]


def _norms(scatters: Scatters, scales: Float[Array, "#k d"], target: Target) -> _Norms:
    moments, d = moments_of(scatters), scales.shape[1]
    weight = moments.weight.sum(keepdims=True) if moments.pooled else jnp.atleast_1d(moments.weight)
    # In the scaled target's own scales, each column that takes part has a unit of 1.
    units = (scales[0] != 0).astype(scales.dtype) if is_scaled_target(target) else None
    if isinstance(scatters, WideScatter):  # a scatter has the norms of its rows' Gram matrix
        owners = scatters.labels % len(weight)
        gram = row_gram(scatters.centred * scales[owners])
        members = safe_divide(scatters.members(), weight)
        trace, squared = (
            matmul(members, diagonal(gram)),
            (matmul(members, gram**2) * members).sum(1),
        )
        variances = safe_divide(moments.scatter, weight) * scales**2
        on_target = d * jnp.square(target_variances(target, variances, units)).mean(1)
        return _Norms(weight, trace, squared, squared - on_target)
    matrix = target_matrix(target, scales)
    if moments.diagonal:
        variances = safe_divide(moments.scatter.reshape(-1, d), weight)
        variances *= scales**2
        if matrix is None:
            off_target = variances - target_variances(target, variances, units)
        else:
            off_target = variances - diagonal(matrix)[None] * scales**2
        squares = (jnp.square(a).sum(1) for a in (variances, off_target))
        return _Norms(weight, variances.sum(1), *squares)
    pairs = scales[:, :, None] * scales[:, None]
    covariance = safe_divide(moments.scatter.reshape(-1, d, d), weight) * pairs
    trace = diagonal(covariance).sum(1)
    if matrix is None:
        toward = target_variances(target, diagonal(covariance), units)
        off_target = covariance - from_diagonal(jnp.broadcast_to(toward, (len(toward), d)))
    else:
        off_target = covariance - matrix[None] * pairs
    return _Norms(weight, trace, *(jnp.square(a).sum((1, 2)) for a in (covariance, off_target)))


def _as_intensity(error: Float[Array, "#k"], norms: _Norms) -> Array:
    """A covariance's expected squared error, over its squared distance from the target."""
    intensity = jnp.clip(safe_divide(error, norms.off_target), 0, 1)
    return intensity[0] if len(intensity) == 1 else intensity


@jax.jit
def _scales_for(target: Target, moments: Moments) -> Float[Array, "#k d"]:
    """Factors for the columns, after which the distance to ``target`` is measured."""
    units = target_units(target, diagonal_of(moments))
    if units is None:
        return _unit_scales(moments, is_diagonal_target(target))
    return safe_divide(1.0, safe_sqrt(units))[None]


@functools.partial(jax.jit, static_argnames="standardise")
def _unit_scales(moments: Moments, standardise: bool) -> Float[Array, "#k d"]:
    """Factors that bring fourth powers into range: one for all features, or one for each."""
    variance = jnp.atleast_2d(jnp.nan_to_num(moments.variance()))
    if not standardise:
        variance = jnp.broadcast_to(variance.mean(1, keepdims=True), variance.shape)
        variance = lax.stop_gradient(variance)  # the intensity does not depend on it
    return 1 / safe_sqrt(jnp.where(variance > 0, variance, 1))


@jax.jit
def _fourth_powers(batch: Batch, mean: Array, scales: Array) -> Float[Array, " k"]:
    means = jnp.atleast_2d(mean)
    return fourth_powers(
        ScaledMeans(means=means, scales=jnp.broadcast_to(scales, means.shape)), batch
    )


@jax.jit
def _ledoit_wolf(
    scatters: Scatters, scales: Array, fourth: Float[Array, " k"], target: Target
) -> Array:
    norms = _norms(scatters, scales, target)
    fourth = fourth.sum(keepdims=True) if len(norms.weight) == 1 else fourth
    return _as_intensity(
        safe_divide(safe_divide(fourth, norms.weight) - norms.squared, norms.weight), norms
    )


@jax.jit
def _serve_tiny_classes(options: Regularisation, moments: Moments, too_few: int) -> Regularisation:
    """Shrink in full the classes of ``too_few`` rows or fewer, in which a formula sees no error.

    A class of one row has no variance to shrink toward, so it first takes the pooled covariance.
    """
    pooling = checks.per_class("pooling", options.pooling, len(moments.count), moments.mean.dtype)
    count = moments.count.sum() if moments.pooled else moments.count
    return options.replace(
        pooling=jnp.where(moments.count == 1, 1, pooling),
        shrinkage=jnp.where(
            count <= jnp.asarray(too_few, count.dtype), 1, jnp.asarray(options.shrinkage)
        ),
    )


@jax.jit
def _shrink_standardised(scatters: Scatters, intensity: Float[Array, " k"]) -> Scatters:
    scales = _unit_scales(moments_of(scatters), True)
    if isinstance(scatters, Moments):
        pairs = scales[:, :, None] * scales[:, None]
        return scatters.replace(
            scatter=shrink_toward("spherical", scatters.scatter * pairs, intensity) / pairs
        )
    squares = scatters.moments.scatter
    extra = (intensity * (squares * scales**2).mean(1))[:, None] / scales**2
    return scatters.replace(
        moments=scatters.moments.replace(scatter=(1 - intensity)[:, None] * squares + extra),
        weights=scatters.weights * (1 - intensity)[scatters.labels],
        extra=extra,
    )
