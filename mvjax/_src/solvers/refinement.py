"""Factoring covariances that are singular, or nearly so. None of this is ever differentiated.

If the rows can be read again, they are: each class's scatter is taken anew in a basis that roughly
whitens it, where small directions keep their digits. The rule in `linalg/rank.py` then finds the
null directions of the pooled covariance. Every class is whitened on the rest, so that their
determinants compare.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mvjax._src.core import faults
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Status
from mvjax._src.linalg import lapack, rank
from mvjax._src.linalg.arithmetic import (
    diagonal,
    diagonal_along,
    from_diagonal,
    matmul,
    safe_divide,
)
from mvjax._src.linalg.structures import Full
from mvjax._src.moments.doubled import is_doubled
from mvjax._src.moments.record import Moments, diagonal_of
from mvjax._src.ops.class_sums import Sums, SumsAbout, lean_targets
from mvjax._src.ops.runtime.sample import steps_finer_than
from mvjax._src.solvers import least_squares, redundancy
from mvjax._src.solvers.expectation import Rereadable, RowsByPosterior, sums_about
from mvjax._src.solvers.layout import Layout
from mvjax._src.solvers.problem import Factors, Problem, Sharing, Task
from mvjax._src.solvers.products import Basis, Products
from mvjax._src.solvers.regularisation import Blend
from mvjax._src.solvers.summarised import Summarised


class _Rough(NamedTuple):
    """What the first pass says of the rank.

    Attributes:
        blend: The part of the problem's that counts toward the rank.
        variances: The diagonals of its covariances.
        whitener, columns: The pooled covariance's rough whitener, and the noise that it assumes.
        step: The difference between a column's values that a second pass can still see.
        products: The first pass's. If rows can be read again, it holds the frame to do that in.
    """

    blend: Blend
    variances: Float[Array, "#k d"]
    whitener: Float[Array, "d d"]
    columns: rank.Columns
    step: Float[Array, " d"]
    products: Products


class _SecondPass(NamedTuple):
    sums: Sums
    hidden_steps: Float[Array, " d"] | None
    summarised: Summarised | None = None  # what stood in for the rows, if anything did


def factor_by_refinement(
    first: Factors, problem: Problem, rows: Rereadable | None, task: Task
) -> Factors:
    """Resolve all that ``rows`` hold or, without them, all that the first pass's products do."""
    if rows is None:
        return _resolve(first, problem, _whiten_roughly(first, problem, rereads=False), None, task)
    unlabelled = rows.rows if isinstance(rows, RowsByPosterior) else rows
    for done in range(max(task.refinements, 1)):
        rough = _whiten_roughly(first, problem, rereads=True, refined=done > 0)
        frame = rough.products.frame
        about = SumsAbout(centres=problem.moments.mean, frame=frame, pooled=task.pooled)
        if isinstance(unlabelled, Moments | Summarised):
            summarised = unlabelled if isinstance(unlabelled, Summarised) else None
            second = _SecondPass(sums_about(about, rows), None, summarised)
        else:
            about = about.replace(n_targets=lean_targets(unlabelled))
            second = _SecondPass(sums_about(about, rows), steps_finer_than(rough.step, unlabelled))
        first = _resolve(first, problem, rough, second, task)
    return first


@jax.jit
def resolved_directions(moments: Moments, whiteners: Array, found: Array) -> tuple[Array, Array]:
    """In how many directions a fit from moments knows the variance well, and its rank.

    ``whiteners`` are the fit's, of the moments' leading columns, and ``found`` is its rank.
    """
    d = whiteners.shape[-1]
    squares = jnp.atleast_2d(diagonal_of(moments).scatter).sum(0)[:d]
    variance = safe_divide(squares, moments.weight.sum())
    noise = rank.resolution(variance) ** (2 if is_doubled(moments) else 1) * variance
    blurred = (rank.noise_share(whiteners.reshape(-1, d), noise) > 0.05).reshape(-1, d)
    return found - blurred.sum(1, dtype=jnp.int32).max(), found


