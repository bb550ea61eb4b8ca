"""The distances pass in plain JAX, for every device.

Subtracting each mean first keeps every digit, and needs no branch. Large batches have quicker ways,
by products, with a branch back to subtraction where those would cancel. Whichever way found the
scores, they have the one derivative of :func:`with_derivative`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mvjax._src.core import options
from mvjax._src.core.dtypes import cast_floats, epsilon, promote, working_dtype
from mvjax._src.core.transforms import with_jvp
from mvjax._src.linalg import tiny
from mvjax._src.linalg.arithmetic import matmul, safe_divide
from mvjax._src.linalg.low_rank import LowRank
from mvjax._src.linalg.structures import Covariances, Diagonal, Full
from mvjax._src.ops.distances import low_rank, shared
from mvjax._src.ops.distances.reference import Classes
from mvjax._src.ops.runtime.blocks import map_blocks, map_blocks_either
from mvjax._src.ops.runtime.config import XlaConfig, are_few
from mvjax._src.ops.runtime.outputs import Top, argmax_and_max, from_scores, is_decision, linearised
from mvjax._src.ops.runtime.panels import rows_times, strips

Block = Float[Array, "n d"]

_FEW_CLASSES = 4  # subtracting so few means costs less than a product and its checks
_FUSED_CLASSES = 32  # a GPU subtracts so many means in the time that it would store the squares


def run(classes: Classes, X: Array, config: XlaConfig) -> Array:
    """Score ``X`` a block at a time."""
    return with_derivative(functools.partial(_score, config=config), classes, X, config)


def with_derivative(
    score: Callable[..., PyTree], classes: Classes, X: Array, config: XlaConfig, *hints: PyTree
) -> PyTree:
    """``score(classes, X, *hints)``, with the derivative of the scores' plain formula."""
    return with_jvp(score, lambda result, classes, X, *_: linearise(result, classes, X, config))(
        classes, X, *hints
    )


def linearise(result: PyTree, classes: Classes, X: Array, config: XlaConfig) -> PyTree:
    """A function of ``classes`` and ``X`` with the derivative that the pass has at ``result``."""

    def of_block(classes: Classes, block: tuple[Array, PyTree]) -> PyTree:
        x, result = block
        # These two results do not hold every posterior, so those are found again.
        if classes.output == "log_total":
            return jax.nn.logsumexp(run(classes.replace(output="scores"), x, config), axis=1)
        if isinstance(classes.output, Top):
            log_proba = run(classes.replace(output="log_proba"), x, config)
            return result._replace(log_proba=jnp.take_along_axis(log_proba, result.labels, 1))
        # A class that is absent has a score of −∞, which no change moves.
        offsets = jnp.where(classes.offsets == -jnp.inf, 0, classes.offsets)
        scores = _plain_scores(*promote(classes.replace(offsets=offsets), x), config)
        # A model with a fault has offsets of NaN, which must reach every gradient too.
        faulty = jnp.where(jnp.isnan(offsets), jnp.nan, 1).astype(scores.dtype)
        return linearised(result, scores * faulty[None], classes.output)

    if classes.output == "labels":
        return result
    size = block_rows(classes.means, classes.covariances, config)
    return map_blocks(of_block, classes, (X, result), size)


def may_branch(classes: Classes) -> bool:
    """Whether a quicker way is allowed. Low-rank covariances have their own, with no branch."""
    return options.current().refine and not isinstance(classes.covariances, LowRank)


def is_small(classes: Classes, X: Array) -> bool:
    """Whether subtracting every mean costs less than a branch to avoid it would."""
    (n, d), k = X.shape, len(classes.means)
    return isinstance(n, int) and (n + k) * d * k <= 2**19


