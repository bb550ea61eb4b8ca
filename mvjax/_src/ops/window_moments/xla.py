"""The window-moments pass in plain JAX, for every device."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mvjax._src.core.transforms import with_jvp
from mvjax._src.linalg import tiny
from mvjax._src.linalg.arithmetic import Compensated, gram, safe_divide, two_sum
from mvjax._src.ops.class_moments.empty import cross_products, split_first_sum, with_first_sum
from mvjax._src.ops.runtime.blocks import map_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.window_moments.reference import (
    Series,
    TileRows,
    TileWeights,
    WindowMoments,
    Windows,
    core_of,
    gather,
    plain_products,
)

Result = TypeVar("Result")


FEW_ROWS = 8  # sums of so few terms are written out: a CPU is slow at tiny products


def run(series: Series, windows: Windows, config: XlaConfig) -> WindowMoments:
    """Summarise a block of windows at a time, each about its own mean."""
    of_block = functools.partial(_of_windows, config=config)
    return map_tiles(of_block, series, windows, series.X, config, _sums_of_windows)


def _sums_of_windows(found: WindowMoments, series: Series, windows: Windows) -> WindowMoments:
    """Sums about the means ``found``. They have the moments' derivatives, at zero weights too."""
    centre, _ = split_first_sum(found.mean)
    x, w = gather(series.X, windows.members, windows.weights), windows.weights
    u = x - centre.value[:, None] - centre.error[:, None]
    first, second = jnp.zeros_like(centre.value), jnp.zeros_like(found.scatter)
    if series.cores is not None:
        core = core_of(series, windows)
        mean, first = split_first_sum(core.mean)
        step = (mean.value - centre.value) + (mean.error - centre.error)
        second = core.scatter + cross_products(first, step, diagonal=series.diagonal, pooled=False)
        u, w = jnp.concatenate([u, step[:, None]], 1), jnp.column_stack([w, core.weight])
    first += (w[..., None] * u).sum(1)
    mean = Compensated(safe_divide(first, found.weight), centre.error)
    second += plain_products(u, w, series.diagonal)
    return WindowMoments(w.sum(1), with_first_sum(mean, found.weight, first), second)


def _of_windows(series: Series, windows: Windows, config: XlaConfig) -> WindowMoments:
    x, w = gather(series.X, windows.members, windows.weights), windows.weights
    origin = jnp.take_along_axis(x, w.argmax(1)[:, None, None], 1)[:, 0]
    weight = w.sum(1)
    core = None if series.cores is None else core_of(series, windows)
    if core is not None:
        origin = jnp.where((core.weight > weight)[:, None], core.mean.value, origin)
        weight += core.weight
    origin = lax.stop_gradient(jnp.where(weight[:, None] > 0, origin, 0))
    u = x - origin[:, None]
    if core is not None:
        u = jnp.concatenate([u, (core.mean.value - origin + core.mean.error)[:, None]], 1)
        w = jnp.column_stack([w, core.weight])
    shift = safe_divide((w[..., None] * u).sum(1), weight)
    scatter = tile_products(u - shift[:, None], w, series.diagonal, config)
    return WindowMoments(
        weight, two_sum(origin, shift), scatter if core is None else scatter + core.scatter
    )


def map_tiles(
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
    return with_jvp(in_blocks, plain or (lambda _, *args: function(*args)))(source, tiles)


def tile_products(u: TileRows, w: TileWeights, diagonal: bool, config: XlaConfig) -> Array:
    """Σ w·uuᵀ for each tile. Both sides take the root of the weight, which keeps it symmetric."""
    if diagonal:
        return plain_products(u, w, diagonal)

    def symmetric(u: TileRows, w: TileWeights) -> Array:
        z = jnp.sqrt(w)[..., None] * u
        if z.shape[1] > FEW_ROWS:
            return config.barrier(gram(config.barrier(z).mT))
        z = config.barrier(z)
        return tiny.total(row[:, :, None] * row[:, None] for row in jnp.unstack(z, axis=1))

    return with_jvp(symmetric, lambda _, u, w: plain_products(u, w, diagonal))(u, w)
