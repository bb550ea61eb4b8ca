"""More rows than features: factor their covariance, and solve the normal equations.

The steps are those of `solvers/estimator.py`, with the slopes carried along: one pass and one
factorisation, a second pass if they are ill-conditioned, and a derivative in closed form.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from mvjax._src.core import faults, options
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Fault, Status
from mvjax._src.core.transforms import is_traced, with_tangent_of
from mvjax._src.io.staging import HostBatch
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import diagonal, from_diagonal, matmul, safe_divide
from mvjax._src.linalg.cholesky import whitener_change
from mvjax._src.linalg.structures import Full
from mvjax._src.models.regression import normal_equations
from mvjax._src.models.regression.normal_equations import Solution
from mvjax._src.models.regression.problem import (
    JointProducts,
    LeastSquares,
    NormalEquations,
    Penalty,
)
from mvjax._src.moments.algebra import about_origin
from mvjax._src.moments.doubled import is_doubled
from mvjax._src.moments.record import (
    Moments,
    check_form,
    diagonal_of,
    with_class_axis,
    with_tangents_of_sums,
)
from mvjax._src.moments.rows import summarise
from mvjax._src.moments.selection import pool
from mvjax._src.ops.class_sums import SumsAbout, targets_kept_apart
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers import refinement
from mvjax._src.solvers.centroids import centroids_of
from mvjax._src.solvers.factoring import factor_full, outweighs_underflow
from mvjax._src.solvers.regularisation import Regularisation, blend_of
from mvjax._src.solvers.sources import Rereadable, sums_about
from mvjax._src.solvers.two_passes import Steps, solve_in_two_passes

Ridges = tuple[Regularisation, Penalty]


class Solved(NamedTuple):
    """The slopes, and the factored covariance and the products that they came from.

    Attributes:
        structure: The penalised covariance. Its determinant is not kept up to date.
    """

    structure: Full
    fault: Fault
    null_space: Float[Array, "d d"]
    products: JointProducts
    solution: Solution


class Primal(NamedTuple):
    """The solver's answer, and whether one pass left so much noise that a second would help."""

    problem: NormalEquations
    factors: Solved
    ill_conditioned: Bool[Array, ""]


def solve_primal(
    task: LeastSquares,
    ridge: ArrayLike,
    penalty: Penalty,
    rows: Rereadable | None,
    moments: Moments | None,
) -> Primal:
    """The solution for ``rows``, for their joint ``moments``, or for both."""
    if moments is None and isinstance(rows, HostBatch):
        moments = _summarise(rows)
    if rows is None and moments is not None and is_doubled(moments):
        rows = with_class_axis(moments)
    shared = Regularisation(ridge=ridge)
    if is_traced((ridge, penalty, rows, moments)):  # an eager call compiles once for all ridges
        shared = shared.without_plain_zeros()
    steps = Steps(_first_attempt, _refine, _closed_form, always_rereads=task.refinements > 0)
    return solve_in_two_passes(steps, task, (shared, penalty), moments, rows)


@functools.partial(jax.jit, static_argnames="can_reread")
def _first_attempt(
    task: LeastSquares, ridges: Ridges, moments: Moments | None, rows: Batch, can_reread: bool
) -> tuple[Primal, Bool[Array, ""] | None]:
    """The answer from one pass; and whether it needs refinement, if that is allowed."""
    moments = _as_one_class(task, _summarise(rows) if moments is None else moments)
    problem, causes = _build_problem(task, ridges, diagonal_of(moments))
    products = JointProducts.of_moments(moments, task.n_targets)
    covariance = problem.blend.covariances(products.rows.scatter)
    structure, null_space, conditioning, checks = factor_full(covariance, problem.centroids)
    solution = normal_equations.solve(problem, products, structure.whiteners[0])
    improvable, unresolved = normal_equations.conditioning_of_slopes(
        conditioning, structure, solution
    )

    padded = outweighs_underflow(problem.blend.added) & outweighs_underflow(solution.total_ss)
    checks = [faults.unless(moments.fault, Status.UNDERFLOW, padded), causes, checks]
    may_refine = options.current().refine or task.refinements > 0
    if not may_refine:
        checks.append(faults.flag_class(unresolved, Status.UNRESOLVED))
    solved = Solved(structure, fault := faults.first(checks), null_space, products, solution)
    if not may_refine:
        return Primal(problem, solved, jnp.array(False)), None
    needed = faults.anywhere(improvable if can_reread else unresolved) & (fault[0] == 0)
    return Primal(problem, solved, needed), needed


