"""The pass of held-out scores in plain JAX, for every device."""

import functools

import jax.numpy as jnp

from mvjax._src.core.dtypes import promote
from mvjax._src.ops.held_out_scores.reference import CandidatesOnAxes, HeldOutScores, tally_each
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import sum_blocks
from mvjax._src.ops.runtime.config import XlaConfig


def run(candidates: CandidatesOnAxes, batch: Batch, config: XlaConfig) -> HeldOutScores:
    """Tally ``batch`` a block at a time."""
    count, k, d = candidates.precisions.shape
    size = config.block_rows(k * max(count, d))
    return sum_blocks(functools.partial(_tally_block, config=config), candidates, batch, size)


def _tally_block(candidates: CandidatesOnAxes, batch: Batch, config: XlaConfig) -> HeldOutScores:
    candidates, x = promote(candidates, batch.zero_unweighted_extremes().X)
    centred = config.barrier(x[None] - candidates.means[:, None])
    squares = config.barrier(jnp.square(config.scoring_product(centred, candidates.axes)))
    squared = config.scoring_product(candidates.precisions.swapaxes(0, 1), squares.mT)
    return tally_each(candidates, squared.transpose(1, 2, 0), batch)
