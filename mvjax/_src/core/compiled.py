"""`jit` for public functions, which also take lists, data frames and strings."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax

from mvjax._src.core import checks, watched_files
from mvjax._src.core.feature_names import Rule, keeps_names
from mvjax._src.core.records import RECORDS, Struct, is_concrete
from mvjax._src.core.rounding import with_rounding_fault
from mvjax._src.core.sharded_batches import call_batching_on_shards
from mvjax._src.core.transforms import is_traced, worst_case
from mvjax._src.io.arrays import as_numbers

P = ParamSpec("P")
R = TypeVar("R")

_READY = (Struct, jax.Array)
_COMPILED: list[object] = []
_COPIED_BYTES = 2**16  # to copy so little is quicker than to wait for the result
_refusals = contextvars.ContextVar[Mapping[object, str] | None]("refusals", default=None)


class Scratch(np.ndarray):
    """Memory of mvjax's own, whose owner waits for its readers before writing to it again."""


@jax.tree_util.register_static
class _StaticString(str):
    """A string that passes through ``jit``, so that one argument can be a number or "auto"."""


# Any: it takes whatever a user passes, and returns unchanged what it does not recognise.
def as_jit_argument(value: Any) -> Any:
    """``value`` in a form that ``jit`` takes, with nothing lost on the way."""
    if type(value) is np.ndarray and value.dtype.char in "fd" and value.dtype.isnative:
        return value
    if value is None or isinstance(value, _READY):
        return value
    if isinstance(value, str):
        return _StaticString(value)
    if hasattr(value, "get_params"):
        raise TypeError(
            f"{type(value).__name__} is a wrapper: pass its model_, or use its methods."
        )
    return as_numbers(value)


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


def compiled(*static: str, names: Rule | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """``jax.jit`` that also takes lists, data frames and strings. ``static`` names the rest.

    A record that it returns gets its arguments' column names, or what ``names`` makes of them.
    """
    return lambda function: staged(*static, names=names)(jax.jit(function, static_argnames=static))


def staged(*static: str, names: Rule | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Like :func:`compiled`, for a function that only chains compiled stages.

    It is not compiled as a whole, so that :func:`refine_if` can skip a stage without compiling it.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        parameters = inspect.signature(function).parameters
        order = list(parameters)
        by_class = not {"n_classes", "n_groups"}.isdisjoint(order)
        records = {
            n: p.annotation for n, p in parameters.items() if p.annotation in RECORDS.values()
        }
        guarded = borrows_arrays(functools.partial(call_batching_on_shards, function))

        def prepare(name: str, value: object) -> object:
            if name in records and not hasattr(value, "get_params"):
                checks.record(name, value, records[name])
            if name not in static:
                return as_jit_argument(value)
            if isinstance(value, jax.core.Tracer):
                raise TypeError(f"{name} sets a shape or a branch: mark it static under jit.")
            value = value.tolist() if hasattr(value, "tolist") else value
            return tuple(value) if isinstance(value, list | range) else value

        @functools.wraps(inspect.unwrap(function))
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if (refusals := _refusals.get()) and public in refusals:
                raise ValueError(refusals[public])
            watched_files.notice_changes()
            positional = [*map(prepare, order, args), *args[len(order) :]]
            named = {name: prepare(name, value) for name, value in kwargs.items()}
            result = guarded(*positional, **named)  # type: ignore[arg-type]
            if order[0] != "X":
                return result
            given = dict(zip(order, positional, strict=False)) | named
            return with_rounding_fault(result, given["X"], given[order[1]] if by_class else None)

        public = keeps_names(call, names)
        _COMPILED.append(public)
        return public

    return decorate


@contextlib.contextmanager
def refusing(reasons: Mapping[object, str]) -> Iterator[None]:
    """Have these functions of mvjax's raise, for these reasons, inside a ``with`` block."""
    token = _refusals.set(reasons)
    try:
        yield
    finally:
        _refusals.reset(token)


def on_host(result: R) -> R:
    """``jax.device_get``, after a wait that raises if ``result`` could not be allocated.

    To read such a result on a CPU would abort the process.
    """
    return jax.device_get(jax.block_until_ready(result))


def is_compiled(function: object) -> bool:
    """Whether ``function`` is one of mvjax's own, which can be traced to no other effect."""
    return function in _COMPILED


def refine_if(needed: jax.Array, refine: Callable[..., R], result: R, *args: object) -> R:
    """``refine(result, *args)`` if ``needed``, and otherwise ``result``.

    Outside ``jit`` the branch is taken in Python, so data that never needs ``refine`` never waits
    for it to compile. Under ``vmap``, the whole batch is refined if any member needs it.
    """
    needed = needed if is_concrete(needed) else worst_case(needed)
    if is_concrete(needed):
        return refine(result, *args) if on_host(needed) else result
    return _traced_branch(refine, needed, result, *args)


@functools.partial(jax.jit, static_argnums=0)
def _traced_branch(refine: Callable[..., R], needed: jax.Array, result: R, *args: object) -> R:
    # The checkpoint leaves reverse mode no residuals to fill with zeros when the arm is skipped.
    return lax.cond(needed, jax.checkpoint(refine), lambda same, *_: same, result, *args)
