"""Rows of one block, grouped by a small integer label."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from mvjax._kernels.products import einsum, unfused

PANEL = 256
"""About the most terms added one after another. Longer sums of repeated values drift: one-hot
columns lose some 13 eps in panels of this size, and over 600 eps in one sum of 8,000 rows."""

_FEW_BINS = 256  # below this a GPU's atomic adds collide, and a product is faster


def sum_by_label(
    values: Shaped[Array, "n *rest"], labels: Int[Array, " n"], k: int
) -> Shaped[Array, "k *rest"]:
    """The sum of ``values`` for each label in ``[0, k)``."""
    n = len(values)
    if k == 1:
        return values.sum(0, keepdims=True)

    def by_product(values: Array, labels: Array) -> Array:
        members = jax.nn.one_hot(labels, k, dtype=values.dtype)
        return outer_sum(members, values.reshape(n, -1)).reshape(k, *values.shape[1:])

    def by_scatter(values: Array, labels: Array) -> Array:
        panels = max(1, n // max(PANEL, 8 * k))
        bins = jnp.arange(n, dtype=labels.dtype) // -(-n // panels) * k + labels
        sums = jax.ops.segment_sum(values, bins, panels * k, mode="promise_in_bounds")
        return sums.reshape(panels, k, *values.shape[1:]).sum(0)

    if k >= _FEW_BINS:
        return by_scatter(values, labels)
    if n <= PANEL and k <= 16:
        return by_product(values, labels)
    return lax.platform_dependent(values, labels, cpu=by_scatter, default=by_product)


def panel_rows(d: int) -> int:
    """Rows to a product with d × d results. Under d, the results would outweigh the rows."""
    return max(PANEL if d <= 32 else 2 * PANEL, 1 << (d - 1).bit_length())


def panel_products(a: Shaped[Array, "p n d"], b: Shaped[Array, "p n e"]) -> Shaped[Array, "p d e"]:
    """``aᵀb`` for each panel."""
    if b.shape[2] == 1:  # a batched matrix-vector product is slower than this
        return (a * b).sum(1)[:, :, None]
    return unfused(einsum("pnd,pne->pde", *unfused((a, b))))


def outer_sum(a: Shaped[Array, "n d"], b: Shaped[Array, "n e"]) -> Shaped[Array, "d e"]:
    """``aᵀb``, as a batch of short products: one long one would drift, and idle most of a GPU."""
    size = panel_rows(min(a.shape[1], b.shape[1]))
    body = len(a) // size * size
    if len(a) <= size:
        return einsum("nd,ne->de", a, b)
    panels = (x[:body].reshape(-1, size, x.shape[1]) for x in (a, b))
    total = panel_products(*panels).sum(0)
    return total if body == len(a) else total + outer_sum(a[body:], b[body:])


def rank_in_label(labels: Int[Array, " n"], k: int) -> tuple[Int[Array, " k"], Int[Array, " n"]]:
    """How many rows have each label, and for each row how many before it share its own."""

    def by_counting(labels: Array) -> tuple[Array, Array]:
        # XLA turns this into one native loop, several times faster than its sort.
        return lax.scan(
            lambda seen, label: (seen.at[label].add(1), seen[label]),
            jnp.zeros(k, jnp.int32),
            labels,
        )

    def by_sorting(labels: Array) -> tuple[Array, Array]:
        row = jnp.arange(len(labels), dtype=jnp.int32)
        ordered, order = lax.sort_key_val(labels, row)
        bounds = jnp.arange(k + 1, dtype=labels.dtype)
        starts = jnp.searchsorted(ordered, bounds, method="scan_unrolled").astype(jnp.int32)
        return jnp.diff(starts), row.at[order].set(row - starts[ordered], unique_indices=True)

    return lax.platform_dependent(labels, cpu=by_counting, default=by_sorting)


def tile_by_label(
    labels: Int[Array, " n"], k: int, size: int
) -> tuple[Int[Array, "tiles size"], Int[Array, " tiles"]]:
    """Row numbers dealt into tiles of one label each, with ``n`` for padding; and those labels."""
    n = len(labels)
    tiles = (n + k * (size - 1)) // size
    counts, rank = rank_in_label(labels, k)
    taken = (counts + size - 1) // size
    ends = jnp.cumsum(taken, dtype=jnp.int32)
    slot = (ends - taken)[labels] * size + rank
    members = jnp.full(tiles * size, n, jnp.int32)
    members = members.at[slot].set(jnp.arange(n, dtype=jnp.int32), unique_indices=True)
    owners = jnp.searchsorted(
        ends, jnp.arange(tiles, dtype=jnp.int32), "right", method="compare_all"
    )
    return members.reshape(tiles, size), jnp.minimum(owners, k - 1).astype(jnp.int32)
