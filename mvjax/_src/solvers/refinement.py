"""Factoring covariances that are singular, or nearly so. None of this is ever differentiated.

If the rows can be read again, they are: each class's scatter is taken anew in a basis that nearly
whitens it, where small directions keep their digits. That is shifted Cholesky QR. The rule in
`linalg/rank.py` then finds the null directions of the pooled covariance. Every class is whitened on
the rest, so that their determinants compare.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mvjax._src.core import faults
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Status
from mvjax._src.linalg import lapack, rank
from mvjax._src.linalg.arithmetic import (
    diagonal,
    diagonal_congruence,
    from_diagonal,
    matmul,
    safe_divide,
)
from mvjax._src.linalg.structures import Full
from mvjax._src.moments.doubled import is_doubled
from mvjax._src.moments.record import Moments, diagonal_of
from mvjax._src.ops.class_sums import Sums, SumsAbout
from mvjax._src.ops.runtime.sample import steps_finer_than
from mvjax._src.solvers import redundancy
from mvjax._src.solvers.centroids import Centroids
from mvjax._src.solvers.problem import Factors, Problem, Task
from mvjax._src.solvers.products import Basis, Products
from mvjax._src.solvers.regularisation import Blend
from mvjax._src.solvers.sources import Rereadable, RowsByPosterior, sums_about
from mvjax._src.solvers.summarised import Summarised


class ShiftedCholesky(NamedTuple):
    """The first pass's covariances plus their noise, factored to precondition the second.

    Attributes:
        blend: The part of the problem's that counts toward the rank.
        variances: The diagonals of its covariances.
        whitener, columns: The pooled one's whitener, and the noise that it was shifted by.
        step: The difference between a column's values that a second pass can still see.
        products: The first pass's. If rows can be read again, it holds the basis to do that in.
    """

    blend: Blend
    variances: Float[Array, "#k d"]
    whitener: Float[Array, "d d"]
    columns: rank.Columns
    step: Float[Array, " d"]
    products: Products


class SecondPass(NamedTuple):
    """The rows' sums in the preconditioner's basis.

    Attributes:
        hidden_steps: Above zero for a column whose values differ by less than even this pass sees.
        summarised: What stood in for the rows, if it keeps the noise of one pass.
    """

    sums: Sums
    hidden_steps: Float[Array, " d"] | None = None
    summarised: Summarised | None = None


def factor_by_refinement(
    first: Factors, problem: Problem, rows: Rereadable | None, task: Task
) -> Factors:
    """Resolve all that ``rows`` hold or, without them, all that the first pass's products do."""
    assert isinstance(first.structure, Full)
    assert first.products is not None
    (moments, centroids, blend), matrices = problem, first.structure.matrices
    shifted = factor_with_shift(matrices, centroids, blend, first.products, rows is not None)
    if rows is None:
        return _resolve(first, problem, shifted, None, task)
    about = SumsAbout(
        centres=moments.mean, preconditioner=shifted.products.preconditioner, pooled=task.pooled
    )
    return _resolve(first, problem, shifted, second_pass(about, shifted, rows), task)


@jax.jit
def resolved_directions(moments: Moments, whiteners: Array, found: Array) -> tuple[Array, Array]:
    """In how many directions a fit from moments knows the variance well, and its rank.

    ``whiteners`` are the fit's, of the moments' leading columns, and ``found`` is its rank.
    """
    d = whiteners.shape[-1]
    squares = jnp.atleast_2d(diagonal_of(moments).scatter).sum(0)[:d]
    variance = safe_divide(squares, moments.weight.sum())
    noise = rank.resolution(variance) ** (2 if is_doubled(moments) else 1) * variance
    noisy = (rank.noise_share(whiteners.reshape(-1, d), noise) > 0.05).reshape(-1, d)
    return found - noisy.sum(1, dtype=jnp.int32).max(), found


@functools.partial(jax.jit, static_argnames="rereads")
def factor_with_shift(
    matrices: Float[Array, "#k d d"],
    centroids: Centroids,
    blend: Blend,
    products: Products,
    rereads: bool,
) -> ShiftedCholesky:
    """Whiten the covariances plus their noise, which are definite however singular they are."""
    variances = diagonal(matrices)
    stack = (
        centroids.pool(matrices)[None],
        jax.tree.map(lambda a: a[None], centroids.columns(variances)),
    )
    if by_class := rereads and len(products.scatter) > 1:
        each = matrices, centroids.class_columns(variances)
        stack = jax.tree.map(lambda *both: jnp.concatenate(both), stack, each)
    factors, columns = rank.shifted_cholesky(*stack)
    whiteners = lapack.invert_triangle(factors)
    common, own = (Basis(whiteners[part], factors[part]) for part in (np.s_[:1], np.s_[1:]))
    if rereads:
        products = Products(products.scatter, *((own, common) if by_class else (common,)))
    whitener, columns = jax.tree.map(lambda a: a[0], (whiteners, columns))
    return ShiftedCholesky(
        blend, variances, whitener, columns, rank.least_visible_step(columns), products
    )


