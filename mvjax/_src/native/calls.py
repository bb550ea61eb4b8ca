"""The kernels as functions of arrays. Each takes rows of any of ``ROW_TYPES``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Real

from mvjax._src.native.library import ffi_target

ROW_TYPES = tuple(map(np.dtype, ("float32", "float64", "uint8", "int32", "int64")))

# In the order of `Output` in outputs.h.
_OUTPUTS = (
    *("values", "squared_norms", "scores", "distances", "nearest", "log_total"),
    *("labels", "log_proba", "proba", "top"),
)


class Model(NamedTuple):
    """Classes, planes, or both. `Model` in scoring.h says what they mean together."""

    means: Float[Array, "k d"] | None = None
    whiteners: Float[Array, "#k d d"] | Float[Array, "#k d"] | None = None
    offsets: Float[Array, " k"] | None = None
    centre: Float[Array, " d"] | None = None
    slopes: Float[Array, "k d"] | None = None
    intercepts: Float[Array, " k"] | None = None
    margins: Float[Array, " k"] | None = None


def score(
    instruction_set: str,
    X: Real[Array, "n d"],
    model: Model,
    output: str,
    *,
    top: int = 0,
    skip_missing: bool = False,
) -> tuple[Float[Array, "n width"], Int[Array, "n ranks"]]:
    """The values and the labels that ``output`` gives each row, in the type of the ``model``.

    It is a name from `ops/runtime/outputs.py`, or "top" for each row's ``top`` best classes.
    """
    a_class = model.intercepts if model.offsets is None else model.offsets
    assert a_class is not None
    n, k, dtype = len(X), len(a_class), a_class.dtype
    ranks = {"top": top, "labels": 1, "nearest": 1}.get(output, 0)
    width = {"top": top, "labels": 0, "nearest": 1, "log_total": 1, "squared_norms": 1}.get(
        output, k
    )
    shapes = jax.ShapeDtypeStruct((n, width), dtype), jax.ShapeDtypeStruct((n, ranks), jnp.int32)
    settings = _settings(X, classes=k, output=_OUTPUTS.index(output), skip_missing=skip_missing)
    call = jax.ffi.ffi_call(ffi_target("score", instruction_set), shapes)
    values, labels = call(X, *(_or_empty(array, dtype) for array in model), **settings)
    return values, labels


def class_moments(
    instruction_set: str,
    X: Real[Array, "n d"],
    labels: Real[Array, " n"] | Real[Array, "n k"] | None,
    weights: Real[Array, " n"] | None,
    targets: Real[Array, "n t"] | None,
    *,
    k: int,
    dtype: DTypeLike,
    diagonal: bool,
    pooled: bool,
) -> tuple[Array, ...]:
    """Each class's count, weight and mean, the mean's rounding error, and the scatters."""
    targets = jnp.zeros((len(X), 0), dtype) if targets is None else targets
    hard, soft = (None, labels) if labels is not None and labels.ndim == 2 else (labels, None)
    e = X.shape[1] + targets.shape[1]
    shapes = (k,), (k,), (k, e), (k, e), (1 if pooled else k, *(e,) * (1 if diagonal else 2))
    call = jax.ffi.ffi_call(
        ffi_target("class_moments", instruction_set),
        [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes],
    )
    by_row = _or_empty(hard, jnp.int32), _or_empty(soft, dtype), _or_empty(weights, dtype)
    return tuple(call(X, targets, *by_row, **_settings(X, diagonal=diagonal, pooled=pooled)))


def _or_empty(array: Array | None, dtype: DTypeLike) -> Array:
    return jnp.zeros(0, dtype) if array is None else array.astype(dtype)


def _settings(X: Array, **numbers: int) -> dict[str, np.int64]:
    """A call's attributes. Two give the layout of the rows, which `in_place.py` may change."""
    numbers |= {"columns": X.shape[1], "skip": 0}
    return {name: np.int64(number) for name, number in numbers.items()}