def _summarise(rows: Batch | HostBatch) -> Moments:
    return summarise(rows, 1, pooled=True, n_targets=targets_kept_apart(rows))


def _as_one_class(task: LeastSquares, moments: Moments) -> Moments:
    moments = moments if moments.weight.ndim else with_class_axis(moments)
    check_form(moments, classes=True, full=True, regression=True)
    return pool(moments) if task.intercept else about_origin(pool(moments))


def _build_problem(
    task: LeastSquares, ridges: Ridges, moments: Moments
) -> tuple[NormalEquations, Checks]:
    """The problem for some diagonal moments, and the checks of its ridge."""
    (shared, (factors, extra)), weight = ridges, moments.weight
    d = moments.mean.shape[1] - task.n_targets
    blend, checks = blend_of(moments, shared)
    # A ridge on the slopes is added to the scatter, and not to the covariance.
    added = blend.added if factors is None else blend.added * factors[None]
    return NormalEquations(
        moments,
        centroids_of(weight, moments.mean[:, :d], moments.scatter[:, :d]),
        blend._replace(added=safe_divide(added, weight)),
        Penalty(factors, None if extra is None else safe_divide(extra, weight[0])),
    ), checks


def _refine(
    solved: Solved, problem: NormalEquations, rows: Rereadable | None, task: LeastSquares
) -> Solved:
    """Resolve all that ``rows`` hold or, without them, all that the first pass's products do."""
    if rows is None:
        return _resolve(solved, problem, *_start(solved, problem, rereads=False), None, task)
    for done in range(max(task.refinements, 1)):
        shifted, products = _start(solved, problem, rereads=True, refined=done > 0)
        about = _sums_wanted(problem, products, rows)
        second = refinement.second_pass(about, shifted, rows)
        solved = _resolve(solved, problem, shifted, products, second, task)
    return solved


def _sums_wanted(problem: NormalEquations, products: JointProducts, rows: Rereadable) -> SumsAbout:
    apart = targets_kept_apart(rows) if isinstance(rows, Batch | HostBatch) else 0
    centres = problem.moments.mean
    return SumsAbout(
        centres=centres, preconditioner=products.preconditioner, pooled=True, n_targets=apart
    )


@functools.partial(jax.jit, static_argnames=("rereads", "refined"))
def _start(
    first: Solved, problem: NormalEquations, *, rereads: bool, refined: bool = False
) -> tuple[refinement.ShiftedCholesky, JointProducts]:
    """The shifted factor and, if the rows are read again, the slopes to take residuals from."""
    _, centroids, blend, _ = problem
    negligible = normal_equations.negligible_penalty(problem)
    blend = blend._replace(added=blend.added - negligible)
    matrices = first.structure.matrices - from_diagonal(negligible)
    shifted = refinement.factor_with_shift(matrices, centroids, blend, first.products.rows, rereads)
    # Slopes along a direction that only rounding or such a penalty holds up are no start.
    noise = negligible + rank.rounding_noise(*centroids.class_columns(shifted.variances))
    usable = refined | rank.is_definite(first.structure.whiteners[0], 2 * noise[0])
    coef = jnp.where(usable, first.solution.coef, 0) if rereads else None
    return shifted, JointProducts(shifted.products, first.products.residuals._replace(coef=coef))