@functools.partial(jax.jit, static_argnames=("rereads", "refined"))
def _whiten_roughly(
    first: Factors, problem: Problem, *, rereads: bool, refined: bool = False
) -> _Rough:
    assert isinstance(first.structure, Full)
    assert first.products is not None
    (_, layout, blend, _), products, matrices = problem, first.products, first.structure.matrices
    if first.solution is not None and products.targets is not None:
        negligible = least_squares.negligible_penalty(problem, products)
        blend, matrices = (
            blend._replace(added=blend.added - negligible),
            matrices - from_diagonal(negligible),
        )
        # Slopes along a direction that only rounding or such a penalty holds up are no start.
        noise = negligible + rank.rounding_noise(*layout.class_columns(diagonal(matrices)))
        usable = refined | rank.is_definite(first.structure.whiteners[0], 2 * noise[0])
        start = jnp.where(usable, first.solution.coef, 0)
        products = products._replace(
            targets=products.targets._replace(coef=start if rereads else None)
        )
    variances = diagonal(matrices)
    whitener, columns = rank.rough_whitener(layout.pool(matrices), layout.columns(variances))
    if rereads:
        common = basis = Basis(whitener[None], lapack.invert_triangle(whitener)[None])
        if len(products.scatter) > 1:
            each, _ = rank.rough_whitener(matrices, layout.class_columns(variances))
            basis = Basis(each, lapack.invert_triangle(each))
        products = products._replace(basis=basis, common=None if basis is common else common)
    return _Rough(blend, variances, whitener, columns, rank.least_visible_step(columns), products)


@jax.jit
def _resolve(
    first: Factors, problem: Problem, rough: _Rough, second: _SecondPass | None, task: Task
) -> Factors:
    layout, columns, products, passes = problem.layout, rough.columns, rough.products, 1
    if second is not None:
        # A covariance is about the mean that is stored. Slopes would feel that mean's rounding.
        exact = task.centred and task.n_targets
        shift = safe_divide(second.sums.first, second.sums.weight) if exact else None
        products, passes = products.from_sums(second.sums, shift), 2

    # Find the null directions of the pooled covariance, and a basis of the rest.
    varies = columns.varies
    varying = jnp.where(varies[None], rough.whitener, 0)
    along_rough = layout.pool(rough.blend.along(varying[None], products))
    # No second pass sharpens a target that was given as a matrix.
    in_target = rank.resolution(varying) * rough.blend.target_variances()
    if summarised := second and second.summarised:  # nor a scatter that stood in for the rows
        in_target += rank.resolution(varying) * summarised.variances[None, : len(varying)]
    pooled_noise = columns.noise(passes) + layout.pool(in_target)
    directions = rank.principal_directions(along_rough, rough.whitener, pooled_noise, varies)
    subspace = _subspace(directions, columns, passes, problem, task)

    # Whiten each class on that subspace: roughly, as a triangle; then exactly.
    unit_on_null = from_diagonal(directions.is_null.astype(varying.dtype))[None]
    noise = rank.rounding_noise(*layout.class_columns(rough.variances), passes) + in_target
    bases, several = subspace.basis[None], len(rough.variances) > 1
    if several:
        along = problem.blend.along(bases, products)
        padding = from_diagonal(rank.resolution(noise) * diagonal(along)) + unit_on_null
        bases = matmul(
            lapack.inverse_cholesky(along + padding + diagonal_along(bases, noise)), bases
        )
    bases = lapack.as_lower_triangle(bases)
    last = lapack.inverse_cholesky(problem.blend.along(bases, products) + unit_on_null)
    # With null rows this is no triangle, and elimination picks its pivots by size, not by unit.
    units = subspace.units
    log_scale = lapack.log_abs_det((bases + subspace.null[None]) * units[None, None])
    log_scale += jnp.log(diagonal(last) / units[None]).sum(1)
    assert isinstance(first.structure, Full)
    structure = first.structure.replace(
        whiteners=(whiteners := matmul(last, bases)),
        log_dets=-2 * (log_scale - subspace.log_null_volume),
        ranks=jnp.full(len(bases), (~directions.is_null).sum(dtype=jnp.int32)),
    )

    involved = rank.involved_columns(subspace.null, columns)
    faint = columns.variance < rank.full_precision_variance(columns.variance)
    checks: list[Checks] = [faults.flag_column(involved & faint, Status.UNDERFLOW)]
    if second is not None and second.hidden_steps is not None:
        checks.append(faults.flag_column(involved & (second.hidden_steps > 0), Status.SWAMPED))
    if task.n_targets:
        solution = least_squares.solve(
            problem, products, matmul(last, products.coordinates(bases))[0]
        )
        assert subspace.sharing is not None
        solution = solution._replace(sharing=subspace.sharing)
        lost = ~jnp.isfinite(diagonal(whiteners))
        if second is None:
            lost |= least_squares.is_past_one_pass(structure)
            lost |= least_squares.depends_on_null(directions, products, problem.moments.weight)
        elif summarised:
            solution, lost = least_squares.within_one_pass(
                solution, structure, directions, summarised
            )
        fault = faults.first(first.fault, checks, faults.flag_class(lost, Status.ILL_CONDITIONED))
        return Factors(structure, fault, subspace.null, products, solution)
    if second is None:
        checks.append(faults.flag_class(~jnp.isfinite(diagonal(bases)), Status.INDEFINITE))
    if len(layout.means) > 1:
        checks.append(faults.flag(_separates(directions, layout, columns), Status.ZERO_VARIANCE))
    if task.given and several:
        noise = rank.last_digit_noise(rough.variances) / 4
    # A shared covariance was resolved on the subspace when that was chosen.
    singular = ~(rank.noise_share(whiteners, noise) < (1 if several else 4))
    checks.append(
        faults.flag_class(singular, Status.SINGULAR_CLASS if several else Status.SINGULAR)
    )
    if not task.given:
        if second is None:
            hides = redundancy.may_hide_variation(
                problem, products, directions, columns, subspace.null
            )
            # To a shared covariance, all that matters is that the means differ there.
            shared = len(layout.means) > 1 and not several
            checks.append(
                faults.flag(hides, Status.ZERO_VARIANCE if shared else Status.ILL_CONDITIONED)
            )
        unpadded = redundancy.drops_padding(problem, involved, passes)
        checks.append(faults.flag_column(unpadded, Status.ILL_CONDITIONED))
    found = faults.first(checks)
    # A class may be singular only because the pooled covariance is, which is then the cause.
    is_effect = first.fault[0] == Status.SINGULAR_CLASS.value
    is_cause = (first.fault[0] == 0) | (is_effect & (found[0] == Status.ZERO_VARIANCE.value))
    return Factors(structure, jnp.where(is_cause, found, first.fault), subspace.null, products)


