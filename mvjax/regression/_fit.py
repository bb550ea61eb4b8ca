"""Fitting, from rows or from moments."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from mvjax._core import checks, status
from mvjax._core.checks import Rows, Weights
from mvjax._core.compiled import compiled
from mvjax._core.status import Status
from mvjax._core.transforms import worst_case
from mvjax._rows.staging import HostBatch
from mvjax.moments import Moments, check_form, summarise
from mvjax.regression._dual import solve_dual
from mvjax.regression._model import Regression, Targets, checked_batch, finished
from mvjax.regression._primal import Stage, first_stage, next_stage, residual_moments


@compiled("intercept", "solver")
def fit(
    X: Rows,
    y: Targets,
    *,
    weights: Weights = None,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
    solver: Literal["normal", "qr"] = "normal",
) -> Regression:
    """Minimise Σ w (y − b − xᵀβ)² + ridge·‖β‖².

    Args:
        X: n × d rows. With fewer rows than features, the dual problem is solved.
        y: n targets, or n × t for several.
        weights: Each row's w; by default 1.
        ridge: The penalty on the slopes.
        intercept: Whether to fit b, or hold it at 0.
        solver: ``"normal"`` takes one pass over the rows, and more if the conditioning calls for
            them. ``"qr"`` always takes three.

    Returns:
        The regression. If it cannot be fitted, its ``status`` says why and it predicts NaN.

    >>> mv.regression.fit(X[:, :3], X[:, 3]).coef.shape
    (3,)
    """
    checks.choice("solver", solver, ("normal", "qr"))
    rows = checked_batch(X, y, weights)
    vector = jnp.ndim(y) == 1
    if len(rows.X) < rows.X.shape[1]:
        return finished(solve_dual(rows, ridge, intercept), vector=vector)

    def refine(stage: Stage) -> Stage:
        return next_stage(stage, residual_moments(stage, rows))

    first = first_stage(summarise(rows), np.size(y) // len(rows.X), ridge, intercept)
    if solver == "qr":
        return conclude(refine(refine(first)), vector=vector)
    last = lax.cond(worst_case(first.doubtful), refine, lambda same: same, first)
    # The second pass found columns that the first could not tell from redundant ones.
    beyond = (last.model.rank > first.model.rank) & (last.model.ridge == 0)
    return conclude(last._replace(unresolved=last.unresolved | beyond), vector=vector)


@compiled()
def joint_moments(X: Rows, y: Targets, *, weights: Weights = None) -> Moments:
    """The moments of rows with their targets as the last columns, without joining the arrays.

    Args:
        X, y, weights: As in :func:`fit`.

    Returns:
        Moments of d + t columns, for :func:`from_moments`.

    >>> mv.regression.joint_moments(X[:, :3], X[:, 3]).mean.shape
    (4,)
    """
    return summarise(checked_batch(X, y, weights))


@compiled("n_targets", "intercept")
def from_moments(
    moments: Moments,
    *,
    n_targets: int | None = None,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
) -> Regression:
    """Regress the last columns of some moments on the others.

    Args:
        moments: The result of :func:`joint_moments` or :func:`mvjax.moments.compute`.
        n_targets: How many columns are targets. By default one is, and results have no target axis.
        ridge, intercept: As in :func:`fit`.

    Returns:
        The regression. With no rows to refine against, nearly dependent columns give it
        ``Status.ILL_CONDITIONED``.

    >>> mv.regression.from_moments(mv.moments.compute(X)).coef.shape
    (3,)
    """
    check_form(moments, classes=False, full=True)
    t = 1 if n_targets is None else n_targets
    checks.whole_number("n_targets", t, 1, len(moments.mean) - 1)
    return conclude(first_stage(moments, t, ridge, intercept), vector=n_targets is None)


def from_passes(
    moments: Moments,
    rows: HostBatch,
    *,
    n_targets: int,
    ridge: ArrayLike,
    intercept: bool,
) -> tuple[Regression, int]:
    """Outside ``jit``: refine as far as QR, if need be, and count the passes."""
    stage, passes = first_stage(moments, n_targets, ridge, intercept), 1
    again = bool(stage.doubtful)
    while again and passes < 3:
        last, stage, passes = stage, next_stage(stage, residual_moments(stage, rows)), passes + 1
        again = bool(stage.unresolved) or int(stage.model.rank) > int(last.model.rank)
    return conclude(stage, vector=False), passes


@compiled("vector")
def conclude(stage: Stage, *, vector: bool) -> Regression:
    """The stage's model, at fault if the stage is unresolved."""
    fault = status.first(stage.model.fault, status.flag(stage.unresolved, Status.ILL_CONDITIONED))
    return finished(stage.model.replace(fault=fault), vector=vector)
