"""Whether the directions that a fit leaves out are redundant, or only too small to resolve.

Variances cannot tell, but what is linear in a direction can: its means, and its covariances with
the other directions. Those are known to eps of a deviation, and a variance only to eps of its
square. So along a direction of little variance they still differ between classes by chance, while
an exact relation holds for them to their last digits. One class has no other to differ from, so
its relation must pass through the origin, or be a sum of indicators or of shares.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._src.core.dtypes import epsilon
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import diagonal, einsum, matmul, safe_divide
from mvjax._src.solvers.centroids import Centroids
from mvjax._src.solvers.problem import Problem
from mvjax._src.solvers.products import Products


def drops_padding(problem: Problem, involved: Bool[Array, " d"], passes: int) -> Bool[Array, " d"]:
    """The ``involved`` columns whose ridge or shrinkage is left out with their null direction."""
    dropped = involved & (problem.blend.added > 0).any(0)
    # One pass misses even a usual ridge, which must not stop a one-hot block from fitting.
    return dropped & ~are_indicators(problem) if passes == 1 else dropped


def may_hide_variation(
    problem: Problem,
    products: Products,
    directions: rank.Directions,
    columns: rank.Columns,
    null: Float[Array, "d d"],
) -> Bool[Array, ""]:
    """Whether moments from one pass fail to show that their null directions are redundant."""
    centroids, is_null, count = problem.centroids, directions.is_null, problem.moments.count
    varies, eps = columns.varies, epsilon(null)
    rows = jnp.where(varies[None], directions.rows, 0)
    # Rounding errors, in deviations. Part averages out over the rows; that of repeats does not.
    by_chance = 40 * lax.rsqrt(jnp.maximum(count.mean(), 1))
    spread = rank.noise_share(rows, columns.variance)
    in_products = spread * jnp.square(eps * (4 + by_chance))
    in_means = 4 * eps**2 * spread + rank.noise_share(rows, jnp.square(eps * columns.size))
    points, exempt = centroids.offsets, are_indicators(problem)
    if len(centroids.means) == 1:
        is_centred = jnp.square(centroids.centre / (128 * eps)) < columns.variance
        points, exempt = (
            centroids.means,
            exempt | is_centred | _are_shares(centroids, columns, null),
        )

    def breaks_relation(counted: Array) -> Array:
        part = jnp.where(counted[None], rows, 0)
        squares = matmul(centroids.shares, jnp.square(matmul(points, part.T)))
        # Noise tilts a null direction toward the others.
        rounding = in_means + 4 * in_products * jnp.where(is_null, 0, spread * squares).sum()
        excess = [squares - rounding]
        if len(products.scatter) > 1:
            crosses = _squared_covariances(problem, products, rows, part, columns, is_null)
            excess.append(crosses - in_products - in_means)
        return (jnp.where(is_null[None], jnp.stack(excess), 0).sum(1) > 0).any()

    spare_rows = jnp.maximum(count - 1, 0).sum()
    has_rows = (~is_null).sum().astype(spare_rows.dtype) < spare_rows
    return has_rows & jax.vmap(breaks_relation)(jnp.stack([varies, ~exempt])).all()


def _squared_covariances(
    problem: Problem,
    products: Products,
    rows: Float[Array, "d d"],
    tested: Float[Array, "d d"],
    columns: rank.Columns,
    is_null: Bool[Array, " d"],
) -> Float[Array, " d"]:
    """The mean square, over classes and kept ``rows``, of each tested direction's covariances."""
    covariances, kept = problem.blend.covariances(products.scatter), (~is_null).astype(rows.dtype)
    variances = jnp.maximum(diagonal(covariances), columns.variance[None])
    shares = jnp.outer(problem.centroids.shares, kept / kept.sum())
    crosses = matmul(matmul(rows[None], covariances), tested.T[None])
    per_spread = safe_divide(shares, rank.noise_share(rows[None], variances))
    return einsum("kj,kja->a", per_spread, jnp.square(crosses))


def are_indicators(problem: Problem) -> Bool[Array, " d"]:
    """Whether each column has the moments of zeros and ones, whose mean square is their mean."""
    centroids, moments = problem.centroids, problem.moments
    within = safe_divide(moments.scatter.sum(0), moments.weight.sum())
    mean_square = within + matmul(centroids.shares, jnp.square(centroids.means))
    return jnp.abs(mean_square - centroids.centre) < 1e-4 * within


def _are_shares(
    centroids: Centroids, columns: rank.Columns, null: Float[Array, "d d"]
) -> Bool[Array, " d"]:
    """The columns of the null directions, if their sum is fixed at a whole number above zero."""
    involved, units = rank.involved_columns(null, columns, least=1e-6), columns.own_units()
    row = involved.astype(null.dtype)
    rest = rank.without_null_parts(row[None], null, units)[0]
    is_fixed = jnp.square(rest * units).sum() < 1e-6 * jnp.square(row * units).sum()
    total = matmul(row, centroids.centre)
    return involved & is_fixed & (jnp.abs(total - jnp.round(total)) < rank.resolution(row) * total)
