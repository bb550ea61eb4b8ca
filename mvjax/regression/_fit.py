"""Fitting, from rows or from moments."""

import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from mvjax._core import checks
from mvjax._core.checks import Rows, Weights
from mvjax._core.compiled import as_jit_argument, compiled, staged
from mvjax._estimation import estimator, least_squares
from mvjax._estimation.problem import Estimate, Task
from mvjax._estimation.refinement import resolved_directions
from mvjax._estimation.regularisation import Regularisation
from mvjax._linalg.arithmetic import matmul
from mvjax._linalg.structures import Full
from mvjax._rows.batch import Batch
from mvjax._rows.staging import HostBatch
from mvjax.moments import Moments, check_form, summarise, with_class_axis
from mvjax.regression._dual import solve_dual
from mvjax.regression._model import Regression, Targets, checked_batch, finished, join_targets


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
    t, refinements = np.size(y) // len(rows.X), 2 if solver == "qr" else 0
    return solve(None, rows, t, ridge, intercept, jnp.ndim(y) == 1, refinements)[0]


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
    return solve(moments, None, t, ridge, intercept, n_targets is None)[0]


class HostFit(NamedTuple):
    """A regression, and what its caller must keep or warn about.

    Attributes:
        passes: How often the rows were read.
        directions: If the rows could not be read again, in how many directions the moments
            resolve the variance, and in how many there may be any. None too with several ridges.
    """

    model: Regression
    passes: int
    directions: tuple[Array, Array] | None


def solves_dual(rows: Batch | HostBatch) -> bool:
    """Whether a fit to these rows alone solves the dual problem, and so needs no moments."""
    return len(rows.X) < rows.X.shape[1]


def fit_on_host(
    rows: HostBatch | None,
    moments: Moments | None,
    n_targets: int,
    ridges: Iterable[float],
    *,
    intercept: bool,
    vector: bool,
) -> HostFit:
    """The regression for ``rows``, which have n × t targets, for their joint moments, or for both.

    Args:
        ridges: One, or one for each target.
        vector: Whether to drop the axis of a single target.
    """
    fits = [solve(moments, rows, n_targets, ridge, intercept, vector) for ridge in ridges]
    model, (_, reread) = join_targets([model for model, _ in fits]), fits[-1]
    directions = None
    if rows is None and moments is not None and model.whitener is not None:
        directions = resolved_directions(moments, model.whitener, model.rank)
    return HostFit(model, 1 + int(jax.device_get(reread)), directions)


def solve(
    moments: Moments | None,
    rows: Batch | HostBatch | None,
    n_targets: int,
    ridge: ArrayLike,
    intercept: bool,
    vector: bool = False,
    refinements: int = 0,
) -> tuple[Regression, Bool[Array, ""] | bool]:
    """The regression for ``rows``, their joint moments, or both; and whether it read them again."""
    if moments is None and rows is not None and solves_dual(rows):
        batch = Batch._make(map(as_jit_argument, rows))  # host rows are read in one piece
        return finished(solve_dual(batch, ridge, intercept), vector=vector), False
    task = Task(centred=intercept, n_targets=n_targets, refinements=refinements)
    options = Regularisation(ridge=ridge)
    options.check_shared()
    scatters = None if moments is None else with_class_axis(moments)
    found = estimator.estimate(task, options, rows, scatters)
    return _of_estimate(found, ridge, intercept, vector), rows is not None and found.doubtful


@functools.partial(jax.jit, static_argnames=("intercept", "vector"))
def _of_estimate(found: Estimate, ridge: ArrayLike, intercept: bool, vector: bool) -> Regression:
    (moments, layout, _), (structure, fault, _, _, solution) = found.problem, found.factors
    assert isinstance(structure, Full)
    assert solution is not None
    model = Regression(
        **solution._asdict(),
        intercept=solution.level - matmul(layout.centre, solution.coef),
        centre=layout.centre,
        whitener=structure.whiteners[0],
        rank=structure.ranks[0],
        condition=jnp.fmax(lax.stop_gradient(least_squares.inflation(structure).max()), 1),
        count=moments.count[0],
        weight=moments.weight[0],
        ridge=jnp.asarray(ridge, layout.centre.dtype),
        has_intercept=intercept,
        fault=fault,
    )
    return finished(model, vector=vector)
