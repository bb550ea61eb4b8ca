"""Ridge regression for many penalties at once, with exact leave-one-out error."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PyTree, Real

from mvjax._src.core import checks, faults, options, validators
from mvjax._src.core.branching import refine_if, worst_case
from mvjax._src.core.checks import Rows, Weights
from mvjax._src.core.compiled import staged
from mvjax._src.core.dtypes import epsilon, working_dtype
from mvjax._src.core.records import Record, Struct, is_concrete, static
from mvjax._src.core.status import Fault, Status
from mvjax._src.core.transforms import no_derivative_where, with_jvp
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import diagonal, einsum, from_diagonal, matmul, safe_divide
from mvjax._src.linalg.cholesky import inverse_cholesky
from mvjax._src.linalg.lapack import finite_or_zero
from mvjax._src.models.regression.dual import Unweighted, evenly_penalised, unweighted
from mvjax._src.models.regression.fitting import solve, solves_dual
from mvjax._src.models.regression.left_out_by_qr import errors_by_qr
from mvjax._src.models.regression.model import Targets, checked_batch
from mvjax._src.models.regression.problem import LeastSquares
from mvjax._src.models.regression.ridges import checked_factors
from mvjax._src.moments.algebra import about_origin
from mvjax._src.moments.record import Moments
from mvjax._src.moments.rows import summarise
from mvjax._src.ops.class_sums import targets_kept_apart
from mvjax._src.ops.ridge_errors import RidgeFits, ridge_errors
from mvjax._src.ops.ridge_errors.xla import squared_residuals
from mvjax._src.ops.runtime.batch import Batch

_TRACED_QR_ENTRIES = 2**20  # under jit, a branch's memory is set aside even if it is not taken


class RidgePath(Record):
    """A solution for each ridge.

    Attributes:
        loo_error: The weighted mean squared error of predicting each row from the others. A weight
            counts copies, so one copy is left out, or the whole row if its weight is under 1.
    """

    ridges: Float[Array, " r"]
    coef: Float[Array, "r d *t"]
    intercept: Float[Array, "r *t"]
    loo_error: Float[Array, "r *t"]


@staged("intercept")
def ridge_path(
    X: Rows,
    y: Targets,
    ridges: Real[ArrayLike, " r"],
    *,
    weights: Weights = None,
    penalty_factor: ArrayLike | None = None,
    intercept: bool = True,
) -> RidgePath:
    """Fit every one of the positive ``ridges``, from one factorisation and two passes.

    Ridges too small for that, beside nearly dependent columns or rows that are fitted almost
    exactly, take more of each.

    Args:
        X, y, weights, penalty_factor, intercept: As in :func:`fit`.
        ridges: A vector of positive penalties.

    Returns:
        The coefficients and the leave-one-out error of each.

    >>> path = mv.regression.ridge_path(X[:, :3], X[:, 3], [0.1, 10.0, 1000.0])
    >>> int(path.loo_error.argmin())
    0
    """
    rows = checked_batch(X, y, weights)
    if np.ndim(ridges) != 1 or np.size(ridges) == 0:
        raise ValueError(f"ridges must be a vector of one or more; got shape {np.shape(ridges)}.")
    (n, d), dtype = rows.X.shape, working_dtype(rows.X, rows.targets)
    shape = np.size(ridges), d, np.size(y) // n
    checks.size_limit("The coefficients", shape, dtype, "Use fewer ridges, or RidgeCV")
    factors = checked_factors(penalty_factor, d, dtype)
    problem = _Problem(rows=rows, ridges=jnp.asarray(ridges), factors=factors, intercept=intercept)
    return _finish(_solutions(problem), problem, np.ndim(y) == 1)


def path_errors(
    rows: Batch,
    ridges: ArrayLike,
    intercept: bool,
    *,
    moments: Moments | None = None,
    held_out: Batch | None = None,
) -> RidgePath:
    """A path with its errors alone: on the ``held_out`` rows, or leaving out each of ``rows``.

    Its coefficients are of no features. ``moments`` are those of ``rows``, if they are known.
    """
    problem = _Problem(
        rows=rows,
        ridges=jnp.asarray(ridges),
        moments=moments,
        held_out=held_out,
        intercept=intercept,
        keeps_slopes=False,
    )
    return _finish(_solutions(problem), problem, False)


class _Problem(Struct):
    rows: Batch
    ridges: Float[Array, " r"]
    factors: Float[Array, " d"] | None = None
    moments: Moments | None = None
    held_out: Batch | None = None
    intercept: bool = static()
    keeps_slopes: bool = static(default=True)

    @property
    def float_ridges(self) -> Float[Array, " r"]:
        return self.ridges.astype(working_dtype(self.rows.X, self.rows.targets))

    def evaluate(self, fits: RidgeFits, left_out: Array | None = None) -> tuple[Array, Array]:
        """The slopes that are kept, and the mean squared errors, unless ``left_out`` has them."""
        slopes = fits.slopes()[:, : None if self.keeps_slopes else 0]
        if self.held_out is not None:
            errors = ridge_errors(fits.replace(weight=None), self.held_out)
            return slopes, errors / self.held_out.total_weight(1, errors.dtype)
        if left_out is not None:
            return slopes, left_out
        assert fits.weight is not None
        return slopes, ridge_errors(fits, self.rows) / fits.weight


class _Solutions(NamedTuple):
    moments: Moments
    coef: Float[Array, "r d t"]
    errors: Float[Array, "r t"]
    fault: Fault


def _solutions(problem: _Problem) -> _Solutions:
    solutions, ill_conditioned = _solve(problem)
    if not options.current().refine:
        return solutions
    if is_concrete(ill_conditioned) and not jax.device_get(ill_conditioned):
        return solutions
    solutions, (n, d) = (
        refine_if(ill_conditioned, _solve_again, solutions, problem),
        problem.rows.X.shape,
    )
    if problem.held_out is not None or solves_dual(problem.rows):
        return solutions
    if is_concrete(ill_conditioned) or n <= 4 * d or n * d <= _TRACED_QR_ENTRIES:
        return refine_if(_is_lost(solutions), _leave_out_by_qr, solutions, problem)
    return solutions


@jax.jit
def _is_lost(solutions: _Solutions) -> Bool[Array, ""]:
    return jnp.isnan(solutions.errors).any() & (solutions.fault[0] == 0)


@jax.jit
def _solve(problem: _Problem) -> tuple[_Solutions, Bool[Array, ""]]:
    """All solutions from one eigendecomposition, and whether any ridge is too small for it."""
    ridges = problem.float_ridges
    moments, coef, errors = (_dual if solves_dual(problem.rows) else _primal)(problem)
    fault = faults.first(
        moments.fault,
        faults.flag(moments.count < (2 if problem.held_out is None else 1), Status.TOO_FEW_ROWS),
        faults.flag(~((ridges > 0) & (ridges < jnp.inf)), Status.BAD_PENALTY),
        validators.of_options(penalties=[] if problem.factors is None else [problem.factors]),
    )
    solutions = _Solutions(moments, coef, errors, fault)
    return solutions, _is_lost(solutions)


@jax.jit
def _solve_again(first: _Solutions, problem: _Problem) -> _Solutions:
    """Each solution as :func:`fit` would find it, with no digit lost to squaring the rows."""
    if solves_dual(problem.rows):
        coef, errors = _dual_by_svd(problem)
        return first._replace(coef=coef, errors=errors)

    def one(ridge: Array) -> tuple[Array, Array, Fault]:
        task = LeastSquares(first.errors.shape[1], problem.intercept)
        model = solve(task, first.moments, problem.rows, ridge, problem.factors).model
        assert model.whitener is not None
        # Past a condition number of 100, the fit read its rows again, which takes the root.
        condition = jnp.maximum(jnp.minimum(model.condition, 100), jnp.sqrt(model.condition))
        fits = RidgeFits(
            basis=model.whitener,
            gains=jnp.ones_like(model.centre)[None],
            coef=model.coef,
            centre=model.centre,
            level=model.level,
            weight=model.weight,
            least=_least_kept(rank.resolution(model.centre) * condition)[None],
            has_intercept=problem.intercept,
            in_basis=False,
        )
        coef, errors = problem.evaluate(fits)
        return coef[0], errors[0], model.fault

    coef, errors, each_fault = lax.map(jax.checkpoint(one), problem.float_ridges)
    return _Solutions(
        first.moments,
        coef,
        errors,
        faults.first(first.fault, each_fault[each_fault[:, 0].argmax()]),
    )


def _least_kept(noise: Array) -> Array:
    """The least 1 − leverage that keeps its digits, if ``noise`` bounds the leverages' noise."""
    return jnp.minimum(noise / (8 * rank.tolerable_share(noise)), 0.5)


