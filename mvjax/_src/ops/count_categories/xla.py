"""The counting pass in plain JAX, for every device."""

import functools

import jax.numpy as jnp
from jaxtyping import Array

from mvjax._src.core.dtypes import working_dtype
from mvjax._src.ops.count_categories.reference import CategoryCounts, TableLayout, count_strays
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import each_class, sum_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.label_sums import FEW_BINS, sum_by_label
from mvjax._src.ops.runtime.panels import outer_sum


def run(layout: TableLayout, batch: Batch, config: XlaConfig) -> CategoryCounts:
    k, d = layout.n_classes, len(layout.n_categories)
    count_block, width = (_count_soft_block, max(k, d)) if batch.is_soft else (_count_block, d)
    size = config.block_rows(width, at_once=max(2 * width, min(k, FEW_BINS)))
    size = max(size, k * layout.width // d)  # a block should outweigh the table it is added to
    return sum_blocks(functools.partial(count_block, config=config), layout, batch, size)


def _count_block(layout: TableLayout, batch: Batch, config: XlaConfig) -> CategoryCounts:
    k, x = layout.n_classes, batch.X
    labels, w = batch.label_indices(k), batch.weights_or_ones(working_dtype(x))
    by_class = functools.partial(sum_by_label, labels=labels, k=k, config=config)
    if layout.binary:
        x = x.astype(w.dtype)
        shares = [by_class(w[:, None] * share) for share in layout.binary_shares(x)]
        table = jnp.stack(shares, 2).reshape(k, layout.width)
    else:
        cells = (labels[:, None] * (layout.width + 1) + layout.columns(x)).ravel()
        table = sum_by_label(jnp.repeat(w, x.shape[1]), cells, k * (layout.width + 1), config)
        table = table.reshape(k, -1)[:, :-1]
    return CategoryCounts(by_class(w), table, count_strays(layout, x, w))


def _count_soft_block(layout: TableLayout, batch: Batch, config: XlaConfig) -> CategoryCounts:
    k, x = layout.n_classes, batch.X
    w = batch.class_weights(k, working_dtype(x))

    def of_class(weights: Array) -> tuple[Array, None]:
        alone = _count_block(layout.replace(n_classes=1), Batch(x, weights=weights), config)
        return alone.table[0], None

    if layout.binary:
        shares = [outer_sum(w, share, config) for share in layout.binary_shares(x.astype(w.dtype))]
        table = jnp.stack(shares, 2).reshape(k, layout.width)
    else:
        table, _ = each_class(of_class, w.T)
    return CategoryCounts(w.sum(0), table, count_strays(layout, x, w.sum(1)))
