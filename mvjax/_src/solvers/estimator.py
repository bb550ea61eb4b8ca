"""The one estimator: from rows or moments to means, factored covariances and a fault.

It first finds the answer, as a constant: one pass, one Cholesky factorisation, and more of each
only if the data is ill-conditioned. It then gives that answer its derivative by one closed form,
which has no branch or loop on a value and is the same however the answer was found.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from mvjax._src.core import faults
from mvjax._src.core import options as settings
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Status
from mvjax._src.core.transforms import is_traced, with_tangent_of
from mvjax._src.io.staging import HostBatch
from mvjax._src.linalg.arithmetic import diagonal, matmul
from mvjax._src.linalg.cholesky import whitener_change
from mvjax._src.linalg.structures import Diagonal, Full
from mvjax._src.moments.algebra import about_origin
from mvjax._src.moments.doubled import is_doubled
from mvjax._src.moments.record import Moments, check_form, diagonal_of, with_tangents_of_sums
from mvjax._src.moments.rows import summarise
from mvjax._src.moments.selection import pool
from mvjax._src.ops.class_sums import SumsAbout
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers import wide
from mvjax._src.solvers.absent_classes import undefined_in_absent_classes
from mvjax._src.solvers.centroids import centroids_of
from mvjax._src.solvers.factoring import factor_diagonal, factor_full, outweighs_underflow
from mvjax._src.solvers.intensity import Scatters, with_intensity
from mvjax._src.solvers.problem import Estimate, Factors, Problem, Task
from mvjax._src.solvers.products import Products
from mvjax._src.solvers.refinement import factor_by_refinement
from mvjax._src.solvers.regularisation import Blend, Regularisation, blend_of
from mvjax._src.solvers.sources import Rereadable, sums_about
from mvjax._src.solvers.two_passes import Steps, solve_in_two_passes

Options = Regularisation | Blend
"""How to make covariances of the scatters: as a user's options say, or by a blend that is known."""


def estimate(
    task: Task, options: Options, rows: Rereadable | None, scatters: Scatters | None = None
) -> Estimate:
    """Estimate from ``rows``, from their ``scatters`` by class, or from both."""
    if isinstance(options, Regularisation):
        rows, scatters = undefined_in_absent_classes(task, rows, scatters)
        options, scatters = _prepare(task, options, rows, scatters)
    if isinstance(scatters, wide.WideScatter):
        assert isinstance(options, Regularisation)
        return wide.estimate_in_span(scatters, options, task.pooled)
    if rows is None and scatters is not None and is_doubled(scatters) and not task.diagonal:
        rows = scatters
    steps = Steps(_first_attempt, factor_by_refinement, _closed_form)
    return solve_in_two_passes(steps, task, options, scatters, rows)


def _prepare(
    task: Task, options: Regularisation, rows: Rereadable | None, scatters: Scatters | None
) -> tuple[Regularisation, Scatters | None]:
    """Options that are all numbers; and the scatters, if they must precede the first attempt."""
    named = isinstance(options.shrinkage, str)
    if scatters is None:
        assert isinstance(rows, Batch | HostBatch)
        if named or isinstance(rows, HostBatch) or _takes_low_rank(task, options, rows):
            scatters = scatters_for(task, options, rows)
    if named and scatters is not None:
        options = resolve_shrinkage(task, options, rows, scatters)
    if is_traced((options, rows, scatters)):  # an eager call compiles once for all values
        options = options.without_plain_zeros()
    return options, scatters


def scatters_for(task: Task, options: Regularisation, rows: Batch | HostBatch) -> Scatters:
    """The moments that ``task`` needs or, for regularised wide rows, their low-rank form."""
    if _takes_low_rank(task, options, rows):
        return wide.wide_scatter(Batch._make(rows), task.n_classes, task.pooled)
    return _summarise(task, rows)


def _summarise(task: Task, rows: Batch | HostBatch) -> Moments:
    return summarise(rows, task.n_classes, diagonal=task.diagonal, pooled=task.pooled)


