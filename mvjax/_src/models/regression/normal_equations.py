"""Regressing targets on the features, given the whitener of their penalised covariance.

Forming XᵀX squares the condition number. But in the basis of a second pass, the products of the
preconditioned rows and of the residuals are well conditioned, and solving from those corrects the
first solution. This is the shifted Cholesky QR factorisation of Fukaya et al. (2020), with
iterative refinement.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mvjax._src.core import options
from mvjax._src.core.dtypes import epsilon
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import diagonal, matmul, safe_divide
from mvjax._src.linalg.damping import damp
from mvjax._src.linalg.structures import Full
from mvjax._src.models.regression.problem import JointProducts, NormalEquations
from mvjax._src.ops.class_sums import Preconditioner
from mvjax._src.solvers.factoring import Conditioning
from mvjax._src.solvers.products import Products
from mvjax._src.solvers.summarised import Summarised, sums_about_origin


class MinimumNorm(NamedTuple):
    """How redundant columns share a slope: with the least norm under a diagonal ``metric``.

    Attributes:
        null: The redundant directions, as rows that are orthonormal in the metric; zeros if none.
        per_square: The metric over the column's sum of squares; 0 where it follows the penalty.
    """

    null: Float[Array, "d d"]
    metric: Float[Array, " d"]
    per_square: Float[Array, " d"]


class Solution(NamedTuple):
    """The least-squares slopes, the prediction at the mean row, and the sums of squares.

    Attributes:
        needs_refit: Whether each target's own ridge is too far above the one that was factored.
    """

    coef: Float[Array, "d t"]
    level: Float[Array, " t"]
    residual_ss: Float[Array, " t"]
    total_ss: Float[Array, " t"]
    minimum_norm: MinimumNorm
    needs_refit: Bool[Array, " t"] | None = None


def solve(
    problem: NormalEquations, joint: JointProducts, whitener: Float[Array, "d d"]
) -> Solution:
    """One Newton step from the slopes behind ``joint``. ``whitener`` is in its basis."""
    (products, residuals), d, weight = joint, len(whitener), problem.moments.weight[0]
    slope = safe_divide(residuals.cross, weight)
    if residuals.coef is not None and products.basis is not None:
        slope -= matmul(products.basis.forward[0], _ridges(problem) * residuals.coef)
    as_given = whitener if products.basis is None else matmul(whitener, products.basis.forward[0])
    whitened, needs_refit = _with_own_ridges(problem, as_given, matmul(whitener, slope))
    in_basis = step = matmul(whitener.T, whitened)
    if products.basis is not None:
        step = matmul(products.basis.forward[0].T, in_basis)
    level = problem.moments.mean[0, d:] + (residuals.shift - matmul(residuals.row_shift, step))
    nothing = jnp.zeros_like(whitener, shape=d)
    solution = Solution(
        coef=step if residuals.coef is None else residuals.coef + step,
        level=level,
        residual_ss=_squares_after(in_basis, joint),
        total_ss=problem.moments.scatter[0, d:],
        minimum_norm=MinimumNorm(jnp.zeros_like(whitener), nothing, nothing),
        needs_refit=needs_refit,
    )
    noise = _cancellation(in_basis, diagonal(products.scatter[0]), residuals.squares)
    # Squares below the least float are lost, and fewer are so small the larger their mean is.
    least = problem.moments.count[0] * float(jnp.finfo(noise.dtype).tiny)
    flushed = least * jnp.fmin(jnp.sqrt(least / residuals.squares) / 3, 1)
    return _unless_noise(solution, noise + jnp.where((residuals.cross != 0).any(0), flushed, 0))


def closed_form(
    found: Solution,
    whitener: Float[Array, "d d"],
    at: NormalEquations,
    problem: NormalEquations,
    joint: JointProducts,
) -> Solution:
    """A function with the solution's derivative: Σ⁻¹ times the change in the normal equations.

    ``found`` and ``whitener`` are those of the problem ``at``; ``problem`` and ``joint`` move.
    """
    (products, residuals), d, weight = joint, len(whitener), at.moments.weight[0]
    step = _in_basis(
        found.coef if residuals.coef is None else found.coef - residuals.coef, products
    )
    cross = residuals.cross - matmul(products.scatter[0], step)
    pull = _ridges(problem) * problem.moments.weight[0] * found.coef
    whitened = matmul(products.coordinates(whitener[None])[0], cross)
    whitened, _ = _with_own_ridges(at, whitener, whitened - matmul(whitener, pull))
    coef = matmul(whitener.T, whitened) / weight
    by_slopes = -2 * weight * (_ridges(at) * found.coef * coef).sum(0)
    if options.current().refine or products.basis is not None:  # else no column is redundant
        coef += _minimum_norm_change(found, whitener, at, problem, products)
    return Solution(
        coef=coef,
        level=problem.moments.mean[0, d:],
        residual_ss=_squares_after(step, joint) + by_slopes,
        total_ss=problem.moments.scatter[0, d:],
        minimum_norm=found.minimum_norm,
        needs_refit=found.needs_refit,
    )


def _minimum_norm_change(
    found: Solution,
    whitener: Float[Array, "d d"],
    at: NormalEquations,
    problem: NormalEquations,
    products: Products,
) -> Float[Array, "d t"]:
    """A function whose derivative is that of the way in which redundant columns share a slope.

    The slopes have the least norm βᵀMβ, so NMβ = 0 for the null directions N. As those turn, by
    dN = −N dΣ Σ⁺, and as M changes, the slopes must move along them to keep it so.
    """
    coef, (null, metric, per_square) = found.coef, found.minimum_norm
    moving = per_square * problem.moments.scatter[0, : len(coef)]
    if at.penalty.factors is not None:
        assert problem.penalty.factors is not None
        # A factor of 0 has no ratio to its metric, so the least of the others' serves for all.
        follows = (per_square == 0) & (at.penalty.factors > 0) & (null != 0).any(0)
        scale = jnp.where(follows, safe_divide(metric, at.penalty.factors), jnp.inf).min()
        scale = jnp.where((per_square == 0) & follows.any(), scale, 0)
        moving += scale * problem.penalty.factors
    pulled = _in_basis(matmul(whitener.T, matmul(whitener, metric[:, None] * coef)), products)
    turning = matmul(products.coordinates(null[None])[0], matmul(products.scatter[0], pulled))
    return matmul(null.T, turning / at.moments.weight[0] - matmul(null, moving[:, None] * coef))


def minimum_norm_in(
    null: Float[Array, "d d"],
    units: Float[Array, " d"],
    ridged: Bool[Array, ""],
    columns: rank.Columns,
    problem: NormalEquations,
) -> MinimumNorm:
    """The minimum-norm rule along ``null``, which is orthonormal in ``units``."""
    metric, squares = units * units, problem.moments.scatter[0, : len(units)]
    # The units of a ridge are held within a multiple of the columns' own.
    by_penalty = (ridged & (metric < columns.variance / (65 * epsilon(units)))) | ~columns.varies
    return MinimumNorm(
        null * columns.varies[None].astype(null.dtype),
        metric,
        jnp.where(by_penalty, 0, metric / squares),
    )


def squares_of_targets(joint: JointProducts) -> Float[Array, "1 t"]:
    """The sums of squares of the targets themselves, from the products of their residuals."""
    products, residuals = joint
    if residuals.coef is None:
        return residuals.squares[None]
    return _squares_after(-_in_basis(residuals.coef, products), joint)[None]


def conditioning_of_slopes(
    of_factor: Conditioning, structure: Full, solution: Solution
) -> Conditioning:
    """Slopes lose digits sooner than densities do, and so does a small residual sum of squares."""
    unresolved = of_factor.unresolved | is_past_one_pass(structure)
    from_a_small_difference = ~(solution.residual_ss >= 1e-4 * solution.total_ss).all()
    return Conditioning(
        unresolved | (inflation(structure) > 100) | from_a_small_difference, unresolved
    )


def inflation(structure: Full) -> Float[Array, "1 d"]:
    """The variance behind each whitened coordinate. The largest estimates the condition."""
    return rank.noise_share(structure.whiteners, jnp.abs(structure.variances))


def is_past_one_pass(structure: Full) -> Bool[Array, "1 d"]:
    """Whether one pass leaves the slopes fewer than a third of their digits."""
    noise = rank.resolution(structure.variances) / 8 * inflation(structure)
    return ~(noise <= rank.tolerable_share(noise))


def negligible_penalty(problem: NormalEquations) -> Float[Array, "1 d"]:
    """The penalty on each column beside whose variance it is too small to count toward the rank.

    Rounding, and not such a penalty, would decide how redundant columns share their slope.
    """
    d, ridge = len(problem.centroids.centre), problem.blend.added
    variances = problem.blend.mix(problem.moments.scatter[:, :d])
    return jnp.where(ridge > epsilon(variances) ** 0.5 * variances, 0, ridge)


def depends_on_null(
    directions: rank.Directions, joint: JointProducts, weight: Float[Array, " 1"]
) -> Bool[Array, ""]:
    """Whether a target correlates with a null direction, which then is small and not redundant."""
    residuals = joint.residuals
    covariances = matmul(directions.rows, residuals.cross / weight[0])
    return _follows_null(directions, covariances, residuals.squares / weight[0])


def within_one_pass(
    solution: Solution, structure: Full, directions: rank.Directions, rows: Summarised
) -> tuple[Solution, Bool[Array, "1 d"]]:
    """What of a refined solution holds, given the scatter's noise; and where the slopes do not."""
    weight, d = rows.moments.weight, len(solution.coef)
    own, of_targets = jnp.split(rows.variances, [d])
    noise = rank.resolution(own) / 8 * rank.noise_share(structure.whiteners, own[None])
    sums = sums_about_origin(rows, Preconditioner(bases=directions.rows[None], coef=solution.coef))
    follows = _follows_null(directions, sums.second[0, :d, d:] / weight, of_targets)
    lost = ~(noise <= rank.tolerable_share(noise)) | follows
    return _unless_noise(solution, weight * _cancellation(solution.coef, own, of_targets)), lost


