"""The conditions that sums, weights, labels and options must meet."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from mvjax._src.core.faults import Checks, flag, flag_column
from mvjax._src.core.status import Status


def of_sums(sums: Array, squares: Array) -> Checks:
    """Check that each column's sum, and its sum of squares, is finite."""
    return [
        flag_column(~jnp.isfinite(sums), Status.NOT_FINITE),
        flag_column(~jnp.isfinite(squares), Status.OVERFLOW),
    ]


def of_weights(weights: Array | None) -> Checks:
    """Check that no weight is negative or not finite."""
    if weights is None:
        return []
    return flag(~((weights >= 0) & jnp.isfinite(weights)), Status.BAD_WEIGHT)


def of_labels(y: Array, n_classes: int, weights: Array | None) -> Checks:
    """Check the weights, and that no row with weight has a label outside the classes."""
    code = y.astype(jnp.int32)
    failed = (code < 0) | (code >= n_classes) | (code.astype(y.dtype) != y)
    if weights is not None:
        failed &= weights != 0
    return [of_weights(weights), flag(failed, Status.BAD_LABEL)]


def of_options(*, blends: Sequence[Array] = (), penalties: Sequence[Array] = ()) -> Checks:
    """Check that ``blends`` lie in [0, 1] and ``penalties`` in [0, ∞)."""
    return [
        *(flag(~((x >= 0) & (x <= 1)), Status.BAD_BLEND) for x in blends),
        *(flag(~((x >= 0) & (x < jnp.inf)), Status.BAD_PENALTY) for x in penalties),
    ]
