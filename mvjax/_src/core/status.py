"""Faults that depend on values. Traced code cannot raise, so models carry them instead."""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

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


class Check(NamedTuple):
    """A condition that sets a status wherever it holds, laid out by class and column.

    Checks cost next to nothing until :func:`first` reduces them, all at once.
    """

    failed: Bool[Array, "#k #d"]
    status: Status
    names_class: bool = False
    names_column: bool = False


Checks: TypeAlias = Check | Fault | Sequence["Checks"]


def unless(fault: Fault, status: Status, dropped: Array | bool) -> Fault:
    """``fault``, or none where it is ``status`` and ``dropped`` holds."""
    dropped = jnp.asarray((fault[..., 0] == int(status)) & dropped)
    none = np.broadcast_to(np.array([0, -1, -1], fault.dtype), fault.shape)
    return lax.select(lax.broadcast_in_dim(dropped, fault.shape, range(dropped.ndim)), none, fault)


def flag(failed: ArrayLike, status: Status) -> Check:
    """``status`` if any of ``failed`` holds."""
    return Check(lax.broadcast(anywhere(jnp.asarray(failed)), (1, 1)), status)


def anywhere(holds: Bool[Array, "..."]) -> Bool[Array, ""]:
    """``holds.any()``. A CPU compiles that as three programs, but a search as one."""
    if isinstance(holds.size, int) and 32 < holds.size <= 4096:
        return lax.argmax(jnp.append(False, holds), 0, jnp.int32) > 0
    return holds.any()


def flag_column(failed: Bool[Array, "*k d"], status: Status, *, by_class: bool = False) -> Check:
    """``status``, naming a column in which ``failed`` holds; and the class too if ``by_class``."""
    failed = failed.reshape(-1, failed.shape[-1])
    return Check(failed, status, by_class and len(failed) > 1, True)


def flag_class(failed: Bool[Array, "#k *d"], status: Status) -> Check:
    """``status``, naming the first class for which ``failed`` holds, if there are several."""
    return Check(failed.reshape(len(failed), -1), status, len(failed) > 1)


def first(*checks: Checks) -> Fault:
    """The first of some checks and earlier faults to have failed. List causes before effects."""
    faults: list[Fault] = []
    flat = jax.tree.leaves(checks, is_leaf=lambda node: isinstance(node, Check))
    for are_checks, group in itertools.groupby(flat, lambda item: isinstance(item, Check)):
        run = list(group)
        faults += [_reduce(run)] if are_checks else run
    return functools.reduce(_either, faults) if faults else jnp.array([0, -1, -1], jnp.int32)


def _reduce(checks: list[Check]) -> Fault:
    shape = np.broadcast_shapes(*(check.failed.shape for check in checks))
    # Each cell gets the number of the first check that fails in it, so one minimum finds the cause.
    numbers = jnp.full(shape, len(checks), jnp.int32)
    for number, check in reversed(list(enumerate(checks))):
        failed = lax.broadcast_in_dim(check.failed, shape, (0, 1))
        numbers = lax.select(failed, lax.full_like(numbers, number), numbers)
    cells = lax.iota(jnp.int32, numbers.size).reshape(shape)
    number, cell = lax.reduce(
        (numbers, cells), (np.int32(len(checks)), np.int32(0)), _least, (0, 1)
    )
    codes, *names = np.array([*(check[1:] for check in checks), (0, 0, 0)], np.int32).T

    def culprit(named: np.ndarray, place: Callable[[Array, np.int32], Array]) -> Array | np.int32:
        if not named.any():
            return np.int32(-1)
        found = place(cell, np.int32(shape[1]))
        return lax.select_n(number, *(found if name else np.int32(-1) for name in named))

    code = lax.select_n(number, *codes)
    return jnp.stack([code, culprit(names[0], lax.div), culprit(names[1], lax.rem)])


def _least(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    takes_a = (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return lax.select(takes_a, a[0], b[0]), lax.select(takes_a, a[1], b[1])


@jax.jit
def _either(a: Fault, b: Fault) -> Fault:
    # Part by part, so that code which reads only the status never works out the culprit.
    ours, theirs = (
        lax.split(fault, (1, 1, 1), fault.ndim - 1) for fault in jnp.broadcast_arrays(a, b)
    )
    has_failed = ours[0] != 0
    return jnp.concatenate(
        [lax.select(has_failed, *pair) for pair in zip(ours, theirs, strict=True)], -1
    )


def first_index(failed: Bool[Array, " m"]) -> Int[Array, ""]:
    """Where ``failed`` first holds, or −1."""
    return jnp.where(failed.any(), failed.argmax(), -1)


def of_sums(sums: Array, squares: Array) -> Checks:
    """Check that each column's sum, and its sum of squares, is finite."""
    return [
        flag_column(~jnp.isfinite(sums), Status.NOT_FINITE),
        flag_column(~jnp.isfinite(squares), Status.OVERFLOW),
    ]


def of_weights(weights: Array | None) -> Checks:
    """Check that no weight is negative or not finite."""
    if weights is None:
        return []
    return flag(~((weights >= 0) & jnp.isfinite(weights)), Status.BAD_WEIGHT)


def of_labels(y: Array, n_classes: int, weights: Array | None) -> Checks:
    """Check the weights, and that no row with weight has a label outside the classes."""
    code = y.astype(jnp.int32)
    failed = (code < 0) | (code >= n_classes) | (code.astype(y.dtype) != y)
    if weights is not None:
        failed &= weights != 0
    return [of_weights(weights), flag(failed, Status.BAD_LABEL)]


def of_options(*, blends: Sequence[Array] = (), penalties: Sequence[Array] = ()) -> Checks:
    """Check that ``blends`` lie in [0, 1] and ``penalties`` in [0, ∞)."""
    return [
        *(flag(~((x >= 0) & (x <= 1)), Status.BAD_BLEND) for x in blends),
        *(flag(~((x >= 0) & (x < jnp.inf)), Status.BAD_PENALTY) for x in penalties),
    ]


def of_parameters(means: Array, symmetric: ArrayLike) -> Checks:
    """Check that the means that a user gave are finite, and the covariances ``symmetric``."""
    return [
        flag(~jnp.isfinite(means), Status.NOT_FINITE),
        flag(jnp.logical_not(symmetric), Status.BAD_COVARIANCE),
    ]


def nan_if_faulty(fault: Fault, values: Array) -> Array:
    """``values``, or NaN after a fault. It multiplies, so that gradients become NaN too."""
    sound = fault[..., 0] == 0
    sound = sound.reshape(sound.shape + (1,) * (values.ndim - sound.ndim))
    return values * jnp.where(sound, 1, jnp.nan).astype(values.dtype)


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
