"""The pass of mixture sums in plain JAX, for every device."""

import functools

from mvjax._src.core.dtypes import promote
from mvjax._src.ops.class_sums.xla import config_for, sum_soft_block
from mvjax._src.ops.distances import xla
from mvjax._src.ops.mixture_sums.reference import Components, MixtureSums, posteriors
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import sum_blocks
from mvjax._src.ops.runtime.config import XlaConfig


def run(components: Components, batch: Batch, config: XlaConfig) -> MixtureSums:
    """Sum ``batch`` a block at a time. Memberships exist for one block only."""
    config = config_for(components.about, config)
    size = xla.block_rows(components.classes.means, components.classes.covariances, config)
    return sum_blocks(functools.partial(_sum_block, config=config), components, batch, size)


def _sum_block(components: Components, batch: Batch, config: XlaConfig) -> MixtureSums:
    components, x = promote(components, batch.zero_unweighted_extremes().X)
    classes = components.classes
    exact = config._replace(products="float32")  # these scores are part of a fit
    scores = (
        classes.offsets[None]
        - xla.squared_distances(x, classes.means, classes.covariances, exact) / 2
    )
    memberships, log_likelihood = posteriors(config.barrier(scores), batch)
    soft = batch._replace(X=x, labels=config.barrier(memberships))
    return MixtureSums(sum_soft_block(components.about, soft, config), log_likelihood)