def second_pass(about: SumsAbout, shifted: ShiftedCholesky, rows: Rereadable) -> SecondPass:
    """Read the rows again, or whatever stands in for them."""
    sums, source = sums_about(about, rows), rows.rows if isinstance(rows, RowsByPosterior) else rows
    if isinstance(source, Summarised):
        return SecondPass(sums, summarised=source)
    if isinstance(source, Moments):
        return SecondPass(sums)
    return SecondPass(sums, steps_finer_than(shifted.step, source))


def find_directions(
    shifted: ShiftedCholesky, centroids: Centroids, products: Products, second: SecondPass | None
) -> tuple[rank.Directions, Float[Array, "#k #d"]]:
    """The pooled covariance's principal directions; and the noise that no second pass removes."""
    varies = shifted.columns.varies
    varying = jnp.where(varies[None], shifted.whitener, 0)
    preconditioned = centroids.pool(shifted.blend.projected(varying[None], products))
    # That is the noise of a target given as a matrix, and of a scatter that stood in for the rows.
    lasting = rank.resolution(varying) * shifted.blend.target_variances()
    if second is not None and second.summarised:
        lasting += rank.resolution(varying) * second.summarised.variances[None, : len(varying)]
    noise = shifted.columns.noise(1 if second is None else 2) + centroids.pool(lasting)
    return rank.principal_directions(preconditioned, shifted.whitener, noise, varies), lasting


def split_at_null(
    directions: rank.Directions, columns: rank.Columns, units: Float[Array, "m d"]
) -> tuple[Float[Array, "m d d"], Float[Array, "m d d"]]:
    """In each of some ``units``: orthonormal null directions, and the rest at right angles to them.

    Each of the two is zero in the other's rows.
    """
    nulls = rank.orthonormalise(directions.rows, directions.is_null, units)
    kept = jnp.where(directions.is_null[:, None], 0, directions.rows)
    bases = jax.vmap(rank.without_null_parts, (None, 0, 0))(kept, nulls, units)
    return nulls, jnp.where(columns.varies[None, None], bases, 0)


def whiten_on(
    bases: Float[Array, "#k d d"], directions: rank.Directions, blend: Blend, products: Products
) -> tuple[Float[Array, "#k d d"], Float[Array, "#k d d"]]:
    """Approximate whiteners as lower triangles, and the factors that make them exact."""
    triangles = lapack.as_lower_triangle(bases)
    projected = blend.projected(triangles, products) + _unit_on_null(directions)
    return triangles, lapack.inverse_cholesky(projected)


def hidden_variation(
    involved: Bool[Array, " d"], columns: rank.Columns, second: SecondPass | None
) -> list[Checks]:
    """Check that no column ``involved`` in a null direction varies where the passes cannot see."""
    faint = columns.variance < rank.full_precision_variance(columns.variance)
    checks: list[Checks] = [faults.flag_column(involved & faint, Status.UNDERFLOW)]
    if second is not None and second.hidden_steps is not None:
        checks.append(faults.flag_column(involved & (second.hidden_steps > 0), Status.SWAMPED))
    return checks


