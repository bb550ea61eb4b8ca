"""The affine pass in plain JAX, for every device."""

import functools

from jaxtyping import Array

from mvjax._src.core.dtypes import promote
from mvjax._src.linalg import tiny
from mvjax._src.ops.affine.reference import Affine, centred, finish
from mvjax._src.ops.runtime.blocks import map_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.outputs import Top
from mvjax._src.ops.runtime.panels import rows_times


def run(affine: Affine, X: Array, config: XlaConfig) -> Array:
    """Map ``X`` a block at a time."""
    of_block = functools.partial(map_block, config=config)
    return map_blocks(of_block, affine, X, block_rows(affine, config), config.unrolled_blocks)


def block_rows(affine: Affine, config: XlaConfig) -> int:
    """Rows a block. A ranking stores its scores twice."""
    d, r = affine.matrix.shape
    return config.block_rows(
        max(d, r), at_once=max(d, 2 * r if isinstance(affine.output, Top) else r)
    )


def map_block(affine: Affine, x: Array, config: XlaConfig) -> Array:
    """Map one block."""
    affine, x = promote(affine, x)
    is_tiny = max(affine.matrix.shape) <= tiny.MAX_FEATURES
    product = tiny.product if is_tiny else functools.partial(rows_times, config=config)
    return finish(affine, product(centred(affine, x), affine.matrix), config)
