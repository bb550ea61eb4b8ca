"""The normal equations, and the step that refines them.

Forming XᵀX squares the condition number. But its Cholesky factor is good enough to whiten the
rows, roughly, and the moments of the whitened rows and the residuals are well conditioned. Solving
again from those corrects the first solution. This is the shifted Cholesky QR factorisation of
Fukaya et al. (2020), with iterative refinement. Every pass yields moments, so each is blocked,
sharded, streamed and differentiated like any other.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from mvjax._core import checks, status
from mvjax._core.compiled import compiled
from mvjax._core.dtypes import epsilon
from mvjax._core.status import Status
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import diagonal, from_diagonal, matmul, safe_divide
from mvjax._linalg.cholesky import whitener_of
from mvjax._linalg.rank import Scatter
from mvjax._passes.class_sums import Frame
from mvjax._rows.batch import Batch
from mvjax._rows.sample import typical_steps
from mvjax._rows.staging import HostBatch
from mvjax.moments import Moments, summarise, totals_of
from mvjax.regression._model import Regression, fault_of


class Attempt(NamedTuple):
    """A solution from one Cholesky factorisation.

    Attributes:
        improvable: Whether another pass over the rows could add digits.
        unreliable: Whether the equations are too near singular for the solution to be used.
    """

    model: Regression
    improvable: Bool[Array, ""]
    unreliable: Bool[Array, ""]


class _Equations(NamedTuple):
    """Mean products of the rows, in the basis of ``gram``, and of a model's residuals."""

    gram: Scatter
    cross: Float[Array, "d t"]
    residual_variance: Float[Array, " t"]
    row_mean: Float[Array, " d"]
    residual_mean: Float[Array, " t"]


class SecondPass(NamedTuple):
    """The moments of the rows in ``frame``, with the residuals of its solution appended."""

    frame: Frame
    moments: Moments
    typical_steps: Float[Array, " d"]


def second_moments(moments: Moments, intercept: bool) -> Array:
    """Mean products: about the mean if there is an intercept, and else about the origin."""
    covariance = safe_divide(moments.scatter, moments.weight)
    return covariance if intercept else covariance + moments.mean[:, None] * moments.mean[None]


@compiled("n_targets", "intercept")
def first_attempt(moments: Moments, n_targets: int, ridge: ArrayLike, intercept: bool) -> Attempt:
    """Solve from the moments of the rows with their targets appended."""
    start = with_no_slopes(moments, n_targets, ridge, intercept)
    equations = _equations(start, moments, None)
    gram = equations.gram.matrix + from_diagonal(jnp.full_like(start.centre, _penalty(start)))
    columns = rank.Columns(diagonal(gram), start.centre)
    whitener = whitener_of(gram, columns.varies)
    condition = lax.stop_gradient(rank.noise_share(whitener, jnp.abs(columns.variance)).max())
    definite = rank.is_definite(whitener, 2 * columns.noise(passes=1))
    unreliable = ~definite | _is_past_one_pass(condition, columns)
    whitener = jnp.where(definite, whitener, 0)
    model = _corrected(start, equations, whitener, whitener, jnp.zeros_like(start.coef))
    from_a_small_difference = (model.residual_ss < 1e-4 * model.total_ss).any()
    improvable = unreliable | (condition > 100) | from_a_small_difference
    model = model.replace(
        rank=columns.varies.sum(dtype=jnp.int32), condition=jnp.fmax(condition, 1)
    )
    return Attempt(model, improvable & (model.status == 0), unreliable & (model.status == 0))


