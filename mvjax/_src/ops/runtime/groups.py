"""Sums over the rows of one block, whole or grouped by a small integer label."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Int, Shaped

from mvjax._src.core.transforms import differentiate_as
from mvjax._src.linalg.arithmetic import einsum, matmul, saturated
from mvjax._src.ops.runtime.config import XlaConfig, are_few

PANEL = 256
"""About the most terms added one after another. Longer sums of repeated values drift: one-hot
columns lose some 13 eps in panels of this size, and over 600 eps in one sum of 8,000 rows."""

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
    return differentiate_as(in_panels, by_scatter)(values, labels)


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


def panel_rows(d: int, config: XlaConfig) -> int:
    """Rows to a product with d × d results. Under d, the results would outweigh the rows."""
    narrow = d <= 32 and config.steps == "in turn"
    return max(PANEL if narrow else config.panel_rows, 1 << (d - 1).bit_length())


def panel_products(
    a: Shaped[Array, "p n d"], b: Shaped[Array, "p n e"], config: XlaConfig
) -> Shaped[Array, "p d e"]:
    """``aᵀb`` for each panel."""
    if b.shape[2] == 1:  # a batched matrix-vector product is slower than this
        return (a * b).sum(1)[:, :, None]
    return config.barrier(einsum("pnd,pne->pde", *config.barrier((a, b))))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def outer_sum(
    a: Shaped[Array, "n d"], b: Shaped[Array, "n e"], config: XlaConfig
) -> Shaped[Array, "d e"]:
    """``aᵀb``, as a batch of short products: one long one would drift, and idle most of a GPU."""
    size = panel_rows(min(a.shape[1], b.shape[1]), config)
    if len(a) <= size:
        return einsum("nd,ne->de", a, b)
    if config.steps == "at once":  # padding fuses, and leaves one shape of product to tune
        a, b = (jnp.pad(x, ((0, -len(x) % size), (0, 0))) for x in (a, b))
    body = len(a) // size * size
    left, right = (x[:body].reshape(-1, size, x.shape[1]) for x in (a, b))
    total = panel_products(left, right, config).sum(0)
    return total if body == len(a) else total + outer_sum(a[body:], b[body:], config)


@functools.partial(outer_sum.defjvp, symbolic_zeros=True)
def _(
    config: XlaConfig, primals: tuple[Array, Array], tangents: tuple[Array | SymbolicZero, ...]
) -> tuple[Array, Array]:
    # Whole products transpose into whole products. Panels would each get a copy of the cotangent,
    # which is slower, and can crash XLA's CPU library in JAX 0.10.
    (a, b), (da, db) = primals, tangents
    terms = [
        einsum("nd,ne->de", left, right)
        for left, right in ((da, b), (a, db))
        if not isinstance(left, SymbolicZero) and not isinstance(right, SymbolicZero)
    ]
    return outer_sum(a, b, config), functools.reduce(jnp.add, terms)


def outer_sum_of_transposed(
    transposed: Shaped[Array, "d n"], b: Shaped[Array, "n e"], config: XlaConfig
) -> Shaped[Array, "d e"]:
    """:func:`outer_sum`, where ``a`` serves many products and so was transposed once for all."""
    size = panel_rows(min(len(transposed), b.shape[1]), config)
    if config.steps == "at once" or len(b) > 8 * size:
        return outer_sum(transposed.T, b, config)
    # On a CPU, JAX 0.10 runs a few plain products twice as fast as a batch of them.
    panels = [slice(start, start + size) for start in range(0, len(b), size)]
    return functools.reduce(jnp.add, (matmul(transposed[:, rows], b[rows]) for rows in panels))


def moving_product(
    u: Shaped[Array, "n d"], change: Shaped[Array, "d e"], config: XlaConfig
) -> Shaped[Array, "n e"]:
    """``u @ change`` for a derivative rule, in a form that reverse mode sums in short panels.

    Transposed, a plain product would be one long sum, which drifts and runs on one core.
    """
    n, (d, e) = u.shape[0], change.shape
    size = panel_rows(min(d, e), config)
    if not isinstance(n, int) or n <= size or n % size:
        return config.scoring_product(u, change)
    if e == 1:
        return (u * change.T).sum(1, keepdims=True)
    copies = config.barrier(jnp.broadcast_to(change, (n // size, d, e)))
    return config.scoring_product(u.reshape(-1, size, d), copies).reshape(n, e)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def rows_times(
    u: Shaped[Array, "n d"], matrix: Shaped[Array, "d e"], config: XlaConfig
) -> Shaped[Array, "n e"]:
    """``u @ matrix`` for rows being scored, with a quick gradient in ``matrix``."""
    return config.scoring_product(u, matrix)


@functools.partial(rows_times.defjvp, symbolic_zeros=True)
def _(
    config: XlaConfig, primals: tuple[Array, Array], tangents: tuple[Array | SymbolicZero, ...]
) -> tuple[Array, Array]:
    (u, matrix), (du, dmatrix), terms = primals, tangents, []
    if not isinstance(du, SymbolicZero):
        terms.append(config.scoring_product(du, matrix))
    if not isinstance(dmatrix, SymbolicZero):
        terms.append(moving_product(u, dmatrix, config))
    return rows_times(u, matrix, config), functools.reduce(jnp.add, terms)


def strips(d: int) -> list[slice]:
    """Column ranges for a product with a triangular factor or result. Four save 3/8 of the work."""
    width = d if d < 256 else -(-d // 64) * 16
    return [slice(start, min(start + width, d)) for start in range(0, d, width)]


def rank_in_label(
    labels: Int[Array, " n"], k: int, config: XlaConfig
) -> tuple[Int[Array, " k"], Int[Array, " n"]]:
    """How many rows have each label, and for each row how many before it share its own."""
    if config.ranking == "counting":

        def count(seen: Array, label: Array) -> tuple[Array, Array]:
            seen = seen.at[label].add(1)  # read before this, JAX 0.10 would copy it for every row
            return seen, seen[label] - 1

        return lax.scan(count, jnp.zeros_like(labels, jnp.int32, shape=(k,)), labels)
    row = jnp.arange(len(labels), dtype=jnp.int32)
    ordered, order = lax.sort_key_val(labels, row)
    bounds = jnp.arange(k + 1, dtype=labels.dtype)
    starts = jnp.searchsorted(ordered, bounds, method="scan_unrolled").astype(jnp.int32)
    return jnp.diff(starts), row.at[order].set(row - starts[ordered], unique_indices=True)


class Tiles(NamedTuple):
    """A block's rows, dealt into tiles that each hold rows of one label.

    Attributes:
        members: The row numbers in each tile. The number of rows stands for padding.
        leaders: The first row of each tile. Spare tiles, which come last, repeat the one before.
        labels: The label of each tile, in rising order.
        places: Where each row went, counting through the tiles.
    """

    members: Int[Array, "tiles size"]
    leaders: Int[Array, " tiles"]
    labels: Int[Array, " tiles"]
    places: Int[Array, " n"]

    def gather(self, values: Array) -> Array:
        """``values``, which has an entry a row, laid out in tiles with zeros for padding."""
        return values.at[self.members].get(mode="fill", fill_value=0)

    def padded_with_leaders(self) -> Int[Array, "tiles size"]:
        """``members``, with a row of the tile's own label in place of padding."""
        return jnp.where(self.members < len(self.places), self.members, self.leaders[:, None])

    def sum_tiles(self, values: Array, k: int) -> Array:
        """The sum for each label of ``values``, which has an entry a tile."""
        places = jnp.arange(len(self.labels), dtype=jnp.int32)
        return _sum_in_order(values, self.labels, places, len(places), k)

    def sum_rows(self, values: Array, labels: Int[Array, " n"], k: int, config: XlaConfig) -> Array:
        """The sum for each label of ``values``, which has an entry a row."""
        if config.steps == "at once" and not are_few(values):  # no atomic add for each row
            return self.sum_tiles(self.gather(values).sum(1), k)
        return _sum_in_order(values, labels, self.places, self.members.size, k)


