"""Fewer rows than features: solve an n × n system, and express the slopes through the rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core import checks, faults, options, validators
from mvjax._src.core.branching import worst_case
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import epsilon, working_dtype
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Status
from mvjax._src.core.transforms import no_derivative_where, with_jvp
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import (
    diagonal,
    from_diagonal,
    matmul,
    row_gram,
    safe_divide,
    safe_sqrt,
)
from mvjax._src.linalg.cholesky import inverse_cholesky, solve
from mvjax._src.linalg.damping import damp
from mvjax._src.linalg.lapack import finite_or_zero
from mvjax._src.models.regression.model import Regression, finished
from mvjax._src.models.regression.problem import Penalty
from mvjax._src.models.regression.ridges import Fit
from mvjax._src.moments.algebra import about_origin
from mvjax._src.moments.record import Moments, totals_of
from mvjax._src.moments.rows import summarise
from mvjax._src.ops.runtime.batch import Batch


class Unweighted(NamedTuple):
    """Rows and targets, centred and scaled by √w, so that the problem is an unweighted one."""

    moments: Moments  # diagonal, of the two side by side
    mean: Float[Array, " d+t"]
    root: Float[Array, " n"]
    A: Float[Array, "n d"]
    B: Float[Array, "n t"]
    projected_out: Float[
        Array, "n m"
    ]  # times its transpose, the projector on what was taken out of both
    centred: Float[Array, "n d+t"]  # the rows and targets, before they were scaled

    def variances(self) -> Float[Array, " d"]:
        """Each column's mean square about ``mean``."""
        own = safe_divide(self.moments.scatter, self.moments.weight)
        return (own + jnp.square(self.moments.mean - self.mean))[: self.A.shape[1]]

    def equilibrating(self) -> Float[Array, " d"]:
        """What gives each column a variance of 1; or 0 if it is constant."""
        variance = self.variances()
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
        return row_gram(self.A) + size * (
            matmul(self.projected_out, self.projected_out.T) + empty
        ), size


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
    centred = data - mean[None] - mean_error[None]
    data = root[:, None] * centred
    ones = safe_divide(root, safe_sqrt(moments.weight)) * float(intercept)
    return Unweighted(moments, mean, root, data[:, :d], data[:, d:], ones[:, None], centred)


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

    projected_out = jnp.concatenate([given.projected_out, on_free], 1)
    return given._replace(
        A=rest(given.A * scale[None]), B=rest(given.B), projected_out=projected_out
    ), slopes


def _free_columns(given: Unweighted, factors: Float[Array, " d"]) -> tuple[Array, Array, Array]:
    """What equilibrates the unpenalised columns and clears the rest; the result; its inverse."""
    scale = jnp.where(factors == 0, given.equilibrating(), 0)
    free = given.A * scale[None]
    return scale, free, jnp.linalg.pinv(finite_or_zero(free), rtol=rank.resolution(free.T) / 2)


class _Factored(NamedTuple):
    """The evenly penalised problem, what scaled its columns, and its Gram matrix's whitener."""

    even: Unweighted
    scale: Float[Array, " d"]
    whitener: Float[Array, "n n"]


class _Solution(NamedTuple):
    coef: Float[Array, "d t"]
    residual_ss: Float[Array, " t"]
    gram_rank: Int[Array, ""]
    condition: Float[Array, ""]
    needs_refit: Bool[Array, " t"] | None
    checks: Checks
    factored: _Factored


@functools.partial(jax.jit, static_argnames=("intercept", "vector"))
def solve_dual(
    rows: Batch, ridge: ArrayLike, penalty: Penalty, intercept: bool, vector: bool
) -> Fit:
    """The ridge solution; with no ridge, the one of least norm in equilibrated columns."""
    given = unweighted(rows, intercept)
    (ridge,) = checks.scalars(given.A, ridge=ridge)
    (moments, mean, root, *_), d = given, rows.X.shape[1]
    found = _solve(*lax.stop_gradient((given, ridge, penalty)))
    differentiable = with_jvp(_as_found, functools.partial(_implicit, intercept=intercept))
    weights = rows.weights_or_ones(root.dtype)
    coef, residual_ss, total_ss = differentiable(
        found._replace(checks=[]), given, weights, ridge, penalty
    )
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
        fault=faults.first(
            moments.fault,
            faults.flag(moments.weight <= 0, Status.TOO_FEW_ROWS),
            validators.of_options(penalties=[ridge]),
            found.checks,
        ),
    )
    return Fit(finished(model, penalty.factors, vector=vector), False, found.needs_refit)


def _as_found(found: _Solution, given: Unweighted, *_: object) -> tuple[Array, Array, Array]:
    return found.coef, found.residual_ss, jnp.square(given.B).sum(0)


