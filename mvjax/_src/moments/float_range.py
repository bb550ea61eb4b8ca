"""Faults of weights and values that are valid, but beyond what the float type can sum."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from mvjax._src.core import checks, faults, options
from mvjax._src.core.branching import worst_case
from mvjax._src.core.dtypes import epsilon
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Fault, Status
from mvjax._src.linalg.arithmetic import Compensated, safe_divide
from mvjax._src.ops.runtime.batch import Batch

_SPACINGS = 32  # a deviation of this many floats' spacings keeps the variance right to 1e-4


def of_large_weights(weight: Array) -> Checks:
    """Check that each sum of weights leaves room to multiply by it."""
    info = jnp.finfo(weight.dtype)
    return faults.flag(weight > float(info.max * info.eps), Status.LARGE_WEIGHTS)


def are_small(weight: Array, count: Array) -> Bool[Array, "..."]:
    """Whether the mean weight is so small that its products with squares may underflow."""
    info = jnp.finfo(weight.dtype)
    return (weight > 0) & (weight < count * float(info.tiny / info.eps**2))


@functools.partial(jax.jit, inline=True)
def rescale_weights(weights: Array, ddof: ArrayLike) -> tuple[Array, ArrayLike]:
    """Both times the power of two that brings small weights near 1. No covariance changes."""
    if weights.dtype.kind != "f" or weights.dtype.itemsize < 4:
        return weights, ddof
    info = jnp.finfo(weights.dtype)
    largest = jnp.minimum(lax.stop_gradient(weights).max(initial=info.tiny), 1)
    unit = lax.reduce_precision(largest, info.nexp, 0)
    return weights / unit, checks.scalars(unit, ddof=ddof)[0] / unit


@dataclasses.dataclass(frozen=True)
class Spread:
    """What the checks read of one summary. A single row of ``squares`` may pool the classes."""

    count: Float[Array, " k"]
    weight: Float[Array, " k"]
    mean: Compensated
    squares: Float[Array, "#k d"]

    @classmethod
    def of(cls, count: Array, weight: Array, mean: Compensated, squares: Array) -> "Spread":
        """The spread of moments with or without a class axis."""
        mean, squares = jax.tree.map(jnp.atleast_2d, (mean, squares))
        return cls(
            *lax.stop_gradient((jnp.atleast_1d(count), jnp.atleast_1d(weight), mean, squares))
        )

    @functools.cached_property
    def spacing(self) -> Float[Array, "k d"]:
        """The step between floats at each mean."""
        return epsilon(self.weight) * jnp.abs(self.mean.value)

    @functools.cached_property
    def min_sum_of_squares(self) -> Float[Array, "k 1"]:
        """A sum over classes like each one that is right to 1e-3, though terms are flushed."""
        least = 32 * len(self.weight) * float(jnp.finfo(self.weight.dtype).tiny)
        return least * jnp.maximum(self.count, self.weight)[:, None]

    @property
    def is_faint(self) -> Bool[Array, "k d"]:
        """Whether a column's squares are under that. It is never so for a class with no rows."""
        return self.squares.sum(0, keepdims=True) < self.min_sum_of_squares

    def is_within(self, deviation: Float[Array, "k d"]) -> Bool[Array, "k d"]:
        """Whether the squares are less than a class would have with this ``deviation``."""
        return self.squares < self.weight[:, None] * deviation**2


def are_rounded(spread: Spread, *, fades: bool = False) -> Bool[Array, "k d"]:
    """Whether a column varies by so few of float32's steps that rounding has shaped its variance.

    A computed constant, such as a sum of shares, also varies by a step, and only its size tells it
    from a timestamp. So the column must be past the whole numbers that floats hold. Or it must be
    past a thousand, with many rows and under one step of deviation, where a fit would drop it;
    unless its variance ``fades``, as that of any column does while it stands still.
    """
    if spread.squares.dtype != jnp.float32:
        return jnp.zeros_like(spread.mean.value, bool)
    spacing = spread.spacing
    may_be_dropped = (spacing >= 2**-13) & (spread.count[:, None] >= 16) & (not fades)
    is_large = spacing >= 2
    least = lax.select(is_large, _SPACINGS * spacing, spacing)
    return (spread.squares > 0) & (is_large | may_be_dropped) & spread.is_within(least)


def of_given_means(means: Array, variances: Array) -> Checks:
    """Check that float32's steps at a column's means are not a good part of every deviation.

    One class may lie that far out, as a mixture's component of fill values does.
    """
    if means.dtype != jnp.float32:
        return []
    spacing = epsilon(means) * jnp.abs(means)
    coarse = (spacing >= 2) & (variances > 0) & (variances < jnp.square(_SPACINGS * spacing))
    return faults.flag(jnp.atleast_2d(coarse).all(0), Status.LARGE_INTEGERS)


