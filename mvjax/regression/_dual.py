"""Fewer rows than features: solve an n × n system, and express the slopes through the rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from mvjax._core import checks, options, status
from mvjax._core.compiled import compiled
from mvjax._core.dtypes import epsilon, working_dtype
from mvjax._core.status import Checks, Status
from mvjax._core.transforms import differentiate_as, worst_case
from mvjax._estimation.regularisation import Penalty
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
from mvjax._linalg.damping import damp
from mvjax._linalg.lapack import finite_or_zero
from mvjax._rows.batch import Batch
from mvjax.moments import Moments
from mvjax.moments._internal import about_origin, summarise, totals_of
from mvjax.regression._model import Regression, finished
from mvjax.regression._ridges import Fit


class Unweighted(NamedTuple):
    """Rows and targets, centred and scaled by √w, so that the problem is an unweighted one."""

    moments: Moments  # diagonal, of the two side by side
    mean: Float[Array, " d+t"]
    root: Float[Array, " n"]
    A: Float[Array, "n d"]
    B: Float[Array, "n t"]
    taken: Float[Array, "n m"]  # times its transpose, the projector on what was taken out of both

    def equilibrating(self) -> Float[Array, " d"]:
        """What gives each column a variance of 1; or 0 if it is constant."""
        variance = safe_divide(jnp.square(self.A).sum(0), self.moments.weight)
        varies = variance > rank.rounding_noise(variance, self.mean[: len(variance)])
        return jnp.where(varies, safe_divide(1.0, safe_sqrt(variance)), 0)

    def filled_gram(self) -> tuple[Float[Array, "n n"], Float[Array, ""]]:
        """AAᵀ made definite, and the size of what was added.

        Centring, free columns and zero weights each leave directions that neither rows nor targets
        have any part in. Filling those in changes no solution.
        """
        size = lax.stop_gradient(jnp.square(self.A).sum() / len(self.A))
        size = jnp.where(size > 0, size, 1)
        empty = from_diagonal((self.root == 0).astype(self.A.dtype))
        return row_gram(self.A) + size * (matmul(self.taken, self.taken.T) + empty), size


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
    return Unweighted(moments, mean, root, data[:, :d], data[:, d:], ones[:, None])


def evenly_penalised(
    given: Unweighted, factors: Float[Array, " d"] | None
) -> tuple[Unweighted, Callable[[Array], Array]]:
    """The problem whose factors are all 1, and what turns its slopes into those of ``given``.

    Columns are divided by the roots of their factors. Those with a factor of 0 are regressed out
    of the others and of the targets, as centring does for the intercept.
    """
    if factors is None:
        return given, lambda coef: coef
    scale = safe_divide(1.0, safe_sqrt(factors))
    free_scale, free, inverse = _free_columns(given, factors)
    on_free = matmul(free, inverse)

    def rest(a: Array) -> Array:  # twice, since the free columns may explain nearly all of it
        a -= matmul(on_free, a)
        return a - matmul(on_free, a)

    def slopes(coef: Array) -> Array:
        coef = scale[:, None] * coef
        for _ in range(2):
            coef += free_scale[:, None] * matmul(inverse, given.B - matmul(given.A, coef))
        return coef

    taken = jnp.concatenate([given.taken, on_free], 1)
    return given._replace(A=rest(given.A * scale[None]), B=rest(given.B), taken=taken), slopes


def _free_columns(given: Unweighted, factors: Float[Array, " d"]) -> tuple[Array, Array, Array]:
    """What equilibrates the unpenalised columns and clears the rest; the result; its inverse."""
    scale = jnp.where(factors == 0, given.equilibrating(), 0)
    free = given.A * scale[None]
    return scale, free, jnp.linalg.pinv(finite_or_zero(free), rtol=rank.resolution(free.T) / 2)


class _Solution(NamedTuple):
    coef: Float[Array, "d t"]
    residual_ss: Float[Array, " t"]
    gram_rank: Int[Array, ""]
    condition: Float[Array, ""]
    blurred: Bool[Array, " t"] | None
    checks: Checks


@functools.partial(jax.jit, static_argnames=("intercept", "vector"))
def solve_dual(
    rows: Batch, ridge: ArrayLike, penalty: Penalty, intercept: bool, vector: bool
) -> Fit:
    """The ridge solution; with no ridge, the one of least norm in equilibrated columns."""
    given = unweighted(rows, intercept)
    (ridge,) = checks.scalars(given.A, ridge=ridge)
    found, (moments, mean, root, *_), d = _solve(given, ridge, penalty), given, rows.X.shape[1]
    coef, residual_ss, total_ss = found.coef, found.residual_ss, jnp.square(given.B).sum(0)
    if rows.weights is not None or penalty.factors is not None:
        fixed = lax.stop_gradient((coef, given, rows, ridge, penalty))
        changes = differentiate_as(_no_change, _from_zeros)(fixed, rows.weights, penalty.factors)
        coef, residual_ss, total_ss = map(jnp.add, (coef, residual_ss, total_ss), changes)
    model = Regression(
        coef=coef,
        intercept=mean[d:] - matmul(mean[:d], coef),
        centre=mean[:d],
        level=mean[d:],
        whitener=None,
        rank=found.gram_rank - int(intercept) - (root == 0).sum(dtype=jnp.int32),
        condition=jnp.nan_to_num(found.condition, nan=jnp.inf),
        count=moments.count,
        weight=moments.weight,
        residual_ss=residual_ss,
        total_ss=total_ss,
        ridge=ridge,
        has_intercept=intercept,
        fault=status.first(
            moments.fault,
            status.flag(moments.weight <= 0, Status.TOO_FEW_ROWS),
            status.of_options(penalties=[ridge]),
            found.checks,
        ),
    )
    return Fit(finished(model, penalty.factors, vector=vector), False, found.blurred)


_Fixed = tuple[Float[Array, "d t"], Unweighted, Batch, Float[Array, ""], Penalty]


def _no_change(fixed: _Fixed, *_: Array | None) -> tuple[Array, Array, Array]:
    zeros = jnp.zeros_like(fixed[0])
    return zeros, zeros[0], zeros[0]


def _from_zeros(
    _: object, fixed: _Fixed, weights: Array | None, factors: Array | None
) -> tuple[Array, Array, Array]:
    """How the slopes and sums of squares change as weights and factors rise from 0.

    The solution is written in their roots, which have no derivative there. But each adds a linear
    term to the objective, and that is the same problem with other targets, about other slopes.
    """
    coef, given, rows, ridge, penalty = fixed
    ridges = ridge + (jnp.zeros_like(coef[0]) if penalty.extra is None else penalty.extra)
    penalties = jnp.broadcast_to(ridges, coef.shape)
    pull, by_rows, in_total = jnp.zeros_like(coef), 0 * ridges, 0 * ridges
    if weights is not None:
        X, _, _, Y = rows.zero_unweighted_extremes()
        assert Y is not None
        centre, level = jnp.split(given.mean, [len(coef)])
        X, Y = X.astype(coef.dtype) - centre[None], Y.astype(coef.dtype) - level[None]
        # With no ridge a row is fitted exactly however light it is, so the slopes jump.
        at_zero = jnp.where(given.root == 0, jnp.where(ridge > 0, 1, jnp.nan), 0)
        rising = weights.astype(coef.dtype) * at_zero.astype(coef.dtype)
        residuals = Y - matmul(X, coef)
        pull = matmul(X.T, rising[:, None] * residuals)
        by_rows, in_total = matmul(rising, jnp.square(residuals)), matmul(rising, jnp.square(Y))
    targets = jnp.zeros_like(given.B)
    if factors is not None and penalty.factors is not None:
        pull -= jnp.where(penalty.factors == 0, factors, 0)[:, None] * penalties * coef
        scale, _, inverse = _free_columns(given, penalty.factors)
        targets = matmul(inverse.T, scale[:, None] * pull)
        pull, penalties = pull - matmul(given.A.T, targets), penalties * penalty.factors[:, None]
    start = safe_divide(pull, penalties)
    step = start + _solve(given._replace(B=targets - matmul(given.A, start)), ridge, penalty).coef
    return step, by_rows - 2 * (penalties * coef * step).sum(0), in_total


def _solve(given: Unweighted, ridge: Float[Array, ""], penalty: Penalty) -> _Solution:
    factors, extra = penalty
    problem, slopes = evenly_penalised(
        given, None if factors is None else jnp.where(ridge > 0, factors, 1)
    )
    scale = jnp.where(ridge > 0, 1, given.equilibrating())
    _, _, root, A, B, taken = problem = problem._replace(A=problem.A * scale[None])
    (n, d), eps = A.shape, epsilon(A)
    gram, size = problem.filled_gram()
    gram += ridge * jnp.eye(n, dtype=A.dtype)
    trial = inverse_cholesky(lax.stop_gradient(gram))
    condition = lax.stop_gradient(rank.noise_share(trial, diagonal(gram)).max())

    def damped(whitener: Array) -> tuple[Array, Array | None]:
        """Targets that have, under ``ridge``, the slopes that ``B`` has under each one's own."""
        return (B, None) if extra is None else damp(whitener.T, None, extra, B)

    def by_cholesky() -> tuple[Array, Array, Array | None]:
        whitener = inverse_cholesky(gram)
        targets, blurred = damped(whitener)
        dual = solve(whitener, targets)
        coef = matmul(A.T, dual)
        correction = solve(whitener, targets - matmul(A, coef) - ridge * dual)
        return coef + matmul(A.T, correction), jnp.int32(n), blurred

    def by_svd() -> tuple[Array, Array, Array | None]:
        padding = from_diagonal(safe_sqrt(ridge + jnp.where(root == 0, size, 0)))
        wide = jnp.concatenate([A, jnp.sqrt(size) * taken, padding], 1)
        inverse = jnp.linalg.pinv(finite_or_zero(wide), rtol=rank.resolution(scale) / 2)
        targets, blurred = damped(inverse)
        solution = matmul(inverse, targets)
        for _ in range(2):  # an explicit inverse leaves a residual of eps times its own size
            solution += matmul(inverse, targets - matmul(wide, solution))
        return solution[:d], jnp.round((wide * inverse.T).sum()).astype(jnp.int32), blurred

    doubtful = ~(condition < eps**-0.5)
    unresolved: Checks = []
    if options.current().refine:
        coef, gram_rank, blurred = lax.cond(worst_case(doubtful), by_svd, by_cholesky)
    else:
        coef, gram_rank, blurred = by_cholesky()
        unresolved = [status.flag(doubtful, Status.UNRESOLVED)]
    residuals, total_ss = B - matmul(A, coef), jnp.square(given.B).sum(0)
    # Whichever way it came, the solution must satisfy the normal equations.
    ridges = ridge if extra is None else ridge + extra[None]
    unmet = jnp.abs(matmul(A.T, residuals) - ridges * coef)
    cancelled = jnp.linalg.norm(matmul(jnp.abs(A), jnp.abs(coef)), axis=0)
    lengths = safe_sqrt(jnp.square(A).sum(0) + ridge)  # of the columns, with the penalty's rows
    slack = jnp.outer(lengths, eps ** (1 / 3) * jnp.sqrt(total_ss) + 4 * eps * cancelled)
    missed = ~(unmet <= slack)
    if extra is not None and blurred is not None:  # another fit, at its own ridge, may serve it
        blurred, missed = blurred | (missed.any(0) & (extra > 0)), missed & (extra == 0)[None]
    coef, residual_ss = slopes(coef * scale[:, None]), jnp.square(residuals).sum(0)
    faults: Checks = [unresolved, status.flag(missed, Status.ILL_CONDITIONED)]
    return _Solution(coef, residual_ss, gram_rank, condition, blurred, faults)


@compiled("intercept")
def singular_values(rows: Batch, intercept: bool) -> Array:
    """The singular values of the rows, once they are centred and weighted."""
    return jnp.linalg.svdvals(unweighted(rows, intercept).A)


@functools.partial(jax.jit, static_argnames=("d", "intercept"))
def singular_values_of_moments(moments: Moments, d: int, intercept: bool) -> Array:
    """:func:`singular_values` of the first ``d`` columns, to √eps of the largest."""
    scatter = (moments if intercept else about_origin(moments)).scatter[:d, :d]
    return safe_sqrt(jnp.linalg.eigvalsh(scatter)[::-1])
