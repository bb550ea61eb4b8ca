"""The pass that scores: squared distances from rows to class means, in each class's own metric.

A whitener is a lower-triangular matrix, or a vector of inverse deviations; a leading axis of 1
means that the classes share it. Each pass hands a block's result to ``finish(extra, block)``, so
that only what the caller wants is ever stored for all rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from mvjax._kernels import fused, tiny
from mvjax._kernels.blocks import (
    CPU_ENTRIES,
    Blocks,
    blocks,
    defuse,
    map_rows,
    map_rows_either,
    sum_rows,
)
from mvjax._kernels.groups import sum_by_label
from mvjax._kernels.linalg import log_constants
from mvjax._kernels.products import matmul, scoring_product, strips, unfused, working_dtype

Finish = Callable[[Any, Any], Any]


def cast(params: Any, x: Array) -> tuple[Any, Array]:
    """Parameters and a block of rows in the type that they are computed in."""
    dtype = working_dtype(x, *jax.tree.leaves(params))
    return jax.tree.map(lambda a: a.astype(dtype), params), x.astype(dtype)


def whiten(u: Float[Array, "n d"], whitener: Array) -> Float[Array, "n r"]:
    """Centred rows in whitened coordinates."""
    return u * whitener[None] if whitener.ndim == 1 else scoring_product(u, whitener.T)


@jax.custom_jvp
def _distances(x: Array, mean: Array, whitener: Array) -> Array:
    """‖W(x − m)‖² for each row. Subtracting first keeps every digit, wherever the mean lies."""

    def general(u: Array, whitener: Array) -> Array:
        if whitener.ndim == 1:
            return jnp.square(whiten(u, whitener)).sum(1)
        parts = (whiten(unfused(u[:, : s.stop]), whitener[s, : s.stop]) for s in strips(len(mean)))
        return functools.reduce(jnp.add, (jnp.square(part).sum(1) for part in parts))

    if whitener.ndim == 2 and len(mean) <= tiny.MAX_FEATURES:
        return tiny.when_many(general, tiny.squared_norms)(x - mean[None], whitener)
    return general(x - mean[None], whitener)


@functools.partial(_distances.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # One product for each argument that moves, and no need of the whitened rows.
    (x, mean, whitener), (dx, dmean, dwhitener) = primals, tangents
    u, terms = x - mean[None], []

    def gram(other: Array) -> Array:
        return other * whitener if whitener.ndim == 1 else matmul(whitener.T, other)

    if not isinstance(dx, SymbolicZero):
        terms.append((whiten(u, gram(whitener)) * dx).sum(1))
    if not isinstance(dmean, SymbolicZero):
        terms.append(-matmul(u, whiten(dmean[None], gram(whitener))[0]))
    if not isinstance(dwhitener, SymbolicZero):
        terms.append((whiten(u, gram(dwhitener)) * u).sum(1))
    return _distances(*primals), 2 * functools.reduce(jnp.add, terms)


def block_distances(x: Array, means: Float[Array, "k d"], whiteners: Array) -> Float[Array, "n k"]:
    """‖Wₖ(x − mₖ)‖² for one block."""
    (means, whiteners), x = cast((means, whiteners), x)
    k = len(means)
    if len(whiteners) < k:
        if whiteners.ndim == 3:  # whiten once for all classes
            # No mean is smaller than this centre, so subtracting it costs no row a digit.
            centre = lax.stop_gradient(jnp.clip(0, means.min(0), means.max(0)))[None]
            x, means = (whiten(a - centre, whiteners[0]) for a in (x, means))
            whiteners = jnp.ones_like(means)
        whiteners = jnp.broadcast_to(whiteners, means.shape)

    def one_class(x: Array, params: tuple[Array, Array]) -> Array:
        return _distances(x, *params)

    def together(x: Array, params: tuple[Array, Array]) -> Array:
        return jax.vmap(one_class, (None, 0), 1)(x, params)

    def in_turn(x: Array, params: tuple[Array, Array]) -> Array:
        step = jax.checkpoint(one_class, prevent_cse=False)  # keep no centred rows for each class
        return lax.map(
            functools.partial(step, x), params, batch_size=group if group > 1 else None
        ).T

    group = CPU_ENTRIES // max(1, _entries(x))
    if k == 1:
        return _distances(x, means[0], whiteners[0])[:, None]
    if group >= k:
        return together(x, (means, whiteners))
    return lax.platform_dependent(x, (means, whiteners), cpu=in_turn, default=together)


def block_distances_on_axes(
    x: Array,
    means: Float[Array, "k d"],
    axes: Float[Array, "k d d"],
    precisions: Float[Array, "c k d"],
) -> Float[Array, "c n k"]:
    """:func:`block_distances` for ``c`` models that are all diagonal on each class's ``axes``."""
    (means, axes, precisions), x = cast((means, axes, precisions), x)
    turned = scoring_product(unfused(x[None] - means[:, None]), axes)
    return scoring_product(precisions.swapaxes(0, 1), unfused(turned**2).mT).transpose(1, 2, 0)


