"""Fitting, from rows or from moments."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from mvjax import _checks, _status
from mvjax._checks import Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels.control import worst_case
from mvjax._kernels.products import working_dtype
from mvjax._status import Status
from mvjax.moments import Moments
from mvjax.moments._algebra import require
from mvjax.moments._passes import of_features
from mvjax.regression._dual import solve_dual
from mvjax.regression._model import Regression, Targets, checked, finished
from mvjax.regression._primal import Stage, first_stage, next_stage, residual_moments


@compiled("intercept", "solver")
def fit(
    X: Rows,
    y: Targets,
    *,
    weights: Weights = None,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
    solver: str = "normal",
) -> Regression:
    """Minimise Σ w (y − b − xᵀβ)² + ridge·‖β‖², for one target or a column each of several.

    ``solver="normal"`` takes one pass over the rows, and a second to refine if the conditioning
    calls for it. Past the reach of the normal equations it sets ``Status.ILL_CONDITIONED``.
    ``solver="qr"`` serves those problems, in three passes. With fewer rows than features, both
    solve the dual.
    """
    _checks.choice("solver", solver, ("normal", "qr"))
    X, Y, weights = checked(X, y, weights)
    vector = jnp.ndim(y) == 1
    if len(X) < X.shape[1]:
        return finished(solve_dual(X, Y, weights, ridge, intercept), vector=vector)

    def refine(stage: Stage) -> Stage:
        return next_stage(stage, residual_moments(stage, X, Y, weights))

    first = first_stage(joint_moments(X, Y, weights=weights), Y.shape[1], ridge, intercept)
    if solver == "qr":
        return conclude(refine(refine(first)), vector=vector)
    last = lax.cond(worst_case(first.doubtful), refine, lambda same: same, first)
    # The second pass found columns that the first could not tell from redundant ones.
    beyond = (last.model.rank > first.model.rank) & (last.model.ridge == 0)
    return conclude(last._replace(unresolved=last.unresolved | beyond), vector=vector)


@compiled()
def joint_moments(X: Rows, y: Targets, *, weights: Weights = None) -> Moments:
    """The moments of ``X`` with ``y`` appended as its last columns, without joining the arrays."""
    X, Y, weights = checked(X, y, weights)
    return of_features(_side_by_side, None, (X, Y), weights)


@compiled("n_targets", "intercept")
def from_moments(
    moments: Moments,
    *,
    n_targets: int | None = None,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
) -> Regression:
    """Regress the moments' last column, or their last ``n_targets``, on the others.

    With no rows to refine against, it sets ``Status.ILL_CONDITIONED`` sooner than :func:`fit`.
    """
    require(moments, classes=False, full=True)
    t = 1 if n_targets is None else n_targets
    _checks.whole("n_targets", t, 1, len(moments.mean) - 1)
    return conclude(first_stage(moments, t, ridge, intercept), vector=n_targets is None)


def from_passes(
    moments: Moments,
    another_pass: Callable[[Stage], Moments],
    *,
    n_targets: int,
    ridge: ArrayLike,
    intercept: bool,
) -> tuple[Regression, int]:
    """Outside ``jit``: refine as far as QR, if need be, and say how many passes that made in all.

    ``another_pass`` returns a stage's ``residual_moments``, however the rows are stored.
    """
    stage, passes = first_stage(moments, n_targets, ridge, intercept), 1
    again = bool(stage.doubtful)
    while again and passes < 3:
        last, stage, passes = stage, next_stage(stage, another_pass(stage)), passes + 1
        again = bool(stage.unresolved) or int(stage.model.rank) > int(last.model.rank)
    return conclude(stage, vector=False), passes


@compiled("vector")
def conclude(stage: Stage, *, vector: bool) -> Regression:
    """The stage's model, at fault if the stage is unresolved."""
    fault = _status.first(stage.model.fault, _status.flag(stage.unresolved, Status.ILL_CONDITIONED))
    return finished(stage.model.replace(fault=fault), vector=vector)


def _side_by_side(_: None, block: tuple[Array, Array]) -> tuple[Array, ...]:
    return tuple(a.astype(working_dtype(*block)) for a in block)
