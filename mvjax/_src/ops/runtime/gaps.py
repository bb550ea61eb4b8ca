"""Visiting rows with missing entries, at a cost set by each row's own gaps.

Shapes must be static, so rows are sorted by their number of gaps, and each short run of them takes
the smallest power of two of *slots* that holds its worst row. A small table gives every row d slots
instead, which needs no sorting and no branch, and so compiles sooner. So does any table under
``options(refine=False)``.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core import options
from mvjax._src.core.branching import worst_case
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import map_blocks, sum_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.tiling import index_in_label

Operands = TypeVar("Operands")
Result = TypeVar("Result")


class Gaps(NamedTuple):
    """Where a run of rows has gaps. The row axis is last where that fills the vector lanes.

    Attributes:
        mask: Whether each entry is missing.
        slot: Which slot each missing entry is in. None if there are d slots, one for each column,
            so that nothing needs gathering.
        column: Which column each slot holds, or d if it is unused.
    """

    mask: Bool[Array, "n d"]
    slot: Int[Array, "n d"] | None
    column: Int[Array, "slots n"]

    @classmethod
    def of(cls, x: Float[Array, "n d"], slots: int) -> "Gaps":
        """The gaps of rows that have at most ``slots`` each."""
        mask, number = jnp.isnan(x), jnp.arange(slots, dtype=jnp.int32)
        if slots == x.shape[1]:
            return cls(mask, None, jnp.where(mask.T, number[:, None], slots))
        seen = lax.associative_scan(jnp.add, mask.astype(jnp.int32), axis=1)
        before = seen[None] <= number[:, None, None]
        return cls(mask, jnp.maximum(seen - 1, 0), before.sum(2, dtype=jnp.int32))

    def to_slots(self, values: Float[Array, "n d"]) -> Float[Array, "slots n"]:
        """Each row's ``values`` at its gaps, and zeros for unused slots."""
        if self.slot is None:
            return jnp.where(self.mask, values, 0).T
        return jnp.take_along_axis(values, self.column.T, 1, mode="fill", fill_value=0).T

    def to_columns(self, values: Float[Array, "slots n"]) -> Float[Array, "n d"]:
        """Each slot's value in its column. The entries that are not gaps are arbitrary."""
        if self.slot is None:
            return values.T
        return jnp.take_along_axis(values.T, self.slot, 1, mode="clip")

    def block_of(self, matrix: Float[Array, "d d"]) -> Float[Array, "slots slots n"]:
        """The entries of ``matrix`` between each row's gaps, and zeros for unused slots."""
        if self.slot is None:
            return self._between_gaps(matrix[..., None])
        return jnp.pad(matrix, (0, 1))[self.column[:, None], self.column[None]]

    def sum_of(self, blocks: Float[Array, "slots slots n"]) -> Float[Array, "d d"]:
        """The sum of the rows' ``blocks``, each put in its place between the row's gaps."""
        if self.slot is None:
            return self._between_gaps(blocks).sum(2)
        total = jnp.zeros_like(blocks, shape=(self.mask.shape[1],) * 2)
        return total.at[self.column[:, None], self.column[None]].add(blocks, mode="drop")

    def _between_gaps(self, blocks: Float[Array, "d d #n"]) -> Float[Array, "d d n"]:
        return jnp.where(self.mask.T[:, None] & self.mask.T[None], blocks, 0)


def visit_by_gap_count(
    function: Callable[[Operands, Batch, Gaps], Result],
    operands: Operands,
    batch: Batch,
    config: XlaConfig,
    *,
    width: int,
    sums: bool,
) -> Result:
    """Map or sum ``function`` over runs of rows. ``width`` is its largest temporary a row."""
    visit, (n, d) = sum_blocks if sums else map_blocks, batch.X.shape
    slot_counts = [*(2**p for p in range(1, d.bit_length()) if 2**p < d), d]

    def size_class(x: Array) -> Int[Array, " n"]:
        """Each row's place in ``slot_counts``."""
        count = jnp.isnan(x).sum(1, dtype=jnp.int32)
        return (count[:, None] > jnp.array(slot_counts, jnp.int32)[None]).sum(1, dtype=jnp.int32)

    def with_slots(slots: int, operands: Operands, run: Batch) -> Result:
        def part(operands: Operands, rows: Batch) -> Result:
            return function(operands, rows, Gaps.of(rows.X, slots))

        return visit(part, operands, run, config.block_rows(max(slots * d, width)))

    def one_run(operands: Operands, run: Batch) -> Result:
        arms = [functools.partial(with_slots, slots) for slots in slot_counts]
        return lax.switch(worst_case(size_class(run.X).max(initial=0)), arms, operands, run)

    def one_block(operands: Operands, block: Batch) -> Result:
        if len(block.X) <= config.gap_run_rows:
            return one_run(operands, block)
        classes = size_class(block.X)
        counts, index = index_in_label(classes, len(slot_counts), config)
        place = (jnp.cumsum(counts, dtype=jnp.int32) - counts)[classes] + index
        order = index.at[place].set(jnp.arange(len(index), dtype=jnp.int32), unique_indices=True)
        ordered = jax.tree.map(lambda a: a[order], block)
        result = visit(one_run, operands, ordered, config.gap_run_rows)
        return result if sums else jax.tree.map(lambda a: a[place], result)

    # Sweeping d slots costs d³ a row, however few its gaps.
    if not options.current().refine or n * d**3 <= config.block_entries // 4:
        return with_slots(d, operands, batch)
    width = max(d, width)
    return visit(one_block, operands, batch, 4 * config.block_rows(width, at_once=16 * width))
