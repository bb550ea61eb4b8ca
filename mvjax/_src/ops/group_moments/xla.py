"""The moments of many sets of rows at once: of groups, and of windows.

Both passes gather each set's rows into tiles, and take one product for each tile. Rows of different
sets never meet in a product, not even times zero, so NaN stays in the sets that hold it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Real

from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.records import Struct, static
from mvjax._src.core.transforms import differentiate_as
from mvjax._src.linalg import tiny
from mvjax._src.linalg.arithmetic import Compensated, einsum, gram, safe_divide, two_sum
from mvjax._src.ops.class_moments import cpu
from mvjax._src.ops.class_moments.empty import (
    cross_products,
    split_first_sum,
    with_first_sum,
    with_first_sum_times,
)
from mvjax._src.ops.class_sums import ClassMoments, MomentsOf
from mvjax._src.ops.class_sums.reference import moments_reference
from mvjax._src.ops.runtime import label_sums, tiling
from mvjax._src.ops.runtime.batch import Batch, is_safe_to_square
from mvjax._src.ops.runtime.blocks import map_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.dispatch import Pass

Result = TypeVar("Result")
TileRows = Float[Array, "m e d"]
TileWeights = Float[Array, "m e"]

_FEW_ROWS = 8  # sums of so few terms are written out: a CPU is slow at tiny products


class Spreads(NamedTuple):
    """The weight, mean and scatter of each set of rows. A set with no weight has zeros."""

    weight: Float[Array, " m"]
    mean: Compensated
    scatter: Float[Array, "m d d"] | Float[Array, "m d"]

    def times(self, factor: Array | None) -> "Spreads":
        """The spreads with their rows' weights times any ``factor``, which matches leading axes."""
        if factor is None:
            return self
        weight, scatter = (
            lax.expand_dims(factor, range(factor.ndim, a.ndim)) * a
            for a in (self.weight, self.scatter)
        )
        return Spreads(weight, with_first_sum_times(factor, self.mean), scatter)


class Series(Struct):
    """The rows that windows are made of, and the ``cores``: runs of them, already summarised."""

    X: Real[Array, "n d"]
    cores: Spreads | None
    diagonal: bool = static()


class Windows(NamedTuple):
    """Each window's rows: a few that are listed with their weights, and one core times a factor."""

    members: Int[Array, "m e"]
    weights: TileWeights
    core: Int[Array, " m"] | None = None
    factor: Float[Array, " m"] | None = None


def windows_reference(series: Series, windows: Windows) -> Spreads:
    """The spread of each window. Its core counts as one more row, with a scatter of its own."""
    x, w = _gather(series.X, windows.members, windows.weights), windows.weights
    if series.cores is None:
        return _plain_spreads(x, w, series.diagonal)
    core = _core_of(series, windows)
    x = jnp.concatenate([x, (core.mean.value + core.mean.error)[:, None]], 1)
    found = _plain_spreads(x, jnp.column_stack([w, core.weight]), series.diagonal)
    return found._replace(scatter=found.scatter + core.scatter)


def _plain_spreads(x: TileRows, w: TileWeights, diagonal: bool) -> Spreads:
    mean = safe_divide((w[..., None] * x).sum(1), w.sum(1))
    scatter = _plain_products(x - mean[:, None], w, diagonal)
    return Spreads(w.sum(1), Compensated.exactly(mean), scatter)


def groups_xla(sets: MomentsOf, batch: Batch, config: XlaConfig) -> ClassMoments:
    """Find each group's mean roughly, and then sum its tiles about that."""
    (n, d), k, dtype = batch.X.shape, sets.n_classes, working_dtype(batch.X)
    labels, weights = batch.label_indices(k), batch.weights_or_ones(dtype)
    X = batch.zero_unweighted_extremes().X
    tiles = tiling.tile_by_label(labels, k, d, config)
    is_row = tiles.members < n
    w = is_row.astype(dtype) if batch.weights is None else tiles.gather(weights)
    weight = tiles.sum_tiles(w.sum(1), k)

    origins = X[_heaviest_row(tiles, w, k)].astype(dtype)
    origins = jnp.where(weight[:, None] > 0, origins, 0)
    offsets = weights[:, None] * (X.astype(dtype) - origins[labels])
    centres = origins + safe_divide(tiles.sum_rows(offsets, labels, k, config), weight)
    centres = lax.stop_gradient(centres)  # the result does not depend on them

    def of_block(source: tuple[Array, Array], block: tuple[Array, ...]) -> tuple[Array, Array]:
        (X, centres), (members, w, owners) = source, block
        u = X[members].astype(dtype) - centres[owners][:, None]
        return _sum_of_rows(w[..., None] * u), _products(u, w, sets.diagonal, config)

    listed = tiles.padded_with_leaders(), w, tiles.labels
    sums = _map_tiles(of_block, (X, centres), listed, X, config)
    first, second = (tiles.sum_tiles(a, k) for a in sums)
    shift = safe_divide(first, weight)
    excess = _products(shift[:, None], weight[:, None], sets.diagonal, config)
    count = tiles.sum_tiles((w != 0).sum(1, dtype=jnp.int32), k).astype(dtype)
    mean = with_first_sum(two_sum(centres, shift), weight, first)
    return ClassMoments(count, weight, mean, second - excess)