def _entries(x: Array) -> int:
    """The size of ``x``, taken as large when it is exported for any number of rows."""
    return CPU_ENTRIES if jax.export.is_symbolic_dim(x.shape[0]) else x.size


def distance_blocks(means: Array, whiteners: Array) -> Blocks:
    """Blocks for :func:`block_distances`. A GPU whitens for every class at once."""
    k, d = means.shape
    return blocks(max(d, k), 2 * max(k, d * (len(whiteners) if whiteners.ndim == 3 else 1)))


def map_distances(finish: Finish, extra: Any, X: Array, means: Array, whiteners: Array) -> Any:
    """``finish`` of every row's squared distances to the means, and of each −½ log|2πΣ|."""
    extra = (extra, log_constants(whiteners)[None])

    def deliver(extra: Any, distances: Array) -> Any:
        return finish(extra[0], (distances, extra[1]))

    def subtracting(params: Any, x: Array) -> Any:
        return deliver(params[0], block_distances(x, *params[1:]))

    def expanding(params: Any, x: Array) -> Any:
        (means, scales), x = cast(params[1:], x)
        centre = lax.stop_gradient(means.mean(0, keepdims=True))
        u, offsets = x - centre, (means - centre) * scales
        squares = scoring_product(u * u, jnp.square(scales).T)
        cross = scoring_product(u, -2 * (offsets * scales).T)
        distances = jnp.maximum(squares + cross + jnp.square(offsets).sum(1)[None], 0)
        return deliver(params[0], unfused(distances))

    def by_xla(params: Any, X: Array) -> Any:
        return map_rows(subtracting, params, X, size)

    params, size = (extra, means, whiteners), distance_blocks(means, whiteners)
    if whiteners.ndim == 3:
        return fused.or_else(by_xla, deliver, params, X)
    if _entries(X) * len(means) <= CPU_ENTRIES:
        return by_xla(params, X)
    # Expanding the square turns k passes over the rows into two products.
    reach = jnp.square((means - means.mean(0, keepdims=True)) * whiteners).sum(1)
    hard = too_far_to_expand(reach, means.shape[1])
    return map_rows_either(hard, subtracting, expanding, params, X, size)


def too_far_to_expand(reach: Array, d: int) -> Array:
    """Whether terms of size ``reach``, a mean's distance from the centre, would cancel badly."""
    return (reach > max(float(jnp.finfo(reach.dtype).eps) ** -0.5, 32 * d)).any()


def fourth_powers(rows: Any, means: Float[Array, "k d"], scales: Array) -> Float[Array, " k"]:
    """Σ w‖sₖ ∘ (x − mₖ)‖⁴ for each class. ``rows`` is ``(X, labels or None, weights or None)``."""

    def block(params: Any, rows: Any) -> Array:
        x, y, w = rows
        (means, scales), x = cast(params, defuse(x, w))
        y = jnp.zeros(len(x), jnp.int32) if y is None else y.astype(jnp.int32)
        squares = jnp.square((x - means[y]) * scales[y]).sum(1)
        weighted = squares if w is None else w.astype(x.dtype) * squares
        return sum_by_label(weighted * squares, jnp.clip(y, 0, len(means) - 1), len(means))

    params = means, jnp.broadcast_to(scales, means.shape)
    return sum_rows(block, params, rows, blocks(means.shape[1], max(means.shape)))


def block_affine(params: tuple[Array, Array, Array], x: Array) -> Array:
    """``(x − centre) @ matrix + offset`` for one block."""
    (centre, matrix, offset), x = cast(params, x)
    product = tiny.product if max(matrix.shape) <= tiny.MAX_FEATURES else scoring_product
    return product(x - centre[None], matrix) + offset[None]


def map_affine(X: Array, centre: Array, matrix: Array, offset: Array | None = None) -> Array:
    """``(X − centre) @ matrix + offset``. Centring first costs a large offset no accuracy."""
    offset = jnp.zeros_like(matrix[0]) if offset is None else offset
    return map_rows(block_affine, (centre, matrix, offset), X, blocks(max(matrix.shape)))


def map_linear_scores(
    finish: Finish, offsets: Array, X: Array, means: Array, whiteners: Array, plane: Any
) -> Any:
    """:func:`map_distances` for a shared whitener, leaving out what all classes share.

    ``plane`` is a centre c and the slopes WᵀW(mₖ − c), which make the pass one small product.
    """

    def subtracting(params: Any, x: Array) -> Any:
        offsets, means, whiteners, _, _ = params
        return finish(offsets, (block_distances(x, means, whiteners), None))

    def expanding(params: Any, x: Array) -> Any:
        offsets, _, _, (centre, slopes), reach = params
        return finish(offsets, (block_affine((centre, -2 * slopes.T, reach), x), None))

    centre, slopes = plane
    reach = (slopes * (means - centre[None])).sum(1)
    hard = too_far_to_expand(reach, means.shape[1])
    params, size = (offsets, means, whiteners, plane, reach), blocks(max(means.shape))
    return map_rows_either(hard, subtracting, expanding, params, X, size)
