"""The one rule for which directions have variance.

A covariance is known only up to its *noise*: what rounding may have added to each column's
variance. A direction is *null* when it has no more variance than the noise in that direction.
Noise scales with each column, and directions are eigenvectors, so neither the columns' units nor
their order enters.

One pass over the rows leaves a noise of some 50 eps of the variances. A second pass, over rows
preconditioned by the first, squares that share, which is near the rounding of the rows
themselves. So after two passes a null direction is redundant; after one, it may only be small.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core.dtypes import epsilon
from mvjax._src.core.faults import anywhere
from mvjax._src.linalg import lapack, tiny
from mvjax._src.linalg.arithmetic import (
    diagonal,
    diagonal_congruence,
    from_diagonal,
    matmul,
    row_products,
    safe_divide,
)
from mvjax._src.linalg.cholesky import general_or_entrywise

Matrix = Float[Array, "d d"]


def resolution(variance: Array) -> float:
    """The share of these variances that summing and factoring their scatter may lose."""
    return (32 + 4 * math.sqrt(variance.shape[-1])) * epsilon(variance)


def underflow_noise(variance: Array) -> float:
    """The noise in any variance, from the products that were too small to be held."""
    return 8 * float(jnp.finfo(variance.dtype).tiny)


def full_precision_variance(variance: Array) -> float:
    """The least variance in which underflow costs no digit."""
    return float(jnp.finfo(variance.dtype).tiny) / epsilon(variance)


def last_digit_noise(variance: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
    """The noise in variances that were given, not estimated."""
    return lax.stop_gradient(2 * epsilon(variance) * jnp.abs(variance) + underflow_noise(variance))


@functools.partial(jax.jit, static_argnames="passes", inline=True)
def rounding_noise(variance: Array, size: Array, passes: int = 1) -> Array:
    """The noise in variances after so many passes, over values whose means have this ``size``."""
    summing = resolution(variance) ** passes * variance
    return lax.stop_gradient(summing + _storing_noise(size))


def _storing_noise(size: Array) -> Array:
    return jnp.square(epsilon(size) * size) + underflow_noise(size)


def tolerable_share(array: Array) -> float:
    """The most noise, as a share of a direction's variance, to accept when rows can be reread."""
    return epsilon(array) ** (1 / 3)


def noise_share(whitener: Array, noise: Array) -> Array:
    """How much of each whitened coordinate's unit variance is noise."""
    return jnp.square(whitener * jnp.sqrt(noise)[..., None, :]).sum(-1)


def is_definite(whitener: Array, noise: Array) -> Bool[Array, ""]:
    """Whether a covariance, given its triangular whitener, stands above its noise."""
    return general_or_entrywise(
        lambda *args: ~anywhere(~(noise_share(*args) < 1)), tiny.is_definite, whitener, noise
    )


def is_indefinite(scatters: Array, noise: Float[Array, "#k d"]) -> Bool[Array, "#k"]:
    """Whether each matrix, or diagonal, has a variance below zero by more than its ``noise``."""
    if scatters.ndim == 2:
        return (scatters < -noise).any(1)
    padded = scatters + from_diagonal(jnp.where(noise > 0, noise, 1))
    failed = ~jnp.isfinite(lapack.inverse_cholesky(padded)[:, -1, -1])
    return failed | (diagonal(scatters) < -noise).any(1)


class Columns(NamedTuple):
    """What sets each column's noise: its variance, and the size of its mean."""

    variance: Float[Array, "*k d"]
    size: Float[Array, "*k d"]

    @property
    def varies(self) -> Bool[Array, "*k d"]:
        """Whether each column has more variance than the rounding of its values."""
        return self.variance > _storing_noise(self.size)

    def noise(self, passes: int) -> Float[Array, "*k d"]:
        """The noise after so many passes. A constant column's is 1, to keep matrices definite."""
        return jnp.where(self.varies, rounding_noise(self.variance, self.size, passes), 1)

    def own_units(self) -> Float[Array, " d"]:
        """A scale for each column in which projections do not depend on units."""
        return lax.stop_gradient(jnp.sqrt(jnp.where(self.varies, self.variance, 1)))

    def common_units(self, weights: Float[Array, " d"] | None = None) -> Float[Array, " d"]:
        """One scale for all varying columns, in which projections are orthogonal; or weighted.

        No scale strays so far from its column's own that it would not survive such a projection.
        """
        varies = self.varies
        deviation = lax.stop_gradient(jnp.sqrt(jnp.where(varies, self.variance, 0)))
        wanted, least = deviation.max(), 8 * epsilon(deviation) ** 0.5
        if weights is not None:
            roots = jnp.sqrt(weights)
            wanted = jnp.maximum(roots * safe_divide(deviation, roots).max(), least * deviation)
        return jnp.where(varies, jnp.minimum(wanted, deviation / least), 1)


