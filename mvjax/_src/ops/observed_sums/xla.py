"""The pass of observed sums in plain JAX, for every device."""

from jaxtyping import Array, Float

from mvjax._src.ops.observed_sums import reference
from mvjax._src.ops.observed_sums.reference import ObservedSums
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import sum_blocks
from mvjax._src.ops.runtime.config import XlaConfig


def run(centre: Float[Array, " d"], batch: Batch, config: XlaConfig) -> ObservedSums:
    return sum_blocks(reference.run, centre, batch, config.block_rows(len(centre)))