def resolve_shrinkage(
    task: Task, options: Regularisation, rows: Rereadable | None, scatters: Scatters
) -> Regularisation:
    """``options``, with a named shrinkage replaced by its intensity for ``scatters``."""
    shrunk = _in_form(task, scatters) if isinstance(scatters, Moments) else scatters
    return with_intensity(options, shrunk, rows if isinstance(rows, Batch | HostBatch) else None)


def _takes_low_rank(task: Task, options: Regularisation, rows: Batch | HostBatch) -> bool:
    if task.diagonal or not wide.is_wide(rows):
        return False
    # A floor that is traced may turn out to be zero, and only the full form can then be singular.
    fits = rows.X.shape[1] ** 2 <= settings.current().max_entries
    return options.suits_low_rank and not (task.may_be_singular and options.may_be_zero and fits)


@functools.partial(jax.jit, static_argnames="can_reread")
def _first_attempt(
    task: Task, options: Options, moments: Moments | None, rows: Batch | None, can_reread: bool
) -> tuple[Estimate, Bool[Array, ""] | None]:
    """The answer from one pass and one factorisation; and whether to refine it, if allowed."""
    if moments is None:
        assert rows is not None
        moments = _summarise(task, rows)
    moments = _in_form(task, moments)
    problem, causes = _build_problem(task, options, diagonal_of(moments))
    padded = outweighs_underflow(problem.blend.added)
    inherited = faults.unless(moments.fault, Status.UNDERFLOW, padded)
    if task.diagonal:
        variances, checks = _diagonal(task, problem)
        factors = Factors(variances, faults.first(inherited, causes, checks))
        return Estimate(problem, factors, jnp.array(False)), None

    matrices, refine = problem.blend.covariances(moments.scatter), settings.current().refine
    structure, null_space, (improvable, unresolved), checks = factor_full(
        matrices, problem.centroids
    )
    unrefined = [] if refine else [faults.flag_class(unresolved, Status.UNRESOLVED)]
    fault = faults.first(inherited, causes, checks, unrefined)
    # Refinement also shows whether a singular class is the effect of a singular pooled covariance.
    mendable = (fault[0] == 0) | (fault[0] == Status.SINGULAR_CLASS.value)
    ill_conditioned = faults.anywhere(improvable) & (
        mendable | (fault[0] == Status.UNRESOLVED.value)
    )
    factors = Factors(structure, fault, null_space, Products(moments.scatter))
    found = Estimate(problem, factors, ill_conditioned)
    if not refine:
        return found, None
    return found, ill_conditioned if can_reread else faults.anywhere(unresolved) & mendable


@jax.jit
def _closed_form(
    found: Estimate, task: Task, options: Options, moments: Moments | None, rows: Rereadable | None
) -> Estimate:
    """A function with the answer's derivative at ``found``, as `with_jvp` wants one.

    With A = W dΣ Wᵀ, a log-determinant changes by tr A, and a whitener by −Φ(A)W. After a second
    pass, A is summed from rows that are whitened first, so they are never squared as given.
    """
    structure, _, null, products = factors = found.factors
    is_preconditioned = products is not None and products.basis is not None
    from_rows = rows is not None and (moments is None or is_preconditioned)
    if rows is not None and from_rows:
        moments, products = _sums_for_jvp(found, task, rows)
    else:
        assert moments is not None
        moments = _in_form(task, moments)
        products = None if task.diagonal else Products(moments.scatter)
    problem, _ = _build_problem(task, options, diagonal_of(moments))
    if products is None:
        factors = factors._replace(structure=_diagonal(task, problem)[0])
        return found._replace(problem=problem, factors=factors)

    assert isinstance(structure, Full)
    whiteners, matrices = structure.whiteners, problem.blend.covariances(products.in_given_units())
    may_be_redundant = settings.current().refine and not task.orthogonal
    if may_be_redundant:
        whiteners, log_dets, null = _with_null_space_jvp(found, problem, products)
    else:
        change = problem.blend.projected(whiteners, products)
        whiteners, log_dets = whitener_change(whiteners, change), diagonal(change).sum(1)
    structure = structure.replace(matrices=matrices, whiteners=whiteners, log_dets=log_dets)
    factors = factors._replace(structure=structure, null_space=null)
    if from_rows or not is_preconditioned:  # second derivatives read the products, so they move too
        factors = factors._replace(products=products)
    return found._replace(problem=problem, factors=factors)


