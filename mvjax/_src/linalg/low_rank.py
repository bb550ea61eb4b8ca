"""Covariances that are a floor plus the scatter of a few rows, with nothing d × d formed.

In an orthonormal basis of the rows' span such a covariance is small and full. Off the span there is
only the floor. The basis is a way to find values, and a constant to derivatives: the span moves
with the rows, so those come in closed form from the rows, their shares and the floor.

A fit holds the centred training rows, which its derivatives need. What is saved or pickled holds
a mixture of them that the covariances determine.
"""

import operator
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mvjax._src.core import checks
from mvjax._src.core.records import to_device
from mvjax._src.core.transforms import with_jvp, with_tangent_of
from mvjax._src.linalg import lapack, mixing
from mvjax._src.linalg.arithmetic import (
    diagonal,
    diagonal_congruence,
    from_diagonal,
    gram,
    matmul,
    row_products,
    safe_divide,
    safe_sqrt,
)
from mvjax._src.linalg.cholesky import inverse_cholesky
from mvjax._src.linalg.structures import Covariances, Rows, map_in_groups

Each = TypeVar("Each")
Model = TypeVar("Model")
Result = TypeVar("Result")


class LowRank(Covariances):
    """Σₖ = diag(levels[k] / scales²) + Σᵢ shares[k, i]·uᵢuᵢᵀ, over the ``rows`` uᵢ.

    Classes whose floors are in proportion share their scales, and so their basis.

    Attributes:
        rows: What all the covariances are made from. It alone has no class axis.
        scales: The units in which the floor is spherical; 0 for a column that is left out.
        basis: Orthonormal rows that span the scaled rows, and the steps between means; then zeros.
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
        # A share of zero has no root to differentiate, so its effect Δ goes through the solution:
        # in whitened units, √(I + Δ) is I + Δ/2 − Δ²/8 to second order.
        v, products = self._solve(u, part=1 / 2, bend=1 / 8)
        return jnp.hstack(
            [v * safe_sqrt(self.floors)[None], products * safe_sqrt(self.shares)[None]]
        )

    def solve(self, u: Rows) -> Rows:
        return self._solve(u)[0]

    def times(self, u: Rows) -> Rows:
        loadings = matmul(u, self.rows.T) * self.shares[None]
        return u * self.floors[None] + matmul(loadings, self.rows)

    def conditional_scales(self) -> Float[Array, " d"]:
        fixed, (r, d) = lax.stop_gradient(self), self.basis.shape
        units = safe_divide(1.0, fixed.scales)  # the precisions below are in these
        in_span = jnp.square(fixed.basis).sum(0)
        found = (1 - in_span) / fixed.levels + jnp.square(matmul(fixed.inner, fixed.basis)).sum(0)
        leverages = matmul(self.shares, self.rows * self.solve(self.rows))
        by_woodbury = safe_divide(1 - leverages, self.floors) * jnp.square(units)
        # 1 − in_span cancels for a column that lies mostly in the span, as at most 2r can.
        _, worst = lax.top_k(in_span, min(2 * r, d))
        whitened = self.whiten(jax.nn.one_hot(worst, d, dtype=units.dtype) * units[None])
        precisions = with_tangent_of(found, by_woodbury).at[worst].set(jnp.square(whitened).sum(1))
        return fixed.scales * safe_sqrt(precisions)

    def draw(self, key: Array, n: int) -> Rows:
        """``n`` normal rows with a mean of zero and this covariance."""
        r, d = self.rows.shape
        own, shared = jnp.split(jax.random.normal(key, (n, d + r), self.rows.dtype), [d], 1)
        x = own * safe_sqrt(self.floors)[None] + matmul(
            shared * safe_sqrt(self.shares)[None], self.rows
        )
        # As in whiten, with √(I + Δ) taken as I + (Δ/2)(I + Δ/4)⁻¹.
        amounts = self._solve(x, part=1 / 4)[1] * self._absent_shares()[None] / 2
        return with_tangent_of(x, x + matmul(amounts, self.rows))

    def split(self, scaled: Rows) -> tuple[Float[Array, "n r"], Rows]:
        """Scaled rows' coordinates in the basis, and their parts off its span."""
        inside, off = jnp.zeros_like(scaled, shape=(scaled.shape[0], len(self.basis))), scaled
        for _ in range(2):  # the first projection leaves its rounding error in the span
            # A CPU repacks a product's right side, which the barrier keeps as the small one.
            part = lax.optimization_barrier(row_products(self.basis, off)).T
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
        log_dets, _ = with_jvp(_log_dets, _log_dets_change)(self.replace(log_dets=None))
        return self.replace(log_dets=log_dets)

    def without_rows(self, means: Array | None = None) -> Self:
        """The same covariances, or stack of them, in arrays that depend on them and ``means``."""
        leaves = vars(self).values()
        if not all(isinstance(a, jax.Array | np.ndarray) for a in leaves):
            return self  # a tree of placeholders, such as vmap's in_axes
        batch_axes = _batch_axes(self)
        leading = range(len(batch_axes))
        arrays = jax.tree.map(lambda a: np.moveaxis(np.array(a), batch_axes, leading), self)
        centres = None if means is None else np.moveaxis(np.asarray(means), batch_axes, leading)
        for index in np.ndindex(arrays.levels.shape[:-1]):
            _overwrite_rows(*jax.tree.map(operator.itemgetter(index), (arrays, centres)))

        def as_given(array: np.ndarray, given: Array) -> Array | np.ndarray:
            array = np.moveaxis(array, leading, batch_axes)
            return to_device(array) if isinstance(given, jax.Array) else array

        return jax.tree.map(as_given, arrays, self)

    def _solve(self, u: Rows, part: float = 1, bend: float = 0) -> tuple[Rows, Float[Array, "n m"]]:
        """v = Σ⁻¹u, and its products with the rows. They are found together, or those would cancel.

        The other arguments change only the derivatives in shares of zero. With Δ what those shares
        add to Σ, they take it to be part·Δ − bend·ΔΣ⁻¹Δ.
        """
        (m, d), fixed = self.rows.shape, lax.stop_gradient(self)
        loadings = matmul(fixed.coordinates, fixed.inner.T)
        shares = self.shares if part == 1 else self.shares - (1 - part) * self._absent_shares()

        def times(both: Array) -> Array:
            v, products = both[:, :d], both[:, d:]
            amounts = products * shares[None]
            if bend:
                absent = self._absent_shares()[:, None] * loadings
                amounts -= bend * matmul(matmul(products, absent), absent.T)
            by_sigma = v * self.floors[None] + matmul(amounts, self.rows)
            return jnp.hstack([by_sigma, matmul(v, self.rows.T) - products])

        def in_basis(both: Array, before: Array, after: Array) -> Array:
            inside, off = fixed.split(both[:, :d] * fixed.scales[None])
            whitened = matmul(inside, fixed.inner.T) + matmul(both[:, d:], before)
            v = off / fixed.levels + matmul(matmul(whitened, fixed.inner), fixed.basis)
            return jnp.hstack([v * fixed.scales[None], matmul(whitened, after.T) - both[:, d:]])

        weighted = fixed.shares[:, None] * loadings
        both = lax.custom_linear_solve(
            times,
            jnp.pad(u, ((0, 0), (0, m))),
            lambda _, both: in_basis(both, weighted, loadings),
            lambda _, both: in_basis(both, loadings, weighted),
        )
        return both[:, :d], both[:, d:]

    def _absent_shares(self) -> Float[Array, " n"]:
        """Zeros, with the derivatives of the shares that are zero."""
        return jnp.where(self.shares == 0, self.shares, 0)

    def _triangle(self) -> Float[Array, "d d"]:
        """The triangular whitener. Factoring Σ as a matrix would lose a small floor to rounding."""
        kept = self.scales != 0
        left_out = from_diagonal((~kept).astype(self.scales.dtype))
        root = lax.stop_gradient(self).whiten(from_diagonal(kept.astype(self.scales.dtype)))
        approximate = lapack.as_lower_triangle(jnp.concatenate([root.T, left_out]))
        approximate = jnp.where(kept[:, None] & kept[None], approximate, 0)
        projected = diagonal_congruence(matmul(approximate, self.rows.T), self.shares) + left_out
        projected += diagonal_congruence(approximate, self.floors)
        return matmul(inverse_cholesky(projected), approximate)

    def _check_size(self) -> None:
        d = self.rows.shape[-1]
        shape = (*self.levels.shape, d, d)
        checks.size_limit("The covariances", shape, self.rows.dtype, "Use fewer features")