def _heaviest_row(tiles: tiling.Tiles, w: TileWeights, k: int) -> Int[Array, " k"]:
    """The number of each group's heaviest row. One of next to no weight may lie anywhere."""
    w = lax.stop_gradient(w)
    greatest = jax.ops.segment_max(w.max(1), tiles.labels, k)
    tile = label_sums.one_of_label(tiles.labels, w.max(1) == greatest[tiles.labels], k)
    return tiles.members[tile, w[tile].argmax(1)]


def _sum_of_rows(x: TileRows) -> Array:
    return x.sum(1) if x.shape[1] > _FEW_ROWS else tiny.total(jnp.unstack(x, axis=1))


def windows_xla(series: Series, windows: Windows, config: XlaConfig) -> Spreads:
    """Summarise a block of windows at a time, each about its own mean."""
    of_block = functools.partial(_of_windows, config=config)
    return _map_tiles(of_block, series, windows, series.X, config, _sums_of_windows)


def _sums_of_windows(found: Spreads, series: Series, windows: Windows) -> Spreads:
    """Sums about the means ``found``. They have the spreads' derivatives, at zero weights too."""
    centre, _ = split_first_sum(found.mean)
    x, w = _gather(series.X, windows.members, windows.weights), windows.weights
    u = x - centre.value[:, None] - centre.error[:, None]
    first, second = jnp.zeros_like(centre.value), jnp.zeros_like(found.scatter)
    if series.cores is not None:
        core = _core_of(series, windows)
        mean, first = split_first_sum(core.mean)
        step = (mean.value - centre.value) + (mean.error - centre.error)
        second = core.scatter + cross_products(first, step, diagonal=series.diagonal, pooled=False)
        u, w = jnp.concatenate([u, step[:, None]], 1), jnp.column_stack([w, core.weight])
    first += (w[..., None] * u).sum(1)
    mean = Compensated(safe_divide(first, found.weight), centre.error)
    second += _plain_products(u, w, series.diagonal)
    return Spreads(w.sum(1), with_first_sum(mean, found.weight, first), second)


def _of_windows(series: Series, windows: Windows, config: XlaConfig) -> Spreads:
    x, w = _gather(series.X, windows.members, windows.weights), windows.weights
    origin = jnp.take_along_axis(x, w.argmax(1)[:, None, None], 1)[:, 0]
    weight = w.sum(1)
    core = None if series.cores is None else _core_of(series, windows)
    if core is not None:
        origin = jnp.where((core.weight > weight)[:, None], core.mean.value, origin)
        weight += core.weight
    origin = lax.stop_gradient(jnp.where(weight[:, None] > 0, origin, 0))
    u = x - origin[:, None]
    if core is not None:
        u = jnp.concatenate([u, (core.mean.value - origin + core.mean.error)[:, None]], 1)
        w = jnp.column_stack([w, core.weight])
    shift = safe_divide((w[..., None] * u).sum(1), weight)
    scatter = _products(u - shift[:, None], w, series.diagonal, config)
    return Spreads(
        weight, two_sum(origin, shift), scatter if core is None else scatter + core.scatter
    )


def _core_of(series: Series, windows: Windows) -> Spreads:
    """Each window's core, with its weights times the window's factor."""
    return jax.tree.map(lambda a: a[windows.core], series.cores).times(windows.factor)


def _map_tiles(
    function: Callable[..., Result],
    source: object,
    tiles: tuple,
    X: Array,
    config: XlaConfig,
    plain: Callable[..., Result] | None = None,
) -> Result:
    """``function`` of a block of tiles at a time, with the derivatives of any ``plain`` one.

    Derivatives take all tiles at once, or each block would get a gradient as large as all the rows.
    """
    e, d = tiles[0].shape[1], X.shape[1]
    size = max(config.block_entries // (d * max(e, min(d, 64))), 1)
    in_blocks = functools.partial(map_blocks, function, size=size)
    return differentiate_as(in_blocks, plain or (lambda _, *args: function(*args)))(source, tiles)


def _gather(X: Array, members: Int[Array, "m e"], w: TileWeights) -> TileRows:
    """The rows of each tile, less what a zero weight would not remove: NaN, and huge values."""
    x = X.at[members].get(mode="clip").astype(w.dtype)
    return jnp.where((w[..., None] != 0) | is_safe_to_square(x), x, 0)


def _plain_products(u: TileRows, w: TileWeights, diagonal: bool) -> Array:
    weighted = w[..., None] * u
    return (weighted * u).sum(1) if diagonal else einsum("med,mef->mdf", weighted, u)


def _products(u: TileRows, w: TileWeights, diagonal: bool, config: XlaConfig) -> Array:
    """Σ w·uuᵀ for each tile. Both sides take the root of the weight, which keeps it symmetric."""
    if diagonal:
        return _plain_products(u, w, diagonal)

    def symmetric(u: TileRows, w: TileWeights) -> Array:
        z = jnp.sqrt(w)[..., None] * u
        if z.shape[1] > _FEW_ROWS:
            return config.barrier(gram(config.barrier(z).mT))
        z = config.barrier(z)
        return tiny.total(row[:, :, None] * row[:, None] for row in jnp.unstack(z, axis=1))

    return differentiate_as(symmetric, lambda _, u, w: _plain_products(u, w, diagonal))(u, w)


group_moments = Pass("group_moments", moments_reference, groups_xla, kernels=(cpu.KERNEL,))
window_spreads = Pass("window_spreads", windows_reference, windows_xla)