def with_no_slopes(
    moments: Moments, n_targets: int, ridge: ArrayLike, intercept: bool
) -> Regression:
    """The model that predicts the mean, or zero without an intercept."""
    d = len(moments.mean) - n_targets
    (ridge,) = checks.scalars(moments.mean, ridge=ridge)
    mean = moments.mean if intercept else jnp.zeros_like(moments.mean)
    total_ss = moments.weight * diagonal(second_moments(moments, intercept))[d:]
    return Regression(
        coef=jnp.zeros_like(moments.scatter[:d, d:]),
        intercept=mean[d:],
        centre=mean[:d],
        level=mean[d:],
        whitener=None,
        rank=jnp.int32(0),
        condition=jnp.ones_like(ridge),
        count=moments.count,
        weight=moments.weight,
        residual_ss=total_ss,
        total_ss=total_ss,
        ridge=ridge,
        has_intercept=intercept,
        fault=fault_of(moments, ridge),
    )


def refine(model: Regression, moments: Moments, rows: Batch | HostBatch | None) -> Regression:
    """Solve again, minding null directions: from another pass over ``rows``, if there are any."""
    return solve_carefully(
        model, moments, None if rows is None else read_again(model, moments, rows)
    )


def read_again(model: Regression, moments: Moments, rows: Batch | HostBatch) -> SecondPass:
    """Take the moments of the roughly whitened rows, and of the residuals of ``model``."""
    frame = _rough_frame(model, moments)
    return SecondPass(frame, summarise(rows, frame=frame), typical_steps(rows))


@compiled()
def _rough_frame(model: Regression, moments: Moments) -> Frame:
    gram, _, columns = _gram_for_rank(model, moments)
    # The refined solution does not depend on this one, so derivatives may hold it fixed.
    coef, level = lax.stop_gradient((model.coef, model.level))
    basis, _ = rank.rough_whitener(gram, columns)
    return Frame(origins=model.centre[None], bases=basis[None], coef=coef, level=level)


@compiled()
def solve_carefully(model: Regression, moments: Moments, second: SecondPass | None) -> Regression:
    """The solution on all directions that are not null, which has least norm along the others."""
    if second is None:
        t = model.coef.shape[1]
        start = with_no_slopes(moments, t, model.ridge, model.has_intercept)
        passes, equations = 1, _equations(start, moments, None)
    else:
        start = model.replace(coef=second.frame.coef, level=second.frame.level)
        passes, equations = 2, _equations(start, second.moments, second.frame.bases[0])
    gram, counted_ridge, columns = _gram_for_rank(start, moments)
    varies, penalty = columns.varies[None], jnp.full_like(start.centre, _penalty(start))

    rough, columns = rank.rough_whitener(gram, columns)
    masked = jnp.where(varies, rough, 0)
    along_rough = equations.gram.along(masked) + rank.diagonal_along(masked, counted_ridge)
    directions = rank.principal_directions(along_rough, rough, columns.noise(passes))

    # Least norm is a linear constraint on the slopes. The rows say nothing along null directions,
    # so adding it to the equations as a penalty makes them definite and moves nothing else.
    own = columns.own_units()
    units = jnp.where(start.ridge > 0, columns.common_units(), own)
    null, _ = rank.orthonormalise(directions.rows, directions.is_null, units)
    constraint, _ = rank.orthonormalise(
        null * units[None] * units[None], directions.is_null, 1 / own
    )
    constraint = jnp.where(varies, constraint, 0)
    penalised = gram + from_diagonal(penalty - counted_ridge) + matmul(constraint.T, constraint)
    basis, _ = rank.rough_whitener(penalised, columns._replace(variance=diagonal(penalised)))
    basis = jnp.where(varies, basis, 0)
    constrained = matmul(basis, constraint.T)
    along_basis = equations.gram.along(basis) + rank.diagonal_along(basis, penalty)
    last = whitener_of(along_basis + matmul(constrained, constrained.T), columns.varies)
    whitener = matmul(last, basis)

    pull = penalty[:, None] * start.coef + matmul(constraint.T, matmul(constraint, start.coef))
    coordinates = matmul(last, equations.gram.coordinates(basis))
    result = _corrected(start, equations, whitener, coordinates, pull)
    condition = lax.stop_gradient(rank.noise_share(whitener, jnp.abs(columns.variance)).max())
    fault = status.flag(~jnp.isfinite(whitener), Status.ILL_CONDITIONED)
    if second is None:
        lost = _is_past_one_pass(condition, columns) | _depends_on_null(directions, equations)
        fault = status.first(fault, status.flag(lost, Status.ILL_CONDITIONED))
    else:
        steps = second.typical_steps.astype(own.dtype)
        standardised, _ = rank.orthonormalise(directions.rows, directions.is_null, own)
        swamped = rank.swamped_columns(standardised, columns, steps)
        fault = status.first(status.flag_column(swamped, Status.SWAMPED), fault)
    return result.replace(
        whitener=jnp.where(varies, rank.without_null_parts(whitener, null, units), 0),
        rank=(~directions.is_null).sum(dtype=jnp.int32),
        condition=jnp.fmax(condition, 1),
        fault=status.first(start.fault, fault),
    )