def _sum_in_order(values: Array, labels: Array, places: Array, n_places: int, k: int) -> Array:
    """Sums in panels however uneven the labels' counts, given ``places`` that rise with the labels.

    It never multiplies, so a value that is not finite reaches its own label alone.
    """
    add_up = functools.partial(jax.ops.segment_sum, mode="promise_in_bounds")
    if n_places <= PANEL:
        return add_up(values, labels, k)
    panels, n_panels = labels + places // PANEL, k + n_places // PANEL
    owners = jnp.zeros_like(labels, shape=(n_panels,)).at[panels].set(labels)
    return add_up(add_up(values, panels, n_panels), owners, k)


def tile_by_label(labels: Int[Array, " n"], k: int, d: int, config: XlaConfig) -> Tiles:
    """Tiles of a size that suits products of rows with ``d`` features."""
    n = len(labels)
    # Small tiles waste less on padding; below d rows, their products outweigh the rows.
    size = max(min(n // (8 * k), panel_rows(d, config)), min(n // k, d), 8)
    tiles = (n + k * (size - 1)) // size
    counts, rank = rank_in_label(labels, k, config)
    taken = (counts + size - 1) // size
    ends = jnp.cumsum(taken, dtype=jnp.int32)
    places = (ends - taken)[labels] * size + rank
    members = jnp.full(tiles * size, n, jnp.int32)
    members = members.at[places].set(jnp.arange(n, dtype=jnp.int32), unique_indices=True)
    members = members.reshape(tiles, size)
    leaders = members[jnp.minimum(jnp.arange(tiles, dtype=jnp.int32), ends[-1] - 1), 0]
    return Tiles(members, leaders, labels[leaders], places)
