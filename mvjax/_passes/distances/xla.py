"""The distances pass in plain JAX, for every device."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from mvjax._core.dtypes import cast_floats, epsilon, promote, working_dtype
from mvjax._core.transforms import differentiate_as
from mvjax._linalg import tiny
from mvjax._linalg.arithmetic import matmul
from mvjax._linalg.structures import Covariances, Diagonal, Full
from mvjax._passes.distances import shared
from mvjax._passes.distances.definition import Classes
from mvjax._passes.outputs import from_scores
from mvjax._rows.blocks import map_blocks, map_blocks_either
from mvjax._rows.config import XlaConfig
from mvjax._rows.groups import moving_product, rows_times, strips

Block = Float[Array, "n d"]

_FEW_CLASSES = 4  # subtracting so few means costs less than a product and its checks


def run(classes: Classes, X: Array, config: XlaConfig) -> Array:
    """Score ``X`` a block at a time."""
    subtracting = functools.partial(score_by_subtraction, config=config)
    size = block_rows(classes.means, classes.covariances, config)
    small = _entries(X, config) * len(classes.means) <= 2**19
    if classes.share_a_covariance and not small and len(classes.means) > _FEW_CLASSES:
        whitened = shared.whiten_means(cast_floats(classes, working_dtype(classes, X)), config)
        too_far = too_far_to_expand(jnp.square(whitened.means).sum(1), X.shape[1])
        checked, quick = (
            functools.partial(f, config=config) for f in (score_far_classes, shared.expand)
        )
        return map_blocks_either(too_far, checked, quick, whitened, X, size)
    each_full = isinstance(classes.covariances, Full) and len(classes.covariances) > 1
    if each_full and config.steps == "at once":
        in_one_product = functools.partial(_score_in_one_product, config=config)
        too_far = too_far_for_one_centre(classes)
        return map_blocks_either(
            too_far,
            functools.partial(score_class_by_class, config=config),
            in_one_product,
            classes,
            X,
            size,
        )
    if small or not isinstance(classes.covariances, Diagonal):
        return map_blocks(subtracting, classes, X, size)
    offsets = (classes.means - classes.means.mean(0)[None]) * classes.covariances.scales
    too_far = too_far_to_expand(jnp.square(offsets).sum(1), X.shape[1])
    expanding = functools.partial(_score_by_expansion, config=config)
    return map_blocks_either(too_far, subtracting, expanding, classes, X, size)


def score_by_subtraction(classes: Classes, x: Array, config: XlaConfig) -> Array:
    """Score one block. Subtracting each mean first keeps every digit, wherever the means lie."""
    classes, x = promote(classes, x)
    squared = squared_distances(x, classes.means, classes.covariances, config)
    return from_scores(classes.offsets[None] - squared / 2, classes.output, config)


def score_far_classes(whitened: shared.Whitened, x: Array, config: XlaConfig) -> Array:
    """Score one block under a shared covariance, when expanding the squares may cancel digits."""
    subtracting = functools.partial(score_by_subtraction, config=config)
    squared = functools.partial(squared_distances, config=config)
    checked = functools.partial(shared.expand_and_check, config=config, by_subtraction=squared)
    return differentiate_as(checked, lambda _, whitened, x: subtracting(whitened.classes, x))(
        whitened, x
    )


def score_class_by_class(classes: Classes, x: Array, config: XlaConfig) -> Array:
    """:func:`score_by_subtraction` as a rare fallback, which must not claim much memory."""
    return score_by_subtraction(classes, x, config._replace(steps="in turn", block_entries=1))


def _score_in_one_product(classes: Classes, x: Array, config: XlaConfig) -> Array:
    """Score one block, centred once and whitened for all classes by one product."""
    classes, x = promote(classes, x)
    assert isinstance(classes.covariances, Full)
    (k, d), centre = classes.means.shape, lax.stop_gradient(classes.means.mean(0))
    u, means = x - centre[None], whitened_means(classes, centre)
    squared = jnp.zeros_like(x[:, :1])
    for s in strips(d):
        side_by_side = classes.covariances.whiteners[:, s, : s.stop].reshape(-1, s.stop).T
        whitened = config.scoring_product(u[:, : s.stop], side_by_side)
        whitened = whitened.reshape(x.shape[0], k, s.stop - s.start)
        squared = squared + jnp.square(whitened - means[None, :, s]).sum(2)
    return from_scores(classes.offsets[None] - squared / 2, classes.output, config)


def whitened_means(classes: Classes, centre: Float[Array, " d"]) -> Float[Array, "k d"]:
    """Wₖ(mₖ − centre) for each class, under full covariances."""
    assert isinstance(classes.covariances, Full)
    return (classes.covariances.whiteners * (classes.means - centre[None])[:, None]).sum(2)


def too_far_for_one_centre(classes: Classes) -> Array:
    """Whether whitening before subtracting the means would cost distances more than a digit."""
    assert isinstance(classes.covariances, Full)
    offsets = jnp.abs(classes.means - classes.means.mean(0)[None])
    terms = (jnp.abs(classes.covariances.whiteners) * offsets[:, None]).sum(2)
    return (jnp.square(terms).sum(1) > 500**2).any()


def _score_by_expansion(classes: Classes, x: Array, config: XlaConfig) -> Array:
    """Score one block under diagonal covariances, by two products in place of k subtractions."""
    classes, x = promote(classes, x)
    assert isinstance(classes.covariances, Diagonal)
    scales, centre = classes.covariances.scales, lax.stop_gradient(classes.means.mean(0))[None]
    u, offsets = x - centre, (classes.means - centre) * scales
    squares = rows_times(u * u, jnp.square(scales).T, config)
    cross = rows_times(u, -2 * (offsets * scales).T, config)
    squared = config.barrier(jnp.abs(squares + cross + jnp.square(offsets).sum(1)[None]))
    return from_scores(classes.offsets[None] - squared / 2, classes.output, config)


def too_far_to_expand(squared_norms: Float[Array, " k"], d: int) -> Array:
    """Whether means at these squared distances from the centre would cancel too many digits."""
    return (squared_norms > expansion_limit(squared_norms, d)).any()


def expansion_limit(like: Array, d: int) -> float:
    """The largest terms that an expanded distance may have with no check on its digits."""
    return max(epsilon(like) ** -0.5, 32 * d)


def block_rows(means: Float[Array, "k d"], covariances: Covariances, config: XlaConfig) -> int:
    """Rows a block for :func:`squared_distances`."""
    k, d = means.shape
    whitened = d if isinstance(covariances, Diagonal) else d * len(covariances)
    return config.block_rows(in_turn=max(d, k), at_once=max(k, whitened))


def squared_distances(
    x: Block, means: Float[Array, "k d"], covariances: Covariances, config: XlaConfig
) -> Float[Array, "n k"]:
    """(x − mₖ)ᵀΣₖ⁻¹(x − mₖ) for each row of one block, and each class."""
    k = len(means)
    if k == 1:
        return _to_one_mean(x, covariances.first(), means[0], config)[:, None]
    if len(covariances) < k:
        x, means, covariances = config.barrier(_share_whitening(x, means, covariances))
    at_once = k if config.steps == "at once" else config.block_entries // _entries(x, config)
    to_each = functools.partial(_to_one_mean, x, config=config)
    return covariances.map_classes(to_each, means, at_once).T


def _share_whitening(
    x: Block, means: Float[Array, "k d"], common: Covariances
) -> tuple[Array, Array, Diagonal]:
    """The same distances under a diagonal covariance a class, with the rows whitened only once."""
    if isinstance(common, Diagonal):
        return x, means, jax.tree.map(lambda a: jnp.broadcast_to(a, means.shape), common)
    # No mean is smaller than this centre, so subtracting it costs no row a digit.
    centre = lax.stop_gradient(jnp.clip(0, means.min(0), means.max(0)))[None]
    x, means = (common.first().whiten(a - centre) for a in (x, means))
    return x, means, Diagonal(values=jnp.ones_like(means), scales=jnp.ones_like(means))


def _to_one_mean(
    x: Block, covariance: Covariances, mean: Float[Array, " d"], config: XlaConfig
) -> Float[Array, " n"]:
    if isinstance(covariance, Full):
        return _triangular_distances(x, mean, covariance.whiteners, config)
    return jnp.square(covariance.whiten(x - mean[None])).sum(1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _triangular_distances(x: Array, mean: Array, whitener: Array, config: XlaConfig) -> Array:
    """‖W(x − m)‖² for each row, skipping what it can of the zeros above W's diagonal."""

    def in_strips(u: Array, whitener: Array) -> Array:
        whitened = (
            config.scoring_product(config.barrier(u[:, : s.stop]), whitener[s, : s.stop].T)
            for s in strips(len(whitener))
        )
        return tiny.total(jnp.square(z).sum(1) for z in whitened)

    if len(mean) > tiny.MAX_FEATURES and isinstance(x.shape[0], int) and len(x) == 1:
        # Under vmap, a product of one row would be a slow batch of matrix-vector calls.
        return jnp.square(config.barrier((whitener * (x - mean[None])).sum(1))).sum(keepdims=True)
    if len(mean) <= tiny.MAX_FEATURES:
        return tiny.unrolled_if_many_problems(in_strips, tiny.squared_norms)(
            x - mean[None], whitener
        )
    return in_strips(x - mean[None], whitener)


@functools.partial(_triangular_distances.defjvp, symbolic_zeros=True)
def _(
    config: XlaConfig, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    # One product for each argument that moves, and no need of the whitened rows.
    (x, mean, whitener), (dx, dmean, dwhitener) = primals, tangents
    u, terms = x - mean[None], []
    if not isinstance(dx, SymbolicZero):
        terms.append((config.scoring_product(u, matmul(whitener.T, whitener)) * dx).sum(1))
    if not isinstance(dmean, SymbolicZero):
        terms.append(-(u * matmul(whitener.T, matmul(whitener, dmean))[None]).sum(1))
    if not isinstance(dwhitener, SymbolicZero):
        terms.append((moving_product(u, matmul(dwhitener.T, whitener), config) * u).sum(1))
    return _triangular_distances(x, mean, whitener, config), 2 * tiny.total(terms)


def _entries(x: Array, config: XlaConfig) -> int:
    """The size of ``x``, taken as a whole block's when it is exported for any number of rows."""
    return config.block_entries if jax.export.is_symbolic_dim(x.shape[0]) else max(1, x.size)
