"""`jit` for public functions, which also take lists, data frames and strings."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import jax

from mvjax._src.core import checks, watched_files
from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.buffers import borrows_arrays
from mvjax._src.core.feature_names import Rule, keeps_names
from mvjax._src.core.records import RECORDS
from mvjax._src.core.rounding import with_rounding_fault
from mvjax._src.core.sharded_batches import call_batching_on_shards

P = ParamSpec("P")
R = TypeVar("R")


_COMPILED: dict[object, Callable[..., Any]] = {}
_refusals = contextvars.ContextVar[Mapping[object, str] | None]("refusals", default=None)


def compiled(*static: str, names: Rule | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """``jax.jit`` that also takes lists, data frames and strings. ``static`` names the rest.

    A record that it returns gets its arguments' column names, or what ``names`` makes of them.
    Call the rows ``X``: that argument is the one whose column names are kept, and whose rounding to
    float32 is checked, by class if there is an ``n_classes``.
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
        _COMPILED[public] = function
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


def is_compiled(function: object) -> bool:
    """Whether ``function`` is one of mvjax's own, which can be traced to no other effect."""
    return isinstance(function, Hashable) and function in _COMPILED


def unguarded(function: Callable[P, R]) -> Callable[P, R]:
    """``function`` for a caller that has prepared the arguments, and waits for the result.

    That saves a third of the time to score one row.
    """
    return _COMPILED.get(function, function)
