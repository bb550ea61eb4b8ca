"""A normal's missing entries given the observed ones, at a cost set by each row's own gaps.

With precision P and a row's gaps M, the gaps given the rest have covariance (P_MM)⁻¹ and mean
−(P_MM)⁻¹(Pu)_M, where u is the centred row with zeros in its gaps. So only an |M| × |M| matrix is
factored. Shapes must be static, so rows are sorted by their number of gaps, and each short run of
them takes the smallest power of two of *slots* that holds its worst row.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mvjax._core.dtypes import epsilon
from mvjax._core.transforms import worst_case
from mvjax._linalg.arithmetic import matmul
from mvjax._rows.batch import Batch
from mvjax._rows.blocks import map_blocks, sum_blocks
from mvjax._rows.config import XlaConfig
from mvjax._rows.groups import rank_in_label

Operands = TypeVar("Operands")
Result = TypeVar("Result")


class Gaps(NamedTuple):
    """Where a run of rows has gaps. The row axis is last where that fills the vector lanes.

    Attributes:
        mask: Whether each entry is missing.
        slot: Which slot each missing entry is in.
        column: Which column each slot holds, or d if it is unused.
    """

    mask: Bool[Array, "n d"]
    slot: Int[Array, "n d"]
    column: Int[Array, "slots n"]

    def block_of(self, matrix: Float[Array, "d d"]) -> Float[Array, "slots slots n"]:
        """The entries of ``matrix`` between each row's gaps, and zeros for unused slots."""
        return jnp.pad(matrix, (0, 1))[self.column[:, None], self.column[None]]


class Conditional(NamedTuple):
    """For each row, the covariance (P_MM)⁻¹ of its gaps, and log|P_MM / 2π|."""

    covariance: Float[Array, "slots slots n"]
    log_det: Float[Array, " n"]


def condition(precision: Float[Array, "d d"], gaps: Gaps) -> Conditional:
    """Invert each row's block of the precision, by sweeping on each slot in turn."""
    slots, used = len(gaps.column), gaps.column < len(precision)
    a = jnp.where(jnp.eye(slots, dtype=bool)[..., None] & ~used[None], 1, gaps.block_of(precision))

    def sweep(a: Array, j: Array) -> tuple[Array, Array]:
        here = (jnp.arange(slots, dtype=j.dtype) == j)[:, None]
        pivot, line = a[j, j], jnp.where(here, -1, a[j])
        rest = jnp.where(here[:, None] | here[None], 0, a)
        return rest - line[:, None] * (line / pivot[None])[None], pivot

    swept, pivots = lax.scan(sweep, a, jnp.arange(slots, dtype=jnp.int32))
    # Gaps in columns that all but repeat each other can cancel a pivot's every digit.
    resolved = (pivots > 32 * epsilon(a) * jnp.diagonal(a).T).all(0)
    log_det = jnp.where(used, jnp.log(pivots / (2 * jnp.pi)), 0).sum(0)
    return Conditional(jnp.where(resolved[None, None], -swept, jnp.nan), log_det)


def complete(x: Array, mean: Array, precision: Array, given: Conditional, gaps: Gaps) -> Array:
    """Centred rows, with each gap at its conditional mean."""
    u = jnp.where(gaps.mask, 0, x - mean[None])
    slope = jnp.take_along_axis(matmul(u, precision), gaps.column.T, 1, mode="fill", fill_value=0)
    fill = -(given.covariance * slope.T[None]).sum(1)
    return jnp.where(gaps.mask, jnp.take_along_axis(fill.T, gaps.slot, 1, mode="clip"), u)


def condition_plainly(x: Array, mean: Array, precision: Array) -> tuple[Array, Array]:
    """For references: one centred row with its gaps filled, and their covariance, as d × d."""
    missing = jnp.isnan(x)
    pairs, u = missing[:, None] & missing[None], jnp.where(missing, 0, x - mean)
    covariance = jnp.linalg.inv(jnp.where(pairs, precision, jnp.eye(len(x), dtype=x.dtype)))
    covariance = jnp.where(pairs, covariance, 0)
    return u - matmul(covariance, matmul(precision, u)), covariance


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
    visit, d = sum_blocks if sums else map_blocks, batch.X.shape[1]
    slot_counts = [*(2**p for p in range(1, d.bit_length()) if 2**p < d), d]

    def size_class(x: Array) -> Int[Array, " n"]:
        """Each row's place in ``slot_counts``."""
        count = jnp.isnan(x).sum(1, dtype=jnp.int32)
        return (count[:, None] > jnp.array(slot_counts, jnp.int32)[None]).sum(1, dtype=jnp.int32)

    def with_slots(slots: int, operands: Operands, run: Batch) -> Result:
        def part(operands: Operands, rows: Batch) -> Result:
            return function(operands, rows, _locate(jnp.isnan(rows.X), slots))

        return visit(part, operands, run, config.block_rows(max(slots * d, width)))

    def one_run(operands: Operands, run: Batch) -> Result:
        arms = [functools.partial(with_slots, slots) for slots in slot_counts]
        return lax.switch(worst_case(size_class(run.X).max(initial=0)), arms, operands, run)

    def one_block(operands: Operands, block: Batch) -> Result:
        if len(block.X) <= config.gap_run_rows:
            return one_run(operands, block)
        classes = size_class(block.X)
        counts, rank = rank_in_label(classes, len(slot_counts), config)
        place = (jnp.cumsum(counts, dtype=jnp.int32) - counts)[classes] + rank
        order = rank.at[place].set(jnp.arange(len(rank), dtype=jnp.int32), unique_indices=True)
        ordered = jax.tree.map(lambda a: a[order], block)
        result = visit(one_run, operands, ordered, config.gap_run_rows)
        return result if sums else jax.tree.map(lambda a: a[place], result)

    width = max(d, width)
    return visit(one_block, operands, batch, 4 * config.block_rows(width, at_once=16 * width))


def _locate(mask: Bool[Array, "n d"], slots: int) -> Gaps:
    seen = lax.associative_scan(jnp.add, mask.astype(jnp.int32), axis=1)
    before = seen[None] <= jnp.arange(slots, dtype=jnp.int32)[:, None, None]
    return Gaps(mask, jnp.maximum(seen - 1, 0), before.sum(2, dtype=jnp.int32))
