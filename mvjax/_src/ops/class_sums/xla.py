"""The class-sums pass in plain JAX, for every device."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from mvjax._src.core.transforms import with_jvp, with_tangent_of
from mvjax._src.linalg.arithmetic import diagonal, einsum, matmul, saturated
from mvjax._src.ops.class_sums.reference import Preconditioner, Sums, SumsAbout
from mvjax._src.ops.runtime import label_sums, panels, tiling
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import count_rows, each_class, map_columns, sum_blocks
from mvjax._src.ops.runtime.config import XlaConfig

Block = Float[Array, "n d"]
Labels = Int[Array, " n"]


def run(about: SumsAbout, batch: Batch, config: XlaConfig) -> Sums:
    """Sum ``batch`` a block at a time."""
    config = config_for(about, config)
    if batch.is_soft:
        k, d = about.centres.shape
        size = max(config.block_rows(max(k, d)), 8 * k * _has_one_matrix(about))
        return sum_blocks(functools.partial(sum_soft_block, config=config), about, batch, size)
    sum_block = functools.partial(
        _sum_block_of_many_targets if about.n_targets else _sum_block, config=config
    )
    return sum_blocks(sum_block, about, batch, _block_rows(about, batch, config))


def config_for(about: SumsAbout, config: XlaConfig) -> XlaConfig:
    """In a second pass, long panels would drift; and so rare a pass should claim little memory."""
    if about.preconditioner is None:
        return config
    short, small = min(config.panel_rows, 2 * panels.PANEL), min(config.block_entries, 2**26)
    return config._replace(panel_rows=short, block_entries=small)


def sum_soft_block(about: SumsAbout, batch: Batch, config: XlaConfig) -> Sums:
    """The sums of one block whose labels are n × k memberships, a class at a time."""
    k, preconditioner = len(about.centres), about.preconditioner
    w = batch.class_weights(k, about.centres.dtype)
    if _has_one_matrix(about) and preconditioner is None and 2 < k < len(w):
        return _sum_soft_pooled(about, batch, w, config)
    each_alone = functools.partial(_sum_each_class_alone, config=config)
    if preconditioner is not None or config.steps == "at once" or about.centres.shape[1] >= 256:
        return each_alone(about, batch, w)
    in_panels = functools.partial(_sum_soft_panels, config=config)
    return with_jvp(in_panels, lambda _, *args: each_alone(*args))(about, batch, w)


def _sum_each_class_alone(
    about: SumsAbout, batch: Batch, w: Float[Array, "n k"], config: XlaConfig
) -> Sums:
    """For each class, the sums of all rows as one class, with their weights in it."""
    k, preconditioner = len(about.centres), about.preconditioner

    def of_class(one: tuple[Array, Array]) -> tuple[list[Array], Array | None]:
        label, weights = one

        def own(stack: Array) -> Array:
            return stack if len(stack) == 1 else lax.dynamic_index_in_dim(stack, label)

        own_preconditioner = preconditioner and preconditioner.replace(
            bases=own(preconditioner.bases)
        )
        alone = about.replace(centres=own(about.centres), preconditioner=own_preconditioner)
        sums = _sum_block(alone, batch._replace(labels=None, weights=weights), config)
        return (list(sums[:-1]), sums.second) if about.pooled else (list(sums), None)

    stacked, pooled = each_class(of_class, (jnp.arange(k), w.T))
    return Sums._make([a[:, 0] for a in stacked] + [pooled] * about.pooled)


def _sum_soft_panels(
    about: SumsAbout, batch: Batch, w: Float[Array, "n k"], config: XlaConfig
) -> Sums:
    """The same sums from panels that are transposed once. A CPU would do that for every class.

    Each row is scaled by the root of its weight, so that one array is both sides of the product.
    """
    x = jnp.concatenate(columns(batch, about.centres.dtype), 1)
    size = min(panels.panel_rows(x.shape[1], config), len(x))
    rows, roots = (
        jnp.pad(a, ((0, -len(a) % size), (0, 0))).reshape(-1, size, a.shape[1])
        for a in (x, jnp.sqrt(w))
    )
    transposed, roots = config.barrier((rows.mT, roots.transpose(2, 0, 1)))

    def of_class(one: tuple[Array, Array]) -> tuple[tuple[Array, Array | None], Array | None]:
        centre, own_roots = one
        u = own_roots[:, None] * (transposed - centre[None, :, None])
        if about.diagonal:
            second = jnp.square(u).sum(2).sum(0)
        else:
            u = config.barrier(u)
            second = config.barrier(matmul(u, u.mT)).sum(0)
        first = (own_roots[:, None] * u).sum(2).sum(0)
        return ((first, None), second[None]) if about.pooled else ((first, second), None)

    stacked, pooled = each_class(of_class, (about.centres, roots))
    second = pooled if about.pooled else stacked[1]
    return Sums._make(((w != 0).sum(0, dtype=w.dtype), w.sum(0), stacked[0], second))


def columns(batch: Batch, dtype: DTypeLike) -> list[Array]:
    """A block's features, then its targets if it has any, as floats.

    They stay apart, since joining a target to 64 features would slow a CPU's product by half.
    """
    batch = batch.zero_unweighted_extremes()
    return [a.astype(dtype) for a in (batch.X, batch.targets) if a is not None]


def less_own_centre(x: Block, centres: Float[Array, "k d"], labels: Labels) -> Block:
    """Each row less the centre of its class."""
    return x - (centres if len(centres) == 1 else centres.at[labels].get(mode="promise_in_bounds"))


def _sum_block(about: SumsAbout, batch: Batch, config: XlaConfig) -> Sums:
    k, dtype, preconditioner = len(about.centres), about.centres.dtype, about.preconditioner
    n, (batch, counts) = len(batch.X), _in_whole_panels((batch, batch.has_weight()), config)
    labels = batch.label_indices(k)
    by_class = functools.partial(label_sums.sum_by_label, labels=labels, k=k, config=config)
    w = None if batch.weights is None else batch.weights.astype(dtype)

    parts = columns(batch, dtype)
    if _has_one_matrix(about) and preconditioner is None and config.barriers:
        parts = [x[:, strip] for x in parts for strip in panels.strips(x.shape[1])]
    elif preconditioner is None and not _has_one_matrix(about):
        parts = [jnp.concatenate(parts, 1)]
    centres = jnp.split(about.centres, np.cumsum([x.shape[1] for x in parts[:-1]], dtype=int), 1)
    parts = [less_own_centre(x, c, labels) for x, c in zip(parts, centres, strict=True)]
    if w is None and len(labels) > n:
        parts = [jnp.where(counts[:, None], u, 0) for u in parts]
    parts = config.barrier(parts)
    weighted = parts if w is None else [w[:, None] * u for u in parts]

    if about.diagonal:
        squares = jnp.concatenate([wu * u for wu, u in zip(weighted, parts, strict=True)], 1)
        second = squares.sum(0, keepdims=True) if about.pooled else by_class(squares)
    elif _has_one_matrix(about):
        if k > 1 and w is None and preconditioner is None and not config.barriers:
            # The first sums multiply these too, and so only one array is stored.
            parts = [with_tangent_of(saturated(u), u) for u in parts]
        second = _gram(
            w,
            parts,
            preconditioner and preconditioner.replace(bases=preconditioner.bases[0]),
            config,
        )[None]
    elif preconditioner is not None or (_is_worth_sorting(about) and len(labels) > 256):
        second = _products_by_sorting(parts[0], w, labels, k, preconditioner, config)
    else:
        second = _products_by_masking(parts[0], weighted[0], labels, k, config)
    count = by_class(counts.astype(dtype))
    first = jnp.concatenate([by_class(part) for part in weighted], 1)
    return Sums(count, count if w is None else by_class(w), first, second)


def _in_whole_panels(rows: PyTree, config: XlaConfig) -> PyTree:
    """``rows``, padded with zeros once for all their sums, so that those can share one reading."""
    whole, more = count_rows(rows) // config.panel_rows, -count_rows(rows) % config.panel_rows
    if config.barriers or not (whole and more):
        return rows
    return jax.tree.map(lambda a: jnp.pad(a, [(0, more)] + [(0, 0)] * (a.ndim - 1)), rows)


def _sum_block_of_many_targets(about: SumsAbout, batch: Batch, config: XlaConfig) -> Sums:
    """The sums of one class with many targets: the features' own, then a strip at a time."""
    features, preconditioner = batch._replace(targets=None), about.preconditioner
    (x,) = columns(features, about.centres.dtype)
    centre, levels = jnp.split(about.centres, [x.shape[1]], 1)
    alone = SumsAbout(
        centres=centre, preconditioner=preconditioner and preconditioner.replace(coef=None)
    )
    sums = _sum_block(alone, features, config)

    def of_strip(rows: PyTree, strip: PyTree) -> tuple[Array, Array]:
        (u, transposed, w), (targets, level, coef) = rows, strip
        (v,) = columns(Batch(targets, weights=None if batch.weights is None else w), x.dtype)
        v = config.barrier(v - level)
        residuals = v if coef is None else config.barrier(v - matmul(u, coef))
        first, squares = ((w[:, None] * a).sum(0, keepdims=True) for a in (v, residuals**2))
        cross = panels.outer_sum_of_transposed(transposed, residuals, config)
        return first, jnp.concatenate([cross, squares])[None]

    u, w = x - centre, batch.weights_or_ones(x.dtype)
    (z,) = _preconditioned(
        [u],
        alone.preconditioner and alone.preconditioner.replace(bases=alone.preconditioner.bases[0]),
    )
    rows, strips = (
        (u, config.barrier((w[:, None] * z).T), w),
        (batch.targets, levels, preconditioner and preconditioner.coef),
    )
    first, second = map_columns(of_strip, rows, strips, config.strip_columns(len(x)))
    own = jnp.concatenate([sums.second, diagonal(sums.second)[:, None]], 1)
    return sums._replace(
        first=jnp.concatenate([sums.first, first], 1), second=jnp.concatenate([own, second], 2)
    )


