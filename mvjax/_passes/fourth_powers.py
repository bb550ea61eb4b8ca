"""Sum the fourth powers of rows' distances to their class means, for Ledoit and Wolf's formula."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._core.dtypes import promote
from mvjax._core.records import Struct
from mvjax._passes.dispatch import Pass
from mvjax._rows.batch import Batch
from mvjax._rows.blocks import sum_blocks
from mvjax._rows.config import XlaConfig
from mvjax._rows.groups import sum_by_label


class ScaledMeans(Struct):
    """Each class's mean, and the factors that its centred rows are multiplied by."""

    means: Float[Array, "k d"]
    scales: Float[Array, "k d"]


def reference(classes: ScaledMeans, batch: Batch) -> Float[Array, " k"]:
    """Σ w ‖sₖ ∘ (x − mₖ)‖⁴ over the rows of each class."""
    k = len(classes.means)
    return jax.ops.segment_sum(_weighted_powers(classes, batch), batch.label_indices(k), k)


def run_xla(classes: ScaledMeans, batch: Batch, config: XlaConfig) -> Float[Array, " k"]:
    """Sum ``batch`` a block at a time."""
    k, d = classes.means.shape
    sum_block = functools.partial(_sum_block, config=config)
    return sum_blocks(sum_block, classes, batch, config.block_rows(d, at_once=max(k, d)))


def _sum_block(classes: ScaledMeans, batch: Batch, config: XlaConfig) -> Float[Array, " k"]:
    k = len(classes.means)
    return sum_by_label(_weighted_powers(classes, batch), batch.label_indices(k), k, config)


def _weighted_powers(classes: ScaledMeans, batch: Batch) -> Float[Array, " n"]:
    classes, x = promote(classes, batch.zero_unweighted_extremes().X)
    labels = batch.label_indices(len(classes.means))
    squares = jnp.square((x - classes.means[labels]) * classes.scales[labels]).sum(1)
    return batch.weights_or_ones(x.dtype) * squares * squares  # a zero weight comes first


fourth_powers = Pass("fourth_powers", reference, run_xla, sums=True)
