"""What a second pass can read: rows on a device or the host, or moments that stand in for them."""

from typing import NamedTuple

import jax

from mvjax._src.core.dtypes import cast_floats
from mvjax._src.io.staging import HostBatch, reduce_rows
from mvjax._src.moments.doubled import sums_of_doubled
from mvjax._src.moments.record import Moments
from mvjax._src.ops.class_sums import Sums, SumsAbout, class_sums
from mvjax._src.ops.distances import Classes
from mvjax._src.ops.mixture_sums import Components, mixture_sums
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.summarised import Summarised, sums_about_origin


class RowsByPosterior(NamedTuple):
    """Rows, and the classes that label them softly. The classes' scores are log p(x, k)."""

    rows: Batch | HostBatch
    classes: Classes


Rereadable = Batch | HostBatch | RowsByPosterior | Moments | Summarised
"""Rows that a second pass can read, or moments that stand in for them."""


def sums_about(about: SumsAbout, rows: Rereadable) -> Sums:
    """One more pass over ``rows``, wherever they are and however they are labelled."""
    if isinstance(rows, Moments):
        return sums_of_doubled(about, rows)
    if isinstance(rows, Summarised):
        assert about.preconditioner is not None
        return sums_about_origin(rows, about.preconditioner)
    if isinstance(rows, RowsByPosterior):
        return reduce_rows(_sum_batch, rows.rows, about, rows.classes)
    return reduce_rows(_sum_batch, rows, about, None)


@jax.jit
def _sum_batch(batch: Batch, about: SumsAbout, classes: Classes | None) -> Sums:
    if classes is None:
        return class_sums(about, batch)
    return mixture_sums(Components(cast_floats(classes, about.centres.dtype), about), batch).sums
