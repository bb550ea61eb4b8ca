"""Host rows on their way to a device: in chunks, in few distinct shapes, with no whole copy."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mvjax._core.arrays import fits_int32
from mvjax._core.checks import Rows, Weights
from mvjax._core.compiled import Scratch, as_jit_argument
from mvjax._core.host_types import NumpyOrJax
from mvjax._rows.batch import Batch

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


class Chunk(NamedTuple):
    """Consecutive rows of a batch, padded to one of a few lengths. ``n_rows`` omits the padding."""

    n_rows: int
    arrays: Sequence[NumpyOrJax | None]
    weights: NumpyOrJax | None


def reduce_rows(
    summarise: Callable[..., Summary], rows: Batch | HostBatch, *args: object
) -> Summary:
    """``summarise(batch, *args)``. Host rows go a chunk at a time, and their summaries merge."""
    if isinstance(rows, Batch):
        return summarise(rows, *args)
    stager, total = Stager(), None
    arrays = rows.X, rows.labels, rows.targets
    for chunk in stager.chunks(arrays, rows.weights, mask=True):
        X, labels, targets = chunk.arrays
        part = summarise(Batch._make((X, labels, chunk.weights, targets)), *args)
        total = stager.launched(merge_summaries(total, part))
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


def pad_rows(array: np.ndarray) -> np.ndarray:
    """``array``, with its last row repeated up to :func:`padded_length`."""
    return array.take(np.arange(padded_length(len(array))), axis=0, mode="clip")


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
    happen in the one copy, and the source may reuse its own memory as soon as that is made.
    """

    def __init__(self) -> None:
        self._buffers: list[dict[int, Scratch]] = [{}, {}]
        self._readers: list[object] = [None, None]

    def chunks(
        self, arrays: Sequence[NumpyOrJax | None], weights: NumpyOrJax | None, *, mask: bool
    ) -> Iterator[Chunk]:
        """Cut ``arrays``, of which the first is the rows, and ``weights`` into padded chunks.

        With ``mask``, padding has zero weight. Pass what is computed to :meth:`launched`.
        """
        X = arrays[0]
        assert X is not None
        widest = max((a for a in arrays if a is not None), key=lambda a: math.prod(a.shape[1:]))
        n, size = len(X), chunk_rows(widest, X)
        given = [*arrays, weights]
        if any(len(a) != n for a in given if a is not None):
            lengths = [len(a) for a in given if a is not None]
            raise ValueError(f"The arrays of a batch must have one length; got {lengths}.")
        if isinstance(X, jax.Array):
            # The source may refill a host array before the device has read it.
            own = [a if a is None or isinstance(a, jax.Array) else _copy(a) for a in given]
            yield from [Chunk(n, own[:-1], own[-1])] if n else []
            return
        for start in range(0, n, size):
            jax.block_until_ready(self._readers[0])
            rows = min(size, n - start)
            parts = [None if a is None else a[start : start + rows] for a in given]
            # A small fit takes far longer to compile than to run, so all share one shape and type.
            length = padded_length(max(rows, min(256, size // 64)) if mask else rows)
            if mask and weights is None and length > rows:
                parts[-1] = np.ones(rows)
            staged = [None if a is None else self._fill(i, a, length) for i, a in enumerate(parts)]
            yield Chunk(rows, staged[:-1], staged[-1])

    def launched(self, result: Result) -> Result:
        """Note that ``result`` reads the last chunk, whose buffers must wait for it."""
        self._readers = [self._readers[1], result]
        self._buffers.reverse()
        return result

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
