"""Rows that do not fit in memory: summarise them, or score them, a chunk at a time.

>>> moments = mv.stream.reduce(mv.moments.by_class, (X, y), n_classes=3)
>>> model = mv.discriminant.from_moments(moments)
>>> mv.stream.apply(mv.discriminant.predict, model, X).shape
(150,)
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jaxtyping import PyTree

from mvjax._core.arrays import as_numbers, column_names, is_array, reads_by_slice
from mvjax._core.compiled import is_compiled
from mvjax._core.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._core.records import Record
from mvjax._rows.staging import Arrays, Stager, merge_summaries
from mvjax.moments._internal import parts_after

__all__ = ["apply", "reduce"]

_Summary = TypeVar("_Summary", bound=Record)
_Item = TypeVar("_Item")

_OneBatch = RowsLike | tuple[NumbersLike | None, ...]
_Source = _OneBatch | Iterable[_OneBatch]


def reduce(
    summarise: Callable[..., _Summary],
    source: _Source,
    *,
    weighted: bool = False,
    progress: bool = False,
    **options: object,
) -> _Summary:
    """Summarise every batch of ``source`` and merge the results, in bounded memory.

    Args:
        summarise: ``moments.compute``, ``by_class`` or ``by_group``, ``regression.joint_moments``
            or ``discrete.count``. It is called as ``summarise(*batch, weights=..., **options)``.
        source: One batch, or any iterable of them. A batch is an array or a memory map ``X`` of
            any length, or a tuple ``(X, y)``, in which ``y`` may be n × k memberships. Within
            an iterable, a list ``[X, y]`` is a tuple too. Any axes of ``X`` before its rows are
            a batch of problems. Data frames must all have the same columns, in the same order.
        weighted: Whether each batch is a tuple that ends with its weights.
        progress: Show a progress bar, which needs the ``progress`` extra.
        **options: Passed to ``summarise``.

    Returns:
        The moments or counts of all the rows, as if they had been summarised at once.

    >>> mv.stream.reduce(mv.moments.compute, [X[:100], X[100:]]).mean.shape
    (4,)
    """
    if "weights" in options:
        raise TypeError("Weights go last in each batch: pass (X, y, weights) and weighted=True.")
    stager, total = Stager(), None
    source, n_rows = _measured(source, axis=-2)
    with _progress_bar(n_rows, progress) as advance:
        for batch in _batches(source):
            if weighted and len(batch) < 2:
                raise ValueError(
                    "With weighted=True, each batch must be a tuple ending in weights."
                )
            for rows, part in _summaries(
                stager, summarise, batch if weighted else (*batch, None), options, total
            ):
                if not hasattr(part, "merge"):
                    raise TypeError(
                        f"summarise must return moments or counts; got {type(part).__name__}. "
                        "Reduce to those, then call from_moments or from_counts."
                    )
                total = merge_summaries(total, part)
                advance(rows)
    if total is None:
        raise ValueError("The source has no rows.")
    return jax.block_until_ready(total)


def apply(
    score: Callable[..., PyTree],
    model: Record,
    source: _Source,
    *,
    out: PyTree = None,
    progress: bool = False,
    **options: object,
) -> PyTree:
    """``score(model, X, **options)`` for every row of ``source``, written into ``out``.

    Args:
        score: A function with a result for each row, such as ``discriminant.predict``. It may
            return several arrays in any pytree, as ``discriminant.nearest`` does.
        model: The fitted model that ``score`` takes.
        source: As in :func:`reduce`. Only the first array of each batch is read.
        out: An array or a writable memory map, with a line for each row; or one for each array of
            the result, in the same order.
        progress: Show a progress bar, which needs the ``progress`` extra.
        **options: Passed to ``score``.

    Returns:
        ``out`` or, without one, the result as new NumPy arrays with a line for each row.

    >>> mv.stream.apply(mv.gaussian.logpdf, mv.gaussian.fit(X), [X[:100], X[100:]]).shape
    (150,)
    """
    stager, parts, done = Stager(), [], 0
    source, n_rows = _measured(source)
    for array in jax.tree.leaves(out):
        if n_rows is not None and len(array) != n_rows:
            raise ValueError(f"out has {len(array)} rows, but the source has {n_rows}.")

    def of_chunk(X: NumpyOrJax, _: None) -> PyTree:
        return _one_line_a_row(score(model, X, **options), len(X))

    def launch() -> Iterator[tuple[int, PyTree]]:
        for X, *_ in _batches(source):
            yield from stager.map(of_chunk, (X, None), mask=False, traceable=is_compiled(score))

    with _progress_bar(n_rows, progress) as advance:
        for rows, result in _prefetch_one(launch()):
            values = jax.tree.map(lambda a, rows=rows: np.asarray(a)[:rows], result)
            if out is None and n_rows is not None:
                out = jax.tree.map(lambda a: np.empty((n_rows, *a.shape[1:]), a.dtype), values)
            if out is None:
                parts.append(values)
            else:
                _write(jax.tree.leaves(out), jax.tree.leaves(values), done)
            done += rows
            advance(rows)
    if not done:
        raise ValueError("The source has no rows.")
    for array in jax.tree.leaves(out):
        if done < len(array):
            raise ValueError(f"out has {len(array)} rows, but the source had only {done}.")
    return jax.tree.map(lambda *each: np.concatenate(each), *parts) if out is None else out


def _one_line_a_row(result: PyTree, n: int) -> PyTree:
    """``result``, once each of its arrays is seen to have ``n`` lines."""
    if any(np.shape(array)[:1] != (n,) for array in jax.tree.leaves(result)):
        shapes = [np.shape(array) for array in jax.tree.leaves(result)]
        raise ValueError(f"score must give a line for each of {n} rows; got shapes {shapes}.")
    return result


def _write(outs: list[np.ndarray], results: list[np.ndarray], start: int) -> None:
    """Put each of a chunk's ``results`` into its array of ``outs``, from line ``start``."""
    if len(outs) != len(results):
        raise ValueError(f"out holds {len(outs)} arrays, but score gives {len(results)}.")
    for out, values in zip(outs, results, strict=True):
        if start + len(values) > len(out):
            raise ValueError(f"out has {len(out)} rows, but the source has more.")
        if not _can_hold(out.dtype, values):
            raise ValueError(f"out has type {out.dtype}, which cannot hold these results.")
        out[start : start + len(values)] = values


