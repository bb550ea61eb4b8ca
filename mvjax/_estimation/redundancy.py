"""Whether the directions that a fit leaves out are redundant, or only too small to resolve.

Variances cannot tell, but means can. A mean is known to eps of a deviation, and a variance only to
eps of its square. So along a direction of little variance the classes' means still differ by
chance, while an exact relation holds for them to their last digits. One class has no other to
differ from, so its relation must pass through the origin, or be a sum of indicators or of shares.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mvjax._core.dtypes import epsilon
from mvjax._estimation.problem import Problem
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import matmul, safe_divide


def drops_padding(problem: Problem, involved: Bool[Array, " d"], passes: int) -> Bool[Array, " d"]:
    """The ``involved`` columns whose ridge or shrinkage is left out with their null direction."""
    dropped = involved & (problem.blend.added > 0).any(0)
    # One pass misses even a usual ridge, which must not stop a one-hot block from fitting.
    return dropped & ~_are_indicators(problem) if passes == 1 else dropped


def may_hide_variation(
    problem: Problem, directions: rank.Directions, columns: rank.Columns, null: Float[Array, "d d"]
) -> Bool[Array, ""]:
    """Whether moments from one pass fail to show that their null directions are redundant."""
    layout, is_null = problem.layout, directions.is_null
    points = layout.offsets if len(layout.means) > 1 else layout.means
    involved = rank.involved_columns(null, columns, least=1e-6)
    sum_is_fixed = _is_in_span(involved.astype(null.dtype), null, columns.own_units())
    exempt = _are_indicators(problem) | (involved & sum_is_fixed)

    eps = epsilon(points)
    in_means = jnp.where(
        columns.varies, 4 * eps**2 * columns.variance + (eps * columns.size) ** 2, 0
    )
    rounding = rank.noise_share(directions.rows, in_means)

    def breaks_relation(counted: Array) -> Array:
        along = matmul(jnp.where(counted[None], points, 0), directions.rows.T)
        squares = matmul(layout.shares, jnp.square(along))
        # Noise tilts a null direction toward the others, though never by all of its bound.
        by_tilt = jnp.where(is_null, 0, directions.noise * squares).sum() / 4
        return jnp.where(is_null, squares - rounding - by_tilt, 0).sum() > 0

    spare_rows = jnp.maximum(problem.moments.count - 1, 0).sum()
    has_rows = (~is_null).sum().astype(spare_rows.dtype) < spare_rows
    return has_rows & breaks_relation(columns.varies) & breaks_relation(columns.varies & ~exempt)


def _are_indicators(problem: Problem) -> Bool[Array, " d"]:
    """Whether each column has the moments of zeros and ones, whose mean square is their mean."""
    layout, moments = problem.layout, problem.moments
    within = safe_divide(moments.scatter.sum(0)[: len(layout.centre)], moments.weight.sum())
    mean_square = within + matmul(layout.shares, jnp.square(layout.means))
    return jnp.abs(mean_square - layout.centre) < 1e-4 * within


def _is_in_span(row: Float[Array, " d"], null: Float[Array, "d d"], units: Array) -> Array:
    rest = rank.without_null_parts(row[None], null, units)[0]
    return jnp.square(rest * units).sum() < 1e-6 * jnp.square(row * units).sum()
