"""`jit` for public functions, which also take lists, data frames and strings."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
R = TypeVar("R")


@jax.tree_util.register_static
class _StaticString(str):
    """A string that passes through ``jit``, so that one argument can be a number or "auto"."""


# Any: it takes whatever a user passes, and returns unchanged what it does not recognise.
def as_jit_argument(value: Any) -> Any:
    """``value`` in a form that ``jit`` takes, with nothing lost on the way."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, str):
        return _StaticString(value)
    if hasattr(value, "toarray"):
        raise TypeError("Sparse input is not supported: convert it with .toarray().")
    if hasattr(value, "get_params"):
        raise TypeError(
            f"{type(value).__name__} is a wrapper: pass its model_, or use its methods."
        )
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.result_type(value, np.float32)), np.nan)
    if type(value) in (list, tuple, range):
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            return jax.numpy.asarray(value)
    elif not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "SUT":
        raise TypeError("JAX has no strings: number the labels from 0, or use mvjax.estimators.")
    if array.dtype == object:  # a frame of mixed or nullable columns
        frame = hasattr(value, "to_numpy")
        return value.to_numpy(float, na_value=np.nan) if frame else array.astype(float)
    if array.dtype.kind in "iu" and array.itemsize == 8 and array.size:
        # Without x64, JAX would wrap these round to plausible small integers.
        wraps = array.max() >= 2**31 or array.min() < -(2**31)
        return array.astype(float) if wraps else array
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def compiled(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """``jax.jit`` that also takes lists, data frames and strings. ``static`` names the rest."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        jitted = jax.jit(function, static_argnames=static)
        names = list(inspect.signature(function).parameters)

        def prepare(name: str, value: object) -> object:
            if name not in static:
                return as_jit_argument(value)
            if isinstance(value, jax.core.Tracer):
                raise TypeError(f"{name} sets a shape or a branch: mark it static under jit.")
            value = value.tolist() if hasattr(value, "tolist") else value
            return tuple(value) if isinstance(value, list | range) else value

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return jitted(
                *map(prepare, names, args),
                *args[len(names) :],
                **{name: prepare(name, value) for name, value in kwargs.items()},
            )

        return call

    return decorate
