"""What is lost when JAX, without x64, rounds a caller's float64 rows to float32.

Rounding may leave a column constant, and then no check of the rounded values can see the loss.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mvjax._core import status
from mvjax._core.records import Record

Result = TypeVar("Result")

_SAMPLE = 16
_EPS = float(np.finfo(np.float32).eps)


def with_rounding_fault(result: Result, X: object) -> Result:
    """``result``, with a fault if it is a record of rows ``X`` that lost a column's variation."""
    if not (isinstance(X, np.ndarray) and X.dtype == np.float64 and X.ndim == 2 and X.size):
        return result
    if jax.config.read("jax_enable_x64") or not isinstance(result, Record):
        return result
    if (column := _destroyed_column(X)) is None:
        return result
    rounded = np.array([status.Status.LARGE_INTEGERS, -1, column], np.int32)
    fault = status.first(jnp.broadcast_to(rounded, result.fault.shape), result.fault)

    def spoiled(array: jax.Array) -> jax.Array:
        return array * jnp.nan if jnp.issubdtype(array.dtype, jnp.floating) else array

    # A summary keeps its values, since more rows may yet outweigh the loss.
    record = result if hasattr(result, "merge") else jax.tree.map(spoiled, result)
    return record.replace(fault=fault)  # type: ignore[return-value]


@np.errstate(all="ignore")
def _destroyed_column(X: np.ndarray) -> int | None:
    """A column that rounding moves by a twentieth of its deviation. A sample clears most."""
    sample = X[:: max(len(X) // _SAMPLE, 1)]
    high, low = np.fmax.reduce(sample), np.fmin.reduce(sample)
    size = np.abs(high)
    # What varies by a few of float64's own steps is a computed constant.
    for column in np.flatnonzero((high - low > 1e-13 * size) & (high - low < 64 * _EPS * size)):
        values = X[:, column][np.isfinite(X[:, column])]
        deviation, error = values.std(), (values - values.astype(np.float32)).std()
        if deviation < 20 * error:
            return int(column)
    return None
