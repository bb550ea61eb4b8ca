"""Checks on shapes and options, which raise while tracing."""

import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax import _options
from mvjax._kernels.products import working_dtype

Rows = Real[ArrayLike, "n d"]
Points = Real[ArrayLike, "*n d"]
Labels = Real[ArrayLike, "n"]
Weights = Real[ArrayLike, "n"] | None
PerClass = Real[ArrayLike, "#k"]

POLICIES = ("error", "marginalize")


def real(name: str, value: Any) -> Array:
    """``value`` as an array, in the type that it came in."""
    array = jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise ValueError(f"Complex data not supported: {name} is {array.dtype}.")
    return array


def floats(**values: Any) -> list[Array]:
    """Small arrays, cast to the one type that they are computed in."""
    arrays = [real(name, value) for name, value in values.items()]
    return [array.astype(working_dtype(*arrays)) for array in arrays]


def rows(X: Rows) -> Array:
    """Rows to fit."""
    X = real("X", X)
    if X.ndim != 2:
        raise ValueError(
            f"X must be rows × features; got shape {X.shape}. "
            "Use X[:, None] for one feature, and jax.vmap for a batch of problems."
        )
    if 0 in X.shape:
        raise ValueError(f"X has no {'features' if X.shape[0] else 'rows'}: shape {X.shape}.")
    return X


def points(X: Points, model: Any, d: int) -> Array:
    """Rows to score, with any leading axes."""
    single(model)
    X = real("X", X)
    if X.ndim == 0 or X.shape[-1] != d:
        raise ValueError(f"The model has {d} features, but X has shape {X.shape}.")
    return X


def single(model: Any) -> None:
    """Refuse a stack of models, as ``vmap`` returns."""
    if batch := model.fault.shape[:-1]:
        raise ValueError(f"Expected one {type(model).__name__}, not {batch}: use jax.vmap.")


def per_row(name: str, values: ArrayLike, X: Array) -> Array:
    """One value for each row of ``X``."""
    values = real(name, values)
    if values.shape != X.shape[:-1]:
        raise ValueError(
            f"{name} must hold one value a row, shape {X.shape[:-1]}; got shape {values.shape}."
        )
    return values


def weights(values: Weights, X: Array) -> Array | None:
    """Optional row weights."""
    return None if values is None else per_row("weights", values, X)


def scalars(like: Array, **values: ArrayLike) -> list[Float[Array, ""]]:
    """Continuous options, in the type of ``like``."""
    for name, value in values.items():
        if value is None or isinstance(value, str) or jnp.ndim(value) != 0:
            raise ValueError(f"{name} must be one number; got {_shown(value)}.")
    return [jnp.asarray(value, like.dtype) for value in values.values()]


def per_class(name: str, value: PerClass, k: int, dtype: Any) -> Float[Array, "#k"]:
    """A continuous option that classes may share."""
    if value is None or isinstance(value, str) or np.shape(value) not in ((), (k,)):
        raise ValueError(
            f"{name} must be a number, or one for each of {k} classes; got {_shown(value)}."
        )
    return jnp.atleast_1d(jnp.asarray(value, dtype))


def _shown(value: Any) -> str:
    return f"shape {value.shape}" if hasattr(value, "shape") else repr(value)


def choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    """An option from a fixed set."""
    if not any(value is item or (isinstance(value, str) and value == item) for item in allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}.")


def whole(name: str, value: Any, least: int, most: float = math.inf) -> None:
    """A size."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {bounds}; got {value!r}.")


def room(what: str, shape: tuple[int, ...], dtype: Any, remedy: str) -> None:
    """Refuse, before allocating, an array past the ``max_entries`` option."""
    entries, limit = math.prod(shape), _options.current().max_entries
    if entries > limit:
        gigabytes = min(entries, 10**300) * jnp.dtype(dtype).itemsize / 1e9
        raise ValueError(
            f"{what} would need {' × '.join(f'{size:,}' for size in shape)} entries "
            f"({gigabytes:,.1f} GB of memory), past the limit of {limit:,}. {remedy}, "
            "or raise the limit with mvjax.options(max_entries=...)."
        )
