"""The passes over discrete features: count them by class, and look their scores up.

A table has one column for every category of every feature, feature after feature. A binary
feature may lie between 0 and 1, and then counts toward both of its categories.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core.checks import Policy
from mvjax._src.core.dtypes import promote, working_dtype
from mvjax._src.core.records import Struct, static
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import each_class, map_blocks, sum_blocks
from mvjax._src.ops.runtime.config import SMALL, XlaConfig
from mvjax._src.ops.runtime.dispatch import Pass
from mvjax._src.ops.runtime.label_sums import FEW_BINS, sum_by_label
from mvjax._src.ops.runtime.outputs import Output, from_scores
from mvjax._src.ops.runtime.panels import outer_sum


class TableLayout(Struct):
    """A table's shape: a row for each class, and so many columns for each feature."""

    n_classes: int = static()
    n_categories: tuple[int, ...] = static()
    binary: bool = static()
    missing: Policy = static(default="error")  # whether a NaN fails its row, or is left out

    @property
    def width(self) -> int:
        """How many columns the table has."""
        return sum(self.n_categories)

    def is_known(self, x: Array) -> Bool[Array, "n d"]:
        """Whether each entry has a place in the table."""
        if self.binary:
            return (x >= 0) & (x <= 1)
        code, sizes = x.astype(jnp.int32), np.array(self.n_categories, np.int32)[None]
        return (code >= 0) & (code < sizes) & (code.astype(x.dtype) == x)

    def is_gap(self, x: Array) -> Bool[Array, "n d"]:
        """Whether each entry is a NaN that is to be left out."""
        return jnp.isnan(x) & (self.missing == "marginalize")

    def columns(self, x: Array) -> Int[Array, "n d"]:
        """Each categorical entry's column, or one past the end if it has none."""
        column = x.astype(jnp.int32) + first_columns(self.n_categories)[None]
        return jnp.where(self.is_known(x), column, self.width)

    def binary_shares(self, x: Array) -> tuple[Float[Array, "n d"], Float[Array, "n d"]]:
        """How far each binary entry counts as 0, and how far as 1."""
        known = self.is_known(x)
        return jnp.where(known, 1 - x, 0), jnp.where(known, x, 0)

    def indicators(self, x: Array) -> Float[Array, "n columns"]:
        """For references: how far each row counts toward each column."""
        if self.binary:
            return lax.collapse(jnp.stack(self.binary_shares(x), 2), 1)
        return jax.nn.one_hot(self.columns(x), self.width, dtype=working_dtype(x)).sum(1)


class Tally(NamedTuple):
    """Each class's weight, its weight in each column, and each feature's entries with no column."""

    weight: Float[Array, " k"]
    table: Float[Array, "k columns"]
    strays: Float[Array, " d"]


class Lookup(Struct):
    """Class k scores a row as offsets[k], plus the table's entries for the row's values.

    Attributes:
        unknown: Whether a number with no column fails its row, or is left out.
    """

    layout: TableLayout
    table: Float[Array, "k columns"]
    offsets: Float[Array, " k"]
    output: Output = static()
    unknown: Policy = static()


def first_columns(n_categories: tuple[int, ...]) -> np.ndarray:
    """The table column of each feature's first category."""
    return np.cumsum((0, *n_categories[:-1]), dtype=np.int32)


def _count_reference(layout: TableLayout, batch: Batch) -> Tally:
    members = batch.class_weights(layout.n_classes, working_dtype(batch.X))
    table = matmul(members.T, layout.indicators(batch.X))
    return Tally(members.sum(0), table, _count_strays(layout, batch.X, members.sum(1)))


