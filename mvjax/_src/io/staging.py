"""Host rows on their way to a device: in chunks, in few distinct shapes, with no whole copy."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.buffers import Scratch
from mvjax._src.core.checks import Rows, Weights
from mvjax._src.core.options import target_chip
from mvjax._src.io.arrays import fits_int32
from mvjax._src.io.host_types import NumpyOrJax
from mvjax._src.native.in_place import NeedsCopyError, call_in_place
from mvjax._src.ops.runtime.batch import Batch

Summary = TypeVar("Summary")
Result = TypeVar("Result")

CHUNK_BYTES = 2**23

_MOST_SMALL_LENGTHS, _MOST_LENGTHS = 8, 32
_compiled_lengths: set[int] = set()


class HostBatch(NamedTuple):
    """A :class:`Batch` whose arrays may be too large for the device, such as memory maps."""

    X: NumpyOrJax
    labels: NumpyOrJax | None = None
    weights: NumpyOrJax | None = None
    targets: NumpyOrJax | None = None

    @property
    def is_soft(self) -> bool:
        """Whether the labels are memberships of every class."""
        return self.labels is not None and self.labels.ndim == 2


Arrays = Sequence[NumpyOrJax | None]
"""The rows, followed by whatever comes one to a row. The last is the weights."""


def reduce_rows(
    summarise: Callable[..., Summary], rows: Batch | HostBatch, *args: object
) -> Summary:
    """``summarise(batch, *args)``. Host rows go a chunk at a time, and their summaries merge."""
    if isinstance(rows, Batch):
        return summarise(rows, *args)

    def of_chunk(X: Any, labels: Any, targets: Any, weights: Any) -> Summary:
        return summarise(Batch(X, labels, weights, targets), *args)

    total, arrays = None, (rows.X, rows.labels, rows.targets, rows.weights)
    for _, part in Stager().map(of_chunk, arrays, mask=True, traceable=True):
        total = merge_summaries(total, part)
    return jax.block_until_ready(total)


def merge_summaries(a: Summary | None, b: Summary) -> Summary:
    """Two summaries of rows as one: records by their ``merge``, and plain sums by adding.

    ``a`` is None before the first chunk.
    """
    if a is None:
        return b
    return a.merge(b) if hasattr(a, "merge") else jax.tree.map(jax.numpy.add, a, b)


def padded_length(n: int) -> int:
    """The next power of two, or of four among small sizes: every length costs a compilation."""
    bits = (n - 1).bit_length()
    return 1 << (bits + bits % 2 if bits <= 10 else bits)


def chunk_rows(widest: NumpyOrJax, X: NumpyOrJax | None = None) -> int:
    """How many rows make a chunk: if they fit, 4·d or more, to outweigh a summary of d rows.

    Its width is that of the ``widest`` array, which may hold the targets or labels of rows ``X``.
    """
    width, d = (max(1, math.prod(a.shape[1:])) for a in (widest, widest if X is None else X))
    return padded_length(
        max(CHUNK_BYTES // (4 * width), min(4 * d, 16 * CHUNK_BYTES // (4 * d)), 1)
    )


def stays_on_device(X: jax.Array) -> bool:
    """Whether to compile for this very number of rows, and not pad them on the host.

    Even to pad or slice on a device compiles for each length, and compiled code is never freed. So
    only the first few lengths get their own code, with some places kept for large arrays.
    """
    n, is_large = len(X), X.nbytes > CHUNK_BYTES
    if isinstance(X, jax.core.Tracer) or n in _compiled_lengths or n == padded_length(n):
        return True
    if len(X.devices()) > 1 and (
        is_large or not X.is_fully_addressable or not isinstance(X.sharding, NamedSharding)
    ):
        return True
    if len(_compiled_lengths) < (_MOST_LENGTHS if is_large else _MOST_SMALL_LENGTHS):
        _compiled_lengths.add(n)
        return True
    return False


def put_beside(X: jax.Array, values: np.ndarray) -> jax.Array:
    """``values``, which have a line for each row of ``X``, on the devices that hold those rows."""
    sharding = X.sharding
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))
    return jax.device_put(values, sharding if X.committed else None)


def device_dtype(array: np.ndarray) -> np.dtype:
    """The type in which JAX would hold ``array``; a float where its integers would wrap."""
    dtype = array.dtype.newbyteorder("=")
    held = jax.dtypes.canonicalize_dtype(dtype)
    if dtype.kind in "iu" and held != dtype:
        return np.dtype(np.int32 if fits_int32(array) else np.float32)
    return held


class Stager:
    """Copies chunks into two sets of buffers in turn: the host fills one while the other is read.

    A CPU reads the buffers in place, since they are aligned. Casting, padding and reordering all
    happen in the one copy, and the source may reuse its own memory as soon as that is made. Rows
    that need none of these, and that only a CPU kernel reads, are not copied at all.
    """

    def __init__(self) -> None:
        self._buffers: list[dict[int, Scratch]] = [{}, {}]
        self._readers: list[object] = [None, None]

    def map(
        self, function: Callable[..., Result], arrays: Arrays, *, mask: bool, traceable: bool
    ) -> Iterator[tuple[int, Result]]:
        """``function(*chunk)`` for each chunk of ``arrays``, after its number of rows.

        Args:
            mask: Whether padding, which that number omits, must have zero weight.
            traceable: Whether ``function`` may be traced, to see if it needs the rows copied.
        """
        X, given = arrays[0], [a for a in arrays if a is not None]
        assert X is not None
        n, size = len(X), chunk_rows(max(given, key=lambda a: math.prod(a.shape[1:])), X)
        if any(len(a) != n for a in given):
            lengths = [len(a) for a in given]
            raise ValueError(f"The arrays of a batch must have one length; got {lengths}.")
        if isinstance(X, jax.Array):
            # The source may refill a host array before the device has read it.
            own = [a if a is None or isinstance(a, jax.Array) else _copy(a) for a in arrays]
            yield from [(n, function(*own))] if n else []
            return
        done = 0
        if traceable and _can_lend(X):
            with contextlib.suppress(NeedsCopyError):
                # Rows that are not copied cost no memory, and longer chunks cost fewer calls.
                for length, most_bytes in (8 * size, CHUNK_BYTES), (size, math.inf):
                    starts = range(done, n - length + 1, length)
                    for result in self._in_place(function, arrays, starts, most_bytes):
                        done += length
                        yield length, result
        for start in range(done, n, size):
            rows = min(size, n - start)
            parts = [None if a is None else a[start : start + rows] for a in arrays]
            # A small fit takes far longer to compile than to run, so all share one shape and type.
            length = padded_length(max(rows, min(256, size // 64)) if mask else rows)
            if mask and parts[-1] is None and length > rows:
                parts[-1] = np.ones(rows)
            result = function(*self._staged(parts, length))
            self._readers = [self._readers[1], result]
            self._buffers.reverse()
            yield rows, result

    def _in_place(
        self, function: Callable[..., Result], arrays: Arrays, starts: range, most_bytes: float
    ) -> Iterator[Result]:
        """``function`` of the chunks at ``starts``, if all but the rows fit in ``most_bytes``."""
        trace = functools.cache(lambda chunk: jax.make_jaxpr(function, return_shape=True)(*chunk))
        for start in starts:
            X, *others = (None if a is None else a[start : start + starts.step] for a in arrays)
            if _bytes(others) > most_bytes:
                return
            chunk = X, *self._staged([None, *others], starts.step)[1:]
            shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), chunk)
            program, result = trace(shapes)
            if _bytes(jax.tree.leaves(result)) > most_bytes:
                return
            leaves = call_in_place(program, *jax.tree.leaves(chunk))
            yield jax.tree.unflatten(jax.tree.structure(result), leaves)

    def _staged(self, parts: Arrays, length: int) -> list[np.ndarray | None]:
        """``parts`` in the next set of buffers, once the call that read those has finished."""
        jax.block_until_ready(self._readers[0])
        return [None if a is None else self._fill(i, a, length) for i, a in enumerate(parts)]

    def _fill(self, slot: int, part: NumpyOrJax, length: int) -> np.ndarray:
        """Copy ``part`` into buffer number ``slot``, and pad it with zeros to ``length`` rows."""
        part = np.asarray(part)
        dtype, shape = device_dtype(part), (length, *part.shape[1:])
        size, buffers = math.prod(shape) * dtype.itemsize, self._buffers[0]
        if slot not in buffers or len(buffers[slot]) < size + 64:
            buffers[slot] = Scratch(size + 64, np.uint8)
        staged = np.ndarray(shape, dtype, buffers[slot], -buffers[slot].ctypes.data % 64)
        staged[: len(part)], staged[len(part) :] = part, 0
        return staged


def _can_lend(X: NumpyOrJax) -> bool:
    """Whether a CPU kernel could read ``X`` as it is."""
    if not isinstance(X, np.ndarray) or X.nbytes < CHUNK_BYTES or X.ndim != 2:
        return False
    is_plain = X.flags.c_contiguous and X.flags.aligned and X.dtype.kind == "f"
    return is_plain and device_dtype(X) == X.dtype and target_chip() == "cpu"


def _bytes(arrays: Sequence[Any]) -> int:
    return sum(math.prod(a.shape) * a.dtype.itemsize for a in arrays if a is not None)


def _copy(array: np.ndarray) -> np.ndarray:
    array = np.asarray(array)
    return array.astype(device_dtype(array))


def _lasting(value: Rows | None) -> NumpyOrJax:
    """``value`` as an array. A frame is copied: :func:`borrows_arrays` cannot see its memory."""
    array = as_jit_argument(value)
    return array.copy() if isinstance(array, np.ndarray) and array is not value else array


def rows_to_stream(X: Rows, weights: Weights) -> Batch | HostBatch:
    """A user's rows and weights, checked. A memory map stays on the host, to be read in chunks."""
    weights = _lasting(weights)
    if not isinstance(X, np.memmap):
        return Batch.checked(_lasting(X), weights=weights)
    jax.eval_shape(Batch.checked, X, None, weights)
    return HostBatch(X, weights=None if weights is None else np.asarray(weights))
