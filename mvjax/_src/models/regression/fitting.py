"""Fitting, from rows or from moments."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from mvjax._src.core import checks, options
from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.checks import Rows, Weights
from mvjax._src.core.compiled import compiled, staged
from mvjax._src.core.dtypes import epsilon, working_dtype
from mvjax._src.core.feature_names import with_targets, without_targets
from mvjax._src.core.records import is_concrete
from mvjax._src.core.transforms import is_traced
from mvjax._src.io.staging import HostBatch
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.models.regression.dual import solve_dual
from mvjax._src.models.regression.model import Regression, Targets, checked_batch, finished
from mvjax._src.models.regression.normal_equations import inflation
from mvjax._src.models.regression.primal import Primal, solve_primal
from mvjax._src.models.regression.problem import LeastSquares, Penalty
from mvjax._src.models.regression.ridges import Fit, checked_factors, checked_ridge, fit_own_ridges
from mvjax._src.models.regression.units import target_scales
from mvjax._src.moments.record import Moments, check_form
from mvjax._src.moments.rows import summarise
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.summarised import Summarised


@staged("intercept", "solver")
def fit(
    X: Rows,
    y: Targets,
    *,
    weights: Weights = None,
    ridge: ArrayLike = 0.0,
    penalty_factor: ArrayLike | None = None,
    intercept: bool = True,
    solver: Literal["normal", "qr"] = "normal",
) -> Regression:
    """Minimise Σ w (y − b − xᵀβ)² + ridge·Σᵢ penalty_factorᵢ·βᵢ², for each target.

    Args:
        X: n × d rows. With fewer rows than features, the dual problem is solved.
        y: n targets, or n × t for several.
        weights: Each row's w; by default 1.
        ridge: The penalty on the slopes: one number, or one for each target.
        penalty_factor: What multiplies the ridge for each feature; by default 1. A feature with 0
            is not penalised.
        intercept: Whether to fit b, or hold it at 0.
        solver: ``"normal"`` takes one pass over the rows, and a second if the conditioning calls
            for it. ``"qr"`` always takes three.

    Returns:
        The regression. If it cannot be fitted, its ``status`` says why and it predicts NaN.

    >>> mv.regression.fit(X[:, :3], X[:, 3]).coef.shape
    (3,)
    """
    checks.choice("solver", solver, ("normal", "qr"))
    rows = checked_batch(X, y, weights)
    t, refinements = np.size(y) // len(rows.X), 2 if solver == "qr" else 0
    task = LeastSquares(t, intercept, refinements)
    return solve(task, None, rows, ridge, penalty_factor, vector=jnp.ndim(y) == 1).model


@compiled("between_targets", names=with_targets)
def joint_moments(
    X: Rows, y: Targets, *, weights: Weights = None, between_targets: bool = True
) -> Moments:
    """The moments of rows with their targets as the last columns, without joining the arrays.

    Args:
        X, y, weights: As in :func:`fit`.
        between_targets: Whether to keep the targets' products with each other. No regression
            needs them, and without them time and memory are linear in the targets.

    Returns:
        Moments of d + t columns, for :func:`from_moments`.

    >>> mv.regression.joint_moments(X[:, :3], X[:, 3]).mean.shape
    (4,)
    """
    rows = checked_batch(X, y, weights)
    t = np.size(y) // len(rows.X)
    return summarise(rows, n_targets=0 if between_targets or t == 1 else t)


@staged("n_targets", "intercept", names=without_targets)
def from_moments(
    moments: Moments,
    *,
    n_targets: int | None = None,
    ridge: ArrayLike = 0.0,
    penalty_factor: ArrayLike | None = None,
    intercept: bool = True,
) -> Regression:
    """Regress the last columns of some moments on the others.

    Args:
        moments: The result of :func:`joint_moments` or :func:`mvjax.moments.compute`.
        n_targets: How many columns are targets. By default it is the moments' own ``n_targets``;
            or else one, and results then have no target axis.
        ridge, penalty_factor, intercept: As in :func:`fit`.

    Returns:
        The regression. With no rows to refine against, nearly dependent columns give it
        ``Status.ILL_CONDITIONED``.

    >>> mv.regression.from_moments(mv.moments.compute(X)).coef.shape
    (3,)
    """
    check_form(moments, classes=False, full=True, regression=True)
    t = (moments.n_targets or 1) if n_targets is None else n_targets
    checks.whole_number("n_targets", t, 1, len(moments.mean) - 1)
    if moments.n_targets not in (0, t):
        raise ValueError(f"n_targets is {t}, but the moments are of {moments.n_targets} targets.")
    task, vector = LeastSquares(t, intercept), n_targets is None and t == 1
    return solve(task, moments, None, ridge, penalty_factor, vector=vector).model


def solves_dual(rows: Batch | HostBatch) -> bool:
    """Whether a fit to these rows alone solves the dual problem, and so needs no moments."""
    return len(rows.X) < rows.X.shape[1]


def solve(
    task: LeastSquares,
    moments: Moments | None,
    rows: Batch | HostBatch | None,
    ridge: ArrayLike,
    penalty_factor: ArrayLike | None,
    *,
    vector: bool = False,
) -> Fit:
    """The regression for ``rows``, for their joint moments, or for both."""
    if moments is not None:
        d, dtype = len(moments.mean) - task.n_targets, moments.mean.dtype
    else:
        assert rows is not None
        d, dtype = rows.X.shape[1], working_dtype(rows.X, rows.targets)
    checks.size_limit("The slopes", (d, task.n_targets), dtype, "Fit fewer targets at a time")
    ridge, factors = checked_ridge(ridge, task.n_targets), checked_factors(penalty_factor, d, dtype)

    def with_ridge(ridge: ArrayLike, extra: Array | None = None) -> Fit:
        penalty = Penalty(factors, extra)
        if moments is None and rows is not None and solves_dual(rows):
            batch = Batch._make(map(as_jit_argument, rows))  # host rows are read in one piece
            return solve_dual(batch, ridge, penalty, task.intercept, vector)
        return _fit_primal(task, ridge, penalty, rows, moments, vector)

    if np.ndim(ridge):
        return fit_own_ridges(with_ridge, checks.real("ridge", ridge).astype(dtype))
    return with_ridge(ridge)


def _fit_primal(
    task: LeastSquares,
    ridge: ArrayLike,
    penalty: Penalty,
    rows: Batch | HostBatch | None,
    moments: Moments | None,
    vector: bool,
) -> Fit:
    """The primal solution. An eager call tries again for residuals that it did not resolve."""

    def attempt(
        task: LeastSquares, source: Batch | HostBatch | Summarised | None, moments: Moments | None
    ) -> tuple[Fit, Array]:
        found = solve_primal(task, ridge, penalty, source, moments)
        return _of_primal(found, ridge, task.intercept, rows is not None, vector)

    source = rows if rows is not None or moments is None or task.intercept else Summarised(moments)
    fit, unresolved = attempt(task, source, moments)
    may_retry = source is not None and options.current().refine and is_concrete(unresolved)
    if not (may_retry and not is_traced((fit, source)) and jax.device_get(unresolved)):
        return fit
    thorough = dataclasses.replace(task, refinements=2)
    if rows is not None and ((units := target_scales(rows)) != 1).any():
        fit, _ = attempt(thorough, rows._replace(targets=rows.targets / units[None]), None)
        return fit._replace(model=_in_units(fit.model, units[0] if vector else units), reread=True)
    return fit if jax.device_get(fit.model.status) else attempt(thorough, source, moments)[0]


@jax.jit
def _in_units(model: Regression, units: Array) -> Regression:
    """The regression of the targets times ``units``."""

    def squares(values: Array) -> Array:
        scaled = jnp.square(jnp.sqrt(values) * units)
        return jnp.where((scaled < jnp.finfo(units.dtype).tiny) & (values > 0), jnp.nan, scaled)

    return model.replace(
        coef=model.coef * units[None],
        intercept=model.intercept * units,
        level=model.level * units,
        residual_ss=squares(model.residual_ss),
        total_ss=squares(model.total_ss),
    )


@functools.partial(jax.jit, static_argnames=("intercept", "had_rows", "vector"))
def _of_primal(
    found: Primal, ridge: ArrayLike, intercept: bool, had_rows: bool, vector: bool
) -> tuple[Fit, Bool[Array, ""]]:
    """The regression, and whether its sums of squares have lost digits."""
    (moments, centroids, *_), (structure, fault, null, _, solution) = found.problem, found.factors
    model = Regression(
        coef=solution.coef,
        intercept=solution.level - matmul(centroids.centre, solution.coef),
        centre=centroids.centre,
        level=solution.level,
        whitener=structure.whiteners[0],
        rank=structure.ranks[0],
        condition=jnp.fmax(lax.stop_gradient(inflation(structure).max()), 1),
        count=moments.count[0],
        weight=moments.weight[0],
        residual_ss=solution.residual_ss,
        total_ss=solution.total_ss,
        ridge=jnp.asarray(ridge, centroids.centre.dtype),
        has_intercept=intercept,
        null_space=null,
        variances=structure.variances[0],
        fault=fault,
    )
    model = finished(model, found.problem.penalty.factors, vector=vector)
    squares = lax.stop_gradient(model.residual_ss)
    least = model.count * float(jnp.finfo(squares.dtype).tiny / epsilon(squares))
    unresolved = ~((squares == 0) | (squares > lax.stop_gradient(least))).all()
    return Fit(model, found.ill_conditioned & had_rows, solution.needs_refit), unresolved
