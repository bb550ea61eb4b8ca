"""Faults of weights and integers that are valid, but beyond what the float type can sum."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from mvjax._core import options, status
from mvjax._core.dtypes import epsilon
from mvjax._core.status import Checks, Fault, Status
from mvjax._core.transforms import worst_case
from mvjax._rows.batch import Batch

_SPACINGS = 32  # a deviation of this many floats' spacings keeps the variance right to 1e-4


def of_large_weights(weight: Array) -> Checks:
    """Check that each sum of weights leaves room to multiply by it."""
    info = jnp.finfo(weight.dtype)
    return status.flag(weight > float(info.max * info.eps), Status.LARGE_WEIGHTS)


def are_small(weight: Array, count: Array) -> Bool[Array, "..."]:
    """Whether the mean weight is so small that its products with squares may underflow."""
    info = jnp.finfo(weight.dtype)
    return (weight > 0) & (weight < count * float(info.tiny / info.eps**2))


def of_merged(a: Fault, b: Fault, weight: Array, count: Array) -> Fault:
    """The first fault of two summaries. Small weights are none once others outweigh them."""
    still_small = are_small(weight, count).reshape(*a.shape[:-1], -1).any(-1)

    def unless_small(fault: Fault, dropped: Array | bool) -> Fault:
        dropped = (fault[..., 0] == int(Status.SMALL_WEIGHTS)) & dropped
        none = jnp.broadcast_to(jnp.array([0, -1, -1], fault.dtype), fault.shape)
        return jnp.where(dropped[..., None], none, fault)

    others = unless_small(a, True), unless_small(b, True)
    return status.first(*others, unless_small(a, ~still_small), unless_small(b, ~still_small))


def may_lose_integers(given: jnp.dtype, weight: Array, mean: Array, squares: Array) -> Array:
    """Whether the ``given`` type is of integers, and each column's spread too fine for floats."""
    if not _outgrows(given, mean.dtype):
        return jnp.zeros_like(mean, bool)
    spacing = jnp.abs(mean) * epsilon(mean)
    return (spacing >= 2) & (squares < weight[..., None] * (_SPACINGS * spacing) ** 2)


def _outgrows(given: jnp.dtype, floats: jnp.dtype) -> bool:
    return given.kind in "iu" and 8 * given.itemsize > jnp.finfo(floats).nmant


def of_integers(batch: Batch, weight: Array, mean: Array, squares: Array) -> Checks:
    """Check that no column of integers loses its variation within a class in becoming floats."""
    k, d = mean.shape
    weight = weight.sum(keepdims=True) if len(squares) < k else weight  # for a pooled scatter
    found: list[Checks] = []
    for start, values in (0, batch.X), (batch.X.shape[1], batch.targets):
        if values is None or not _outgrows(values.dtype, mean.dtype):
            continue
        columns = slice(start, start + values.shape[1])
        at_risk = may_lose_integers(values.dtype, weight, mean[:, columns], squares[:, columns])

        def varying(at_risk: Array, values: Array = values) -> Array:
            labels = (
                jnp.asarray(batch.labels).argmax(1) if batch.is_soft else batch.label_indices(k)
            )
            labels = jnp.where(batch.has_weight(), labels, k)
            highest = jax.ops.segment_max(values, labels, k)
            return at_risk & (highest > jax.ops.segment_min(values, labels, k))

        if options.current().refine:  # only integers that are this large pay for a second reading
            lost = lax.cond(worst_case(at_risk.any()), varying, lambda none: none, at_risk)
        else:
            lost = varying(at_risk)
        in_place = jnp.pad(lost, ((0, 0), (start, d - columns.stop)))
        found.append(status.flag_column(in_place, Status.LARGE_INTEGERS))
    return found
