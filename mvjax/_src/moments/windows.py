"""The moments of rolling windows, and of all rows so far.

A window is the merge of its core, a run of whole chunks of rows, with the few rows outside that
run. Cores are merged from chunks, and nothing is ever subtracted. So a row leaves no trace in a
window that does not hold it, and a long window costs what a short one does.
"""

import math
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from mvjax._src.core import checks, faults
from mvjax._src.core.checks import Rows, Weights
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import epsilon, working_dtype
from mvjax._src.core.status import Status
from mvjax._src.linalg.arithmetic import matmul, safe_divide, two_sum
from mvjax._src.moments import float_range
from mvjax._src.moments.record import (
    Moments,
    from_totals,
    merge_unchecked,
    scatter_settings,
    totals_of,
)
from mvjax._src.moments.stacks import as_stack, check_stack_size, checked_stack, nan_unless_valid
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.shards import on_every_device
from mvjax._src.ops.window_moments import Series, WindowMoments, Windows, window_moments

Parts = TypeVar("Parts")

_LONGER_STEP = "Take a longer step, fewer rows at a time, or diagonal=True"


@compiled("window", "step", "diagonal")
def rolling(
    X: Rows, window: int, *, step: int = 1, weights: Weights = None, diagonal: bool = False
) -> Moments:
    """The moments of every complete window of consecutive rows, with a status each.

    The cost does not grow with ``window``, and a NaN or a spike leaves no trace once it has passed.

    Args:
        X: n × d rows, the oldest first.
        window: How many rows a window holds.
        step: How many rows lie between the starts of two windows.
        weights: How many copies of each row there are; by default one.
        diagonal: Keep the variances alone, at O(d) a row.

    Returns:
        A stack whose member i is what :func:`compute` gives for ``X[i * step:][:window]``.

    >>> mv.moments.rolling(X, 50, step=10).covariance(ddof=1).shape
    (11, 4, 4)
    """
    X, w = _series(X, weights)
    checks.whole_number("window", window, 1, len(X))
    checks.whole_number("step", step, 1)
    check_stack_size(X, (len(X) - window) // step + 1, diagonal, _LONGER_STEP)
    starts, least = jnp.arange(0, len(X) - window + 1, step, jnp.int32), _chunk_rows(step)
    size = min(range(least, 2 * least), key=lambda size: (window + 1) % size)  # fewest rows over

    # Wherever a window starts, it holds this many whole chunks.
    n_chunks = max((window + 1) // size - 1, 0)
    first_chunk = (starts + size - 1) // size
    members = starts[:, None] + jnp.arange(window - n_chunks * size, dtype=jnp.int32)[None]
    members += jnp.where(members < first_chunk[:, None] * size, 0, jnp.int32(n_chunks * size))
    windows, cores = Windows(members, w[members]), None
    if n_chunks:
        windows = windows._replace(core=first_chunk)
        cores = _runs(_chunks(X, w, jnp.ones(size, w.dtype), diagonal), n_chunks)
    parts = window_moments(Series(X=X, cores=cores, diagonal=diagonal), windows)
    seen = _rows_seen(w, weights)
    return checked_stack(parts, seen[starts + window] - seen[starts], X.dtype)


@compiled("step", "weighting", "diagonal")
def running(
    X: Rows,
    *,
    decay: ArrayLike = 1.0,
    step: int = 1,
    weighting: Literal["frequency", "reliability"] = "frequency",
    weights: Weights = None,
    diagonal: bool = False,
) -> Moments:
    """The moments of all rows so far, after each row, with older rows fading if ``decay`` is set.

    Args:
        X: n × d rows, the oldest first.
        decay: What each new row multiplies the weights of all earlier ones by, from 0 to 1. It is
            pandas' ``1 − alpha``, or ``0.5 ** (1 / halflife)``.
        step: Keep the moments after rows 0, ``step``, 2 × ``step`` and so on.
        weighting: ``"frequency"`` reads weights as numbers of copies. ``"reliability"`` rescales
            them to sum to the effective number of rows, (Σw)² / Σw², so that ``ddof=1`` is
            unbiased, as in pandas' ``ewm(...).cov()``.
        weights: The weight of each row while it is the newest; by default one. Every later member
            holds a row, however faintly, so give a row with NaN a weight of zero.
        diagonal: Keep the variances alone, at O(d) a row.

    Returns:
        A stack whose member i holds rows 0 to ``i * step``, with a status each.

    >>> mv.moments.running(X, decay=0.5).weight[:3].tolist()
    [1.0, 1.5, 1.75]
    """
    X, w = _series(X, weights)
    checks.whole_number("step", step, 1)
    checks.choice("weighting", weighting, ("frequency", "reliability"))
    check_stack_size(X, -(-len(X) // step), diagonal, _LONGER_STEP)
    (decay,) = checks.scalars(w, decay=decay)
    w = jnp.where((decay >= 0) & (decay <= 1), w, jnp.nan)
    count = _rows_seen(w, weights)[1::step]
    if weighting == "frequency":
        return checked_stack(_so_far(X, w, decay, step, diagonal), count, X.dtype)

    largest = lax.stop_gradient(jnp.nanmax(w))
    w = w / jnp.where(largest > 0, largest, 1)  # so that their squares are in range
    found = _so_far(X, w, decay, step, diagonal)
    squares, pairs = (a[::step] for a in _sums_of_products(jnp.nan_to_num(w), decay))
    # (Σw)² / Σw² is 1 + excess. Only its doubled precision holds the excess that ddof=1 leaves.
    excess, has_weight = safe_divide(2 * pairs, squares), found.weight > 0
    effective = two_sum(jnp.sign(found.weight), excess)
    found = found.times(safe_divide(found.weight, squares))._replace(weight=effective.value)
    stack = checked_stack(found, count, X.dtype)
    underflows = has_weight & (squares < float(jnp.finfo(w.dtype).tiny) / epsilon(w))
    underflows |= float_range.are_small(excess, jnp.ones_like(excess))
    faded = jax.vmap(lambda own: faults.first(faults.flag(own, Status.SMALL_WEIGHTS)))(underflows)
    totals = totals_of(stack)._replace(weight=effective)
    return from_totals(totals, faults.first(stack.fault, faded), **scatter_settings(stack))


def _sums_of_products(w: Float[Array, " n"], decay: Array) -> tuple[Array, Array]:
    """Σ wᵢ², and Σ wᵢwⱼ over i < j, of the faded weights after each row. Nothing is subtracted."""
    before = jnp.pad(decay * _discounted_cumsum(w, decay)[:-1], (1, 0))
    squares, pairs = jax.vmap(_discounted_cumsum, (0, None))(
        jnp.stack([w * w, w * before]), decay * decay
    )
    return squares, pairs


def _discounted_cumsum(values: Float[Array, " n"], decay: Array) -> Float[Array, " n"]:
    """The sum of finite ``values`` up to each one, with each times ``decay`` to its age."""
    n, length = len(values), min(len(values), 32)
    faded, ages = _powers(decay, length + 1), jnp.arange(length, dtype=jnp.int32)
    lines = jnp.pad(values, (0, -n % length)).reshape(-1, length)
    sums = matmul(lines, _take(faded, ages[None] - ages[:, None]))
    if len(lines) > 1:
        earlier = jnp.pad(_discounted_cumsum(sums[:-1, -1], faded[length]), (1, 0))
        sums += earlier[:, None] * faded[None, 1:]
    return sums.ravel()[:n]


def _so_far(X: Array, w: Array, decay: Array, step: int, diagonal: bool) -> WindowMoments:
    """The moments of the rows up to every ``step``-th: its own chunk so far, and all before."""
    ends, size = jnp.arange(0, len(X), step, jnp.int32), _chunk_rows(step)
    faded, ages = _powers(decay, size + 1), jnp.arange(size, dtype=jnp.int32)[None]
    in_chunk = ages <= ends[:, None] % size
    members = ends[:, None] - jnp.where(in_chunk, ages, 0)
    weights = jnp.where(in_chunk, w[members] * faded[ages], 0)
    chunks = _chunks(X, w, faded[size - 1 :: -1], diagonal)
    earlier = _take(chunks, jnp.arange(-1, len(chunks.weight) - 1, dtype=jnp.int32))
    cores = _accumulate(earlier, faded[size])
    windows = Windows(members, weights, ends // size, faded[ends % size + 1])
    return window_moments(Series(X=X, cores=cores, diagonal=diagonal), windows)


def _chunk_rows(step: int) -> int:
    """Rows to a chunk. Longer chunks need fewer merges, but leave more rows outside each core."""
    return min(max(step, 16), 256)


def _chunks(X: Array, w: Array, factors: Float[Array, " size"], diagonal: bool) -> WindowMoments:
    """The moments of each chunk, with its rows' weights times ``factors``. The last is padded."""
    members = _numbered(-(-len(X) // len(factors)), len(factors))
    windows = Windows(members, _take(w, members) * factors[None])
    return window_moments(Series(X=X, cores=None, diagonal=diagonal), windows)


def _runs(chunks: WindowMoments, length: int) -> WindowMoments:
    """The merge of the ``length`` chunks from each one on.

    Cut into lines of that length, a run is the end of one line and the start of the next.
    """
    n_lines = -(-len(chunks.weight) // length)
    line = _numbered(n_lines, length).T
    ends, starts = line[::-1], (line + length - 1).at[0].set(-1)
    found = _accumulate(_take(chunks, jnp.concatenate([ends, starts], 1)))
    own, place = jnp.divmod(jnp.arange(len(chunks.weight), dtype=jnp.int32), length)
    return _merged(
        jax.tree.map(lambda a: a[length - 1 - place, own], found),
        jax.tree.map(lambda a: a[place, n_lines + own], found),
    )


def _accumulate(parts: WindowMoments, decay: Array | None = None) -> WindowMoments:
    """The merge of each part with all before it on the first axis, which fade by ``decay``.

    Each step costs a GPU several launches. So many parts are cut into short lines that advance
    together, and the lines' totals take a logarithmic number of steps.
    """
    if (m := len(parts.weight)) <= 64:
        return _accumulate_in_turn(parts, decay)
    length = min(math.isqrt(m), 16)
    faded = None if decay is None else _powers(decay, length + 1)[1:]
    within = _accumulate_in_turn(_take(parts, _numbered(-(-m // length), length).T), decay)
    totals = jax.tree.map(lambda a: a[-1], within)
    lines = _accumulate_by_doubling(totals, None if faded is None else faded[-1])
    own, place = jnp.divmod(jnp.arange(m, dtype=jnp.int32), length)
    latest = jax.tree.map(lambda a: a[place, own], within)
    return _merged(_take(lines, own - 1), latest, None if faded is None else faded[place])


def _accumulate_in_turn(parts: WindowMoments, decay: Array | None) -> WindowMoments:
    def step(total: WindowMoments, part: WindowMoments) -> tuple[WindowMoments, WindowMoments]:
        return (_merged(total, part, decay),) * 2

    return lax.scan(step, jax.tree.map(lambda a: jnp.zeros_like(a[0]), parts), parts)[1]


def _accumulate_by_doubling(parts: WindowMoments, decay: Array | None) -> WindowMoments:
    """Hillis and Steele's scan. Unlike ``lax.associative_scan``, it compiles only one merge."""
    m = len(parts.weight)

    def step(runs: WindowMoments, span: Array) -> tuple[WindowMoments, None]:
        before = _take(runs, jnp.arange(m, dtype=jnp.int32) - span)
        factor = None if decay is None else decay ** span.astype(decay.dtype)
        return _merged(before, runs, factor), None

    return lax.scan(step, parts, 1 << jnp.arange((m - 1).bit_length(), dtype=jnp.int32))[0]


def _merged(
    earlier: WindowMoments, later: WindowMoments, factor: Array | None = None
) -> WindowMoments:
    """:func:`merge`, with the earlier weights times ``factor``. Faults are read from the values."""
    no_fault = jnp.zeros_like(later.weight, jnp.int32, shape=(*later.weight.shape, 3))
    pair = (as_stack(a, a.weight, no_fault) for a in (earlier.times(factor), later))
    both = merge_unchecked(*pair)
    return WindowMoments(both.weight, totals_of(both).mean, both.scatter)


def _numbered(n_lines: int, length: int) -> Int[Array, "n_lines length"]:
    return jnp.arange(n_lines * length, dtype=jnp.int32).reshape(n_lines, length)


def _take(parts: Parts, numbers: Array) -> Parts:
    """The parts with these numbers, and empty ones for numbers out of range."""
    return jax.tree.map(
        lambda a: a.at[numbers].get(mode="fill", fill_value=0, wrap_negative_indices=False), parts
    )


def _powers(base: Array, count: int) -> Float[Array, " count"]:
    return jnp.append(jnp.ones_like(base), base ** jnp.arange(1, count, dtype=base.dtype))


def _series(X: Rows, weights: Weights) -> tuple[Array, Float[Array, " n"]]:
    """A user's rows, and a weight for each. A window may reach across devices, so each gets all."""
    batch = on_every_device(Batch.checked(X, weights=weights))
    return batch.X, nan_unless_valid(batch.weights_or_ones(working_dtype(batch.X)))


def _rows_seen(w: Array, given: Weights) -> Int[Array, " n+1"]:
    """How many rows with weight come before each row, and in all."""
    if given is None:  # XLA would take seconds to fold a long cumulative sum of constants
        return jnp.arange(len(w) + 1, dtype=jnp.int32)
    return jnp.cumulative_sum(w != 0, dtype=jnp.int32, include_initial=True)