def without_rows(model: Model) -> Model:
    """A record as it is stored: any low-rank covariances in it hold no training rows."""
    parts, tree = jax.tree.flatten(model, is_leaf=lambda part: isinstance(part, LowRank))
    if not any(isinstance(part, LowRank) for part in parts):
        return model
    means = getattr(model, "means", None)
    parts = [a.without_rows(means) if isinstance(a, LowRank) else a for a in parts]
    return jax.tree.unflatten(tree, parts)


def _batch_axes(stack: LowRank) -> range:
    """Where ``vmap`` put its axes, if it made a stack of fits."""
    count = stack.levels.ndim - 1
    for first in 0, -count, 1, -count - 1:
        axes = range(first, first + count)
        shapes = {name: tuple(np.delete(a.shape, axes)) for name, a in vars(stack).items()}
        (n, d), (b, r, _), (k,) = shapes["rows"], shapes["basis"], shapes["levels"]
        expected = {"basis": (b, r, d), "coordinates": (b, n, r), "inner": (k, r, r)}
        if shapes == shapes | expected | {"shares": (k, n), "scales": (b, d)}:
            return axes
    raise ValueError("The arrays of these low-rank covariances have shapes that disagree.")


def _overwrite_rows(stack: Any, means: np.ndarray | None) -> None:
    """In a :class:`LowRank` of NumPy arrays, mix the rows and redo all that was found from them."""
    rows, shares = mixing.mixed(stack.rows, stack.shares)
    if mixing.are_same(rows, stack.rows) and mixing.are_same(shares, stack.shares):
        return
    stack.rows[:], stack.shares[:] = rows, shares
    if not all(np.isfinite(a).all() for a in (rows, stack.scales, stack.levels)):
        stack.basis[:] = stack.coordinates[:] = stack.inner[:] = np.nan
        return
    m, r = shares.any(0).sum(), stack.basis.shape[1]
    spanning = rows[:m].astype(float)
    if means is not None:  # classes that have no rows share one mean
        distinct = np.array(list({a.tobytes(): a for a in np.nan_to_num(means)}.values()), float)
        spanning = np.vstack([spanning, distinct[1:] - distinct[:1]])[:r]
    basis, triangle = np.linalg.qr(spanning.T * stack.scales[..., None])
    signs = np.where(np.diagonal(triangle, 0, 1, 2) < 0, -1, 1)[..., None]
    coordinates = np.zeros(stack.coordinates.shape)
    coordinates[:, :m, :m] = (signs * triangle)[:, :m, :m].swapaxes(1, 2)
    stack.coordinates[:], stack.basis[:] = coordinates, 0
    stack.basis[:, : len(spanning)] = signs * basis.swapaxes(1, 2)
    for k, level in enumerate(stack.levels.astype(float)):
        weighted = np.sqrt(shares[k, :, None], dtype=float) * coordinates[k % len(coordinates)]
        upper = np.linalg.qr(np.vstack([weighted, np.sqrt(level) * np.eye(r)]), mode="r")
        stack.inner[k] = np.linalg.inv(np.sign(np.diag(upper))[:, None] * upper).T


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
    leverages = with_jvp(_leverages_in_basis, lambda _, at: _leverages(at))(at)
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