@jax.jit
def _leave_out_by_qr(solutions: _Solutions, problem: _Problem) -> _Solutions:
    """The errors that were lost to a leverage near 1."""
    given = unweighted(problem.rows, problem.intercept)
    factors = jnp.ones_like(given.A[0]) if problem.factors is None else problem.factors

    def one(each: tuple[Array, Array]) -> Array:
        ridge, errors = each
        lost = worst_case(jnp.isnan(errors).any())
        return lax.cond(lost, lambda: errors_by_qr(given, ridge * factors), lambda: errors)

    errors = lax.map(jax.checkpoint(one), (problem.float_ridges, solutions.errors))
    return solutions._replace(errors=errors)


@functools.partial(jax.jit, static_argnames="vector")
def _finish(solutions: _Solutions, problem: _Problem, vector: bool) -> RidgePath:
    (_, d, t), mean = solutions.coef.shape, solutions.moments.mean * float(problem.intercept)
    cause = Status.ILL_CONDITIONED if options.current().refine else Status.UNRESOLVED
    lost = faults.flag(jnp.isnan(solutions.errors), cause)
    least = 100 * float(jnp.finfo(mean.dtype).tiny)
    underflows = (solutions.errors < least) & (solutions.coef != 0).any(1)
    fault = faults.first(solutions.fault, lost, faults.flag(underflows, Status.SMALL_RESIDUALS))
    if solves_dual(problem.rows):
        solutions = _without_derivative_at_zeros(solutions, problem)
    intercept = mean[None, -t:] - einsum("d,rdt->rt", mean[:d], solutions.coef)
    coef, intercept, errors = (
        faults.nan_if_faulty(fault, a[..., 0] if vector else a)
        for a in (solutions.coef, intercept, solutions.errors)
    )
    return RidgePath(
        ridges=problem.float_ridges, coef=coef, intercept=intercept, loo_error=errors, fault=fault
    )


