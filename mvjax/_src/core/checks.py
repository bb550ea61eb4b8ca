"""Checks on shapes and options, which raise while tracing."""

import math
from collections.abc import Collection
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Real

from mvjax._src.core import options
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.records import Record

Rows = Real[ArrayLike, "n d"]
Points = Real[ArrayLike, "*n d"]
Labels = Real[ArrayLike, "n"] | Real[ArrayLike, "n k"]
Weights = Real[ArrayLike, "n"] | None
PerClass = Real[ArrayLike, "#k"]

Policy = Literal["error", "marginalize"]
POLICIES = ("error", "marginalize")


def real(name: str, value: ArrayLike) -> Array:
    """``value`` as an array, in the type that it came in."""
    # For NumPy, jnp.asarray would compile a program for each new shape.
    array = jax.device_put(value) if isinstance(value, np.ndarray) else jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise ValueError(f"Complex data not supported: {name} is {array.dtype}.")
    return array


def floats(**values: ArrayLike) -> list[Array]:
    """Small arrays, cast to the one type that they are computed in."""
    arrays = [real(name, value) for name, value in values.items()]
    return [array.astype(working_dtype(*arrays)) for array in arrays]


def rows(X: Rows) -> Array:
    """``X`` as a matrix of rows to fit, with at least one row and one feature."""
    X = real("X", X)
    not_images(X.shape)
    if X.ndim != 2:
        raise ValueError(
            f"X must be rows × features; got shape {X.shape}. Use X[:, None] for one feature."
        )
    if 0 in X.shape:
        raise ValueError(f"X has no {'features' if X.shape[0] else 'rows'}: shape {X.shape}.")
    return X


def not_images(shape: tuple[int, ...]) -> None:
    """Refuse rows with three axes or more, and say how to flatten them."""
    if len(shape) > 2:
        raise ValueError(
            f"X must be rows × features; got shape {shape}. Use X.reshape(-1, d), with "
            f"d = {shape[-1]} if the last axis holds the features, as of an image's pixels, or "
            f"d = {math.prod(shape[1:])} if each X[i] is one row. For a batch of problems, use "
            "jax.vmap of a function."
        )


def points(X: Points, model: Record, d: int) -> Array:
    """``X`` as rows for ``model`` to score: ``d`` features, after any leading axes."""
    not_a_stack(model)
    X = real("X", X)
    if X.ndim == 0 or X.shape[-1] != d:
        raise ValueError(f"The model has {d} features, but X has shape {X.shape}.")
    return X


def record(name: str, value: object, wanted: type[Record]) -> None:
    """Refuse anything but the ``wanted`` kind of record."""
    if not isinstance(value, wanted):
        package = wanted.__module__.removeprefix("mvjax._src.").removeprefix("models.")
        kind, module = wanted.__name__, f"mvjax.{package.partition('.')[0]}"
        raise TypeError(f"{name} must be a {kind}, from {module}; got {type(value).__name__}.")


def not_a_stack(model: Record) -> None:
    """Refuse a stack of models, as ``vmap`` returns."""
    if batch := model.fault.shape[:-1]:
        raise ValueError(f"Expected one {type(model).__name__}, not {batch}: use jax.vmap.")


def per_row(name: str, values: ArrayLike, X: Array) -> Array:
    """``values`` as an array with one entry for each row of ``X``."""
    values = real(name, values)
    if values.shape != X.shape[:-1]:
        raise ValueError(
            f"{name} must hold one value a row, shape {X.shape[:-1]}; got shape {values.shape}."
        )
    return values


def labels(y: Labels, X: Array) -> Array:
    """``y`` as one label, or one line of memberships, for each row of ``X``."""
    y = real("y", y)
    if y.ndim not in (1, 2) or len(y) != len(X):
        raise ValueError(
            f"y must hold one value a row, shape {X.shape[:-1]}, or each row's membership of "
            f"every class; got shape {y.shape}."
        )
    return y


def memberships(y: Array, n_classes: int) -> None:
    """Refuse soft labels that lack a column for each class."""
    if y.shape[1] != n_classes:
        raise ValueError(
            f"y must hold one value a row, shape {y.shape[:1]}, or a membership of each class, "
            f"shape {(len(y), n_classes)}; got shape {y.shape}."
        )


def weights(values: Weights, X: Array) -> Array | None:
    """``values`` as one weight for each row of ``X``, or None if none were given."""
    if values is None:
        return None
    values = per_row("weights", values, X)
    # Under strict promotion, a mask could not be compared with 0.
    return values.astype(jnp.uint8) if values.dtype == bool else values


def scalars(like: Array, **values: ArrayLike) -> list[Float[Array, ""]]:
    """Each of ``values`` as one number, in the type of ``like``."""
    for name, value in values.items():
        if value is None or isinstance(value, str) or jnp.ndim(value) != 0:
            raise ValueError(f"{name} must be one number; got {_shown(value)}.")
    return [jnp.asarray(value, like.dtype) for value in values.values()]


def per_class(name: str, value: PerClass, k: int, dtype: DTypeLike) -> Float[Array, "#k"]:
    """``value`` as a vector: one number for each of ``k`` classes, or one that they share."""
    if value is None or isinstance(value, str) or np.shape(value) not in ((), (k,)):
        raise ValueError(
            f"{name} must be a number, or one for each of {k} classes; got {_shown(value)}."
        )
    return jnp.atleast_1d(jnp.asarray(value, dtype))


def _shown(value: object) -> str:
    return f"shape {value.shape}" if hasattr(value, "shape") else repr(value)


def choice(name: str, value: object, allowed: Collection[object]) -> None:
    """Refuse a ``value`` that is not among those ``allowed``."""
    if not any(value is item or (isinstance(value, str) and value == item) for item in allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}.")


def whole_number(name: str, value: int, least: int, most: float = math.inf) -> None:
    """Refuse a ``value`` that is not an integer from ``least`` to ``most``."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {bounds}; got {value!r}.")


def size_limit(what: str, shape: tuple[int, ...], dtype: DTypeLike, remedy: str) -> None:
    """Refuse, before allocating, an array past the ``max_entries`` option."""
    entries, limit = math.prod(shape), options.current().max_entries
    if not jax.export.is_symbolic_dim(entries) and entries > limit:
        gigabytes = min(entries, 10**300) * jnp.dtype(dtype).itemsize / 1e9
        raise ValueError(
            f"{what} would need {' × '.join(f'{size:,}' for size in shape)} entries "
            f"({gigabytes:,.1f} GB of memory), past the limit of {limit:,}. {remedy}, "
            "or raise the limit with mvjax.options(max_entries=...)."
        )


def mean_and_matrix(mean: ArrayLike, matrix: ArrayLike, name: str) -> tuple[Array, Array]:
    """The parameters of one normal, as floats of one type. ``name`` is the matrix's argument."""
    mean, matrix = floats(**{"mean": mean, name: matrix})
    if mean.ndim != 1 or matrix.shape != mean.shape * 2:
        raise ValueError(
            f"Expected mean of shape (d,) and {name} of shape (d, d); got {mean.shape} and "
            f"{matrix.shape}. Use jax.vmap for a batch of them."
        )
    return mean, matrix
