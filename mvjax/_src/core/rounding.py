"""What is lost when JAX, without x64, rounds a caller's float64 rows to float32.

Rounding may leave a column constant, and then no check of the rounded values can see the loss.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mvjax._src.core import faults, status
from mvjax._src.core.records import Record, is_concrete
from mvjax._src.io.host_types import NumpyOrJax

Result = TypeVar("Result")

_SAMPLE = 16
_EPS = float(np.finfo(np.float32).eps)


def with_rounding_fault(result: Result, X: object, labels: object = None) -> Result:
    """``result``, with a fault if it is a record of rows ``X`` that lost a column's variation.

    Given ``labels``, that is the variation within their classes.
    """
    if not (isinstance(X, np.ndarray) and X.dtype == np.float64 and X.ndim == 2 and X.size):
        return result
    if jax.config.read("jax_enable_x64") or not isinstance(result, Record):
        return result
    is_labelled = (isinstance(labels, np.ndarray) or is_concrete(labels)) and np.ndim(labels) == 1  # type: ignore[arg-type]
    if (column := _destroyed_column(X, np.asarray(labels) if is_labelled else None)) is None:
        return result
    rounded = np.array([status.Status.LARGE_INTEGERS, -1, column], np.int32)
    fault = faults.first(jnp.broadcast_to(rounded, result.fault.shape), result.fault)

    def spoiled(array: jax.Array) -> jax.Array:
        return array * jnp.nan if jnp.issubdtype(array.dtype, jnp.floating) else array

    # A summary keeps its values, since more rows may yet outweigh the loss.
    record = result if hasattr(result, "merge") else jax.tree.map(spoiled, result)
    return record.replace(fault=fault)  # type: ignore[return-value]


class StreamSample:
    """Evenly spaced ``rows`` of a stream, in float64, if JAX will round its batches."""

    def __init__(self) -> None:
        self.rows: np.ndarray | None = None
        self._seen, self._stride = 0, 1

    def add(self, X: NumpyOrJax) -> None:
        """Take rows of the next batch, and thin those that were kept to the same spacing."""
        is_wider = X.dtype.itemsize > 4 or (X.dtype.kind in "iu" and X.dtype.itemsize == 4)
        if isinstance(X, jax.Array) or len(X.shape) != 2 or not is_wider:
            return
        if jax.config.read("jax_enable_x64"):
            return
        start, stride, self._seen = self._seen, self._stride, self._seen + X.shape[0]
        while self._seen > 4 * _SAMPLE * self._stride:
            self._stride *= 2
        kept = [] if self.rows is None else [self.rows[:: self._stride // stride]]
        self.rows = np.concatenate([*kept, X[-start % self._stride :: self._stride]], dtype=float)


@np.errstate(all="ignore")
def _destroyed_column(X: np.ndarray, labels: np.ndarray | None) -> int | None:
    """A column that rounding moves by a twentieth of its deviation. A sample clears most."""
    some = slice(None, None, max(len(X) // _SAMPLE, 1))
    spread = np.fmax.reduce(np.abs(X[some] - X[_anchors(labels, len(X))[some]]))
    size = np.fmax.reduce(np.abs(X[some]))
    # What varies by a few of float64's own steps is a computed constant.
    for column in np.flatnonzero(~(spread <= 1e-13 * size) & ~(spread >= 64 * _EPS * size)):
        if not (finite := np.isfinite(X[:, column])).any():
            continue
        values = X[finite, column]
        anchors = _anchors(None if labels is None else labels[finite], len(values))
        steps, errors = (a - a[anchors] for a in (values, values - values.astype(np.float32)))
        if 1e-14 * np.abs(values).max() < steps.std() < 20 * errors.std():
            return int(column)
    return None


def _anchors(labels: np.ndarray | None, n: int) -> np.ndarray:
    """For each row, the number of a row from which all those of its class are measured."""
    if labels is None:
        return np.broadcast_to(0, n)
    classes, one_of_class = labels.astype(int) % n, np.empty(n, int)
    one_of_class[classes] = np.arange(n)
    return one_of_class[classes]