def _implicit(
    _: object,
    found: _Solution,
    given: Unweighted,
    weights: Float[Array, " n"],
    ridge: Float[Array, ""],
    penalty: Penalty,
    *,
    intercept: bool,
) -> tuple[Array, Array, Array]:
    """The slopes and sums of squares, from equations that are linear in weights and penalties.

    The value is found from their roots, which have no derivative at 0. With F the factors, or with
    no ridge the variances, the slopes β and the intercept b solve the optimality conditions

        Fβ = Xᵀα,    Σα = 0,    W(Xβ + b) + ridge·α + e = WY,    (X⁺)ᵀXᵀe = 0.

    The weighted residuals e are 0, unless rows depend on one another and there is no ridge.
    """
    (factors, extra), (even, scale, whitener) = penalty, found.factored
    n, d = given.A.shape
    X, Y = jnp.split(given.centred, [d], 1)
    ridges = ridge[None] if extra is None else ridge + extra
    # With no ridge, the least norm is in other units, and a row is fitted exactly however light it
    # is. So the slopes jump as either rises from 0.
    ridges = no_derivative_where(ridges == 0, ridges)[None]
    weights = no_derivative_where((weights == 0) & (ridge == 0), weights)[:, None]
    metric = jnp.where(ridge > 0, 1 if factors is None else factors, given.variances())[:, None]
    A, root, fixed_X, fixed_ridges, fixed_extra = lax.stop_gradient(
        (given.A, even.root[:, None], X, ridges, extra)
    )
    whitened, scale = matmul(whitener, even.A), scale[:, None]
    to_level = safe_divide(root, even.moments.weight) * float(intercept)
    per_root, to_free = safe_divide(1.0, root), None
    of_weightless = jnp.where(root == 0, safe_divide(1.0, fixed_ridges), 0)
    # Where a row has weight, its equation is divided by that, or its residual would cancel.
    on_fit = jnp.where(root > 0, lax.stop_gradient(weights), weights)
    on_dual = 1 / jnp.where(root > 0, safe_divide(weights, lax.stop_gradient(weights)), 1)
    if factors is not None:
        free_scale, _, inverse = _free_columns(given, jnp.where(ridge > 0, factors, 1))
        to_free = lax.stop_gradient(free_scale[:, None] * inverse)

    def parts(stacked: Array) -> list[Array]:
        """β, b, α and e; or one side of each of the four equations."""
        return jnp.split(stacked, [d, d + 1, d + 1 + n])

    def left_side(unknowns: Array) -> Array:
        coef, level, dual, unfitted = parts(unknowns)
        return jnp.concatenate(
            [
                metric * coef - matmul(X.T, dual),
                dual.sum(0, keepdims=True),
                on_fit * (matmul(X, coef) + level) + on_dual * (ridges * dual + unfitted),
                matmul(whitener.T, matmul(whitened, scale * matmul(X.T, unfitted))),
            ]
        )

    def eliminate(right_side: Array) -> Array:
        """Solve for α in the rows of no weight, then along the free columns, then in the rest."""
        pull, total, targets, unfitted = parts(right_side)
        weightless = targets * of_weightless
        pull += matmul(fixed_X.T, weightless)
        dual = to_level * (total - weightless.sum(0, keepdims=True))
        if to_free is not None:
            dual -= matmul(to_free.T, pull)
            pull += matmul(A.T, dual)
        start = scale * (scale * pull)
        targets = targets * per_root - unfitted - fixed_ridges * dual - matmul(A, start)
        rest = matmul(whitener, _damped(whitener, fixed_extra, project_out(targets))[0])
        step, rest = scale * matmul(whitened.T, rest), matmul(whitener.T, rest)
        targets -= matmul(A, step) + fixed_ridges * rest
        return jnp.concatenate(
            [
                start + step if to_free is None else start + step + matmul(to_free, targets),
                matmul(to_level.T, targets),
                weightless + root * (dual + rest),
                jnp.where(found.gram_rank < n, root * (unfitted + project_out(targets)), 0),
            ]
        )

    def project_out(a: Array) -> Array:
        return a - matmul(even.projected_out, matmul(even.projected_out.T, a))

    right_side = jnp.pad(on_fit * Y, ((d + 1, n), (0, 0)))
    coef = lax.custom_linear_solve(
        left_side,
        right_side,
        lambda _, b: eliminate(b),
        lambda _, b: jax.linear_transpose(eliminate, b)(b)[0],
    )[:d]
    if factors is not None:  # redundant columns that are unpenalised share by least norm
        is_free = (free_scale > 0)[:, None]
        shared = matmul(inverse, matmul(given.A, jnp.where(is_free, coef, 0)))
        coef = jnp.where(is_free, free_scale[:, None] * shared, coef)
    residuals = Y - matmul(X, coef)
    return coef, (weights * residuals * residuals).sum(0), (weights * Y * Y).sum(0)


