"""Covariances that are a diagonal plus the scatter of a few rows, with nothing d × d formed."""

import functools
from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mvjax._core import checks
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import (
    diagonal,
    from_diagonal,
    matmul,
    row_gram,
    safe_divide,
    safe_sqrt,
)
from mvjax._linalg.cholesky import inverse_cholesky
from mvjax._linalg.structures import Covariances, Rows

Each = TypeVar("Each")
Result = TypeVar("Result")


class LowRank(Covariances):
    """Σ = D + FᵀF, with D diagonal, and F the r ``rows`` each times its ``row_scales``.

    With G = F D^−½ and v = D^−½ u, Woodbury's identity makes uᵀΣ⁻¹u the least value of
    ‖v − Gᵀa‖² + ‖a‖², at a = (I + GGᵀ)⁻¹Gv. Whitening gives both terms, so nothing cancels.

    Attributes:
        rows: What all classes' F are made from. It alone has no class axis.
        floors: D.
        scales: D^−½, or 0 for a constant column, which is left out.
        inner: The whitener of I + GGᵀ.
        diagonals: Those of Σ.
    """

    rows: Float[Array, "r d"]
    row_scales: Float[Array, "#k r"]
    floors: Float[Array, "#k d"]
    scales: Float[Array, "#k d"]
    inner: Float[Array, "#k r r"]
    diagonals: Float[Array, "#k d"]
    log_dets: Float[Array, "#k"]

    @classmethod
    def factor(
        cls, rows: Array, row_scales: Array, floors: Array, kept: Bool[Array, "#k d"]
    ) -> Self:
        """Factor the covariances on the ``kept`` columns, whose floors must be positive."""
        positive = jnp.where(kept, floors, 1)
        scales = jnp.where(kept, lax.rsqrt(positive), 0)

        def inner_whitener(own: tuple[Array, Array]) -> Array:
            row_scales, scales = own
            return _whitener_of_one_plus_gram(row_scales[:, None] * rows * scales[None])

        at_once = len(scales) * rows.size < 2**22 or len(scales) == 1
        each = (
            jax.vmap(inner_whitener)
            if at_once
            else functools.partial(lax.map, jax.checkpoint(inner_whitener))
        )
        inner = each((row_scales, scales))
        return cls(
            rows=rows,
            row_scales=row_scales,
            floors=floors,
            scales=scales,
            inner=inner,
            diagonals=floors + matmul(jnp.square(row_scales), jnp.square(rows)),
            log_dets=jnp.log(positive).sum(1) - 2 * jnp.log(diagonal(inner)).sum(1),
        )

    @property
    def variances(self) -> Float[Array, "#k d"]:
        return self.diagonals

    @property
    def log_det(self) -> Float[Array, "#k"]:
        return self.log_dets

    @property
    def rank(self) -> Int[Array, "#k"]:
        return (self.scales != 0).sum(-1, dtype=jnp.int32)

    def as_arrays(self) -> Array:
        shape = (*self.floors.shape, self.floors.shape[-1])
        checks.size_limit("The covariances", shape, self.floors.dtype, "Use fewer features")
        factors = self.row_scales[..., None] * self.rows[..., None, :, :]
        return matmul(factors.mT, factors) + from_diagonal(self.floors)

    def whitener_arrays(self) -> Array:
        matrices, kept = self.as_arrays(), self.scales != 0
        pairs = kept[..., :, None] & kept[..., None, :]
        padded = jnp.where(pairs, matrices, from_diagonal(jnp.ones_like(self.floors)))
        return jnp.where(pairs, inverse_cholesky(padded), 0)

    def whiten(self, u: Rows) -> Float[Array, "n d+r"]:
        residual, a = u * self.scales[None], jnp.zeros_like(u, shape=(u.shape[0], len(self.rows)))
        for _ in range(2):  # Gv cancels where D is small, which the second Newton step repairs
            slope = matmul(residual * self.scales[None], self.rows.T) * self.row_scales[None] - a
            step = matmul(matmul(slope, self.inner.T), self.inner)
            residual -= matmul(step * self.row_scales[None], self.rows) * self.scales[None]
            a += step
        return jnp.concatenate([residual, a], 1)

    def solve(self, u: Rows) -> Rows:
        (solved,) = jax.linear_transpose(self.whiten, u)(self.whiten(u))
        return solved

    def times(self, u: Rows) -> Rows:
        loadings = matmul(u, self.rows.T) * jnp.square(self.row_scales)[None]
        return u * self.floors[None] + matmul(loadings, self.rows)

    def draw(self, key: Array, n: int) -> Rows:
        """``n`` normal rows with a mean of zero and this covariance."""
        r, d = self.rows.shape
        own, shared = jnp.split(jax.random.normal(key, (n, d + r), self.rows.dtype), [d], 1)
        return own * safe_sqrt(self.floors)[None] + matmul(
            shared * self.row_scales[None], self.rows
        )

    def share_off_span(self, u: Rows) -> Float[Array, ""]:
        """How much of the rows' squared distances is due to D alone: to parts off F's span."""
        squares = jnp.square(self.whiten(u)).sum(0)
        return safe_divide(squares[: u.shape[1]].sum(), squares.sum())

    def of_class(self, k: int | Array) -> Self:
        return Covariances.of_class(self.replace(rows=None), k).replace(rows=self.rows)

    def map_classes(
        self, function: Callable[[Self, Each], Result], each: Each, at_once: int = 1
    ) -> Result:
        def with_rows(one: Self, own: Each) -> Result:
            return function(one.replace(rows=self.rows), own)

        return Covariances.map_classes(self.replace(rows=None), with_rows, each, at_once)


def _whitener_of_one_plus_gram(g: Float[Array, "r d"]) -> Float[Array, "r r"]:
    """The whitener of I + GGᵀ. Rounding GGᵀ can swamp I, so G is first whitened roughly."""
    gram = row_gram(lax.stop_gradient(g))
    rough = inverse_cholesky(gram + from_diagonal(1 + rank.resolution(g[:, 0]) * diagonal(gram)))
    return matmul(inverse_cholesky(matmul(rough, rough.T) + row_gram(matmul(rough, g))), rough)
