"""Who owns a NumPy array's memory while JAX reads it, and when a result is safe to read."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from mvjax._src.core.records import is_concrete
from mvjax._src.core.transforms import is_traced

P = ParamSpec("P")
R = TypeVar("R")


_COPIED_BYTES = 2**16  # to copy so little is quicker than to wait for the result


class Scratch(np.ndarray):
    """Memory of mvjax's own, whose owner waits for its readers before writing to it again."""


def borrows_arrays(function: Callable[P, R]) -> Callable[P, R]:
    """Let the caller overwrite NumPy arguments as soon as ``function`` returns.

    JAX reads NumPy's memory in place, and later. So small arrays are copied, and for large ones the
    call waits for its result. Under a transformation there is none to wait for, and all are copied.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        in_place: list[np.ndarray] = []

        def guard(value: Any) -> Any:
            if not isinstance(value, np.ndarray) or type(value.base) is Scratch:
                return value
            if value.nbytes <= _COPIED_BYTES or _needs_copy(value, (args, kwargs)):
                return value.copy()
            in_place.append(value)
            return value

        # Not one recursive closure, which would keep the arguments alive until a collection.
        def guarded(value: Any) -> Any:
            # Tuples carry batches of rows. Records hold JAX's arrays, and are slow to walk.
            return jax.tree.map(guard, value) if isinstance(value, tuple) else guard(value)

        result = function(*map(guarded, args), **{name: guarded(v) for name, v in kwargs.items()})  # type: ignore[arg-type]
        if not in_place:
            return result
        # Waiting raises if a result could not be allocated. To read it first would abort.
        ready = jax.block_until_ready(result)
        return jax.block_until_ready(jax.tree.map(lambda a: _unshared(a, in_place), ready))

    return call


def _needs_copy(array: np.ndarray, arguments: object) -> bool:
    """Whether the call is traced, unless ``array`` is a memory map, which may not fit in memory."""
    return is_traced(arguments) and not isinstance(array, np.memmap)


def _unshared(result: Any, arguments: list[np.ndarray]) -> Any:
    """``result``, copied if it lies in the memory of one of ``arguments``."""
    if not is_concrete(result):
        return result
    if isinstance(result, jax.Array) and [d.platform for d in result.devices()] != ["cpu"]:
        return result
    memory = np.asarray(jax.device_get(result))
    return result.copy() if any(np.may_share_memory(memory, a) for a in arguments) else result


def on_host(result: R) -> R:
    """``jax.device_get``, after a wait that raises if ``result`` could not be allocated.

    To read such a result on a CPU would abort the process.
    """
    return jax.device_get(jax.block_until_ready(result))