@jax.jit
def _resolve(
    first: Factors,
    problem: Problem,
    shifted: ShiftedCholesky,
    second: SecondPass | None,
    task: Task,
) -> Factors:
    (_, centroids, blend), columns = problem, shifted.columns
    products, passes = shifted.products, 1
    if second is not None:
        products, passes = products._replace(scatter=second.sums.second), 2

    directions, lasting = find_directions(shifted, centroids, products, second)
    null, basis = _subspace(directions, columns, passes, task.orthogonal)
    noise = rank.rounding_noise(*centroids.class_columns(shifted.variances), passes) + lasting
    bases, several = basis[None], len(shifted.variances) > 1
    if several:  # the pooled whitener is too far from each class's own
        projected = blend.projected(bases, products)
        padding = from_diagonal(rank.resolution(noise) * diagonal(projected))
        projected += padding + _unit_on_null(directions)
        bases = matmul(
            lapack.inverse_cholesky(projected + diagonal_congruence(bases, noise)), bases
        )
    bases, last = whiten_on(bases, directions, blend, products)
    assert isinstance(first.structure, Full)
    structure = first.structure.replace(
        whiteners=(whiteners := matmul(last, bases)),
        log_dets=_log_pseudo_determinants(last, bases, null, directions, columns, passes),
        ranks=jnp.full(len(bases), len(basis) - directions.nullity),
    )

    involved = rank.involved_columns(null, columns)
    checks = hidden_variation(involved, columns, second)
    if second is None:
        checks.append(faults.flag_class(~jnp.isfinite(diagonal(bases)), Status.INDEFINITE))
    if len(centroids.means) > 1:
        checks.append(faults.flag(_separates(directions, centroids, columns), Status.ZERO_VARIANCE))
    if task.given and several:
        noise = rank.last_digit_noise(shifted.variances) / 4
    # A shared covariance was resolved on the subspace when that was chosen.
    singular = ~(rank.noise_share(whiteners, noise) < (1 if several else 4))
    checks.append(
        faults.flag_class(singular, Status.SINGULAR_CLASS if several else Status.SINGULAR)
    )
    if not task.given:
        if second is None:
            hides = redundancy.may_hide_variation(problem, products, directions, columns, null)
            # To a shared covariance, all that matters is that the means differ there.
            shared = len(centroids.means) > 1 and not several
            checks.append(
                faults.flag(hides, Status.ZERO_VARIANCE if shared else Status.ILL_CONDITIONED)
            )
        unpadded = redundancy.drops_padding(problem, involved, passes)
        checks.append(faults.flag_column(unpadded, Status.ILL_CONDITIONED))
    found = faults.first(checks)
    # A class may be singular only because the pooled covariance is, which is then the cause.
    is_effect = first.fault[0] == Status.SINGULAR_CLASS.value
    is_cause = (first.fault[0] == 0) | (is_effect & (found[0] == Status.ZERO_VARIANCE.value))
    return Factors(structure, jnp.where(is_cause, found, first.fault), null, products)


def _subspace(
    directions: rank.Directions, columns: rank.Columns, passes: int, orthogonal: bool
) -> tuple[Float[Array, "d d"], Float[Array, "d d"]]:
    """The null directions, orthonormal in the columns' own units, and a basis of the rest."""
    own = columns.own_units()
    units = jnp.stack([own, columns.common_units()] if orthogonal else [own])
    nulls, bases = split_at_null(directions, columns, units)
    if not orthogonal:
        return nulls[0], bases[0]
    # Null directions may hold variance up to their noise, which projecting mixes in.
    noise = jnp.where(columns.varies, rank.rounding_noise(*columns, passes), 0)
    is_harmless = rank.noise_share(bases[1] - bases[0], noise).sum() < 0.25
    return nulls[0], jnp.where(is_harmless, bases[1], bases[0])


def _log_pseudo_determinants(
    last: Float[Array, "#k d d"],
    bases: Float[Array, "#k d d"],
    null: Float[Array, "d d"],
    directions: rank.Directions,
    columns: rank.Columns,
    passes: int,
) -> Float[Array, "#k"]:
    """With W = last @ bases and N the null directions, that is |NNᵀ| over |W + N|²."""
    # With null rows, W + N is no triangle, and its factors keep their digits only in own units.
    units = columns.own_units()
    echelon = rank.echelon_form(null, directions, units, passes)
    scaled = (bases + null[None]) * units[None, None]
    heights = lapack.heights(jnp.concatenate([echelon[None], scaled]))
    volume = jnp.log(jnp.where(directions.is_null, heights[0], 1))
    return 2 * (volume[None] - jnp.log(heights[1:] * diagonal(last) / units[None])).sum(1)


def _unit_on_null(directions: rank.Directions) -> Float[Array, "1 d d"]:
    return from_diagonal(directions.is_null.astype(directions.noise.dtype))[None]


def _separates(directions: rank.Directions, centroids: Centroids, columns: rank.Columns) -> Array:
    """Whether the class means differ along the null directions by more than rounding explains."""
    rows = jnp.where(columns.varies[None], directions.rows, 0)
    separation = matmul(centroids.shares, jnp.square(matmul(centroids.offsets, rows.T)))
    null = directions.is_null
    kept = jnp.where(null, 0, separation)
    noise = rank.rounding_noise(*columns, passes=2)
    unexplained = jnp.where(null, separation - rank.noise_share(rows, noise), 0)
    terms = unexplained, null.astype(kept.dtype), directions.noise * kept, kept
    lost, count, by_tilt, in_all = jnp.stack(terms).sum(1)
    return lost > count * by_tilt + jnp.minimum(1, in_all / 100)
