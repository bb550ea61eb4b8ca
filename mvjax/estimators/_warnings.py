"""The warnings that several wrappers give while they fit."""

import warnings
from typing import Any

import jax

from mvjax._src.core.buffers import on_host
from mvjax._src.core.records import Record
from mvjax._src.core.status import Status
from mvjax._src.solvers.refinement import resolved_directions
from mvjax.moments import Moments


def status_of(record: Record) -> Status:
    """A record's status, on the host."""
    return Status(int(on_host(record.fault)[0]))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn about the fit that is under way."""
    warnings.warn(message, category, stacklevel=2)


def warn_of_small_weights(moments: Moments) -> None:
    """Warn of weights that sum to 1, which an estimate of shrinkage takes for a single row."""
    weight, count = jax.device_get((moments.weight, moments.count))
    if weight.sum() < 2 <= count.sum():
        warn(
            "A weight counts copies of its row, and these sum to less than two rows, so the "
            "shrinkage is too strong. Scale them to sum to the number of rows."
        )


def warn_if_unresolved(model: Any, moments: Moments, whiteners: jax.Array) -> None:
    """Warn if a fit from ``moments`` alone kept directions whose variance it knows only roughly."""
    if status_of(model) != Status.OK:
        return
    resolved, kept = jax.device_get(resolved_directions(moments, whiteners, model.rank))
    if resolved < kept:
        warn(
            f"Only {resolved} of {kept} directions have a variance that moments resolve to 5% at "
            "this precision. Call fit on all the rows, use float64, or regularise."
        )
