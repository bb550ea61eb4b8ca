"""Rows that do not fit in memory: summarise them, or score them, a chunk at a time.

>>> moments = mv.stream.reduce(mv.moments.by_class, (X, y), n_classes=3)
>>> model = mv.discriminant.from_moments(moments)
>>> mv.stream.apply(mv.discriminant.predict, model, X).shape
(150,)
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar, cast

import jax
import numpy as np

from mvjax._core.compiled import as_jit_argument
from mvjax._core.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._core.records import Record
from mvjax._rows.staging import Stager, merge_summaries

__all__ = ["apply", "reduce"]

Summary = TypeVar("Summary", bound=Record)
Item = TypeVar("Item")

OneBatch = RowsLike | tuple[NumbersLike | None, ...]
Source = OneBatch | Iterable[OneBatch]


def reduce(
    summarise: Callable[..., Summary],
    source: Source,
    *,
    weighted: bool = False,
    progress: bool = False,
    **options: object,
) -> Summary:
    """Summarise every batch of ``source`` and merge the results, in bounded memory.

    Args:
        summarise: ``moments.compute``, ``moments.by_class``, ``regression.joint_moments`` or
            ``discrete.count``. It is called as ``summarise(*batch, weights=..., **options)``.
        source: One batch, or any iterable of them. A batch is an array or a memory map ``X`` of
            any length, or a tuple ``(X, y)``, in which ``y`` may be n × k memberships.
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
    with _progress_bar(source, progress) as advance:
        for batch in _batches(source):
            if weighted and len(batch) < 2:
                raise ValueError(
                    "With weighted=True, each batch must be a tuple ending in weights."
                )
            arrays, weights = (batch[:-1], batch[-1]) if weighted else (batch, None)
            for chunk in stager.chunks(arrays, weights, mask=True):
                part = summarise(*chunk.arrays, weights=chunk.weights, **options)
                if not hasattr(part, "merge"):
                    raise TypeError(
                        f"summarise must return moments or counts; got {type(part).__name__}. "
                        "Reduce to those, then call from_moments or from_counts."
                    )
                total = stager.launched(merge_summaries(total, part))
                advance(chunk.n_rows)
    if total is None:
        raise ValueError("The source has no rows.")
    return jax.block_until_ready(total)


def apply(
    score: Callable[..., NumpyOrJax],
    model: Record,
    source: Source,
    *,
    out: np.ndarray | None = None,
    progress: bool = False,
    **options: object,
) -> np.ndarray:
    """``score(model, X, **options)`` for every row of ``source``, written into ``out``.

    Args:
        score: A function with a result for each row, such as ``discriminant.predict``.
        model: The fitted model that ``score`` takes.
        source: An array, a memory map or an iterable of arrays.
        out: An array or a writable memory map, with a line for each row.
        progress: Show a progress bar, which needs the ``progress`` extra.
        **options: Passed to ``score``.

    Returns:
        ``out`` or, without one, a new NumPy array with a line for each row.

    >>> mv.stream.apply(mv.gaussian.logpdf, mv.gaussian.fit(X), [X[:100], X[100:]]).shape
    (150,)
    """
    stager, parts, done = Stager(), [], 0
    n_rows = len(cast(Sized, source)) if _is_batch(source) else None
    if out is not None and n_rows is not None and len(out) != n_rows:
        raise ValueError(f"out has {len(out)} rows, but the source has {n_rows}.")

    def launch() -> Iterator[tuple[int, NumpyOrJax]]:
        for (X,) in _batches(source):
            for chunk in stager.chunks((X,), None, mask=False):
                yield chunk.n_rows, stager.launched(score(model, *chunk.arrays, **options))

    with _progress_bar(source, progress) as advance:
        for rows, result in _prefetch_one(launch()):
            values = np.asarray(result)[:rows]
            if out is None and n_rows is not None:
                out = np.empty((n_rows, *values.shape[1:]), values.dtype)
            if out is None:
                parts.append(values)
            elif done + rows > len(out):
                raise ValueError(f"out has {len(out)} rows, but the source has more.")
            elif not _can_hold(out.dtype, values):
                raise ValueError(f"out has type {out.dtype}, which cannot hold these results.")
            else:
                out[done : done + rows] = values
            done += rows
            advance(rows)
    if not done:
        raise ValueError("The source has no rows.")
    if out is not None and done < len(out):
        raise ValueError(f"out has {len(out)} rows, but the source had only {done}.")
    return np.concatenate(parts) if out is None else out


def _can_hold(dtype: np.dtype, values: np.ndarray) -> bool:
    """Whether ``values`` survive in ``dtype``. Floats may round, but no label may wrap."""
    if np.can_cast(values.dtype, dtype) or dtype.kind == "f":
        return True
    return values.dtype.kind != "f" and np.array_equal(values.astype(dtype), values)


def _is_batch(source: Source) -> bool:
    """Whether ``source`` is one batch, and not an iterable of them."""
    return isinstance(source, tuple) or hasattr(source, "shape")


def _batches(source: Source) -> Iterator[tuple[NumpyOrJax, ...]]:
    """Each batch of ``source``, as a tuple of arrays that can be sliced."""
    for batch in [source] if _is_batch(source) else cast(Iterable[OneBatch], source):
        parts = batch if isinstance(batch, tuple) else (batch,)
        yield tuple(
            cast(NumpyOrJax, part) if _sliceable(part) else as_jit_argument(part) for part in parts
        )


def _sliceable(part: object) -> bool:
    """Whether ``part`` is a plain array, perhaps on disk, that can be read a slice at a time."""
    special = hasattr(part, "iloc") or hasattr(part, "toarray") or hasattr(part, "mask")
    return hasattr(part, "dtype") and not special


def _prefetch_one(items: Iterable[Item]) -> Iterator[Item]:
    """Start each item before handing over the last, so that the device never waits for the host."""
    waiting: list[Item] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting


@contextlib.contextmanager
def _progress_bar(source: Source, shown: bool) -> Iterator[Callable[[int], object]]:
    """Yield a function to call with each number of rows done."""
    if not shown:
        yield lambda rows: None
        return
    from tqdm.auto import tqdm

    total = len(next(_batches(source))[0]) if _is_batch(source) else None
    with tqdm(total=total, unit="row", unit_scale=True) as bar:
        yield bar.update