def _damped(whitener: Array, extra: Array | None, B: Array) -> tuple[Array, Array | None]:
    """Targets that have, under the shared ridge, the slopes that ``B`` has under each one's own."""
    return (B, None) if extra is None else damp(whitener.T, None, extra, B)


def _solve(given: Unweighted, ridge: Float[Array, ""], penalty: Penalty) -> _Solution:
    factors, extra = penalty
    factors = None if factors is None else jnp.where(ridge > 0, factors, 1)
    problem, slopes = evenly_penalised(given, factors)
    scale = jnp.where(ridge > 0, 1, given.equilibrating())
    _, _, root, A, B, projected_out, _ = problem = problem._replace(A=problem.A * scale[None])
    (n, d), eps = A.shape, epsilon(A)
    gram, size = problem.filled_gram()
    gram += ridge * jnp.eye(n, dtype=A.dtype)
    trial = inverse_cholesky(gram)
    condition = rank.noise_share(trial, diagonal(gram)).max()

    def by_cholesky() -> tuple[Array, Array, Array, Array | None]:
        targets, needs_refit = _damped(trial, extra, B)
        dual = solve(trial, targets)
        coef = matmul(A.T, dual)
        correction = solve(trial, targets - matmul(A, coef) - ridge * dual)
        return coef + matmul(A.T, correction), trial, jnp.int32(n), needs_refit

    def by_svd() -> tuple[Array, Array, Array, Array | None]:
        padding = from_diagonal(safe_sqrt(ridge + jnp.where(root == 0, size, 0)))
        wide = jnp.concatenate([A, jnp.sqrt(size) * projected_out, padding], 1)
        left, values, right = jnp.linalg.svd(finite_or_zero(wide), full_matrices=False)
        kept = values > rank.resolution(scale) / 2 * values[0]
        whitener = safe_divide(left.T, jnp.where(kept, values, 0))
        inverse = matmul(right.T, whitener)
        targets, needs_refit = _damped(whitener, extra, B)
        solution = matmul(inverse, targets)
        for _ in range(2):  # an explicit inverse leaves a residual of eps times its own size
            solution += matmul(inverse, targets - matmul(wide, solution))
        return solution[:d], whitener, kept.sum(dtype=jnp.int32), needs_refit

    ill_conditioned = ~(condition < eps**-0.5)
    unresolved: Checks = []
    if options.current().refine:
        coef, whitener, gram_rank, needs_refit = lax.cond(
            worst_case(ill_conditioned), by_svd, by_cholesky
        )
    else:
        coef, whitener, gram_rank, needs_refit = by_cholesky()
        unresolved = [faults.flag(ill_conditioned, Status.UNRESOLVED)]
    residuals, total_ss = B - matmul(A, coef), jnp.square(given.B).sum(0)
    # Whichever way it came, the solution must satisfy the normal equations.
    ridges = ridge if extra is None else ridge + extra[None]
    unmet = jnp.abs(matmul(A.T, residuals) - ridges * coef)
    cancelled = jnp.linalg.norm(matmul(jnp.abs(A), jnp.abs(coef)), axis=0)
    lengths = safe_sqrt(jnp.square(A).sum(0) + ridge)  # of the columns, with the penalty's rows
    slack = jnp.outer(lengths, eps ** (1 / 3) * jnp.sqrt(total_ss) + 4 * eps * cancelled)
    missed = ~(unmet <= slack)
    if extra is not None and needs_refit is not None:  # another fit, at its own ridge, may serve it
        needs_refit, missed = (
            needs_refit | (missed.any(0) & (extra > 0)),
            missed & (extra == 0)[None],
        )
    coef, residual_ss = slopes(coef * scale[:, None]), jnp.square(residuals).sum(0)
    causes: Checks = [unresolved, faults.flag(missed, Status.ILL_CONDITIONED)]
    if factors is not None:
        scale *= safe_divide(1.0, safe_sqrt(factors))
    factored = _Factored(problem, scale, whitener)
    return _Solution(coef, residual_ss, gram_rank, condition, needs_refit, causes, factored)


@compiled("intercept")
def singular_values(rows: Batch, intercept: bool) -> Array:
    """The singular values of the rows, once they are centred and weighted."""
    return jnp.linalg.svdvals(unweighted(rows, intercept).A)


@functools.partial(jax.jit, static_argnames=("d", "intercept"))
def singular_values_of_moments(moments: Moments, d: int, intercept: bool) -> Array:
    """:func:`singular_values` of the first ``d`` columns, to √eps of the largest."""
    scatter = (moments if intercept else about_origin(moments)).scatter[:d, :d]
    return safe_sqrt(jnp.linalg.eigvalsh(scatter)[::-1])
