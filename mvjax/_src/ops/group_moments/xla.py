"""The group-moments pass in plain JAX, for every device."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from mvjax._src.core.dtypes import working_dtype
from mvjax._src.linalg import tiny
from mvjax._src.linalg.arithmetic import safe_divide, two_sum
from mvjax._src.ops.class_moments.empty import with_first_sum
from mvjax._src.ops.class_moments.reference import ClassMoments, MomentsOf
from mvjax._src.ops.runtime import label_sums, tiling
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.window_moments.reference import TileRows, TileWeights
from mvjax._src.ops.window_moments.xla import FEW_ROWS, map_tiles, tile_products


def run(sets: MomentsOf, batch: Batch, config: XlaConfig) -> ClassMoments:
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
        return _sum_of_rows(w[..., None] * u), tile_products(u, w, sets.diagonal, config)

    listed = tiles.padded_with_leaders(), w, tiles.labels
    sums = map_tiles(of_block, (X, centres), listed, X, config)
    first, second = (tiles.sum_tiles(a, k) for a in sums)
    shift = safe_divide(first, weight)
    excess = tile_products(shift[:, None], weight[:, None], sets.diagonal, config)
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
    return x.sum(1) if x.shape[1] > FEW_ROWS else tiny.total(jnp.unstack(x, axis=1))