def _without_derivative_at_zeros(solutions: _Solutions, problem: _Problem) -> _Solutions:
    """NaN for the derivative in a weight or a factor of 0: the dual is written in their roots."""
    coef, errors = solutions.coef, solutions.errors
    for values in problem.rows.weights, problem.factors:
        if values is not None:
            zeros = jnp.where(values == 0, no_derivative_where(values == 0, values), 0)
            one = 1 + zeros.sum().astype(coef.dtype)  # as a factor, it reaches mixed derivatives
            coef, errors = one * coef, one * errors
    return solutions._replace(coef=coef, errors=errors)


def _primal(problem: _Problem) -> tuple[Moments, Array, Array]:
    d, rows = problem.rows.X.shape[1], problem.rows
    moments = problem.moments or summarise(rows, n_targets=targets_kept_apart(rows))
    about = moments if problem.intercept else about_origin(moments)
    second = safe_divide(about.scatter[:d], about.weight)

    def evaluate(
        basis: Array, gains: Array, noise: Array, _: Array, given: PyTree
    ) -> tuple[Array, Array]:
        cross, mean, weight, problem = given
        fits = RidgeFits(
            basis=basis,
            gains=gains,
            coef=matmul(basis, cross),
            centre=mean[:d],
            level=mean[d:],
            weight=weight,
            least=_least_kept(noise),
            has_intercept=problem.intercept,
        )
        return problem.evaluate(fits)

    given = second[:, d:], about.mean, moments.weight, problem
    penalties = safe_divide(problem.float_ridges, moments.weight)
    coef, errors = _along(evaluate, second[:, :d], penalties, problem.factors, given)
    return moments, coef, errors


def _dual(problem: _Problem) -> tuple[Moments, Array, Array]:
    even, slopes = evenly_penalised(unweighted(problem.rows, problem.intercept), problem.factors)
    gram, size = even.filled_gram()

    def evaluate(
        basis: Array, gains: Array, _: Array, ridges: Array, given: PyTree
    ) -> tuple[Array, Array]:
        # With G the inverse, residuals are ridge·GB, and 1 − leverage is ridge·diag G: no
        # difference is taken, though the fit all but interpolates.
        even, size, problem = given
        filled = jnp.outer(1 / (size + ridges), jnp.square(even.projected_out).sum(1))
        kept = ridges[:, None] * (matmul(gains, jnp.square(basis)) - filled)
        coef = matmul(basis, even.B)
        errors = _left_out(even, basis, ridges[:, None] * gains, coef, kept)
        return problem.evaluate(_dual_fits(even, matmul(basis, even.A), gains, coef), errors)

    coef, errors = _along(evaluate, gram, problem.float_ridges, None, (even, size, problem))
    return even.moments, jax.vmap(slopes)(coef), errors


