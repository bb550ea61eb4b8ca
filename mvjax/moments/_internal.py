"""What the rest of mvjax takes from this package, beyond its public names."""

from mvjax.moments._algebra import about_origin
from mvjax.moments._doubled import is_doubled, parts_after, sums_of_doubled
from mvjax.moments._range import of_large_weights, rescale_weights
from mvjax.moments._record import (
    check_form,
    degrees_of_freedom,
    diagonal_of,
    moving_with,
    totals_of,
    with_class_axis,
)
from mvjax.moments._rows import correlation, covariance, from_sums, summarise, summarise_after
from mvjax.moments._selection import pool, renumber
from mvjax.moments._statistics import as_moments

__all__ = [
    "about_origin",
    "as_moments",
    "check_form",
    "correlation",
    "covariance",
    "degrees_of_freedom",
    "diagonal_of",
    "from_sums",
    "is_doubled",
    "moving_with",
    "of_large_weights",
    "parts_after",
    "pool",
    "renumber",
    "rescale_weights",
    "summarise",
    "summarise_after",
    "sums_of_doubled",
    "totals_of",
    "with_class_axis",
]
