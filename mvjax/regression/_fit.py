"""Fitting, from rows or from moments."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from mvjax._core import checks
from mvjax._core.checks import Rows, Weights
from mvjax._core.compiled import compiled, refine_if, staged
from mvjax._rows.batch import Batch
from mvjax._rows.staging import HostBatch
from mvjax.moments import Moments, check_form, summarise
from mvjax.regression._dual import solve_dual
from mvjax.regression._model import Regression, Targets, checked_batch, finished
from mvjax.regression._primal import first_attempt, refine


@staged("intercept", "solver")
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
        solver: ``"normal"`` takes one pass over the rows, and a second if the conditioning calls
            for it. ``"qr"`` always takes three.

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
    moments, t = summarise(rows), np.size(y) // len(rows.X)
    if solver == "qr":
        model = first_attempt(moments, t, ridge, intercept).model
        return finished(refine(refine(model, moments, rows), moments, rows), vector=vector)
    model, _ = estimate(moments, rows, t, ridge, intercept)
    return finished(model, vector=vector)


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


@staged("n_targets", "intercept")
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
    model, _ = estimate(moments, None, t, ridge, intercept)
    return finished(model, vector=n_targets is None)


def estimate(
    moments: Moments,
    rows: Batch | HostBatch | None,
    n_targets: int,
    ridge: ArrayLike,
    intercept: bool,
) -> tuple[Regression, Bool[Array, ""]]:
    """The regression for joint moments, and whether it needed refining.

    ``rows`` are those behind the moments, if they can be read again.
    """
    attempt = first_attempt(moments, n_targets, ridge, intercept)
    needed = attempt.unreliable if rows is None else attempt.improvable
    return refine_if(needed, refine, attempt.model, moments, rows), needed