def _dual_by_svd(problem: _Problem) -> tuple[Array, Array]:
    """The coefficients and errors of :func:`_dual`, from the singular values of the rows."""
    even, slopes = evenly_penalised(unweighted(problem.rows, problem.intercept), problem.factors)
    left, values, right = jnp.linalg.svd(finite_or_zero(even.A), full_matrices=False)
    values = jnp.where(values > rank.resolution(even.A) / 2 * values[0], values, 0)
    ridges = problem.float_ridges[:, None]
    gains = 1 / (values[None] ** 2 + ridges)
    fits = _dual_fits(even, right, values[None] * gains, matmul(left.T, even.B))
    # What was taken out of the rows is no part of their residuals.
    left -= matmul(even.projected_out, matmul(even.projected_out.T, left))
    kept = matmul(ridges * gains, jnp.square(left).T)
    errors = _left_out(even, left.T, ridges * gains, matmul(left.T, even.B), kept)
    coef, errors = problem.evaluate(fits, errors)
    return jax.vmap(slopes)(coef), errors


def _dual_fits(even: Unweighted, basis: Array, gains: Array, coef: Array) -> RidgeFits:
    centre, level = jnp.split(even.mean, [basis.shape[1]])
    return RidgeFits(basis=basis, gains=gains, coef=coef, centre=centre, level=level)


def _left_out(
    even: Unweighted, basis: Array, gains: Array, coef: Array, kept: Float[Array, "r n"]
) -> Float[Array, "r t"]:
    """The mean errors, given the residuals basisᵀ diag(gains) coef, and each 1 − leverage."""
    copies = jnp.where(even.root > 1, even.root**2, 1)[None]
    growth = safe_divide(jnp.broadcast_to(copies, kept.shape), copies - 1 + kept)
    growth = jnp.where(even.root[None] > 0, growth, 0)
    return squared_residuals(basis, gains, growth, coef) / even.moments.weight


def _along(
    evaluate: Callable[..., PyTree],
    matrix: Array,
    penalties: Array,
    factors: Array | None,
    problem: PyTree,
) -> PyTree:
    """``evaluate(basis, gains, noise, ...)``, with ``noise`` as a share of each inverse.

    The inverse of each penalised matrix is basisᵀ diag(gains) basis.
    """

    def whitener(matrix: Array, added: Array) -> Array:
        result = inverse_cholesky(matrix + from_diagonal(added))
        return jnp.where(jnp.isfinite(result).all(), result, 0)

    def together(matrix: Array, penalties: Array, factors: Array, problem: PyTree) -> PyTree:
        # Whitening at a middle penalty first keeps the eigenvalues accurate whatever the units.
        middle = jnp.sqrt(penalties.min()) * jnp.sqrt(penalties.max())
        at_middle = whitener(matrix, middle * factors)
        values, axes = jnp.linalg.eigh(matmul(at_middle * factors[None], at_middle.T))
        basis = matmul(axes.T, at_middle)
        gains = 1 / (1 + (penalties - middle)[:, None] * values[None])
        variance = diagonal(matrix) + middle * factors
        noise = gains * rank.noise_share(basis, rank.rounding_noise(variance, 0 * variance))[None]
        # The eigenvalues are good to eps of the largest, which tells most far from the middle.
        noise += gains * (epsilon(values) * (1 + jnp.abs(penalties - middle) * values[-1]))[:, None]
        usable = ((gains > 0) & (at_middle[0, 0] > 0) & (noise < rank.tolerable_share(noise))).all(
            1, keepdims=True
        )
        coef, errors = evaluate(
            basis, jnp.where(usable, gains, 0), noise.max(1), penalties, problem
        )
        return coef, jnp.where(usable, errors, jnp.nan)

    def one_by_one(
        _: PyTree, matrix: Array, penalties: Array, factors: Array, problem: PyTree
    ) -> PyTree:
        # Eigenvectors have no derivative where eigenvalues tie, but each solution does.
        def one(penalty: Array) -> PyTree:
            basis, gains = whitener(matrix, penalty * factors), jnp.ones_like(matrix[:1])
            result = evaluate(basis, gains, 0 * gains[:, 0], penalty[None], problem)
            return jax.tree.map(lambda a: a[0], result)

        return lax.map(jax.checkpoint(one), penalties)

    factors = jnp.ones_like(matrix[0]) if factors is None else factors
    return with_jvp(together, one_by_one)(matrix, penalties, factors, problem)
