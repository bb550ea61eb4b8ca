"""Rows that do not fit in memory: summarise them, or score them, a chunk at a time."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jaxtyping import PyTree

from mvjax._src.core.compiled import is_compiled, refusing
from mvjax._src.core.feature_names import agreed, columns_in, columns_of, named
from mvjax._src.core.records import Names, Record
from mvjax._src.core.rounding import StreamSample, with_rounding_fault
from mvjax._src.io.arrays import as_numbers, column_names, is_array, reads_by_slice
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import Arrays, Stager, merge_summaries
from mvjax._src.models.regression.fitting import joint_moments
from mvjax._src.moments.doubled import parts_after
from mvjax._src.moments.windows import rolling, running
from mvjax._src.ops.runtime.per_group import per_group

_Summary = TypeVar("_Summary", bound=Record)
_Item = TypeVar("_Item")

_OneBatch = RowsLike | tuple[NumbersLike | None, ...]
_Source = _OneBatch | Iterable[_OneBatch]

_BY_ROW = "groups", "weights"  # the options of a score that have a value for each row
_ACROSS_CHUNKS: dict[object, str] = {
    function: (
        f"moments.{function.__name__} cannot be streamed: its windows would not reach from one "
        "chunk into the next. Call it on the rows themselves, in pieces that overlap if need be."
    )
    for function in (rolling, running)
}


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
        The moments or counts of all the rows, as if they had been summarised at once. They have
        the frames' ``feature_names``, unless ``summarise`` is a function of your own.

    >>> mv.stream.reduce(mv.moments.compute, [X[:100], X[100:]]).mean.shape
    (4,)
    """
    if "weights" in options:
        raise TypeError("Weights go last in each batch: pass (X, y, weights) and weighted=True.")
    stager, total, batches, sample = Stager(), None, _Batches(source, axis=-2), StreamSample()
    with _progress_bar(batches.n_rows, progress) as advance:
        for batch in batches:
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
            sample.add(batch[0])
    if total is None:
        raise ValueError("The source has no rows.")
    if is_compiled(_unwrapped(summarise)):  # a user's function may change the columns
        total = with_rounding_fault(total, sample.rows)
    names = batches.names_for(summarise)
    return jax.block_until_ready(named(total, names) if names else total)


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
        source: As in :func:`reduce`. The first array of each batch holds the rows. The next are
            passed on only if ``score`` needs them, as ``functools.partial(mv.per_group, logpdf)``
            needs the groups.
        out: An array or a writable memory map, with a line for each row; or one for each array of
            the result, in the same order.
        progress: Show a progress bar, which needs the ``progress`` extra.
        **options: Passed to ``score``. ``groups`` and ``weights`` are cut up as the rows are.

    Returns:
        ``out`` or, without one, the result as new NumPy arrays with a line for each row.

    >>> mv.stream.apply(mv.gaussian.logpdf, mv.gaussian.fit(X), [X[:100], X[100:]]).shape
    (150,)
    """
    stager, parts, batches = Stager(), [], _Batches(source, axis=0, model=model)
    done, n_rows = 0, batches.n_rows
    for array in jax.tree.leaves(out):
        if n_rows is not None and len(array) != n_rows:
            raise ValueError(f"out has {len(array)} rows, but the source has {n_rows}.")

    if score is per_group:
        raise TypeError("Give per_group its own score first: functools.partial(per_group, score).")
    by_row = {n: as_numbers(options.pop(n)) for n in _BY_ROW if options.get(n) is not None}
    in_batch = _unfilled(score, (*options, *by_row))

    def of_chunk(X: NumpyOrJax, *others: NumpyOrJax | None) -> PyTree:
        own = dict(zip(by_row, others[len(in_batch) :], strict=False))
        with refusing(_ACROSS_CHUNKS):
            result = score(model, X, *others[: len(in_batch)], **own, **options)
        return _one_line_a_row(result, len(X))

    def launch() -> Iterator[tuple[int, PyTree]]:
        start = 0
        for X, *others in batches:
            if len(others) < len(in_batch):
                raise TypeError(
                    f"score also needs {', '.join(in_batch)}. Pass that by keyword or, if it has "
                    "a value for each row, after the rows in each batch."
                )
            own = [_lines(name, values, start, len(X)) for name, values in by_row.items()]
            arrays, start = (X, *others[: len(in_batch)], *own, None), start + len(X)
            yield from stager.map(of_chunk, arrays, mask=False, traceable=is_compiled(score))
        for name, values in by_row.items():
            if len(values) > start:
                raise ValueError(f"{name} has {len(values)} values, but the source {start} rows.")

    with _progress_bar(n_rows, progress) as advance:
        for rows, result in _prefetch_one(launch()):
            values = jax.tree.map(functools.partial(_first_lines, rows), result)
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


def _unfilled(score: Callable[..., PyTree], given: Collection[str]) -> list[str]:
    """The positional arguments that ``score`` needs after the rows, but for those ``given``."""
    if is_compiled(score):  # none of these takes a second array by position
        return []
    later = list(inspect.signature(score).parameters.values())[2:]
    return [
        p.name
        for p in later
        if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty and p.name not in given
    ]


def _lines(name: str, values: NumpyOrJax, start: int, n: int) -> NumpyOrJax:
    """The part of an option that goes with the ``n`` rows from ``start``."""
    if not np.ndim(values) or len(values) < start + n:
        raise ValueError(f"{name} must hold one value a row; got shape {np.shape(values)}.")
    return values[start : start + n]


def _first_lines(n: int, result: NumpyOrJax) -> np.ndarray:
    if isinstance(result, jax.Array):
        result.block_until_ready()  # raises if memory ran out, where to read it would abort
    return np.asarray(result)[:n]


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


class _Batches:
    """The batches of a source, as tuples of arrays that can be sliced.

    Attributes:
        n_rows: If the source is one batch, its length along ``axis``.
        columns: For each place in a batch, the columns that the frames there have had so far.
    """

    def __init__(self, source: _Source, *, axis: int, model: object = None) -> None:
        self.columns = {0: columns_in(model, "model")}
        self.n_rows: int | None = None
        self._batches: Iterable[tuple[NumpyOrJax, ...]]
        if isinstance(source, tuple) or is_array(source) or reads_by_slice(source):
            self._batches = [batch := self._read(0, cast(_OneBatch, source))]
            self.n_rows = batch[0].shape[axis]
        else:
            self._batches = map(self._read, itertools.count(), cast(Iterable[_OneBatch], source))

    def __iter__(self) -> Iterator[tuple[NumpyOrJax, ...]]:
        return iter(self._batches)

    def _read(self, number: int, batch: _OneBatch) -> tuple[NumpyOrJax, ...]:
        parts = _parts(batch)
        for place, part in enumerate(parts):
            if place == 0 or column_names(part):  # a series beside the rows is indexed by row
                found = columns_of(part, f"batch {number}")
                self.columns[place] = agreed([self.columns.get(place), found])
        arrays = tuple(part if reads_by_slice(part) else as_numbers(part) for part in parts)
        if len(shape := getattr(arrays[0], "shape", ())) < 2:
            raise ValueError(
                f"Batch {number} must start with rows × features; got shape {shape}. "
                "A list is a source of batches: pass one batch as a tuple, (X, y)."
            )
        return arrays

    def names_for(self, summarise: Callable[..., Record]) -> Names | None:
        """The columns of what ``summarise`` gives. A user's function may have changed them."""
        summarise = _unwrapped(summarise)
        features, targets = self.columns[0], self.columns.get(1)
        if features is None or not is_compiled(summarise):
            return None
        return features.names + (targets.names if targets and summarise is joint_moments else ())


def _unwrapped(summarise: Callable[..., Record]) -> Callable[..., Record]:
    return _unwrapped(summarise.func) if isinstance(summarise, functools.partial) else summarise


def _parts(batch: _OneBatch) -> Sequence[Any]:
    """The arrays of a batch. A list holds several if it starts with a matrix, and not a row."""
    if isinstance(batch, list) and batch and is_array(batch[0]):
        first = batch[0] if reads_by_slice(batch[0]) else as_numbers(batch[0])
        return batch if len(first.shape) >= 2 else (batch,)
    return batch if isinstance(batch, tuple) else (batch,)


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
        with refusing(_ACROSS_CHUNKS):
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
