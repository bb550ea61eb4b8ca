"""Factoring covariances that are singular, or nearly so.

If the rows can be read again, they are: each class's scatter is taken anew in a basis that roughly
whitens it, where small directions keep their digits. `rank` then finds the directions that are null
in the pooled covariance. Every class is whitened on the rest, so their determinants compare.

Every basis is a constant to derivatives. They flow through the scatters, and the last factor.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._core import status
from mvjax._core.compiled import compiled
from mvjax._core.records import Struct, static
from mvjax._core.status import Fault, Status
from mvjax._estimation.expectation import RowsByPosterior, expect
from mvjax._estimation.factoring import Factored
from mvjax._estimation.layout import Layout
from mvjax._estimation.regularisation import Blend
from mvjax._linalg import lapack, rank
from mvjax._linalg.arithmetic import diagonal, from_diagonal, matmul, safe_divide
from mvjax._linalg.cholesky import inverse_cholesky
from mvjax._linalg.rank import Scatter
from mvjax._linalg.structures import Full
from mvjax._passes.class_sums import Frame
from mvjax._rows.batch import Batch
from mvjax._rows.sample import typical_steps
from mvjax._rows.staging import HostBatch
from mvjax.moments import Moments, about_origin, diagonal_of, summarise

Rereadable = Batch | HostBatch | RowsByPosterior
"""Rows that a second pass can read."""


class Problem(Struct):
    """Covariances to factor: a blend of scatters, about the means of a layout.

    Attributes:
        orthogonal: Whether a row off the covariances' subspace is projected on it orthogonally,
            as by a pseudo-inverse. Otherwise the projection is free of the columns' units.
    """

    layout: Layout
    blend: Blend
    scatter: Float[Array, "#k d d"]
    orthogonal: bool = static(default=False)


class _SecondPass(NamedTuple):
    scatter: Scatter
    typical_steps: Float[Array, " d"]


def factor_carefully(problem: Problem, rows: Rereadable | None) -> Factored:
    """Resolve all that ``rows`` hold or, without them, all that the scatters do."""
    if rows is None:
        return _resolve(problem, None)
    frame, pooled = _rough_frame(problem), problem.blend.own is None
    if isinstance(rows, RowsByPosterior):
        moments, rows = expect(rows, frame=frame, pooled=pooled).moments, rows.rows
    else:
        moments = summarise(rows, len(frame.origins), frame=frame, pooled=pooled)
    scatter = Scatter(about_origin(moments).scatter, frame.bases)
    return _resolve(problem, _SecondPass(scatter, typical_steps(rows)))


@compiled()
def resolved_directions(moments: Moments, whiteners: Array, found: Array) -> tuple[Array, Array]:
    """In how many directions a fit from moments knows the variance well, and may have any.

    ``whiteners`` are the fit's, of the moments' leading columns, and ``found`` is its rank.
    """
    d = whiteners.shape[-1]
    squares = jnp.atleast_2d(diagonal_of(moments).scatter).sum(0)[:d]
    size = jnp.abs(jnp.atleast_2d(moments.mean)).max(0)[:d]
    columns = rank.Columns(safe_divide(squares, moments.weight.sum()), size)
    noise = rank.resolution(size) * columns.variance
    blurred = (rank.noise_share(whiteners.reshape(-1, d), noise) > 0.05).reshape(-1, d)
    spare_rows = jnp.maximum(moments.count - 1, 0).sum().astype(jnp.int32)
    possible = jnp.minimum(columns.varies.sum(dtype=jnp.int32), spare_rows)
    return found - blurred.sum(1, dtype=jnp.int32).max(), possible


@compiled()
def _rough_frame(problem: Problem) -> Frame:
    layout, matrices = problem.layout, problem.blend.covariances(problem.scatter)
    if problem.blend.own is None:
        matrices = layout.pool(matrices)[None]
    bases, _ = rank.rough_whitener(matrices, layout.class_columns(diagonal(matrices)))
    return Frame(origins=layout.means, bases=bases)


@compiled()
def _resolve(problem: Problem, second: _SecondPass | None) -> Factored:
    blend, matrices = problem.blend, problem.blend.covariances(problem.scatter)
    layout, fixed = lax.stop_gradient((problem.layout, matrices))
    passes, columns = 1 if second is None else 2, layout.columns(diagonal(fixed))
    rough, columns = rank.rough_whitener(layout.pool(fixed), columns)
    varies = columns.varies[None]
    own = Scatter(problem.scatter) if second is None else second.scatter
    pooled = Scatter(
        own.along((rough * varies.astype(rough.dtype))[None]).sum(0)[None], rough[None]
    )

    def covariances_along(directions: Float[Array, "#k d d"]) -> Float[Array, "#k d d"]:
        directions = jnp.where(varies[None], directions, 0)
        result = blend.pooled[:, None, None] * pooled.along(directions)
        if blend.own is not None:
            result += blend.own[:, None, None] * own.along(directions)
        return result + blend.added_along(directions)

    along_rough = layout.pool(covariances_along(rough[None]))
    # No second pass sharpens a target that was given as a matrix.
    in_target = lax.stop_gradient(rank.resolution(rough) * blend.target_variances())
    pooled_noise = columns.noise(passes) + layout.pool(in_target)
    directions = rank.principal_directions(along_rough, rough, pooled_noise)
    subspace = _subspace(directions, columns, passes, problem.orthogonal)

    # Whiten each class on that subspace: roughly, as a triangle; then exactly.
    unit_on_null = from_diagonal(directions.is_null.astype(rough.dtype))[None]
    noise = rank.rounding_noise(*layout.class_columns(diagonal(fixed)), passes) + in_target
    bases = subspace.basis[None]
    if len(matrices) > 1:
        along = lax.stop_gradient(covariances_along(bases))
        padding = from_diagonal(rank.resolution(noise) * diagonal(along)) + unit_on_null
        bases = matmul(
            lapack.inverse_cholesky(along + padding + rank.diagonal_along(bases, noise)), bases
        )
    bases = lapack.as_lower_triangle(bases)
    last = inverse_cholesky(covariances_along(bases) + unit_on_null)
    whiteners = matmul(last, bases)
    log_scale = lapack.log_abs_det(bases + subspace.null[None]) + jnp.log(diagonal(last)).sum(1)

    indefinite = ~jnp.isfinite(bases).all((1, 2)) & (second is None)
    # A shared covariance was resolved on the subspace when that was chosen.
    singular = ~(rank.noise_share(whiteners, noise) < (1 if len(matrices) > 1 else 4)).all(1)
    faults = [_of_classes(indefinite, Status.INDEFINITE, Status.INDEFINITE)]
    if second is not None:
        steps = second.typical_steps.astype(noise.dtype)
        swamped = rank.swamped_columns(subspace.null, columns, steps)
        faults.append(status.flag_column(swamped, Status.SWAMPED))
    faults.append(status.flag(_separates(directions, layout, columns), Status.ZERO_VARIANCE))
    faults.append(_of_classes(singular, Status.SINGULAR, Status.SINGULAR_CLASS))
    structure = Full(
        matrices=matrices,
        whiteners=whiteners,
        log_dets=-2 * (log_scale - subspace.log_null_volume),
        ranks=jnp.full(len(matrices), (~directions.is_null).sum(dtype=jnp.int32)),
    )
    return Factored(structure, subspace.null, status.first(*faults), jnp.array(False))


class _Subspace(NamedTuple):
    """The directions that have variance and those that have none, each zero in the other's rows.

    Attributes:
        log_null_volume: That of ``null`` in the columns' given units, for pseudo-determinants.
    """

    basis: Float[Array, "d d"]
    null: Float[Array, "d d"]
    log_null_volume: Float[Array, ""]


def _subspace(
    directions: rank.Directions, columns: rank.Columns, passes: int, orthogonal: bool
) -> _Subspace:
    is_null, own = directions.is_null, columns.own_units()
    null, _ = rank.orthonormalise(directions.rows, is_null, own)
    kept = jnp.where(is_null[:, None], 0, directions.rows)
    basis = rank.without_null_parts(kept, null, own)
    if orthogonal:
        common = columns.common_units()
        null_in_common, _ = rank.orthonormalise(null, is_null, common)
        projected = rank.without_null_parts(kept, null_in_common, common)
        # Null directions may hold variance up to their noise, which projecting mixes into the rest.
        noise = jnp.where(columns.varies, columns.noise(passes), 0)
        basis = jnp.where(rank.noise_share(projected - basis, noise).sum() < 0.25, projected, basis)
    basis = jnp.where(columns.varies[None], basis, 0)
    return _Subspace(basis, null, rank.log_null_volume(null, directions, columns, passes))


def _separates(directions: rank.Directions, layout: Layout, columns: rank.Columns) -> Array:
    """Whether the class means differ along the null directions by more than rounding explains."""
    offsets = jnp.where(columns.varies[None], layout.offsets, 0)
    separation = matmul(layout.shares, jnp.square(matmul(offsets, directions.rows.T)))
    null = directions.is_null
    lost, kept = jnp.where(null, separation, 0).sum(), jnp.where(null, 0, separation)
    noise = jnp.where(columns.varies, columns.noise(passes=2), 0)
    in_the_means = jnp.where(null, rank.noise_share(directions.rows, noise), 0).sum()
    from_tilted_directions = null.sum(dtype=lost.dtype) * (directions.noise * kept).sum()
    return lost > in_the_means + from_tilted_directions + jnp.minimum(1, kept.sum() / 100)


def _of_classes(failed: Bool[Array, "#k"], if_shared: Status, otherwise: Status) -> Fault:
    if len(failed) == 1:
        return status.flag(failed, if_shared)
    return status.flag(failed, otherwise, label=status.first_index(failed))