def _can_hold(dtype: np.dtype, values: np.ndarray) -> bool:
    """Whether ``values`` survive in ``dtype``. Floats may round, but no label may wrap."""
    if np.can_cast(values.dtype, dtype) or dtype.kind == "f":
        return True
    return values.dtype.kind != "f" and np.array_equal(values.astype(dtype), values)


def _measured(source: _Source, axis: int = 0) -> tuple[Iterable[_OneBatch], int | None]:
    """``source`` as an iterable of batches and, if it is one batch, its length along ``axis``."""
    if isinstance(source, tuple) or is_array(source) or reads_by_slice(source):
        batch = next(_batches([cast(_OneBatch, source)]))
        return [batch], batch[0].shape[axis]
    return cast(Iterable[_OneBatch], source), None


def _batches(source: _Source) -> Iterator[tuple[NumpyOrJax, ...]]:
    """Each batch of an iterable, as a tuple of arrays that can be sliced."""
    first_names: dict[int, list[Hashable]] = {}
    for number, batch in enumerate(cast(Iterable[_OneBatch], source)):
        parts = _parts(batch)
        for position, part in enumerate(parts):
            if (names := column_names(part)) is not None:
                _check_columns(names, first_names.setdefault(position, names), number)
        arrays = tuple(part if reads_by_slice(part) else as_numbers(part) for part in parts)
        if len(shape := getattr(arrays[0], "shape", ())) < 2:
            raise ValueError(
                f"Batch {number} must start with rows × features; got shape {shape}. "
                "A list is a source of batches: pass one batch as a tuple, (X, y)."
            )
        yield arrays


def _parts(batch: _OneBatch) -> Sequence[Any]:
    """The arrays of a batch. A list holds several if it starts with a matrix, and not a row."""
    if isinstance(batch, list) and batch and is_array(batch[0]):
        first = batch[0] if reads_by_slice(batch[0]) else as_numbers(batch[0])
        return batch if len(first.shape) >= 2 else (batch,)
    return batch if isinstance(batch, tuple) else (batch,)


def _check_columns(names: list[Hashable], expected: list[Hashable], number: int) -> None:
    """Refuse a frame whose columns are not those of the first, in their order."""
    for column, pair in enumerate(itertools.zip_longest(names, expected)):
        if pair[0] is not pair[1] and pair[0] != pair[1]:
            found, wanted = ("missing" if name is None else repr(name) for name in pair)
            raise ValueError(
                f"Column {column} is {found} in batch {number}, but was {wanted} before. "
                "Select the same columns, in the same order, from every frame."
            )


def _summaries(
    stager: Stager,
    summarise: Callable[..., _Summary],
    batch: Arrays,
    options: dict[str, object],
    total: _Summary | None,
) -> Iterator[tuple[int, _Summary]]:
    """Summarise a batch in chunks, cut along its rows, which any axes of problems precede."""
    lead = tuple(cast(NumpyOrJax, batch[0]).shape[:-1])
    # An array without the problems' axes is shared by them all.
    axes = [len(lead) - 1 if a is not None and a.shape[: len(lead)] == lead else 0 for a in batch]

    def of_chunk(*chunk: NumpyOrJax | None) -> _Summary:
        *arrays, weights = map(_move_axis, chunk, itertools.repeat(0), axes)
        if len(lead) > 1 and batch[-1] is None and weights is not None:
            weights = np.broadcast_to(weights, (*lead[:-1], len(weights)))
        return summarise(*arrays, weights=weights, **options)

    by_row = list(map(_move_axis, batch, axes, itertools.repeat(0)))

    def read(function: Callable[..., _Summary]) -> Iterator[tuple[int, _Summary]]:
        traceable = function is of_chunk and is_compiled(summarise)
        return stager.map(function, by_row, mask=True, traceable=traceable)

    return parts_after(total, read, of_chunk)


def _move_axis(array: NumpyOrJax | None, source: int, destination: int) -> NumpyOrJax | None:
    if array is None or source == destination:
        return array
    if isinstance(array, jax.Array):
        return jax.numpy.moveaxis(array, source, destination)
    return np.moveaxis(np.asarray(array), source, destination)


def _prefetch_one(items: Iterable[_Item]) -> Iterator[_Item]:
    """Start each item before handing over the last, so that the device never waits for the host."""
    waiting: list[_Item] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting


@contextlib.contextmanager
def _progress_bar(total: int | None, shown: bool) -> Iterator[Callable[[int], object]]:
    """Yield a function to call with each number of rows done."""
    if not shown:
        yield lambda rows: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="row", unit_scale=True) as bar:
        yield bar.update