def _score(classes: Classes, X: Array, config: XlaConfig) -> Array:
    subtracting = functools.partial(score_by_subtraction, config=config)
    size, covariances = block_rows(classes.means, classes.covariances, config), classes.covariances
    if not may_branch(classes) or is_small(classes, X):
        return map_blocks(subtracting, classes, X, size)
    if classes.share_a_covariance and len(classes.means) > _FEW_CLASSES:
        whitened = shared.whiten_means(cast_floats(classes, working_dtype(classes, X)), config)
        too_far = too_far_to_expand(whitened.sizes, X.shape[1])
        checked, quick = (
            functools.partial(f, config=config) for f in (score_far_classes, shared.expand)
        )
        return map_blocks_either(too_far, checked, quick, whitened, X, size)
    at_once = config.steps == "at once" and not are_few(X)
    if isinstance(covariances, Diagonal) and not (at_once and len(classes.means) <= _FUSED_CLASSES):
        offsets = (classes.means - classes.means.mean(0)[None]) * covariances.scales
        too_far = too_far_to_expand(jnp.square(offsets).sum(1), X.shape[1])
        expanding = functools.partial(_score_by_expansion, config=config)
        return map_blocks_either(too_far, subtracting, expanding, classes, X, size)
    if isinstance(covariances, Full) and len(covariances) > 1 and at_once:
        in_turn, together = (
            functools.partial(f, config=config)
            for f in (score_class_by_class, _score_in_one_product)
        )
        too_far = too_far_for_one_centre(classes)
        return map_blocks_either(too_far, in_turn, together, classes, X, size)
    return map_blocks(subtracting, classes, X, size)


def score_by_subtraction(classes: Classes, x: Array, config: XlaConfig) -> Array:
    """Score one block. Subtracting each mean first keeps every digit, wherever the means lie."""
    classes, x = promote(classes, x)
    decides = classes.share_a_covariance and is_decision(classes.output)
    distances = _excess_distances if decides else squared_distances
    squared = distances(x, classes.means, classes.covariances, config)
    return from_scores(classes.offsets[None] - squared / 2, classes.output, config)


def _excess_distances(
    x: Block, means: Float[Array, "k d"], common: Covariances, config: XlaConfig
) -> Float[Array, "n k"]:
    """Each squared distance under a shared covariance, less that to the row's nearest mean.

    That is linear in the row less the nearest mean. So neither a row that is far from every class
    cancels digits, as it would in whole distances, nor a class that is far from the others.
    """
    origin = common.origin_among(means)[None]
    whitened = common.first().whiten(means - origin)
    if isinstance(common, Full) and options.current().refine:
        # A refined whitener may be so steep that slopes, which hold its square, would cancel.
        x, means, slopes, origin = common.first().whiten(x - origin), whitened, whitened, 0 * origin
    else:
        slopes = common.first().solve(means - origin)
    closeness = config.scoring_product(x - origin, slopes.T) - jnp.square(whitened).sum(1)[None] / 2
    nearest, ones = argmax_and_max(closeness, config)[0], jnp.ones_like(whitened[:1])
    to_means = functools.partial(
        squared_distances,
        means=whitened,
        covariances=Diagonal(values=ones, scales=ones),
        config=config,
    )
    fewer_rows = isinstance(x.shape[0], int) and len(x) < len(means)
    between = to_means(whitened[nearest]) if fewer_rows else to_means(whitened)[nearest]
    along = config.scoring_product(x - means[nearest], slopes.T)
    return between - 2 * (along - jnp.take_along_axis(along, nearest[:, None], 1))


def _plain_scores(classes: Classes, x: Array, config: XlaConfig) -> Float[Array, "n k"]:
    """The scores by their formula. Under a shared covariance, that is a product and a square."""
    means, covariances = classes.means, classes.covariances
    if not classes.share_a_covariance:
        return classes.offsets[None] - squared_distances(x, means, covariances, config) / 2
    origin = covariances.central_mean(means)[None]
    slopes = covariances.first().solve(means - origin)
    offsets = classes.offsets - (slopes * (means - origin)).sum(1) / 2
    scores = rows_times(x - origin, slopes.T, config) + offsets[None]
    if is_decision(classes.output):
        return scores
    return scores - squared_distances(x, origin, covariances, config) / 2


def score_far_classes(whitened: shared.Whitened, x: Array, config: XlaConfig) -> Array:
    """Score one block under a shared covariance, when expanding the squares may cancel digits."""
    subtracting = functools.partial(squared_distances, config=config)
    return shared.expand_and_check(whitened, x, config, subtracting)


def score_class_by_class(classes: Classes, x: Array, config: XlaConfig) -> Array:
    """:func:`score_by_subtraction` as a rare fallback, which must not claim much memory."""
    return score_by_subtraction(classes, x, config._replace(steps="in turn", block_entries=1))


