"""The effects of leaving features out, a block of rows at a time."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mvjax._src.core.dtypes import promote
from mvjax._src.linalg.arithmetic import safe_divide
from mvjax._src.linalg.structures import Diagonal, map_in_groups
from mvjax._src.ops.feature_effects.reference import LabelledRows, Normals
from mvjax._src.ops.runtime.blocks import map_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.tiling import tile_by_label


def run(normals: Normals, rows: LabelledRows, config: XlaConfig) -> Float[Array, "n d"]:
    """Explain the rows a block at a time."""
    d = normals.means.shape[1]
    size = config.block_rows(d, at_once=8 * d)
    return map_blocks(functools.partial(_of_block, config=config), normals, rows, size)


def _of_block(normals: Normals, rows: LabelledRows, config: XlaConfig) -> Float[Array, "n d"]:
    normals, x = promote(normals, rows[0])
    labels = [jnp.clip(given.astype(jnp.int32), 0, len(normals.means) - 1) for given in rows[1:]]
    valid = jnp.isfinite(x).all(1)
    for label, given in zip(labels, rows[1:], strict=True):
        valid &= (label.astype(given.dtype) == given) & normals.present[label]
    x = jnp.where(valid[:, None], x, 0)  # so that a row that is masked spoils no gradient
    if len(labels) == 1:
        effects = jnp.square(_residuals(normals, x - normals.means[labels[0]], labels[0], config))
    else:
        effects = _log_odds(normals, x, labels[0], labels[1], config)
    return jnp.where(valid[:, None], effects, jnp.nan)


def _log_odds(normals: Normals, x: Array, a: Array, b: Array, config: XlaConfig) -> Array:
    residuals = functools.partial(_residuals, normals, config=config)
    from_a, from_b = x - normals.means[a], x - normals.means[b]
    if len(normals.covariances) == 1:  # a difference of squares, factored so that it cannot cancel
        from_midpoint = x if normals.inner_product else (from_a + from_b) / 2
        return residuals(normals.means[a] - normals.means[b], a) * residuals(from_midpoint, a)
    r_a, r_b = residuals(from_a, a), residuals(from_b, b)
    scales = jnp.where(normals.scales == 0, 1, normals.scales)
    return jnp.log(scales[a] / scales[b]) + (r_b - r_a) * (r_b + r_a) / 2


def _residuals(normals: Normals, u: Array, labels: Int[Array, " n"], config: XlaConfig) -> Array:
    """(Pu)ⱼ/√Pⱼⱼ for each row u, with the precision of its own class."""
    covariances, (n, d) = normals.covariances, u.shape
    if isinstance(covariances, Diagonal):
        return u * normals.scales[labels % len(covariances)]

    def of_tile(label: Array | int, rows: Array) -> Array:
        deviations = safe_divide(1.0, normals.scales[label])
        return covariances.of_class(label).solve(rows) * deviations[None]

    if len(covariances) == 1:
        return of_tile(0, u)
    if jax.export.is_symbolic_dim(n):  # tiles need the number of rows
        return lax.map(lambda tile: of_tile(*tile), (labels, u[:, None]))[:, 0]
    tiles = tile_by_label(labels, len(covariances), d, config)
    one = jax.eval_shape(lambda stack: stack.first(), covariances)
    entries = sum(a.size for a in jax.tree.leaves(one))
    used = tiles.labels[:n], tiles.gather(u)[:n]
    residuals = map_in_groups(of_tile, used, max(config.block_entries // (4 * entries), 1))
    return lax.collapse(residuals, 0, 2)[tiles.places]
