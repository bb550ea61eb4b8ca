"""The one way in for other libraries' arrays: frames by narwhals, the rest by their protocols.

Any: these take whatever a user passes, and return unchanged what they do not recognise.
"""

import numbers
import sys
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_NO_STRINGS = "JAX has no strings: number the labels from 0, or use mvjax.estimators."
_NO_TIMES = "Subtract an origin from dates, and divide durations by a unit such as one day."
_NUMBERS = numbers.Number, np.bool_, type(None)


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
            kinds = set(map(type, jax.tree.leaves(value)))
            if any(map(_may_hide_gaps, kinds)):
                value = jax.tree.map(_with_gaps_as_nan, value)
            if any(issubclass(kind, jax.core.Tracer) for kind in kinds):
                return jnp.asarray(value)
        elif not is_array(value):
            return value
        if isinstance(value := _with_gaps_as_nan(value), jax.Array):
            return value
    array = np.asarray(value)
    if array.dtype.kind in "SUT":
        raise TypeError(_NO_STRINGS)
    array = _only_numbers(array, "The array")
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
    """Numbers in a form that scikit-learn's checks read rightly, with NaN for every gap."""
    if type(value) in (list, tuple) and any(map(_may_hide_gaps, set(map(type, value)))):
        value = list(map(_with_gaps_as_nan, value))
    value = labels_in_standard_types(_with_gaps_as_nan(value))
    is_time = isinstance(value, np.ndarray) and value.dtype.kind in "Mm"
    return _only_numbers(value, "The array") if is_time else value


def labels_in_standard_types(value: Any) -> Any:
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
    if not isinstance(dtype, np.dtype) or dtype.kind in "OSUTMm" or np.ma.isMaskedArray(value):
        return False
    if isinstance(value, np.ndarray | jax.Array):
        return True
    special = hasattr(value, "__dlpack__") or _is_sparse(value) or _is_pandas(value)
    return hasattr(value, "__getitem__") and not special


def native_frame(value: Any) -> Any:
    """``value``, but for an Arrow record batch, which becomes a frame that narwhals knows."""
    if not (hasattr(type(value), "column_names") and hasattr(value, "__arrow_c_stream__")):
        return value
    import narwhals.stable.v2 as narwhals

    backend = "pyarrow" if "pyarrow" in sys.modules else "polars"
    return narwhals.from_arrow(value, backend=backend).to_native()  # type: ignore[arg-type]


def column_names(value: Any) -> list[Hashable] | None:
    """The names of a data frame's columns, or None for anything else."""
    if not _may_be_frame(value):
        return None
    if _is_pandas(value):
        return value.columns.tolist() if value.ndim == 2 else None
    from narwhals.dependencies import is_polars_dataframe

    return getattr(value if is_polars_dataframe(value) else _in_narwhals(value), "columns", None)


def like_frame(frame: Any, values: Any) -> Any:
    """``values`` with the library, columns and index of ``frame``, if that is a data frame."""
    if (names := column_names(frame)) is None:
        return values
    if _is_pandas(frame):
        return sys.modules["pandas"].DataFrame(values, frame.index, frame.columns)
    import narwhals.stable.v2 as narwhals

    backend = narwhals.get_native_namespace(_in_narwhals(frame))
    columns = dict(zip(map(str, names), np.asarray(values).T, strict=True))
    return narwhals.from_dict(columns, backend=backend).to_native()


def entry_names(value: Any) -> list[Hashable] | None:
    """The index of a pandas series, if it holds strings as that of one row of a frame does."""
    if not (_may_be_frame(value) and _is_pandas(value) and value.ndim == 1):
        return None
    return value.index.tolist() if value.index.inferred_type == "string" else None


def _may_be_frame(value: object) -> bool:
    return not isinstance(value, np.ndarray | np.generic | jax.Array) and is_array(value)


def _may_hide_gaps(kind: type) -> bool:
    """Whether NumPy might drop the masks or nulls of a list's items of this type."""
    if issubclass(kind, np.ndarray | np.generic | jax.core.Tracer):
        return issubclass(kind, np.ma.MaskedArray)
    return hasattr(kind, "__array__")


# Any: a narwhals frame or series, or None.
def _in_narwhals(value: Any) -> Any:
    import narwhals.stable.v2 as narwhals

    if narwhals.dependencies.is_pandas_like_dataframe(value):
        if not value.columns.is_unique or value.columns.nlevels > 1:  # narwhals refuses these
            value = value.set_axis(range(value.shape[1]), axis=1)
        return narwhals.from_native(value)
    found = narwhals.from_native(native_frame(value), pass_through=True, allow_series=True)
    return found if isinstance(found, narwhals.DataFrame | narwhals.Series) else None


def _with_gaps_as_nan(value: Any) -> Any:
    """A frame or a series as NumPy's numbers; otherwise as :func:`from_tensor` gives it."""
    if not _may_be_frame(value):
        return from_tensor(value)
    if _holds_plain_numbers(value):
        return value.to_numpy()
    if (frame := _in_narwhals(value)) is None:
        return from_tensor(value)
    if not hasattr(frame, "columns"):
        return _of_column(frame, f"The series {frame.name!r}" if frame.name else "The series")
    columns = zip(frame.iter_columns(), column_names(value) or (), strict=True)
    return np.column_stack([_of_column(column, f"Column {name!r}") for column, name in columns])


def _holds_plain_numbers(value: Any) -> bool:
    """Whether a frame's own conversion is right. To ask narwhals would outlast scoring few rows."""
    from narwhals.dependencies import is_polars_dataframe

    if is_polars_dataframe(value):
        return all(kind.is_float() or kind.is_integer() for kind in value.dtypes)
    if not _is_pandas(value):
        return False
    kinds = set(value.dtypes.tolist()) if value.ndim == 2 else {value.dtype}
    return all(isinstance(kind, np.dtype) and kind.kind in "fiu" for kind in kinds)


def _of_column(column: Any, what: str) -> np.ndarray:
    """A narwhals series as numbers. Nulls are set aside first, since no integer can hold one."""
    if not column.null_count():
        return _only_numbers(column.to_numpy(), what)
    present = _only_numbers(column.drop_nulls().to_numpy(), what)
    dtype = present.dtype if present.dtype.kind == "f" else float
    values = np.full((len(column), *present.shape[1:]), np.nan, dtype)
    values[~column.is_null().to_numpy()] = present
    return values


def _only_numbers(array: np.ndarray, what: str) -> np.ndarray:
    """``array``, with objects as floats. NumPy would also cast times, and strings such as "1"."""
    if array.dtype.kind not in "OSUTMm":
        return array
    for kind in set(map(type, array.flat)) if array.dtype == object else [array.dtype.type]:
        if issubclass(kind, str | bytes):
            raise ValueError(f"{what} holds strings, not numbers. {_NO_STRINGS}")
        if issubclass(kind, np.timedelta64) or not issubclass(kind, _NUMBERS):
            remedy = _NO_TIMES if array.dtype != object else "Convert it, or leave it out."
            raise ValueError(f"{what} holds values of type {kind.__name__}, not numbers. {remedy}")
    return array.astype(float)


def _is_pandas(value: object) -> bool:
    from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

    return is_pandas_like_dataframe(value) or is_pandas_like_series(value)


def _is_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # no sparse array exists until that is imported
    return sparse is not None and sparse.issparse(value)
