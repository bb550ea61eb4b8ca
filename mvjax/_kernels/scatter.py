"""The pass that fits: weighted sums and products of rows, about centres near their class means.

Sums about a fixed centre simply add up across blocks, and lose no digits while that centre is
within a few deviations of the mean. A sample of the rows supplies it. The sums then show whether
it was near enough, and in the rare case that it was not, the pass runs again from a better one.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mvjax._kernels.blocks import Blocks, blocks, defuse, length, sum_rows
from mvjax._kernels.control import differentiate_as
from mvjax._kernels.groups import outer_sum, panel_products, panel_rows, sum_by_label, tile_by_label
from mvjax._kernels.products import divide, strips, unfused

_MAX_PASSES = 4


class Layout(NamedTuple):
    """What to sum: ``d`` features in ``k`` classes, made from a block by ``features``.

    They come in groups of columns. Joining a target to 64 features would slow the product by half.
    """

    features: Callable[[Any, Any], tuple[Array, ...]]
    k: int
    d: int
    diagonal: bool
    pooled: bool


class Sums(NamedTuple):
    """For each class, Σ [w > 0], Σ w, Σ w·u and Σ w·uuᵀ, with u a row less its centre."""

    rows: Array
    weight: Array
    first: Array
    second: Array


def centred_sums(layout: Layout, params: Any, rows: Any) -> tuple[Array, Sums]:
    """Centres, and the sums about them. ``rows`` is ``(data, labels or None, weights or None)``."""
    stride = -(-length(rows) // max(1024, 16 * layout.k))

    def sums_about(centres: Array, params: Any, rows: Any) -> tuple[Array, Sums]:
        block_sums = functools.partial(_block_sums, layout)
        return centres, sum_rows(block_sums, (params, centres), rows, _blocks(layout))

    def pilot(params: Any, rows: Any) -> Array:
        sample = jax.tree.map(lambda a: lax.slice_in_dim(a, 0, None, stride), rows)
        return _means(layout, *lax.stop_gradient((params, sample)))

    def until_centred(params: Any, rows: Any) -> tuple[Array, Sums]:
        def unsettled(state: tuple[Array, Array, Sums]) -> Array:
            passes, centres, sums = state
            return (passes == 0) | ((passes < _MAX_PASSES) & _off_centre(layout, centres, sums))

        def again(state: tuple[Array, Array, Sums]) -> tuple[Array, Array, Sums]:
            passes, centres, sums = state
            return passes + 1, *sums_about(centres + divide(sums.first, sums.weight), params, rows)

        centres = pilot(params, rows)
        shapes = jax.eval_shape(functools.partial(_block_sums, layout), (params, centres), rows)
        nothing = jax.tree.map(jnp.zeros_like, shapes)
        return lax.while_loop(unsettled, again, (jnp.int32(0), centres, nothing))[1:]

    if stride == 1:
        return sums_about(pilot(params, rows), params, rows)
    # The moments do not depend on the centres, so derivatives may hold them fixed.
    return differentiate_as(until_centred, lambda found, *args: sums_about(found[0], *args))(
        params, rows
    )


def _unpack(
    layout: Layout, params: Any, rows: Any
) -> tuple[tuple[Array, ...], Array, Array | None]:
    data, labels, weights = rows
    groups = layout.features(params, defuse(data, weights))
    if labels is None:
        labels = jnp.zeros(length(groups), jnp.int32)
    labels = jnp.clip(labels.astype(jnp.int32), 0, layout.k - 1)  # the caller reports strays
    return groups, labels, None if weights is None else weights.astype(groups[0].dtype)


def _less(x: Array, centres: Array, labels: Array) -> Array:
    return x - (centres if len(centres) == 1 else centres.at[labels].get(mode="promise_in_bounds"))


def _means(layout: Layout, params: Any, rows: Any) -> Array:
    """Class means of a sample; the overall mean for a class that it misses."""
    groups, labels, weights = _unpack(layout, params, rows)
    x = jnp.concatenate(groups, 1)
    w = jnp.ones_like(x[:, 0]) if weights is None else weights
    total = functools.partial(sum_by_label, labels=labels, k=layout.k)
    weight, sums = total(w), total(w[:, None] * x)
    means = divide(sums, weight)
    # The second step makes a constant column's centre exact, and so its variance exactly zero.
    means += divide(total(w[:, None] * _less(x, means, labels)), weight)
    return jnp.where(weight[:, None] > 0, means, divide(sums.sum(0), weight.sum())[None])


def _off_centre(layout: Layout, centres: Array, sums: Sums) -> Array:
    """Whether some centre is over two deviations from its mean, and could be moved closer."""
    shift = divide(sums.first, sums.weight)
    excess = jnp.where(centres + shift == centres, 0, shift * sums.first)
    squares = sums.second if layout.diagonal else jnp.diagonal(sums.second, axis1=1, axis2=2)
    return ((excess.sum(0, keepdims=True) if layout.pooled else excess) > 0.8 * squares).any()


def _block_sums(layout: Layout, params: tuple[Any, Array], rows: Any) -> Sums:
    groups, labels, w = _unpack(layout, params[0], rows)
    single = not layout.diagonal and (layout.pooled or layout.k == 1)
    if single:
        groups = tuple(x[:, s] for x in groups for s in strips(x.shape[1]))
    centres = jnp.split(params[1], np.cumsum([x.shape[1] for x in groups[:-1]], dtype=int), 1)
    us = unfused([_less(x, c, labels) for x, c in zip(groups, centres, strict=True)])  # centre once
    wus = us if w is None else unfused([w[:, None] * u for u in us])
    u, wu = jnp.concatenate(us, 1), jnp.concatenate(wus, 1)
    total = functools.partial(sum_by_label, labels=labels, k=layout.k)
    if layout.diagonal:
        second = (wu * u).sum(0, keepdims=True) if layout.pooled else total(wu * u)
    elif single:
        pairs = itertools.combinations_with_replacement(range(len(us)), 2)
        upper = {(i, j): outer_sum(wus[i], us[j]) for i, j in pairs}
        each = range(len(us))
        second = jnp.block(
            [[upper[i, j] if i <= j else upper[j, i].T for j in each] for i in each]
        )[None]
    elif _worth_sorting(layout) and len(u) > 256:
        second = _sorted_products(u, labels, w, layout.k)
    else:
        spread = jax.nn.one_hot(labels, layout.k, dtype=u.dtype)[:, :, None] * wu[:, None]
        second = outer_sum(lax.collapse(spread, 1), u).reshape(layout.k, layout.d, layout.d)
    count = total(jnp.ones(len(u), u.dtype) if w is None else (w != 0).astype(u.dtype))
    return Sums(
        count, count if w is None else total(w), jnp.concatenate(list(map(total, wus)), 1), second
    )


def _worth_sorting(layout: Layout) -> bool:
    """Masking each class costs k times the arithmetic, which only a few small classes afford."""
    return not (layout.diagonal or layout.pooled or layout.k == 1) and layout.k * layout.d > 32


def _sorted_products(u: Array, labels: Array, w: Array | None, k: int) -> Array:
    """Σ w·uuᵀ for each class in O(n d²): one product for each tile of a single class."""
    n, d = u.shape
    # Small tiles waste less on padding; below d rows, their products outweigh the rows.
    size = max(min(n // (8 * k), panel_rows(d)), min(n // k, d), 8)
    members, owners = tile_by_label(labels, k, size)
    tiles = u.at[members].get(mode="fill", fill_value=0)
    weighted = tiles if w is None else w.at[members].get(mode="clip")[..., None] * tiles
    return sum_by_label(panel_products(weighted, tiles), owners, k)


def _blocks(layout: Layout) -> Blocks:
    k, d = layout.k, layout.d
    if _worth_sorting(layout):
        least = 2 * k * max(d, 64)  # two tiles a class
        return Blocks(max(2 * blocks(d).cpu, least), max(blocks(2 * d).gpu, least))
    masked = not (layout.diagonal or layout.pooled)
    size = blocks(k * d if masked else d, max(k * d if masked else 2 * d, min(k, 256)))
    return Blocks(max(size.cpu, 8 * k), size.gpu)
