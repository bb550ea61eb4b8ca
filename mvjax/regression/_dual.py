"""Fewer rows than features: solve an n × n system, and express the slopes through the rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax._core import checks, options, status
from mvjax._core.compiled import compiled
from mvjax._core.dtypes import working_dtype
from mvjax._core.status import Status
from mvjax._core.transforms import worst_case
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import (
    diagonal,
    from_diagonal,
    matmul,
    row_gram,
    safe_divide,
    safe_sqrt,
)
from mvjax._linalg.cholesky import inverse_cholesky, solve
from mvjax._linalg.lapack import finite_or_zero
from mvjax._rows.batch import Batch
from mvjax.moments import Moments, about_origin, summarise, totals_of
from mvjax.regression._model import Regression


class Unweighted(NamedTuple):
    """Rows and targets, centred and scaled by √w, so that the problem is an unweighted one."""

    moments: Moments  # diagonal, of the two side by side
    mean: Float[Array, " d+t"]
    root: Float[Array, " n"]
    A: Float[Array, "n d"]
    B: Float[Array, "n t"]
    ones: Float[Array, " n"]  # the unit vector that centring took out of both, if any


def unweighted(rows: Batch, intercept: bool) -> Unweighted:
    """The unweighted problem with no intercept that has the same slopes."""
    X, _, weights, Y = rows.zero_unweighted_extremes()
    assert Y is not None
    (n, d), dtype = X.shape, working_dtype(X, Y)
    checks.size_limit("The rows' Gram matrix", (n, n), dtype, "Use fewer rows")
    data = jnp.concatenate([X.astype(dtype), Y.astype(dtype)], 1)
    moments = summarise(Batch(data, weights=weights), diagonal=True)
    root = jnp.ones(n, dtype) if weights is None else safe_sqrt(weights.astype(dtype))
    mean, mean_error = (a * float(intercept) for a in totals_of(moments).mean)
    data = root[:, None] * (data - mean[None] - mean_error[None])
    ones = safe_divide(root, safe_sqrt(moments.weight)) * float(intercept)
    return Unweighted(moments, mean, root, data[:, :d], data[:, d:], ones)


def filled_gram(A: Array, root: Array, ones: Array) -> tuple[Float[Array, "n n"], Array]:
    """AAᵀ made definite, and the size of what was added.

    Centring and zero weights each leave a direction that neither rows nor targets have any part
    in. Filling those in changes no solution.
    """
    size = lax.stop_gradient(jnp.square(A).sum() / len(A))
    size = jnp.where(size > 0, size, 1)
    empty = from_diagonal((root == 0).astype(A.dtype))
    return row_gram(A) + size * (jnp.outer(ones, ones) + empty), size


@functools.partial(jax.jit, static_argnames="intercept")
def solve_dual(rows: Batch, ridge: ArrayLike, intercept: bool) -> Regression:
    """The ridge solution; with no ridge, the one of least norm in equilibrated columns."""
    moments, mean, root, A, B, ones = unweighted(rows, intercept)
    (n, d), eps = A.shape, float(jnp.finfo(A.dtype).eps)
    (ridge,) = checks.scalars(A, ridge=ridge)
    variance = safe_divide(jnp.square(A).sum(0), moments.weight)
    scale = jnp.where(
        variance > rank.rounding_noise(variance, mean[:d]), safe_divide(1.0, safe_sqrt(variance)), 0
    )
    scale = jnp.where(ridge > 0, 1, scale)
    A *= scale[None]
    gram, size = filled_gram(A, root, ones)
    gram += ridge * jnp.eye(n, dtype=A.dtype)
    trial = inverse_cholesky(lax.stop_gradient(gram))
    condition = lax.stop_gradient(rank.noise_share(trial, diagonal(gram)).max())

    def by_cholesky() -> tuple[Array, Array]:
        whitener = inverse_cholesky(gram)
        dual = solve(whitener, B)
        coef = matmul(A.T, dual)
        correction = solve(whitener, B - matmul(A, coef) - ridge * dual)
        return coef + matmul(A.T, correction), jnp.int32(n)

    def by_svd() -> tuple[Array, Array]:
        padding = from_diagonal(safe_sqrt(ridge + jnp.where(root == 0, size, 0)))
        wide = jnp.concatenate([A, jnp.sqrt(size) * ones[:, None], padding], 1)
        inverse = jnp.linalg.pinv(finite_or_zero(wide), rtol=rank.resolution(scale) / 2)
        solution = matmul(inverse, B)
        for _ in range(2):  # an explicit inverse leaves a residual of eps times its own size
            solution += matmul(inverse, B - matmul(wide, solution))
        return solution[:d], jnp.round((wide * inverse.T).sum()).astype(jnp.int32)

    doubtful, unresolved = ~(condition < eps**-0.5), []
    if options.current().refine:
        coef, gram_rank = lax.cond(worst_case(doubtful), by_svd, by_cholesky)
    else:
        (coef, gram_rank), unresolved = by_cholesky(), [status.flag(doubtful, Status.UNRESOLVED)]
    residuals, total_ss = B - matmul(A, coef), jnp.square(B).sum(0)
    # Whichever way it came, the solution must satisfy the normal equations.
    unmet = jnp.abs(matmul(A.T, residuals) - ridge * coef)
    cancelled = jnp.linalg.norm(matmul(jnp.abs(A), jnp.abs(coef)), axis=0)
    slack = jnp.outer(
        jnp.linalg.norm(A, axis=0), eps ** (1 / 3) * jnp.sqrt(total_ss) + 4 * eps * cancelled
    )
    coef *= scale[:, None]
    return Regression(
        coef=coef,
        intercept=mean[d:] - matmul(mean[:d], coef),
        centre=mean[:d],
        level=mean[d:],
        whitener=None,
        rank=gram_rank - int(intercept) - (root == 0).sum(dtype=jnp.int32),
        condition=jnp.nan_to_num(condition, nan=jnp.inf),
        count=moments.count,
        weight=moments.weight,
        residual_ss=jnp.square(residuals).sum(0),
        total_ss=total_ss,
        ridge=ridge,
        has_intercept=intercept,
        fault=status.first(
            moments.fault,
            status.flag(moments.weight <= 0, Status.TOO_FEW_ROWS),
            status.of_options(penalties=[ridge]),
            unresolved,
            status.flag(~(unmet <= slack), Status.ILL_CONDITIONED),
        ),
    )


@compiled("intercept")
def singular_values(rows: Batch, intercept: bool) -> Array:
    """The singular values of the rows, once they are centred and weighted."""
    return jnp.linalg.svdvals(unweighted(rows, intercept).A)


@functools.partial(jax.jit, static_argnames=("d", "intercept"))
def singular_values_of_moments(moments: Moments, d: int, intercept: bool) -> Array:
    """:func:`singular_values` of the first ``d`` columns, to √eps of the largest."""
    scatter = (moments if intercept else about_origin(moments)).scatter[:d, :d]
    return safe_sqrt(jnp.linalg.eigvalsh(scatter)[::-1])