def _score_in_one_product(classes: Classes, x: Array, config: XlaConfig) -> Array:
    """Score one block, centred once and whitened for all classes by one product."""
    classes, x = promote(classes, x)
    assert isinstance(classes.covariances, Full)
    k, centre = len(classes.means), classes.means.mean(0)
    u, means = x - centre[None], whitened_means(classes, centre)
    squared = jnp.zeros_like(x[:, :1])
    for s in strips(u.shape[1]):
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
    scales, centre = classes.covariances.scales, classes.means.mean(0)[None]
    u, offsets = x - centre, (classes.means - centre) * scales
    squares = config.scoring_product(u * u, jnp.square(scales).T)
    cross = config.scoring_product(u, -2 * (offsets * scales).T)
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
    if isinstance(covariances, LowRank):
        width = max(d, k * covariances.basis.shape[1])
        return config.block_rows(width, at_once=max(width, d * len(covariances.basis)))
    if isinstance(covariances, Full) and len(covariances) == k:
        return config.block_rows(in_turn=max(d, k), at_once=k * d)
    return config.block_rows(in_turn=max(d, k), at_once=2 * (d + k))


def squared_distances(
    x: Block, means: Float[Array, "k d"], covariances: Covariances, config: XlaConfig
) -> Float[Array, "n k"]:
    """(x − mₖ)ᵀΣₖ⁻¹(x − mₖ) for each row of one block, and each class."""
    k = len(means)
    if isinstance(covariances, LowRank) and len(covariances.basis) == 1:
        return low_rank.squared_distances(x, means, covariances)
    if k == 1:
        return _to_one_mean(x, covariances.first(), means[0], config)[:, None]
    if len(covariances) < k:
        x, means, covariances = config.barrier(_share_whitening(x, means, covariances, config))
    at_once = k if config.steps == "at once" else config.block_entries // _entries(x, config)
    to_each = functools.partial(_to_one_mean, x, config=config)
    return covariances.map_classes(to_each, means, at_once).T


def _share_whitening(
    x: Block, means: Float[Array, "k d"], common: Covariances, config: XlaConfig
) -> tuple[Array, Array, Diagonal]:
    """The same distances under a diagonal covariance a class, with the rows whitened only once."""
    if isinstance(common, Diagonal):
        return x, means, jax.tree.map(lambda a: jnp.broadcast_to(a, means.shape), common)
    centre = common.origin_among(means)[None]
    whitened = common.first().whiten(means - centre)
    # A steep whitener cancels digits of a long step, so each row steps from a mean that is near it.
    scaled = safe_divide((means - centre).T, common.variances[0])
    closeness = matmul(x - centre, scaled) - ((means - centre).T * scaled).sum(0, keepdims=True) / 2
    near = argmax_and_max(closeness, config)[0]
    x, ones = common.first().whiten(x - means[near]) + whitened[near], jnp.ones_like(whitened)
    return x, whitened, Diagonal(values=ones, scales=ones)


def _to_one_mean(
    x: Block, covariance: Covariances, mean: Float[Array, " d"], config: XlaConfig
) -> Float[Array, " n"]:
    u = x - mean[None]
    if not isinstance(covariance, Full):
        return jnp.square(covariance.whiten(u)).sum(1)

    def plain(_: Array, u: Array, whitener: Array) -> Array:
        return jnp.square(rows_times(u, whitener.T, config)).sum(1)

    triangular = functools.partial(_squared_norms, config=config)
    return with_jvp(triangular, plain)(u, covariance.whiteners)


def _squared_norms(u: Block, whitener: Array, config: XlaConfig) -> Float[Array, " n"]:
    """‖Wu‖² for each row, skipping what it can of the zeros above W's diagonal."""

    def in_strips(u: Array, whitener: Array) -> Array:
        whitened = (
            config.scoring_product(config.barrier(u[:, : s.stop]), whitener[s, : s.stop].T)
            for s in strips(u.shape[1])
        )
        return tiny.total(jnp.square(z).sum(1) for z in whitened)

    if len(whitener) <= tiny.MAX_FEATURES:
        return tiny.unrolled_if_many_problems(in_strips, tiny.squared_norms)(u, whitener)
    if isinstance(u.shape[0], int) and len(u) == 1:
        # Under vmap, a product of one row would be a slow batch of matrix-vector calls.
        return jnp.square(config.barrier((whitener * u).sum(1))).sum(keepdims=True)
    return in_strips(u, whitener)


def _entries(x: Array, config: XlaConfig) -> int:
    """The size of ``x``, taken as a whole block's when it is exported for any number of rows."""
    return config.block_entries if jax.export.is_symbolic_dim(x.shape[0]) else max(1, x.size)
