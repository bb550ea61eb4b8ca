"""The leave-one-out pass in plain JAX, for every device."""

import functools

from jaxtyping import Array, Float

from mvjax._src.ops.distances import xla
from mvjax._src.ops.left_out_posteriors.reference import FittedClasses, without_each_row
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import map_blocks
from mvjax._src.ops.runtime.config import XlaConfig


def run(fit: FittedClasses, batch: Batch, config: XlaConfig) -> Float[Array, "n k"]:
    means, covariances = fit.classes.means, fit.classes.covariances
    shared = fit.classes.share_a_covariance
    between = xla.squared_distances(means, means, covariances, config) if shared else None
    size = xla.block_rows(means, covariances, config)
    score_block = functools.partial(_score_block, config=config)
    return map_blocks(score_block, (fit, between), batch, size)


def _score_block(
    operands: tuple[FittedClasses, Array | None], batch: Batch, config: XlaConfig
) -> Float[Array, "n k"]:
    fit, between = operands
    x = batch.zero_unweighted_extremes().X.astype(fit.weight.dtype)
    squared = xla.squared_distances(x, fit.classes.means, fit.classes.covariances, config)
    return without_each_row(fit, batch, squared, between)
