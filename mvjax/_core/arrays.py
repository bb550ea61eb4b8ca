"""The one way in for other libraries' arrays: frames by narwhals, the rest by their protocols.

Any: these take whatever a user passes, and return unchanged what they do not recognise.
"""

import sys
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_NO_STRINGS = "JAX has no strings: number the labels from 0, or use mvjax.estimators."


def is_array(value: object) -> bool:
    """Whether ``value`` is an array of some library, by ``__array__`` or DLPack."""
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__") or _is_sparse(value)


def as_numbers(value: Any) -> Any:
    """An array, a frame or nested lists as NumPy or JAX numbers, with no copy if none is needed."""
    if isinstance(value, jax.Array):
        return value
    if type(value) is not np.ndarray:
        if _is_sparse(value):
            raise TypeError("Sparse input is not supported: convert it with .toarray().")
        if type(value) in (list, tuple, range):
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
                return jnp.asarray(value)
        elif not is_array(value):
            return value
        if isinstance(value := from_tensor(value), jax.Array):
            return value
    array = np.asarray(value)
    if array.dtype.kind in "SUT":
        raise TypeError(_NO_STRINGS)
    if array.dtype == object:  # a frame of mixed or nullable columns
        try:
            return (
                value.to_numpy(float, na_value=np.nan) if _is_pandas(value) else array.astype(float)
            )
        except ValueError as error:
            raise ValueError(f"{error}. {_NO_STRINGS}") from None
    if array.dtype.kind in "iu" and array.itemsize == 8 and not fits_int32(array):
        return array.astype(float)  # without x64, JAX would wrap these to plausible small integers
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def from_tensor(value: Any) -> Any:
    """A tensor as a NumPy array, or as JAX's if it is on an accelerator. Masks become NaN."""
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.result_type(value, np.float32)), np.nan)
    if isinstance(value, np.ndarray | jax.Array) or not hasattr(value, "__dlpack__"):
        return value
    try:
        return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    except (TypeError, RuntimeError, BufferError):  # a type or a device that NumPy lacks
        with jax.enable_x64(True):
            shared = jnp.from_dlpack(value)
            if all(device.platform == "cpu" for device in shared.devices()):
                return np.asarray(shared)
            return shared.copy().block_until_ready()


def in_standard_types(value: Any) -> Any:
    """Like :func:`from_tensor`, with floats that NumPy lacks, such as bfloat16, as float32."""
    value = from_tensor(value)
    is_extension = isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2
    return value.astype(np.float32) if is_extension else value


def fits_int32(array: np.ndarray) -> bool:
    """Whether int32 holds every one of these integers."""
    return not array.size or bool(array.min() >= -(2**31) and array.max() < 2**31)


def reads_by_slice(value: object) -> bool:
    """Whether ``value`` holds NumPy's numbers, perhaps on disk, to be read a slice at a time."""
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind in "OSUT" or np.ma.isMaskedArray(value):
        return False
    if isinstance(value, np.ndarray | jax.Array):
        return True
    special = hasattr(value, "__dlpack__") or _is_sparse(value) or _is_pandas(value)
    return hasattr(value, "__getitem__") and not special


def column_names(value: Any) -> list[Hashable] | None:
    """The names of a data frame's columns, or None for anything else."""
    if value is None or isinstance(value, np.ndarray | jax.Array):
        return None
    import narwhals.stable.v2 as narwhals

    if narwhals.dependencies.is_pandas_like_dataframe(value):
        return list(value.columns)  # narwhals refuses the repeated names that pandas allows
    frame = narwhals.from_native(value, eager_only=True, pass_through=True)
    return list(frame.columns) if isinstance(frame, narwhals.DataFrame) else None


def _is_pandas(value: object) -> bool:
    from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

    return is_pandas_like_dataframe(value) or is_pandas_like_series(value)


def _is_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # no sparse array exists until that is imported
    return sparse is not None and sparse.issparse(value)
