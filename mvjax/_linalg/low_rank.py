"""Covariances that are a floor plus the scatter of a few rows, with nothing d × d formed.

In an orthonormal basis of the rows' span such a covariance is small and full. Off the span there is
only the floor. The basis is a way to find values, and a constant to derivatives: the span moves
with the rows, so those come in closed form from the rows, their shares and the floor.
"""

from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mvjax._core import checks
from mvjax._core.transforms import differentiate_as
from mvjax._linalg import lapack
from mvjax._linalg.arithmetic import (
    diagonal,
    diagonal_along,
    from_diagonal,
    gram,
    matmul,
    safe_divide,
    safe_sqrt,
)
from mvjax._linalg.cholesky import inverse_cholesky
from mvjax._linalg.structures import Covariances, Rows, map_in_groups

Each = TypeVar("Each")
Result = TypeVar("Result")


class LowRank(Covariances):
    """Σₖ = diag(levels[k] / scales²) + Σᵢ shares[k, i]·uᵢuᵢᵀ, over the ``rows`` uᵢ.

    Classes whose floors are in proportion share their scales, and so their basis.

    Attributes:
        rows: What all the covariances are made from. It alone has no class axis.
        scales: The units in which the floor is spherical; 0 for a column that is left out.
        basis: Orthonormal rows that span the scaled rows, and the differences between the means.
        coordinates: The scaled rows, in the basis.
        inner: The whitener of each covariance, in the basis.
    """

    rows: Float[Array, "n d"]
    shares: Float[Array, "#k n"]
    levels: Float[Array, "#k"]
    scales: Float[Array, "#b d"]
    basis: Float[Array, "#b r d"]
    coordinates: Float[Array, "#b n r"]
    inner: Float[Array, "#k r r"]
    log_dets: Float[Array, "#k"]

    def __len__(self) -> int:
        return len(self.levels)

    @property
    def floors(self) -> Float[Array, "#k d"]:
        """The diagonal that each covariance has besides the rows' scatter."""
        return self.levels[..., None] * jnp.square(safe_divide(1.0, self.scales))

    @property
    def variances(self) -> Float[Array, "#k d"]:
        return self.floors + matmul(self.shares, jnp.square(self.rows))

    @property
    def log_det(self) -> Float[Array, "#k"]:
        return self.log_dets

    @property
    def rank(self) -> Int[Array, "#k"]:
        return jnp.broadcast_to((self.scales != 0).sum(-1, dtype=jnp.int32), self.levels.shape)

    def as_arrays(self) -> Array:
        self._check_size()
        weighted = self.shares[..., None] * self.rows[..., None, :, :]
        return matmul(weighted.mT, self.rows[..., None, :, :]) + from_diagonal(self.floors)

    def whitener_arrays(self) -> Array:
        self._check_size()
        if self.levels.ndim > 1:
            return jax.vmap(LowRank.whitener_arrays)(self)
        return self.map_classes(lambda one, _: one._triangle(), None, len(self))

    def whiten(self, u: Rows) -> Float[Array, "n e"]:
        return self._solve(u) * jnp.append(safe_sqrt(self.floors), jnp.ones_like(self.shares))[None]

    def solve(self, u: Rows) -> Rows:
        return self._solve(u)[:, : u.shape[1]]

    def times(self, u: Rows) -> Rows:
        loadings = matmul(u, self.rows.T) * self.shares[None]
        return u * self.floors[None] + matmul(loadings, self.rows)

    def draw(self, key: Array, n: int) -> Rows:
        """``n`` normal rows with a mean of zero and this covariance."""
        r, d = self.rows.shape
        own, shared = jnp.split(jax.random.normal(key, (n, d + r), self.rows.dtype), [d], 1)
        return own * safe_sqrt(self.floors)[None] + matmul(shared, self._factor())

    def split(self, scaled: Rows) -> tuple[Float[Array, "n r"], Rows]:
        """Scaled rows' coordinates in the basis, and their parts off its span."""
        inside, off = jnp.zeros_like(scaled, shape=(scaled.shape[0], len(self.basis))), scaled
        for _ in range(2):  # the first projection leaves its rounding error in the span
            part = matmul(off, self.basis.T)
            inside, off = inside + part, off - matmul(part, self.basis)
        return inside, off

    def share_off_span(self, u: Rows) -> Float[Array, ""]:
        """How much of the rows' squared distances is due to the floor alone."""
        squares = jnp.square(self.whiten(u)).sum(0)
        return safe_divide(squares[: u.shape[1]].sum(), squares.sum())

    def origin_among(self, means: Float[Array, "k d"]) -> Float[Array, " d"]:
        """The most central of ``means``, since steps from a mean stay within the span."""
        steps = (means - Covariances.origin_among(self, means)[None]) * self.scales
        return lax.stop_gradient(means)[jnp.abs(steps).sum(1).argmin()]

    def of_class(self, k: int | Array) -> Self:
        own = jax.tree.map(lambda a: a[k % len(a)], self.replace(rows=None))
        return own.replace(rows=self.rows)

    def map_classes(
        self, function: Callable[[Self, Each], Result], each: Each, at_once: int = 1
    ) -> Result:
        def of_number(k: Array, own: Each) -> Result:
            return function(self.of_class(k), own)

        return map_in_groups(of_number, (jnp.arange(len(self)), each), at_once)

    def with_log_dets(self) -> Self:
        """The covariances with their log-determinants, worked out from the other fields."""
        log_dets, _ = differentiate_as(_log_dets, _log_dets_change)(self.replace(log_dets=None))
        return self.replace(log_dets=log_dets)

    def _factor(self) -> Float[Array, "n d"]:
        """F, for which Σ is the floor plus FᵀF."""
        return safe_sqrt(self.shares)[:, None] * self.rows

    def _solve(self, u: Rows) -> Float[Array, "n e"]:
        """v = Σ⁻¹u beside a = Fv. They are found together, since the product Fv would cancel."""
        (m, d), factor, fixed = self.rows.shape, self._factor(), lax.stop_gradient(self)
        loadings = matmul(safe_sqrt(fixed.shares)[:, None] * fixed.coordinates, fixed.inner.T)

        def times(both: Array) -> Array:
            v, a = both[:, :d], both[:, d:]
            return jnp.hstack([v * self.floors[None] + matmul(a, factor), matmul(v, factor.T) - a])

        def in_basis(_: object, both: Array) -> Array:
            inside, off = fixed.split(both[:, :d] * fixed.scales[None])
            whitened = matmul(inside, fixed.inner.T) + matmul(both[:, d:], loadings)
            v = off / fixed.levels + matmul(matmul(whitened, fixed.inner), fixed.basis)
            return jnp.hstack([v * fixed.scales[None], matmul(whitened, loadings.T) - both[:, d:]])

        padded = jnp.pad(u, ((0, 0), (0, m)))
        return lax.custom_linear_solve(times, padded, in_basis, symmetric=True)

    def _triangle(self) -> Float[Array, "d d"]:
        """The triangular whitener. Factoring Σ as a matrix would lose a small floor to rounding."""
        kept = self.scales != 0
        left_out = from_diagonal((~kept).astype(self.scales.dtype))
        root = lax.stop_gradient(self).whiten(from_diagonal(kept.astype(self.scales.dtype)))
        rough = lapack.as_lower_triangle(jnp.concatenate([root.T, left_out]))
        rough = jnp.where(kept[:, None] & kept[None], rough, 0)
        turned = matmul(rough, self._factor().T)
        along_rough = matmul(turned, turned.T) + diagonal_along(rough, self.floors) + left_out
        return matmul(inverse_cholesky(along_rough), rough)

    def _check_size(self) -> None:
        d = self.rows.shape[-1]
        shape = (*self.levels.shape, d, d)
        checks.size_limit("The covariances", shape, self.rows.dtype, "Use fewer features")


