"""The status codes, and their messages. Traced code cannot raise, so models carry a code."""

import enum
from collections.abc import Sequence
from typing import Protocol

import jax
import numpy as np
from jaxtyping import Array, Int

Fault = Int[Array, "*batch 3"]
"""A status, then the class and the column at fault, or −1 for each that does not apply."""


class Status(enum.IntEnum):
    """The values of ``model.status``. :func:`check` turns them into errors."""

    OK = 0
    NOT_FINITE = 1
    BAD_LABEL = 2
    BAD_WEIGHT = 3
    BAD_CATEGORY = 4
    BAD_PRIORS = 5
    BAD_BLEND = 6
    BAD_PENALTY = 7
    TOO_FEW_ROWS = 8
    SINGULAR = 9
    SINGULAR_CLASS = 10
    ZERO_VARIANCE = 11
    ILL_CONDITIONED = 12
    BAD_COVARIANCE = 13
    PENALISED = 14
    NO_FREEDOM = 15
    BAD_FOLD = 16
    INDEFINITE = 17
    SWAMPED = 18
    OVERFLOW = 19
    CANCELLED = 20
    NOT_A_SUBSET = 21
    BAD_POSITION = 22
    BAD_FACTOR = 23
    BAD_PRECISION = 24
    LARGE_INTEGERS = 25
    SMALL_WEIGHTS = 26
    LARGE_WEIGHTS = 27
    UNRESOLVED = 28
    UNDERFLOW = 29
    SMALL_RESIDUALS = 30


_MESSAGES = {
    Status.UNRESOLVED: (
        "One pass and one factorisation cannot resolve this data{label}, and options(refine=False) "
        "allows no more: it is singular, or nearly so. Use refine=True, a larger ridge, or float64."
    ),
    Status.LARGE_INTEGERS: (
        "Some values, such as timestamps, are too large for their differences to survive at this "
        "precision{column}. Subtract an origin before they become float32, or use float64."
    ),
    Status.UNDERFLOW: (
        "Some values vary by so little that their weighted squares underflow at this precision"
        "{column}. Put them in larger units, divide the weights by the largest, or use float64."
    ),
    Status.SMALL_WEIGHTS: (
        "The weights are so small that weighted sums underflow at this precision. "
        "Divide them by the largest, or use float64."
    ),
    Status.LARGE_WEIGHTS: (
        "The weights are so large that weighted sums overflow at this precision. "
        "Divide them by the largest, or use float64."
    ),
    Status.CANCELLED: (
        "What subtraction leaves{label}{column} cannot be told from rounding error: the rows taken "
        "away held all, or nearly all, the weight or the variance there. Summarise the rest anew."
    ),
    Status.NOT_A_SUBSET: (
        "Subtraction leaves a negative weight or variance{label}, or a mean or variance with no "
        "rows. Subtract only rows that were added, with the weights that they now have."
    ),
    Status.BAD_POSITION: "A class or column that was asked for is out of range. Count them from 0.",
    Status.BAD_FACTOR: (
        "The Cholesky factor has a zero on its diagonal{column}, is not finite, or overflows "
        "when squared or inverted. Keep its diagonal from zero, as softplus does."
    ),
    Status.BAD_PRECISION: (
        "The precision given is not finite, symmetric and positive definite. Add to its diagonal, "
        "or train a factor with from_cholesky."
    ),
    Status.NOT_FINITE: (
        "The input holds NaN or infinity{column}. Impute them, or give those rows zero weight."
    ),
    Status.OVERFLOW: (
        "The input holds values too large to square and sum at this precision{column}. "
        "Rescale them, use float64, or give those rows zero weight."
    ),
    Status.SWAMPED: (
        "A few huge values, such as fill values, hide the other rows' variation at this "
        "precision{column}. Remove those rows, give them zero weight, or use float64."
    ),
    Status.INDEFINITE: (
        "The covariance given is indefinite{label}: it has a negative variance in some direction"
        "{column}. Clip its eigenvalues at zero, or add to its diagonal."
    ),
    Status.BAD_LABEL: (
        "A label is out of range: y must hold whole numbers in [0, n_classes), and groups in "
        "[0, n_groups). Encode the labels, raise that number, or give those rows zero weight."
    ),
    Status.BAD_WEIGHT: (
        "A weight is negative or not finite, or a membership is, or a decay is outside [0, 1]. "
        "Use zero to leave a row out."
    ),
    Status.BAD_CATEGORY: (
        "A value is negative, out of range, NaN or infinity{column}. Binary features lie in "
        "[0, 1], and categories are whole numbers in [0, n_categories). "
        "Recode it, raise n_categories, or for NaN use missing='marginalize'."
    ),
    Status.BAD_PRIORS: (
        "priors must be non-negative with a finite sum, and give weight to a class that has rows."
    ),
    Status.BAD_BLEND: "pooling and shrinkage must lie in [0, 1].",
    Status.BAD_PENALTY: (
        "ridge, smoothing and alpha must be finite and non-negative, as must penalty_factor, and a "
        "path's ridges positive."
    ),
    Status.TOO_FEW_ROWS: (
        "There are too few rows{label}{column}: the weights are all zero, or sum to no more than "
        "ddof takes away. Add rows, scale the weights up, or use ddof=0."
    ),
    Status.SINGULAR: (
        "The covariance is singular at this precision{column}. Drop constant and redundant "
        "columns, add rows, add shrinkage or a ridge, or use allow_singular=True."
    ),
    Status.SINGULAR_CLASS: (
        "The covariance is singular{label}{column}: it has too few rows, or zero variance in some "
        "direction. Use pooling, shrinkage, smoothing or a ridge (reg_param in scikit-learn's "
        "terms), or a kind that shares one covariance."
    ),
    Status.ZERO_VARIANCE: (
        "The pooled covariance is singular{column}: there is zero variance within classes in a "
        "direction where their means differ, or less than moments alone can resolve. Add rows, use "
        "shrinkage, a ridge or smoothing, or if this fit was to moments, fit from the rows."
    ),
    Status.ILL_CONDITIONED: (
        "The columns are too ill-conditioned to solve at this precision{column}. Fit from the rows "
        "and not from moments, use float64, drop redundant columns, or use a larger ridge."
    ),
    Status.BAD_COVARIANCE: "The covariance given is not symmetric, or holds NaN or infinity.",
    Status.PENALISED: "A ridge biases the fit, so t tests and intervals do not hold. Use ridge=0.",
    Status.NO_FREEDOM: (
        "No residual degrees of freedom are left. Add rows or, if the weights are inverse "
        "variances and not counts, use weighting='precision'."
    ),
    Status.SMALL_RESIDUALS: (
        "The residuals are too small to measure at this precision. Fit from the rows and not from "
        "moments (under jit, with solver='qr'), use float64, or if the target is tiny, rescale it."
    ),
    Status.BAD_FOLD: (
        "A row number in folds is out of range, or appears twice. Count rows from 0, and pad short "
        "folds with -1."
    ),
}


