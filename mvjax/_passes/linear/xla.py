"""The pass of linear decisions in plain JAX, for every device."""

import functools

from jaxtyping import Array

from mvjax._passes import affine
from mvjax._passes.distances import Classes, xla
from mvjax._passes.linear.definition import LinearClasses
from mvjax._rows.blocks import map_blocks_either
from mvjax._rows.config import XlaConfig


def run(linear: LinearClasses, X: Array, config: XlaConfig) -> Array:
    """Use the slopes, unless some mean is so far away that their terms would cancel."""
    too_far = xla.too_far_to_expand(linear.squared_norms(), X.shape[1])
    return map_blocks_either(
        too_far,
        functools.partial(_by_distances, config=config),
        functools.partial(_by_slopes, config=config),
        (linear.classes, linear.as_affine()),
        X,
        config.block_rows(max(linear.slopes.shape)),
        quick_first=config.steps == "at once",
    )


def _by_distances(both: tuple[Classes, affine.Affine], x: Array, config: XlaConfig) -> Array:
    classes, _ = both
    return xla.score_by_subtraction(classes, x, config)


def _by_slopes(both: tuple[Classes, affine.Affine], x: Array, config: XlaConfig) -> Array:
    _, planes = both
    return affine.map_block(planes, x, config)