def _sum_soft_pooled(
    about: SumsAbout, batch: Batch, w: Float[Array, "n k"], config: XlaConfig
) -> Sums:
    """Pooled sums by one product over the rows, in place of one for each class.

    Let u be a row less the centre of its heaviest class, gₖ that centre less class k's, and
    v = Σ wₖgₖ. Then Σ wₖ(u + gₖ)(u + gₖ)ᵀ = (Σ wₖ)uuᵀ + uvᵀ + vuᵀ + Σ wₖgₖgₖᵀ, and the last term
    needs only the total weight of each pair of classes. A far class enters only as far as rows
    share in it, so no digits are lost to it, as they would be about one common centre.
    """
    centres, heaviest = about.centres, w.argmax(1).astype(jnp.int32)
    x = jnp.concatenate(columns(batch, centres.dtype), 1)
    anchors = config.barrier(centres.at[heaviest].get(mode="promise_in_bounds"))
    pair_weights = label_sums.sum_by_label(w, heaviest, len(centres), config)

    def of_class(one: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        centre, weights, shared = one
        offsets = centres - centre[None]
        first = (weights[:, None] * (x - centre[None])).sum(0)
        between = matmul(offsets.T, shared[:, None] * offsets)
        return first, (weights[:, None] * (anchors - centre[None]), between)

    first, totals = each_class(of_class, (centres, w.T, pair_weights.T))
    u, (v, between) = x - anchors, totals
    product = panels.outer_sum(w.sum(1, keepdims=True) * u + 2 * v, u, config)
    second = product / 2 + product.T / 2 + between
    return Sums((w != 0).sum(0, dtype=w.dtype), w.sum(0), first, second[None])


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _gram(
    w: Array | None, parts: list[Array], preconditioner: Preconditioner | None, config: XlaConfig
) -> Array:
    """Σ w·zzᵀ, where z is a row's ``parts`` side by side, under ``preconditioner``.

    The rows are one matrix, or a stack of tiles. Only the upper part is formed.
    """
    z = config.barrier(_preconditioned(parts, preconditioner))
    if w is None:
        wz = z
    elif preconditioner is None and not config.barriers:  # one stored array is then both sides
        wz = z = config.barrier([jnp.sqrt(w)[..., None] * part for part in z])
    else:
        wz = config.barrier([w[..., None] * part for part in z])
    product = panels.outer_sum if z[0].ndim == 2 else panels.panel_products
    each = range(len(parts))
    pairs = itertools.combinations_with_replacement(each, 2)
    upper = {(i, j): product(wz[i], z[j], config) for i, j in pairs}
    return jnp.block([[upper[i, j] if i <= j else upper[j, i].mT for j in each] for i in each])


@functools.partial(_gram.defjvp, symbolic_zeros=True)
def _(
    config: XlaConfig, primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    # The change is symmetric, so half of it is enough. That half is turned after it is summed,
    # which spares a product with every row, and still never squares the rows as they were given.
    (w, parts, preconditioner), (dw, dparts, dpreconditioner) = primals, tangents
    z = jnp.concatenate(_preconditioned(parts, preconditioner), -1)
    wz, summed = (
        z if w is None else w[..., None] * z,
        functools.partial(einsum, "...nd,...ne->...de"),
    )
    halves = [
        jnp.zeros_like(summed(wz, part)) if isinstance(dpart, SymbolicZero) else summed(wz, dpart)
        for part, dpart in zip(parts, dparts, strict=True)
    ]
    halves = _preconditioned(halves, preconditioner)
    if preconditioner is not None and not isinstance(dpreconditioner.bases, SymbolicZero):
        halves[0] += matmul(summed(wz, parts[0]), dpreconditioner.bases.mT)
    if preconditioner is not None and not isinstance(dpreconditioner.coef, SymbolicZero | None):
        halves[1] -= matmul(summed(wz, parts[0]), dpreconditioner.coef)
    half = jnp.concatenate(halves, -1)
    if w is not None and not isinstance(dw, SymbolicZero):
        half += summed(z, dw[..., None] / 2 * z)
    return _gram(*primals, config), half + half.mT


def _preconditioned(parts: list[Array], preconditioner: Preconditioner | None) -> list[Array]:
    """Centred features, and any targets, under ``preconditioner``."""
    if preconditioner is None:
        return parts
    u, *targets = parts
    if preconditioner.coef is not None:
        targets = [v - matmul(u, preconditioner.coef) for v in targets]
    return [matmul(u, preconditioner.bases.mT), *targets]


def _products_by_sorting(
    u: Block,
    w: Array | None,
    labels: Labels,
    k: int,
    preconditioner: Preconditioner | None,
    config: XlaConfig,
) -> Float[Array, "k d d"]:
    """Σ w·uuᵀ for each class in O(n d²): one product for each tile of a single class."""
    tiles = tiling.tile_by_label(labels, k, u.shape[1], config)
    weights = None if w is None else tiles.gather(w)
    if preconditioner is not None and len(preconditioner.bases) > 1:
        preconditioner = preconditioner.replace(bases=preconditioner.bases[tiles.labels])
    return label_sums.sum_by_label(
        _gram(weights, [tiles.gather(u)], preconditioner, config), tiles.labels, k, config
    )


def _products_by_masking(
    u: Block, wu: Block, labels: Labels, k: int, config: XlaConfig
) -> Float[Array, "k d d"]:
    """Σ w·uuᵀ for each class in O(n k d²): one product, with the other classes' rows zeroed."""
    masked = jnp.where(jax.nn.one_hot(labels, k, dtype=bool)[:, :, None], wu[:, None], 0)
    products = panels.outer_sum(lax.collapse(masked, 1), saturated(u), config)
    return products.reshape(k, -1, u.shape[1])


def _has_one_matrix(about: SumsAbout) -> bool:
    return not about.diagonal and (about.pooled or len(about.centres) == 1)


def _is_worth_sorting(about: SumsAbout) -> bool:
    """Masking costs k times the arithmetic, which only a few small classes afford."""
    return not (about.diagonal or _has_one_matrix(about)) and about.centres.size > 32


def _block_rows(about: SumsAbout, batch: Batch, config: XlaConfig) -> int:
    k, d = about.centres.shape
    if about.n_targets:  # fewer rows would be outweighed by their products with the targets
        return max(config.block_rows(d), 2048, d - about.n_targets)
    if _is_worth_sorting(about):
        two_tiles_a_class = 2 * k * max(d, 64)
        return max(2 * config.block_rows(in_turn=d, at_once=4 * d), two_tiles_a_class)
    masked = not (about.diagonal or about.pooled)
    at_once = max(k * d if masked else d, min(k, label_sums.FEW_BINS))
    if _has_one_matrix(about) and k == 1:  # features and targets are stored apart
        at_once = max(batch.X.shape[1], d - batch.X.shape[1])
    elif k > 1 and (not about.pooled if about.diagonal else batch.weights is not None):
        at_once = max(at_once, 2 * d)  # two products, of two stored arrays
    return max(config.block_rows(k * d if masked else d, at_once), 8 * k)