class _HasFault(Protocol):
    @property
    def fault(self) -> Fault: ...


class _HoldsModel(Protocol):
    @property
    def model_(self) -> _HasFault: ...


def check(
    model: _HasFault | _HoldsModel,
    *,
    classes: Sequence[object] | np.ndarray | None = None,
    features: Sequence[object] | np.ndarray | None = None,
) -> None:
    """Raise a ``ValueError`` that names the cause and the remedy, if ``model`` has a fault.

    Call it outside ``jit``.

    Args:
        model: A model, a summary or a fitted wrapper. Of a stack, the first fault is reported.
        classes: Names to show in place of class numbers.
        features: Names to show in place of column numbers.

    Returns:
        None, if the status is OK.

    >>> mv.check(mv.discriminant.fit(X[:101], y[:101], 3))
    Traceback (most recent call last):
    ValueError: The covariance is singular in class 2 (column 0): it has too few rows, ...
    """
    record = model.model_ if hasattr(model, "model_") else model
    if isinstance(record.fault, jax.core.Tracer):
        raise TypeError("check cannot read a traced model: return the model, and check it outside.")
    faults = jax.device_get(jax.block_until_ready(record.fault))  # raises if memory ran out
    if not faults[..., 0].any():
        return
    where = np.argwhere(faults[..., 0])[0]
    status, label, column = faults[tuple(where)].tolist()
    message = _MESSAGES[status].format(
        label="" if label < 0 else f" in class {label if classes is None else classes[label]}",
        column=""
        if column < 0
        else f" (column {column if features is None else features[column]})",
    )
    error = ValueError(f"Model {where.tolist()} of the batch: {message}" if where.size else message)
    vars(error)["status"] = Status(status)  # so that a caller can try the remedy
    raise error