def _penalty(model: Regression) -> Float[Array, ""]:
    """The ridge, on the scale of mean products."""
    return safe_divide(model.ridge, model.weight)


def _gram_for_rank(model: Regression, moments: Moments) -> tuple[Array, Array, rank.Columns]:
    """The rows' mean products with the ridge that counts toward their rank; it; and the columns.

    A ridge too small beside a column's variance does not count. Rounding, and not the ridge, would
    decide how redundant columns share their slope.
    """
    d, penalty = len(model.centre), _penalty(model)
    gram = second_moments(moments, model.has_intercept)[:d, :d]
    counted = jnp.where(penalty > epsilon(gram) ** 0.5 * diagonal(gram), penalty, 0)
    gram, counted, centre = lax.stop_gradient(
        (gram + from_diagonal(counted), counted, model.centre)
    )
    return gram, counted, rank.Columns(diagonal(gram), centre)


def _equations(model: Regression, moments: Moments, basis: Array | None) -> _Equations:
    d, second = len(model.centre), second_moments(moments, model.has_intercept)
    # The first pass's mean is the model's centre, but for its rounding.
    mean = totals_of(moments).mean.error if basis is None else moments.mean
    mean *= float(model.has_intercept)
    gram = Scatter(second[:d, :d], basis)
    return _Equations(gram, second[:d, d:], diagonal(second)[d:], mean[:d], mean[d:])


def _corrected(
    model: Regression,
    equations: _Equations,
    whitener: Float[Array, "d d"],
    coordinates: Float[Array, "d d"],
    pull: Float[Array, "d t"],
) -> Regression:
    """``model`` after a Newton step, given the penalties' gradient ``pull``.

    ``whitener`` is that of the penalised equations, and ``coordinates`` the same in their basis.
    """
    whitened_step = matmul(coordinates, equations.cross) - matmul(whitener, pull)
    coef = model.coef + matmul(whitener.T, whitened_step)
    step = matmul(coordinates.T, whitened_step)
    explained = (step * (2 * equations.cross - matmul(equations.gram.matrix, step))).sum(0)
    level = model.level + equations.residual_mean - matmul(equations.row_mean, step)
    return model.replace(
        coef=coef,
        intercept=level - matmul(model.centre, coef),
        level=level,
        whitener=whitener,
        residual_ss=model.weight * jnp.maximum(equations.residual_variance - explained, 0),
    )


def _is_past_one_pass(condition: Array, columns: rank.Columns) -> Bool[Array, ""]:
    """Whether one pass leaves the slopes fewer than a third of their digits."""
    return ~(rank.resolution(columns.variance) / 8 * condition <= rank.tolerable_share(condition))


def _depends_on_null(directions: rank.Directions, equations: _Equations) -> Bool[Array, ""]:
    """Whether a target correlates with a null direction, which then is small and not redundant."""
    explained = jnp.square(matmul(directions.rows, equations.cross))
    null = directions.is_null[:, None]
    by_tilt = (jnp.where(null, 0, explained) * directions.noise[:, None]).sum(0)
    by_rounding = rank.resolution(directions.noise) * equations.residual_variance
    return (null & (explained > (by_tilt + by_rounding)[None])).any()
