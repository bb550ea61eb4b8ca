"""Sums over one block's rows, grouped by a small integer label."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from mvjax._src.core.transforms import with_jvp
from mvjax._src.linalg.arithmetic import saturated
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.panels import PANEL, outer_sum

FEW_BINS = 256
"""Below this many bins a GPU's atomic adds collide, and a product is faster."""


def sum_by_label(
    values: Shaped[Array, "n *rest"], labels: Int[Array, " n"], k: int, config: XlaConfig
) -> Shaped[Array, "k *rest"]:
    """The sum of ``values`` for each label in ``[0, k)``. NaN reaches its own label alone."""
    if k == 1:
        return values.sum(0, keepdims=True)

    def by_scatter(_: object, values: Array, labels: Array) -> Array:
        return jax.ops.segment_sum(values, labels, k, mode="promise_in_bounds")

    # A scatter transposes to a gather, which fuses with whatever else the rows' gradient holds.
    in_panels = functools.partial(_sum_in_panels, k=k, config=config)
    return with_jvp(in_panels, by_scatter)(values, labels)


def _sum_in_panels(values: Array, labels: Array, k: int, config: XlaConfig) -> Array:
    n = len(values)
    if k < FEW_BINS and (config.few_bins == "product" or (n <= PANEL and k <= 16)):
        if values.ndim == 1:  # it fuses, and needs no tuning
            own = lax.broadcasted_iota(labels.dtype, (k, n), 0) == labels[None]
            each = lax.broadcast(values, (k,))
            return lax.select(own, each, lax.full_like(each, 0)).sum(1)
        members = jax.nn.one_hot(labels, k, dtype=values.dtype)
        sums = outer_sum(members, saturated(values).reshape(n, -1), config)
        sums = lax.select(sums < jnp.finfo(sums.dtype).max, sums, lax.full_like(sums, jnp.nan))
        return sums.reshape(k, *values.shape[1:])
    panels = max(1, n // max(PANEL, 8 * k))
    bins = jnp.arange(n, dtype=labels.dtype) // -(-n // panels) * k + labels
    sums = jax.ops.segment_sum(values, bins, panels * k, mode="promise_in_bounds")
    return sums.reshape(panels, k, *values.shape[1:]).sum(0)


def one_of_label(labels: Int[Array, " n"], counted: Bool[Array, " n"], k: int) -> Int[Array, " k"]:
    """The number of a ``counted`` row of each label, or 0 if it has none."""
    if k <= 16:
        members = jax.nn.one_hot(labels, k, dtype=bool, axis=0) & counted[None]
        return lax.argmax(members, 1, jnp.int32)
    numbers = jnp.where(counted, jnp.arange(len(labels), dtype=jnp.int32), 0)
    return jnp.zeros_like(numbers, shape=(k,)).at[labels].max(numbers, mode="promise_in_bounds")