def shifted_cholesky(covariance: Array, columns: Columns) -> tuple[Array, Columns]:
    """The Cholesky factor of covariance + noise, and the columns whose noise that is.

    Long sums of repeated values can drift by more than the usual noise, and so leave a singular
    covariance slightly indefinite. Then 32 times as much is assumed. Past that, the result is NaN.
    """
    varies = columns.varies
    covariance = jnp.where(varies[..., :, None] & varies[..., None, :], covariance, 0)
    noisier = columns._replace(variance=jnp.where(varies, 32 * columns.variance, 0))
    padding = from_diagonal(jnp.stack([columns.noise(passes=1), noisier.noise(passes=1)]))
    usual, otherwise = lapack.cholesky(covariance[None] + padding)
    served = jnp.isfinite(usual[..., -1, -1:])  # a failure anywhere spoils the last entry
    variance = jnp.where(served, columns.variance, noisier.variance)
    factor, variance = lapack.stored((jnp.where(served[..., None], usual, otherwise), variance))
    return factor, columns._replace(variance=variance)


class Directions(NamedTuple):
    """Uncorrelated combinations of the columns, the null ones first.

    Attributes:
        rows: The combinations, each scaled so that its variance and its noise sum to 1.
        noise: The noise of each.
    """

    rows: Matrix
    noise: Float[Array, " d"]

    @property
    def is_null(self) -> Bool[Array, " d"]:
        """Whether each direction has less variance than noise."""
        return self.noise > 0.5

    @property
    def nullity(self) -> Int[Array, ""]:
        """How many are null. A CPU compiles a count as three programs, but a search as one."""
        return lax.argmin(jnp.append(self.is_null, False), 0, jnp.int32)


def principal_directions(
    preconditioned: Matrix,
    preconditioner: Matrix,
    noise: Float[Array, " d"],
    varies: Bool[Array, " d"],
) -> Directions:
    """Diagonalise a covariance and its noise together, given the preconditioned covariance."""
    padded = preconditioned + diagonal_congruence(preconditioner, noise)
    whitener = matmul(lapack.inverse_cholesky(padded[None])[0], preconditioner)
    # A tie would mix constant columns with null directions, whose scale is far from theirs.
    apart = from_diagonal((~varies).astype(noise.dtype))
    negated, axes = lapack.eigh(-diagonal_congruence(whitener, noise) - apart)
    return Directions(matmul(axes.T, whitener), jnp.minimum(-negated, 1))


def orthonormalise(
    rows: Matrix, kept: Bool[Array, " d"], units: Float[Array, "m d"]
) -> Float[Array, "m d d"]:
    """The leading ``kept`` rows, made orthonormal in each of some ``units``."""
    q, _ = lapack.qr((jnp.where(kept[:, None], rows, 0)[None] * units[:, None]).mT)
    return jnp.where(kept[None, :, None], q.mT / units[:, None], 0)


def echelon_form(
    null: Matrix, directions: Directions, own: Float[Array, " d"], passes: int
) -> Matrix:
    """``null``, turned so that the smallest columns are confined to the fewest directions.

    Its rows are orthonormal in ``own`` units, and have rounding error in the columns that take no
    part in them. In the units given, a small column's error could outweigh the others' true parts,
    and so spoil a determinant. Here those errors are zero.
    """
    kept = jnp.where(directions.is_null[:, None], 0, directions.rows) * own[None]
    tilt = jnp.minimum(resolution(own) * jnp.square(kept).sum(0) ** (1 / passes), 1e-3)

    def eliminate(done: Array, state: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        """One step of Gram–Schmidt, whose pivot is the largest column in the units given."""
        rest, found = state
        norms = jnp.sqrt(jnp.square(rest).sum(0))
        pivot = lax.argmax(jnp.where(norms > tilt, norms / own, 0), 0, jnp.int32)
        column, length = (lax.dynamic_index_in_dim(a, pivot, 1) for a in (rest, norms[None]))
        row = (column * rest).sum(0, keepdims=True) / length
        exact = jnp.where(norms[None] > tilt[None], row / own[None], 0)
        return rest - column / length * row, lax.dynamic_update_index_in_dim(found, exact, done, 0)

    return lax.fori_loop(0, directions.nullity, eliminate, (null * own[None], 0 * null))[1]


def without_null_parts(rows: Matrix, null: Matrix, units: Float[Array, " d"]) -> Matrix:
    """``rows`` less their projections on ``null``, whose rows are orthonormal in ``units``."""
    return rows - matmul(row_products(rows * units[None], null * units[None]), null)


def least_visible_step(columns: Columns) -> Float[Array, " d"]:
    """The smallest difference between a column's values that two passes surely do not lose."""
    return 32 * resolution(columns.variance) * jnp.sqrt(columns.variance)


def involved_columns(null: Matrix, columns: Columns, least: float = 0.01) -> Bool[Array, " d"]:
    """The varying columns that have over this share in the null directions."""
    return columns.varies & (jnp.square(null * columns.own_units()[None]).sum(0) > least)


def precisions_on_axes(
    whitener: Matrix, axes: Matrix, noise: Float[Array, " d"]
) -> tuple[Float[Array, " d"], Bool[Array, ""]]:
    """Σ⁻¹'s diagonal in an orthonormal basis, and whether the rest of it is only noise."""
    turned = matmul(whitener, axes)
    precision = matmul(turned.T, turned)
    values = diagonal(precision)
    slack = noise_share(whitener, noise).max() * jnp.outer(jnp.sqrt(values), jnp.sqrt(values))
    return values, (jnp.abs(precision - from_diagonal(values)) <= slack).all()
