"""One block's rows, dealt into tiles that each hold one label."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from mvjax._src.ops.runtime.config import XlaConfig, are_few
from mvjax._src.ops.runtime.panels import PANEL, panel_rows


def index_in_label(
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
    method = "compare_all" if len(labels) * k <= 2**16 else "scan_unrolled"  # one program, or many
    starts = jnp.searchsorted(ordered, bounds, method=method).astype(jnp.int32)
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
    counts, index = index_in_label(labels, k, config)
    taken = (counts + size - 1) // size
    ends = jnp.cumsum(taken, dtype=jnp.int32)
    places = (ends - taken)[labels] * size + index
    members = jnp.full(tiles * size, n, jnp.int32)
    members = members.at[places].set(jnp.arange(n, dtype=jnp.int32), unique_indices=True)
    members = members.reshape(tiles, size)
    leaders = members[jnp.minimum(jnp.arange(tiles, dtype=jnp.int32), ends[-1] - 1), 0]
    return Tiles(members, leaders, labels[leaders], places)
