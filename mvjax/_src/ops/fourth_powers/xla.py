"""The pass of fourth powers in plain JAX, for every device."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.dtypes import promote
from mvjax._src.ops.fourth_powers.reference import ScaledMeans
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import each_class, sum_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.label_sums import sum_by_label


def run(classes: ScaledMeans, batch: Batch, config: XlaConfig) -> Float[Array, " k"]:
    """Sum ``batch`` a block at a time."""
    k, d = classes.means.shape
    if batch.is_soft:
        return sum_blocks(_sum_soft_block, classes, batch, config.block_rows(max(k, d)))
    sum_block = functools.partial(_sum_block, config=config)
    return sum_blocks(sum_block, classes, batch, config.block_rows(d, at_once=max(k, d)))


def _sum_block(classes: ScaledMeans, batch: Batch, config: XlaConfig) -> Float[Array, " k"]:
    k = len(classes.means)
    return sum_by_label(_weighted_powers(classes, batch), batch.label_indices(k), k, config)


def _sum_soft_block(classes: ScaledMeans, batch: Batch) -> Float[Array, " k"]:
    classes, x = promote(classes, batch.zero_unweighted_extremes().X)

    def of_class(one: tuple[Array, Array, Array]) -> tuple[Array, None]:
        mean, scale, weights = one
        squares = jnp.square((x - mean[None]) * scale[None]).sum(1)
        squares = jnp.where((weights != 0) | jnp.isfinite(squares), squares, 0)
        return (weights * squares * squares).sum(), None

    weights = batch.class_weights(len(classes.means), x.dtype)
    return each_class(of_class, (classes.means, classes.scales, weights.T))[0]


def _weighted_powers(classes: ScaledMeans, batch: Batch) -> Float[Array, " n"]:
    classes, x = promote(classes, batch.zero_unweighted_extremes().X)
    labels = batch.label_indices(len(classes.means))
    squares = jnp.square((x - classes.means[labels]) * classes.scales[labels]).sum(1)
    return batch.weights_or_ones(x.dtype) * squares * squares  # a zero weight comes first