def underflow(spread: Spread, steps: Float[Array, "#k d"] | None = None) -> Bool[Array, "k d"]:
    """Whether a column varies, but by too little for its weighted squares to be summed.

    That it varies shows in a mean that is inexact, or in ``steps`` between values that it holds.
    Beside live columns, one at the very bottom of the range is dead, and counts as constant.
    """
    info, mean = jnp.finfo(spread.squares.dtype), spread.mean
    dead = jnp.minimum(100 * float(info.tiny / info.eps), spread.squares.max())
    shown = (mean.error != 0) & (jnp.abs(mean.value) > dead)
    if steps is not None:  # a larger step, which would show in the squares, is to another class
        per_row = safe_divide(spread.weight, spread.count)[:, None]
        is_flushed = per_row * steps * steps < spread.min_sum_of_squares
        shown |= is_flushed & (jnp.abs(steps) > dead)
    # In a larger column, squares this small come of weights that have faded, and not of its unit.
    is_small = spread.weight[:, None] * spread.spacing**2 < spread.min_sum_of_squares
    return spread.is_faint & is_small & shown


def of_columns(spread: Spread, steps: Array | None = None, *, fades: bool = False) -> Checks:
    """Check that the floats hold each column's variation."""
    return [
        faults.flag_column(are_rounded(spread, fades=fades), Status.LARGE_INTEGERS),
        faults.flag_column(underflow(spread, steps), Status.UNDERFLOW),
    ]


def steps_to_first_row(batch: Batch, mean: Float[Array, "k d"]) -> Float[Array, "k d"]:
    """How far the first row lies from each mean, if it has weight."""
    first = jax.tree.map(lambda a: a[:1], batch)
    row = jnp.hstack([a.astype(mean.dtype) for a in (first.X, first.targets) if a is not None])
    if batch.weights is None and not batch.is_soft:
        return row - mean
    return jnp.where(first.has_weight()[:, None], row - mean, 0)


def of_merged(a: Fault, b: Fault, spread: Spread, steps: Float[Array, "k d"]) -> Fault:
    """The first fault of two summaries, whose means are ``steps`` apart, or of their merge.

    A fault of range is none once the other rows outweigh it.
    """
    each_fault, columns = jnp.stack([a, b]), jnp.arange(spread.squares.shape[1], dtype=a.dtype)

    def is_still(code: Status, holds: Array) -> Array:
        named = (each_fault[:, :1] == int(code)) & (each_fault[:, 2:] == columns[None])
        return holds & named.any(0, keepdims=True)

    is_coarse = spread.is_within(_SPACINGS * spread.spacing)
    rounded = are_rounded(spread, fades=True) | is_still(Status.LARGE_INTEGERS, is_coarse)
    small = are_small(spread.weight, spread.count)
    faint = underflow(spread, steps) | is_still(Status.UNDERFLOW, spread.is_faint)
    others = each_fault
    for code in Status.LARGE_INTEGERS, Status.SMALL_WEIGHTS, Status.UNDERFLOW:
        others = faults.unless(others, code, True)
    return faults.first(
        others[0],
        others[1],
        faults.flag_column(~jnp.isfinite(spread.squares), Status.OVERFLOW),
        faults.flag(
            small.any() & (each_fault[:, 0] == Status.SMALL_WEIGHTS.value), Status.SMALL_WEIGHTS
        ),
        faults.flag_column(rounded, Status.LARGE_INTEGERS),
        faults.flag_column(faint, Status.UNDERFLOW),
    )


def may_lose_integers(given: jnp.dtype, weight: Array, mean: Array, squares: Array) -> Array:
    """Whether the ``given`` type is of integers, and each column's spread too fine for floats."""
    if not _outgrows(given, mean.dtype):
        return jnp.zeros_like(mean, bool)
    spacing = jnp.abs(mean) * epsilon(mean)
    return (spacing >= 2) & (squares < weight[..., None] * (_SPACINGS * spacing) ** 2)


def _outgrows(given: jnp.dtype, floats: jnp.dtype) -> bool:
    return given.kind in "iu" and 8 * given.itemsize > jnp.finfo(floats).nmant


def of_integers(batch: Batch, weight: Array, mean: Array, squares: Array) -> Checks:
    """Check that no column of integers loses its variation within a class in becoming floats."""
    k, d = mean.shape
    weight = weight.sum(keepdims=True) if len(squares) < k else weight  # for a pooled scatter
    found: list[Checks] = []
    for start, values in (0, batch.X), (batch.X.shape[1], batch.targets):
        if values is None or not _outgrows(values.dtype, mean.dtype):
            continue
        columns = slice(start, start + values.shape[1])
        at_risk = may_lose_integers(values.dtype, weight, mean[:, columns], squares[:, columns])

        def varying(at_risk: Array, values: Array = values) -> Array:
            labels = (
                jnp.asarray(batch.labels).argmax(1) if batch.is_soft else batch.label_indices(k)
            )
            labels = jnp.where(batch.has_weight(), labels, k)
            highest = jax.ops.segment_max(values, labels, k)
            return at_risk & (highest > jax.ops.segment_min(values, labels, k))

        if options.current().refine:  # only integers that are this large pay for a second reading
            lost = lax.cond(worst_case(at_risk.any()), varying, lambda none: none, at_risk)
        else:
            lost = varying(at_risk)
        in_place = jnp.pad(lost, ((0, 0), (start, d - columns.stop)))
        found.append(faults.flag_column(in_place, Status.LARGE_INTEGERS))
    return found
