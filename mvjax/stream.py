"""Rows that do not fit in memory: summarise them, or score them, a chunk at a time.

>>> moments = mv.stream.reduce(mv.moments.by_class, (X, y), n_classes=3)
>>> model = mv.discriminant.from_moments(moments)
>>> mv.stream.apply(mv.discriminant.predict, model, X).shape
(150,)
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from mvjax._core.compiled import as_jit_argument
from mvjax._rows.staging import Stager

__all__ = ["apply", "reduce"]


def reduce(
    summarise: Callable[..., Any],
    source: Any,
    *,
    weighted: bool = False,
    progress: bool = False,
    **options: Any,
) -> Any:
    """Summarise every batch of ``source`` and merge the results, in bounded memory.

    Args:
        summarise: ``moments.compute``, ``moments.by_class``, ``regression.joint_moments`` or
            ``discrete.count``. It is called as ``summarise(*batch, weights=..., **options)``.
        source: One batch, or any iterable of them. A batch is an array or a memory map ``X`` of
            any length, or a tuple ``(X, y)``.
        weighted: Whether each batch is a tuple that ends with its weights.
        progress: Show a progress bar, which needs the ``progress`` extra.
    """
    if "weights" in options:
        raise TypeError("Weights go last in each batch: pass (X, y, weights) and weighted=True.")
    stager, total = Stager(), None
    with _bar(source, progress) as advance:
        for batch in _batches(source):
            if weighted and len(batch) < 2:
                raise ValueError(
                    "With weighted=True, each batch must be a tuple ending in weights."
                )
            arrays, weights = (batch[:-1], batch[-1]) if weighted else (batch, None)
            for rows, (*chunk, w) in stager.chunks(arrays, weights, mask=True):
                part = summarise(*chunk, weights=w, **options)
                if not hasattr(part, "merge"):
                    raise TypeError(
                        f"summarise must return moments or counts; got {type(part).__name__}. "
                        "Reduce to those, then call from_moments or from_counts."
                    )
                total = stager.launched(part if total is None else total.merge(part))
                advance(rows)
    if total is None:
        raise ValueError("The source has no rows.")
    return jax.block_until_ready(total)


def apply(
    score: Callable[..., Any],
    model: Any,
    source: Any,
    *,
    out: Any = None,
    progress: bool = False,
    **options: Any,
) -> Any:
    """``score(model, X, **options)`` for every row of ``source``, written into ``out``.

    ``source`` is an array, a memory map or an iterable of arrays. ``out`` is an array or a
    writable memory map with a line for each row; without one, a NumPy array is returned.
    """
    stager, parts, done = Stager(), [], 0
    if out is not None and _is_batch(source) and len(out) != len(source):
        raise ValueError(f"out has {len(out)} rows, but the source has {len(source)}.")

    def launch() -> Iterator[tuple[int, Any]]:
        for (X,) in _batches(source):
            for rows, (chunk, _) in stager.chunks((X,), None, mask=False):
                yield rows, stager.launched(score(model, chunk, **options))

    with _bar(source, progress) as advance:
        for rows, result in _one_ahead(launch()):
            values = np.asarray(result)[:rows]
            if out is None and _is_batch(source):
                out = np.empty((len(source), *values.shape[1:]), values.dtype)
            if out is None:
                parts.append(values)
            elif done + rows > len(out):
                raise ValueError(f"out has {len(out)} rows, but the source has more.")
            elif not _holds(out.dtype, values):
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


def _holds(dtype: np.dtype, values: np.ndarray) -> bool:
    """Whether ``values`` survive in ``dtype``. Floats may round, but no label may wrap."""
    if np.can_cast(values.dtype, dtype) or dtype.kind == "f":
        return True
    return values.dtype.kind != "f" and np.array_equal(values.astype(dtype), values)


def _is_batch(source: Any) -> bool:
    return isinstance(source, tuple) or hasattr(source, "shape")


def _batches(source: Any) -> Iterator[tuple[Any, ...]]:
    for batch in [source] if _is_batch(source) else source:
        parts = batch if isinstance(batch, tuple) else (batch,)
        yield tuple(part if _sliceable(part) else as_jit_argument(part) for part in parts)


def _sliceable(part: Any) -> bool:
    """Whether ``part`` is a plain array, perhaps on disk, that can be read a slice at a time."""
    special = hasattr(part, "iloc") or hasattr(part, "toarray") or hasattr(part, "mask")
    return hasattr(part, "dtype") and not special


def _one_ahead(items: Iterable[Any]) -> Iterator[Any]:
    """Start each item before handing over the last, so that the device never waits for the host."""
    waiting: list[Any] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting


@contextlib.contextmanager
def _bar(source: Any, shown: bool) -> Iterator[Callable[[int], Any]]:
    if not shown:
        yield lambda rows: None
        return
    from tqdm.auto import tqdm

    total = len(next(_batches(source))[0]) if _is_batch(source) else None
    with tqdm(total=total, unit="row", unit_scale=True) as bar:
        yield bar.update
