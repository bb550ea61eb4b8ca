"""A regression's error on other rows: from their moments, or fold by fold."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mvjax._src.core import checks, faults
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import cast_floats, epsilon, working_dtype
from mvjax._src.core.status import Fault
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.models.regression.fitting import fit
from mvjax._src.models.regression.model import Regression, predict
from mvjax._src.models.regression.path import RidgePath, path_errors
from mvjax._src.moments.record import Moments, check_form, diagonal_of, totals_of
from mvjax._src.moments.rows import summarise
from mvjax._src.ops.runtime.batch import Batch


@compiled()
def mean_squared_error(model: Regression, moments: Moments) -> Float[Array, "*t"]:
    """The weighted mean squared error of ``model`` on the rows behind some joint moments.

    No row is read, so a ridge can be chosen on streamed data. The error is a difference of sums of
    squares, and so is resolved only down to 32 eps of the target's variance plus Σᵢ βᵢ²·var(xᵢ): in
    float32, to an R² of about 0.99999. A smaller one is given as NaN.

    Args:
        model: The regression.
        moments: The result of :func:`joint_moments`, for any rows and targets like the model's.

    Returns:
        The error for each target; NaN if either argument has a fault, or there are no rows.

    >>> model = mv.regression.fit(X[::2, :3], X[::2, 3])
    >>> held_out = mv.regression.joint_moments(X[1::2, :3], X[1::2, 3])
    >>> round(float(mv.regression.mean_squared_error(model, held_out)), 2)
    0.04
    """
    checks.not_a_stack(model)
    check_form(moments, classes=False, full=True, regression=True)
    d, t = len(model.centre), model.level.size
    if len(moments.mean) != d + t or moments.n_targets not in (0, t):
        raise ValueError(f"The model has {d} features and {t} targets; got {moments}.")
    eps = epsilon(moments.scatter)
    model, moments = cast_floats((model, moments), working_dtype(model.coef, moments.scatter))
    coef, squares = model.coef.reshape(d, t), diagonal_of(moments).scatter
    own, cross = moments.scatter[:d, :d], moments.scatter[:d, d:]
    mean, mean_error = totals_of(moments).mean
    step = (mean - jnp.concatenate([model.centre, model.level.ravel()])) + mean_error
    bias = step[d:] - matmul(step[:d], coef)
    spread = squares[d:] - (coef * (2 * cross - matmul(own, coef))).sum(0)
    noise = 32 * eps * (squares[d:] + matmul(squares[:d], jnp.square(coef)))
    error = jnp.maximum(spread, 0) + moments.weight * jnp.square(bias)
    error = jnp.where(error >= noise, error, jnp.nan) / moments.weight
    fault = faults.first(model.fault, moments.fault)
    return faults.nan_if_faulty(fault, error).reshape(model.level.shape)


def fold_errors(
    rows: Batch, ridges: np.ndarray, intercept: bool, folds: Sequence[tuple[np.ndarray, np.ndarray]]
) -> list[tuple[RidgePath, Float[Array, " t"]]]:
    """For each pair of row numbers, to fit and to test: the errors, and the targets' variances."""
    n, longest, results = len(rows.X), max(len(test) for _, test in folds), []
    for train, test in folds:  # rows are chosen by weight, so all folds share their compiled code
        copies = np.bincount(np.arange(n)[train], minlength=n).astype(np.int32)
        padded = np.resize(np.arange(n)[test], longest).astype(np.int32)
        weights, held_out, variances = _fold(rows, copies, padded, len(np.arange(n)[test]))
        path = _held_out_errors(rows._replace(weights=weights), ridges, intercept, held_out)
        results.append(jax.block_until_ready((path, variances)))
    return results


def _held_out_errors(
    rows: Batch, ridges: np.ndarray, intercept: bool, held_out: Batch
) -> RidgePath:
    """A path's errors. A ridge of 0 chooses among slopes by another rule, so it has its own fit."""
    is_zero = ridges == 0
    positive = np.where(is_zero, ridges.max() or 1, ridges)
    path = path_errors(rows, positive, intercept, held_out=held_out)
    if not is_zero.any():
        return path
    assert rows.targets is not None
    model = fit(rows.X, rows.targets, weights=rows.weights, intercept=intercept)
    errors, fault = _with_model(path, is_zero, model, held_out)
    return path.replace(loo_error=errors, fault=fault)


@jax.jit
def _with_model(
    path: RidgePath, chosen: Array, model: Regression, held_out: Batch
) -> tuple[Array, Fault]:
    X, _, weights, targets = held_out.zero_unweighted_extremes()
    assert weights is not None
    assert targets is not None
    errors = matmul(weights, jnp.square(targets - predict(model, X))) / weights.sum()
    errors = jnp.where(chosen[:, None], errors[None], path.loo_error)
    return errors, faults.first(path.fault, model.fault)


@jax.jit
def _fold(rows: Batch, copies: Array, test: Array, count: Array) -> tuple[Array, Batch, Array]:
    w = rows.weights_or_ones(working_dtype(rows.X, rows.targets))
    held_out = jax.tree.map(lambda a: a[test], rows)
    held_out = held_out._replace(weights=jnp.where(jnp.arange(len(test)) < count, w[test], 0))
    assert held_out.targets is not None
    targets = summarise(Batch(held_out.targets, weights=held_out.weights), diagonal=True)
    return w * copies.astype(w.dtype), held_out, targets.variance()