def _log_floors(stack: LowRank) -> Float[Array, "#k"]:
    scales = jnp.where(stack.scales != 0, stack.scales, 1)
    rank = stack.rank.astype(scales.dtype)
    return rank * jnp.log(stack.levels) - 2 * jnp.log(scales).sum(1)


def _log_dets(stack: LowRank) -> tuple[Float[Array, "#k"], LowRank]:
    """The log-determinants, and the covariances at which their derivative is to be taken."""
    over_floor = diagonal(stack.inner) * jnp.sqrt(stack.levels)[:, None]
    return _log_floors(stack) - 2 * jnp.log(over_floor).sum(1), stack


def _log_dets_change(found: tuple[Array, LowRank], stack: LowRank) -> tuple[Array, LowRank]:
    """log|Σ| is the floor's, plus log|I + G·AAᵀ|, with A the scaled rows and G shares / level."""
    _, at = found
    leverages = differentiate_as(_leverages_in_basis, lambda _, at: _leverages(at))(at)
    gains, scaled = stack.shares / stack.levels[:, None], stack.rows[None] * stack.scales[:, None]
    by_gains = (gains * diagonal(leverages)).sum(1) * at.levels
    slopes = from_diagonal(at.shares) - at.shares[:, :, None] * leverages * at.shares[:, None]
    by_rows = (slopes * gram(scaled)).sum((1, 2)) / at.levels
    return _log_floors(stack) + by_gains + by_rows, stack


def _leverages(stack: LowRank) -> Float[Array, "#k n n"]:
    """uᵢᵀΣ⁻¹uⱼ for every pair of the rows."""
    return stack.map_classes(lambda one, _: matmul(one.solve(one.rows), one.rows.T), None)


def _leverages_in_basis(stack: LowRank) -> Float[Array, "#k n n"]:
    return gram(matmul(stack.inner, stack.coordinates.mT).mT)
