"""Which implementation each pass of a program runs, and why."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import PyTree

from mvjax._src.core import watched_files
from mvjax._src.core.options import current, restored


class Plan(NamedTuple):
    """How one pass over the rows will run, and why. ``print`` gives it as a line.

    ``problem`` is the kind of problem under which a tuning record would cover the call.
    """

    pass_name: str
    form: str
    config: Hashable
    reason: str
    problem: str | None = None

    def __str__(self) -> str:
        return f"{self.pass_name}: the {self.form} implementation, since {self.reason}"


def marking_plans() -> AbstractContextManager[None]:
    """Have each pass that is traced inside a ``with`` block leave its plan in the program.

    There :func:`plans_in` finds it, even if the trace came from JAX's cache.
    """
    return restored(current()._replace(marks_plans=True))


def marked(rows: PyTree, plan: Plan) -> PyTree:
    """``rows``, through an operation that does nothing but hold ``plan``."""
    return checkpoint_name(rows, plan)  # type: ignore[arg-type]


def plans_in(program: object) -> Iterator[Plan]:
    """The plans marked in a jaxpr, and in those that it calls."""
    for equation in getattr(program, "eqns", ()):
        for value in equation.params.values():
            if isinstance(value, Plan):
                yield value
            for inner in value if type(value) in (tuple, list) else (value,):
                yield from plans_in(inner)


def explain(function: Callable[..., object], *args: object, **kwargs: object) -> list[Plan]:
    """Say which code a call would run on the default device, and why, without running it.

    Args:
        function: Any of mvjax's functions, or one of your own that calls them.
        args, kwargs: Its arguments.

    Returns:
        A plan for each distinct pass over the rows, in the order of tracing. Each has a
        ``pass_name``, a ``form``, a ``config`` and a ``reason``. The XLA implementation finds every
        derivative, and may take a kernel's place under ``vmap``, whatever the plan says.

    >>> with mv.options(kernels="xla"):
    ...     print(*mv.explain(mv.discriminant.predict, mv.discriminant.fit(X, y, 3), X))
    distances: the xla implementation, since it was asked for
    """
    watched_files.notice_changes()
    with marking_plans():
        program = jax.make_jaxpr(lambda: function(*args, **kwargs))()
    return list(dict.fromkeys(plans_in(program)))