@jax.jit
def _resolve(
    first: Solved,
    problem: NormalEquations,
    shifted: refinement.ShiftedCholesky,
    products: JointProducts,
    second: refinement.SecondPass | None,
    task: LeastSquares,
) -> Solved:
    if second is not None:
        # The sums are about the mean that is stored, and the slopes would feel its rounding.
        shift = safe_divide(second.sums.first, second.sums.weight) if task.intercept else None
        products = products.from_sums(second.sums, shift)
    columns = shifted.columns
    directions, _ = refinement.find_directions(shifted, problem.centroids, products.rows, second)

    # Redundant columns share a slope by the least norm in their own units, or by the least penalty.
    ridged = (problem.blend.added > 0).any()
    units = jnp.stack([columns.own_units(), columns.common_units(problem.penalty.factors)])
    nulls, bases = refinement.split_at_null(directions, columns, units)
    null, basis, metric = (jnp.where(ridged, a[1], a[0]) for a in (nulls, bases, units))
    minimum_norm = normal_equations.minimum_norm_in(null, metric, ridged, columns, problem)

    triangle, last = refinement.whiten_on(basis[None], directions, problem.blend, products.rows)
    structure = first.structure.replace(
        whiteners=matmul(last, triangle), ranks=len(basis) - directions.nullity[None]
    )
    in_basis = matmul(last, products.rows.coordinates(triangle))[0]
    solution = normal_equations.solve(problem, products, in_basis)._replace(
        minimum_norm=minimum_norm
    )

    lost = ~jnp.isfinite(diagonal(structure.whiteners))
    if second is None:
        lost |= normal_equations.is_past_one_pass(structure)
        lost |= normal_equations.depends_on_null(directions, products, problem.moments.weight)
    elif second.summarised:
        solution, lost = normal_equations.within_one_pass(
            solution, structure, directions, second.summarised
        )
    checks = refinement.hidden_variation(rank.involved_columns(nulls[0], columns), columns, second)
    fault = faults.first(first.fault, checks, faults.flag_class(lost, Status.ILL_CONDITIONED))
    return Solved(structure, fault, nulls[0], products, solution)


@jax.jit
def _closed_form(
    found: Primal,
    task: LeastSquares,
    ridges: Ridges,
    moments: Moments | None,
    rows: Rereadable | None,
) -> Primal:
    """A function with the answer's derivative at ``found``, as `with_jvp` wants one."""
    at, solved, _ = found
    is_preconditioned = solved.products.preconditioner is not None
    from_rows = rows is not None and (moments is None or is_preconditioned)
    if rows is not None and from_rows:
        moments, products = _sums_for_jvp(found, task, rows)
    else:
        assert moments is not None
        moments = _as_one_class(task, moments)
        products = JointProducts.of_moments(moments, task.n_targets)
    problem, _ = _build_problem(task, ridges, diagonal_of(moments))
    whiteners = solved.structure.whiteners
    solved = solved._replace(
        solution=normal_equations.closed_form(solved.solution, whiteners[0], at, problem, products),
        structure=solved.structure.replace(
            matrices=problem.blend.covariances(products.rows.in_given_units()),
            whiteners=whitener_change(whiteners, problem.blend.projected(whiteners, products.rows)),
        ),
    )
    if from_rows or not is_preconditioned:  # second derivatives read the products, so they move too
        solved = solved._replace(products=products)
    return found._replace(problem=problem, factors=solved)


def _sums_for_jvp(
    found: Primal, task: LeastSquares, rows: Rereadable
) -> tuple[Moments, JointProducts]:
    """The diagonal moments and the products that were found, as functions of the rows."""
    products = found.factors.products
    sums = sums_about(_sums_wanted(found.problem, products, rows), rows)
    products = jax.tree.map(with_tangent_of, products, products.from_sums(sums, None))
    squares = jnp.hstack(
        [diagonal(products.rows.in_given_units()), normal_equations.squares_of_targets(products)]
    )
    first = sums.first if task.intercept else jnp.zeros_like(sums.first)
    return with_tangents_of_sums(
        found.problem.moments, sums._replace(first=first, second=squares)
    ), products