def _follows_null(
    directions: rank.Directions, covariances: Float[Array, "d t"], variances: Float[Array, " t"]
) -> Bool[Array, ""]:
    null, explained = directions.is_null[:, None], jnp.square(covariances)
    by_tilt = (jnp.where(null, 0, explained) * directions.noise[:, None]).sum(0)
    by_rounding = rank.resolution(directions.noise) * variances
    return (null & (explained > (by_tilt + by_rounding)[None])).any()


def _cancellation(
    coef: Float[Array, "d t"], of_rows: Float[Array, " d"], of_targets: Float[Array, " t"]
) -> Float[Array, " t"]:
    """The noise in residual sums of squares that are worked out from these sums of squares."""
    return rank.resolution(of_rows) / 8 * (of_targets + (coef * (coef * of_rows[:, None])).sum(0))


def _unless_noise(solution: Solution, noise: Float[Array, " t"]) -> Solution:
    """``solution``, with NaN for a residual sum whose root ``noise`` may move by a hundredth.

    Noise no greater than the rounding of the targets themselves takes nothing from an exact fit.
    """
    squares, eps = jnp.maximum(solution.residual_ss, 0), epsilon(noise)
    holds = 50 * noise <= squares + 50 * eps**2 * solution.total_ss
    return solution._replace(residual_ss=jnp.where(holds, squares, jnp.nan))


def _ridges(problem: NormalEquations) -> Float[Array, "#d #t"]:
    """The ridge on each slope, on the scale of the covariance."""
    (factors, extra), shared = problem.penalty, problem.blend.added.T
    if extra is None:
        return shared
    return shared + (extra[None] if factors is None else jnp.outer(factors, extra))


def _with_own_ridges(
    problem: NormalEquations, whitener: Float[Array, "d d"], whitened: Float[Array, "d t"]
) -> tuple[Float[Array, "d t"], Bool[Array, " t"] | None]:
    """Whitened slopes under the ridge that was factored, as they are under each target's own."""
    factors, extra = problem.penalty
    return (whitened, None) if extra is None else damp(whitener, factors, extra, whitened)


def _in_basis(coef: Float[Array, "d t"], products: Products) -> Float[Array, "d t"]:
    return products.coordinates(coef.T[None])[0].T


def _squares_after(step: Float[Array, "d t"], joint: JointProducts) -> Float[Array, " t"]:
    """The residuals' sums of squares, once the slopes have moved by ``step`` in the basis."""
    products, residuals = joint
    return residuals.squares - (
        step * (2 * residuals.cross - matmul(products.scatter[0], step))
    ).sum(0)