class _Subspace(NamedTuple):
    """The directions that have variance and those that have none, each zero in the other's rows.

    Attributes:
        units: The columns' own, in which ``null`` is orthonormal.
        log_null_volume: That of ``null`` in the columns' given units, for pseudo-determinants.
            A regression needs none.
    """

    basis: Float[Array, "d d"]
    null: Float[Array, "d d"]
    units: Float[Array, " d"]
    log_null_volume: Float[Array, ""] | float
    sharing: Sharing | None


def _subspace(
    directions: rank.Directions, columns: rank.Columns, passes: int, problem: Problem, task: Task
) -> _Subspace:
    is_null, own, varies = directions.is_null, columns.own_units(), columns.varies
    may_project = task.orthogonal or task.n_targets > 0
    factors = problem.penalty and problem.penalty.factors
    units = jnp.stack([own, columns.common_units(factors)] if may_project else [own])
    nulls = rank.orthonormalise(directions.rows, is_null, units)
    kept = jnp.where(is_null[:, None], 0, directions.rows)
    null, (basis, *others) = (
        nulls[0],
        jax.vmap(rank.without_null_parts, (None, 0, 0))(kept, nulls, units),
    )
    sharing = None
    if may_project:
        (projected,) = others
        wanted: Bool[Array, ""]
        if task.n_targets:  # a ridge gives the slopes the least penalty
            wanted = (problem.blend.added > 0).any()
            chosen = jnp.where(wanted, nulls[1], null), jnp.where(wanted, units[1], own)
            sharing = least_squares.sharing_in(*chosen, wanted, columns, problem)
        else:  # null directions may hold variance up to their noise, which projecting mixes in
            noise = jnp.where(varies, rank.rounding_noise(*columns, passes), 0)
            wanted = rank.noise_share(projected - basis, noise).sum() < 0.25
        basis = jnp.where(wanted, projected, basis)
    basis = jnp.where(varies[None], basis, 0)
    volume = 0.0 if task.n_targets else rank.log_null_volume(null, directions, own, passes)
    return _Subspace(basis, null, own, volume, sharing)


def _separates(directions: rank.Directions, layout: Layout, columns: rank.Columns) -> Array:
    """Whether the class means differ along the null directions by more than rounding explains."""
    rows = jnp.where(columns.varies[None], directions.rows, 0)
    separation = matmul(layout.shares, jnp.square(matmul(layout.offsets, rows.T)))
    null = directions.is_null
    kept = jnp.where(null, 0, separation)
    noise = rank.rounding_noise(*columns, passes=2)
    unexplained = jnp.where(null, separation - rank.noise_share(rows, noise), 0)
    terms = unexplained, null.astype(kept.dtype), directions.noise * kept, kept
    lost, count, by_tilt, in_all = jnp.stack(terms).sum(1)
    return lost > count * by_tilt + jnp.minimum(1, in_all / 100)