def _with_null_space_jvp(
    found: Estimate, problem: Problem, products: Products
) -> tuple[Array, Array, Array]:
    """Functions with the derivatives of the whiteners, log-determinants and null directions.

    With M the pooled variances, W M Nᵀ = 0 and N M Nᵀ = I. As the null directions turn, by
    dN = −N dΣ Σ⁺, and as M changes, the whiteners must move along them to keep it so.
    """
    (structure, _, null, *_), centroids = found.factors, found.problem.centroids
    assert isinstance(structure, Full)
    assert null is not None
    whiteners = structure.whiteners
    metric = problem.centroids.pool(problem.blend.variances(problem.moments.scatter))[:, None]
    sizes = jnp.abs(lax.stop_gradient(whiteners[0]))
    null = jnp.where(sizes.sum(0, keepdims=True) != 0, null, 0)  # a constant column stays out
    change = problem.blend.projected(whiteners + null[None], products)
    pulled = centroids.pool(matmul(whiteners.mT, change))
    stretched = metric * null.T
    turn = matmul(centroids.pool(structure.variances)[:, None] * pulled - stretched, null)
    is_kept = sizes.sum(1) != 0
    return (
        whitener_change(whiteners, change) + matmul(whiteners, turn[None]),
        jnp.where(is_kept[None], diagonal(change), 0).sum(1),
        -jnp.where(is_kept[:, None], 0, pulled.T) - matmul(matmul(null, stretched), null) / 2,
    )


def _sums_for_jvp(found: Estimate, task: Task, rows: Rereadable) -> tuple[Moments, Products | None]:
    """The diagonal moments and the products that were found, as functions of the rows."""
    moments, products = found.problem.moments, found.factors.products
    preconditioner = None if products is None else products.preconditioner
    about = SumsAbout(
        centres=moments.mean,
        preconditioner=preconditioner,
        diagonal=task.diagonal,
        pooled=task.pooled,
    )
    sums = sums_about(about, rows)
    squares = sums.second
    if products is not None:
        products = products._replace(scatter=with_tangent_of(products.scatter, sums.second))
        squares = diagonal(products.in_given_units())
    first = sums.first if task.centred else jnp.zeros_like(sums.first)
    return with_tangents_of_sums(moments, sums._replace(first=first, second=squares)), products


def _in_form(task: Task, moments: Moments) -> Moments:
    """Class moments, with no more in them than ``task`` uses."""
    check_form(moments, classes=True, full=not task.diagonal)
    if moments.pooled and not task.pooled:
        raise ValueError("This kind needs each class's scatter: use pooled=False.")
    moments = diagonal_of(moments) if task.diagonal else moments
    moments = pool(moments) if task.pooled else moments
    return moments if task.centred else about_origin(moments)


def _build_problem(task: Task, options: Options, moments: Moments) -> tuple[Problem, Checks]:
    """The problem for some diagonal class moments, and the checks of its options."""
    centroids = centroids_of(moments.weight, moments.mean, moments.scatter)
    if task.given:  # no rows were rounded to make these variances
        centroids = centroids._replace(sizes=jnp.zeros_like(centroids.sizes))
    if isinstance(options, Blend):
        return Problem(moments, centroids, options), []
    blend, checks = blend_of(moments, options)
    return Problem(moments, centroids, blend), checks


def _diagonal(task: Task, problem: Problem) -> tuple[Diagonal, Checks]:
    if task.covariance == "identity":
        ones = jnp.ones_like(problem.centroids.means[:1])
        return Diagonal(values=ones, scales=ones), []
    variances = problem.blend.variances(problem.moments.scatter)
    if task.covariance == "spherical":
        variances = jnp.broadcast_to(variances.mean(1, keepdims=True), variances.shape)
    return factor_diagonal(variances, problem.centroids)
