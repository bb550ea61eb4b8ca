"""`jit` for public functions, which also take lists, data frames and strings."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax

from mvjax._core.records import is_concrete
from mvjax._core.transforms import worst_case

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
    return lambda function: staged(*static)(jax.jit(function, static_argnames=static))


def staged(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Like :func:`compiled`, for a function that only chains compiled stages.

    It is not compiled as a whole, so that :func:`refine_if` can skip a stage without compiling it.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        names = list(inspect.signature(function).parameters)

        def prepare(name: str, value: object) -> object:
            if name not in static:
                return as_jit_argument(value)
            if isinstance(value, jax.core.Tracer):
                raise TypeError(f"{name} sets a shape or a branch: mark it static under jit.")
            value = value.tolist() if hasattr(value, "tolist") else value
            return tuple(value) if isinstance(value, list | range) else value

        @functools.wraps(inspect.unwrap(function))
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            positional = [*map(prepare, names, args), *args[len(names) :]]
            named = {name: prepare(name, value) for name, value in kwargs.items()}
            return function(*positional, **named)  # type: ignore[arg-type]

        return call

    return decorate


def refine_if(needed: jax.Array, refine: Callable[..., R], result: R, *args: object) -> R:
    """``refine(result, *args)`` if ``needed``, and otherwise ``result``.

    Outside ``jit`` the branch is taken in Python, so data that never needs ``refine`` never waits
    for it to compile. Under ``vmap``, the whole batch is refined if any member needs it.
    """
    if is_concrete(needed):
        return refine(result, *args) if jax.device_get(needed) else result
    return _traced_branch(refine, needed, result, *args)


@functools.partial(jax.jit, static_argnums=0)
def _traced_branch(refine: Callable[..., R], needed: jax.Array, result: R, *args: object) -> R:
    # The checkpoint leaves reverse mode no residuals to fill with zeros when the arm is skipped.
    return lax.cond(
        worst_case(needed), jax.checkpoint(refine), lambda same, *_: same, result, *args
    )