def _count_xla(layout: TableLayout, batch: Batch, config: XlaConfig) -> Tally:
    k, d = layout.n_classes, len(layout.n_categories)
    count_block, width = (_count_soft_block, max(k, d)) if batch.is_soft else (_count_block, d)
    size = config.block_rows(width, at_once=max(2 * width, min(k, FEW_BINS)))
    size = max(size, k * layout.width // d)  # a block should outweigh the table it is added to
    return sum_blocks(functools.partial(count_block, config=config), layout, batch, size)


def _count_block(layout: TableLayout, batch: Batch, config: XlaConfig) -> Tally:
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
    return Tally(by_class(w), table, _count_strays(layout, x, w))


def _count_soft_block(layout: TableLayout, batch: Batch, config: XlaConfig) -> Tally:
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
    return Tally(w.sum(0), table, _count_strays(layout, x, w.sum(1)))


def _count_strays(layout: TableLayout, x: Array, w: Array) -> Float[Array, " d"]:
    return (~(layout.is_known(x) | layout.is_gap(x)) & (w != 0)[:, None]).astype(w.dtype).sum(0)


def _lookup_reference(lookup: Lookup, X: Array) -> Array:
    shares = lookup.layout.indicators(X)[:, None].astype(lookup.table.dtype)
    sums = (shares * jnp.where(shares > 0, lookup.table[None], 0)).sum(2)  # 0·log 0 is 0
    return _finish(lookup, X, sums, SMALL)


def _lookup_xla(lookup: Lookup, X: Array, config: XlaConfig) -> Array:
    k, d = len(lookup.table), X.shape[1]
    if lookup.layout.binary:
        look_up, size = _look_up_by_product, config.block_rows(max(d, 2 * k))
    else:
        look_up, size = _look_up_by_gather, config.block_rows(4 * max(d, k), at_once=k * d)
    return map_blocks(functools.partial(look_up, config=config), lookup, X, size)


def _look_up_by_product(lookup: Lookup, x: Array, config: XlaConfig) -> Array:
    lookup, x = promote(lookup, x)
    k, (as_zero, as_one) = len(lookup.table), lookup.layout.binary_shares(x)
    logs = lookup.table.reshape(k, -1, 2).T
    # 0·log 0 is 0, so impossible values are counted apart from the rest.
    impossible = logs == -jnp.inf
    if_zero, if_one = jnp.concatenate(
        [jnp.where(impossible, 0, logs), impossible.astype(x.dtype)], 2
    )
    sums = config.scoring_product(as_zero, if_zero) + config.scoring_product(as_one, if_one)
    return _finish(lookup, x, jnp.where(sums[:, k:] > 0, -jnp.inf, sums[:, :k]), config)


def _look_up_by_gather(lookup: Lookup, x: Array, config: XlaConfig) -> Array:
    entries, columns = jnp.pad(lookup.table.T, ((0, 1), (0, 0))), lookup.layout.columns(x)
    if config.steps == "at once":
        return _finish(lookup, x, entries.at[columns].get(mode="promise_in_bounds").sum(1), config)

    # A few features a step: a CPU fuses gathers into additions, but not into a reduction.
    def add_features(sums: Array, group: Array) -> tuple[Array, None]:
        return sums + sum(entries.at[c].get(mode="promise_in_bounds") for c in group), None

    (n, d), step = columns.shape, 8
    whole = d // step * step
    nothing = jnp.zeros_like(columns, entries.dtype, shape=(n, entries.shape[1]))
    sums, _ = add_features(nothing, columns.T[whole:])
    sums, _ = lax.scan(add_features, sums, columns.T[:whole].reshape(d // step, step, n))
    return _finish(lookup, x, sums, config)


def _finish(lookup: Lookup, x: Array, sums: Float[Array, "n k"], config: XlaConfig) -> Array:
    left_out = lookup.layout.is_gap(x) | (~jnp.isnan(x) & (lookup.unknown == "marginalize"))
    usable = (lookup.layout.is_known(x) | left_out).all(1, keepdims=True)
    scores = jnp.where(usable, sums + lookup.offsets[None], jnp.nan)
    return from_scores(scores, lookup.output, config)


count_categories = Pass("count_categories", _count_reference, _count_xla, sums=True)
look_up = Pass("look_up", _lookup_reference, _lookup_xla)
