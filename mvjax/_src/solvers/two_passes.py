"""The course of a fit: one pass, a second if it is needed, and a derivative in closed form."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from jaxtyping import Array

from mvjax._src.core.branching import refine_if
from mvjax._src.core.records import is_concrete
from mvjax._src.core.transforms import with_jvp
from mvjax._src.io.staging import HostBatch
from mvjax._src.moments.record import Moments
from mvjax._src.solvers.sources import Rereadable, RowsByPosterior

# Any: an answer is a named tuple with a `problem`, and with `factors` that hold their `products`.
Answer = TypeVar("Answer", bound=Any)


class Steps(NamedTuple, Generic[Answer]):
    """What a solver supplies.

    Attributes:
        first_attempt: From (task, options, moments, unread rows, whether rows can be reread), the
            answer of one pass; and whether it needs refining, or None if it may not be refined.
        refine: From (factors, problem, rows, task), better factors.
        closed_form: From (answer, task, options, moments, rows), a function with its derivative.
        always_rereads: Whether to refine from the rows, however well conditioned they are.
    """

    first_attempt: Callable[..., tuple[Answer, Array | None]]
    refine: Callable[..., object]
    closed_form: Callable[..., Answer]
    always_rereads: bool = False


def solve_in_two_passes(
    steps: Steps[Answer],
    task: object,
    options: object,
    moments: Moments | None,
    rows: Rereadable | None,
) -> Answer:
    """The answer for ``rows``, for their ``moments``, or for both."""
    find, closed_form = functools.partial(_find, steps), steps.closed_form
    if isinstance(rows.rows if isinstance(rows, RowsByPosterior) else rows, HostBatch):
        # Rows on the host cannot be traced, so any derivative comes through their moments.
        on_host = functools.partial(find, rows=rows), functools.partial(closed_form, rows=None)
        return with_jvp(*on_host)(task, options, moments)
    return with_jvp(find, closed_form)(task, options, moments, rows)


def _find(
    steps: Steps[Answer],
    task: object,
    options: object,
    moments: Moments | None,
    rows: Rereadable | None,
) -> Answer:
    """The answer. An eager call compiles the second pass only for ill-conditioned data."""
    unread = rows if moments is None else None
    found, needed = steps.first_attempt(task, options, moments, unread, rows is not None)
    if needed is None:
        return found
    first, operands = found.factors, (found.problem, rows, task)
    if rows is not None and steps.always_rereads:
        return found._replace(factors=steps.refine(first, *operands))
    if rows is not None and not is_concrete(needed):  # both arms must give the same arrays
        first = first._replace(products=first.products.with_identity_basis())
    return found._replace(factors=refine_if(needed, steps.refine, first, *operands))
