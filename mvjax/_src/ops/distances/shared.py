"""Distances to many classes that share a covariance, as products.

With z a whitened row and μ a whitened mean, ‖z − μ‖² = ‖z‖² − 2 z·μ + ‖μ‖². That loses digits only
where the distance is small beside the two norms, which for most rows is at one class or none. So
all distances are expanded, and then the nearest few are taken again by subtraction.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.core.branching import worst_case
from mvjax._src.core.dtypes import promote
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.linalg.structures import Covariances, Diagonal, Full
from mvjax._src.ops.distances.reference import Classes
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.outputs import argmax_and_max, from_best, from_scores
from mvjax._src.ops.runtime.panels import strips

CANCELLATION = 32
"""A distance has cancelled when the terms of its expansion are this many times its size."""

_MOST_REDONE = 8
"""With more cancelled distances than this in one row, its block subtracts every whitened mean."""

_FAR = 500.0
"""Whitening about the centre spoils a distance that is this many times shorter than the row."""

_STEEP = 100.0
"""Terms that cancel in whitening a step spoil a distance as a step this many times shorter does."""


class Whitened(NamedTuple):
    """Classes, with their means whitened about a centre that no few far classes can move.

    Attributes:
        sizes: Each whitened mean's squared norm; or more, if whitening it cancelled many digits.
    """

    classes: Classes
    centre: Float[Array, " d"]
    means: Float[Array, "k e"]
    sizes: Float[Array, " k"]


def robust_centre(means: Float[Array, "k d"]) -> Float[Array, " d"]:
    """Each feature's median over a few of the means."""
    sample = means[:: -(-len(means) // 9)]
    return jnp.sort(sample, axis=0)[len(sample) // 2]


def whiten_means(classes: Classes, config: XlaConfig) -> Whitened:
    """Prepare ``classes`` for :func:`expand` and :func:`expand_and_check`."""
    centre = robust_centre(classes.means)
    steps, covariance = classes.means - centre[None], classes.covariances.first()
    means = _whiten(steps, classes.covariances, config._replace(products="float32"))
    sizes = jnp.square(means).sum(1)
    if isinstance(covariance, Full):
        terms = matmul(jnp.square(steps), jnp.square(covariance.whiteners).sum(0))
        sizes = jnp.maximum(sizes, terms / _STEEP**2)
    return Whitened(classes, centre, means, sizes)


def expand(whitened: Whitened, x: Array, config: XlaConfig) -> Array:
    """Score one block, taking only each row's least distance again."""
    whitened, x = promote(whitened, x)
    classes, z = whitened.classes, _whiten_rows(whitened, x, config)
    if classes.output not in ("labels", "nearest"):
        return _finish(classes, _expand(whitened, z, config), config)
    # Only the best class is wanted, so the other distances are never formed.
    closeness = _closeness(whitened, z, classes.offsets, config)
    best, top = argmax_and_max(closeness, config)
    score = classes.offsets[best] - jnp.square(z - whitened.means[best]).sum(1) / 2
    return from_best(best, jnp.where(jnp.isnan(top), top, score), classes.output)


def expand_and_check(
    whitened: Whitened,
    x: Array,
    config: XlaConfig,
    by_subtraction: Callable[[Array, Array, Covariances], Array],
) -> Array:
    """Score one block, taking again every distance that has cancelled."""
    whitened, x = promote(whitened, x)
    classes, z = whitened.classes, _whiten_rows(whitened, x, config)
    squared = _expand(whitened, z, config)
    cancelled = CANCELLATION * squared < jnp.square(z).sum(1)[:, None] + whitened.sizes[None]
    norms = jnp.where(cancelled, whitened.sizes[None], 0).max(1)
    count = cancelled.sum(1, dtype=jnp.int32)
    # One cancelled distance is the least, which has been taken again already.
    most = worst_case(jnp.where((count > 1) | (norms > _FAR**2), count, 0).max(initial=0))

    def subtract_whitened() -> tuple[Array, Array, Array]:
        ones = jnp.ones_like(whitened.means[:1])
        squared = by_subtraction(z, whitened.means, Diagonal(values=ones, scales=ones))
        cancelled = _FAR**2 * squared < norms[:, None]
        return worst_case(cancelled.sum(1, dtype=jnp.int32).max(initial=0)), squared, cancelled

    def redo_nearest(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        squared, cancelled = state
        nearest, _top = argmax_and_max(jnp.where(cancelled, -squared, -jnp.inf), config)
        z = _whiten(x - classes.means[nearest], classes.covariances, config)
        here = jax.nn.one_hot(nearest, len(classes.means), dtype=bool)
        return jnp.where(here, jnp.square(z).sum(1)[:, None], squared), cancelled & ~here

    steps, *start = lax.cond(
        most <= _MOST_REDONE, lambda: (most, squared, cancelled), subtract_whitened
    )
    return _finish(classes, lax.fori_loop(0, steps, redo_nearest, tuple(start))[0], config)


def _whiten_rows(whitened: Whitened, x: Array, config: XlaConfig) -> Float[Array, "n e"]:
    return config.barrier(_whiten(x - whitened.centre[None], whitened.classes.covariances, config))


def _closeness(
    whitened: Whitened, z: Array, offsets: Array | float, config: XlaConfig
) -> Float[Array, "n k"]:
    """z·μ − ‖μ‖²/2 + offset: each score, less a term that all classes share."""
    products = config.barrier(config.scoring_product(z, whitened.means.T))
    return products + (offsets - jnp.square(whitened.means).sum(1) / 2)[None]


def _expand(whitened: Whitened, z: Array, config: XlaConfig) -> Float[Array, "n k"]:
    """The squared distances of whitened rows, with the least taken again."""
    # A class that is absent, and so infinitely far, must not be the one that is taken again.
    absent = jnp.where(whitened.classes.offsets == -jnp.inf, -jnp.inf, jnp.zeros((), z.dtype))
    closeness = _closeness(whitened, z, 0.0, config)
    nearest, _ = argmax_and_max(closeness + absent[None], config)
    exact = jnp.square(z - whitened.means[nearest]).sum(1)
    here = jax.nn.one_hot(nearest, len(whitened.means), dtype=bool)
    # Not a maximum with 0, which a CPU's fused code would let turn NaN into 0.
    return jnp.where(here, exact[:, None], jnp.abs(jnp.square(z).sum(1)[:, None] - 2 * closeness))


def _finish(classes: Classes, squared: Array, config: XlaConfig) -> Array:
    return from_scores(classes.offsets[None] - squared / 2, classes.output, config)


def _whiten(u: Array, shared: Covariances, config: XlaConfig) -> Array:
    covariance = shared.first()
    if not isinstance(covariance, Full):
        return covariance.whiten(u)
    if not config.barriers:  # on a GPU, joining the strips costs about what they save
        return config.scoring_product(u, covariance.whiteners.T)
    parts = (
        config.scoring_product(config.barrier(u[:, : s.stop]), covariance.whiteners[s, : s.stop].T)
        for s in strips(u.shape[1])
    )
    return jnp.concatenate(list(parts), 1)
