"""Factorisations of small matrices, and the one rule for what counts as singular.

A covariance is known only up to its rounding ``noise``. A column is *redundant* when the variance
left in it, given the columns before it, is no more than the noise in that same direction. Noise
scales with each column, so this is a decision on equilibrated columns: units do not enter.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._kernels import tiny
from mvjax._kernels.products import divide, matmul


def diagonal(matrix: Float[Array, "*batch d d"]) -> Float[Array, "*batch d"]:
    """The diagonal of each matrix."""
    d = matrix.shape[-1]
    return lax.slice_in_dim(lax.collapse(matrix, matrix.ndim - 2), 0, None, d + 1, axis=-1)


def from_diagonal(values: Float[Array, "*batch d"]) -> Float[Array, "*batch d d"]:
    """Diagonal matrices."""
    eye = jnp.eye(values.shape[-1], dtype=bool)
    return jnp.where(lax.expand_dims(eye, range(values.ndim - 1)), values[..., None], 0)


def resolution(d: int, dtype: Any) -> float:
    """The share of a column's variance that forming and factoring a d × d scatter can blur."""
    return (32 + 4 * math.sqrt(d)) * float(jnp.finfo(dtype).eps)


def last_digit(variance: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
    """The noise in variances that were given, not estimated."""
    info = jnp.finfo(variance.dtype)
    return lax.stop_gradient(2 * float(info.eps) * jnp.abs(variance) + float(info.tiny / info.eps))


def noise(variance: Array, size: Array) -> Array:
    """The noise in estimated variances: from summing, and from rounding values of this ``size``."""
    summing = resolution(variance.shape[-1], variance.dtype) * variance
    rounding = jnp.square(float(jnp.finfo(size.dtype).eps) * size)
    return lax.stop_gradient(summing + rounding + last_digit(jnp.zeros_like(variance)))


def _by_library(covariance: Array) -> Array:
    eye = jnp.broadcast_to(jnp.eye(covariance.shape[-1], dtype=covariance.dtype), covariance.shape)
    return lax.linalg.triangular_solve(
        jnp.linalg.cholesky(covariance), eye, left_side=True, lower=True
    )


@jax.custom_batching.custom_vmap
def _one_at_a_time(covariance: Array) -> Array:
    if math.prod(covariance.shape[:-2]) == 1:
        return _by_library(covariance)
    stack = lax.collapse(covariance, 0, -2)
    result = lax.platform_dependent(
        stack, cpu=functools.partial(lax.map, _by_library), default=_by_library
    )
    return result.reshape(covariance.shape)


_one_at_a_time.def_vmap(lambda size, batched, stack: (_one_at_a_time(stack), batched[0]))

# In older releases, two batched LAPACK calls that run at once can each wait for the other's thread.
_factor = _by_library if jax.__version_info__ >= (0, 11, 2) else _one_at_a_time


def _by_size(general: Any, entrywise: Any, matrices: Array, *args: Any) -> Array:
    matrices, *rest = lax.stop_gradient((matrices, *args))
    if matrices.shape[-1] <= tiny.MAX_FEATURES:
        general = tiny.when_many(general, entrywise, math.prod(matrices.shape[:-2]))
    return general(matrices, *rest)


@jax.custom_jvp
def inverse_cholesky(covariance: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """The lower-triangular whitener W with W Σ Wᵀ = I; not finite unless Σ is positive definite."""
    return _by_size(_factor, tiny.inverse_cholesky, covariance)


@inverse_cholesky.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    whitener = inverse_cholesky(*primals)
    change = matmul(matmul(whitener, (tangents[0] + tangents[0].mT) / 2), whitener.mT)
    lower_half = jnp.tril(change) - from_diagonal(diagonal(change)) / 2
    return whitener, -matmul(lower_half, whitener)


def solve(whitener: Float[Array, "d d"], b: Float[Array, "d t"]) -> Float[Array, "d t"]:
    """Σ⁻¹b, given Σ's whitener."""
    return matmul(whitener.T, matmul(whitener, b))


def noise_share(whitener: Array, noise: Array) -> Array:
    """How much of each whitened coordinate's unit variance is noise."""
    return jnp.square(whitener * jnp.sqrt(noise)[..., None, :]).sum(-1)


def is_definite(whitener: Float[Array, "d d"], noise: Float[Array, " d"]) -> Bool[Array, ""]:
    """Whether the covariance behind ``whitener`` stands above its noise in every column."""
    return _by_size(lambda *args: (noise_share(*args) < 1).all(), tiny.is_definite, whitener, noise)


def along_axes(
    whitener: Float[Array, "d d"], axes: Float[Array, "d d"], noise: Float[Array, " d"]
) -> tuple[Float[Array, " d"], Bool[Array, ""]]:
    """Σ⁻¹'s diagonal in an orthonormal basis, and whether the rest of it is only noise."""
    turned = matmul(whitener, axes)
    precision = matmul(turned.T, turned)
    values = diagonal(precision)
    slack = noise_share(whitener, noise).max() * jnp.outer(jnp.sqrt(values), jnp.sqrt(values))
    return values, (jnp.abs(precision - from_diagonal(values)) <= slack).all()


def is_symmetric(matrix: Float[Array, "d d"]) -> Bool[Array, ""]:
    """Whether a covariance is finite and, as correlations go, symmetric to three digits."""

    slack = 1e-3

    def general(matrix: Array) -> Array:
        deviation = jnp.sqrt(jnp.abs(diagonal(matrix)))
        return (jnp.abs(matrix - matrix.T) <= slack * jnp.outer(deviation, deviation)).all()

    return _by_size(general, functools.partial(tiny.is_symmetric, slack=slack), matrix)


def log_constants(whiteners: Array) -> Float[Array, " k"]:
    """Each class's −½ log|2πΣ|, over the columns that its whitener keeps."""
    k, d = whiteners.shape[:2]
    if whiteners.ndim == 3 and k == 1 and d <= tiny.MAX_FEATURES:  # entry by entry, to fuse
        return functools.reduce(jnp.add, (log_normaliser(whiteners[0][j, j]) for j in range(d)))[
            None
        ]
    return log_normaliser(diagonal(whiteners) if whiteners.ndim == 3 else whiteners).sum(1)


def reveal(
    covariance: Float[Array, "d d"], noise: Float[Array, " d"] | Float[Array, "d d"]
) -> tuple[Bool[Array, " d"], Float[Array, "d d"]]:
    """Which columns are not redundant, and the whitener of covariance + noise that shows it."""
    covariance, noise = lax.stop_gradient((covariance, noise))
    if noise.ndim == 1:
        probe = inverse_cholesky(covariance + from_diagonal(noise))
        return noise_share(probe, noise) < 0.5, probe
    probe = inverse_cholesky(covariance + noise)
    return (matmul(probe, noise) * probe).sum(1) < 0.5, probe


def whitener_of(
    covariance: Float[Array, "*batch d d"], kept: Bool[Array, " d"]
) -> Float[Array, "*batch d d"]:
    """The whitener of the ``kept`` columns, with zero rows and columns for the rest."""
    expand = functools.partial(lax.expand_dims, dimensions=range(covariance.ndim - 2))
    pairs = expand(kept[:, None] & kept[None])
    eye = expand(jnp.eye(len(kept), dtype=covariance.dtype))
    return jnp.where(pairs, inverse_cholesky(jnp.where(pairs, covariance, eye)), 0)


def log_normaliser(scales: Array) -> Array:
    """Each column's term of −½ log|2πΣ|, from its whitener's diagonal; 0 for a dropped column."""
    kept = scales != 0
    return jnp.where(kept, jnp.log(jnp.where(kept, scales, 1)) - math.log(2 * math.pi) / 2, 0)


@jax.custom_jvp
def principal_axes(a: Float[Array, "k d"]) -> tuple[Float[Array, " r"], Float[Array, "d r"]]:
    """The min(k, d) leading eigenvalues of aᵀa, largest first, and their eigenvectors.

    Tied eigenvalues have no preferred vectors, so their derivative takes no turn within a tie.
    That keeps the ones tied at zero from spoiling the derivative of the others.
    """
    _, singular, axes = jnp.linalg.svd(a, full_matrices=False)
    return singular**2, axes.T


@principal_axes.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    (a,), (da,) = primals, tangents
    values, axes = principal_axes(a)
    pushed = matmul(da.T, matmul(a, axes)) + matmul(a.T, matmul(da, axes))
    within = matmul(axes.T, pushed)

    def over(gap: Array) -> Array:
        tied = (
            jnp.abs(gap) <= 8 * float(jnp.finfo(a.dtype).eps) * jnp.sqrt(values[0] * values)[None]
        )
        return divide(1.0, jnp.where(tied, 0, gap))

    turn = matmul(axes, within * over(values[None] - values[:, None]))
    tilt = (pushed - matmul(axes, within)) * over(values[None])
    return (values, axes), (diagonal(within), turn + tilt)
