"""The pass of linear decisions in plain JAX, for every device."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.core.branching import worst_case
from mvjax._src.core.dtypes import epsilon, promote
from mvjax._src.ops.affine.reference import Affine
from mvjax._src.ops.affine.xla import block_rows, map_block
from mvjax._src.ops.distances import shared, xla
from mvjax._src.ops.distances.reference import Classes
from mvjax._src.ops.linear_decisions.reference import LinearClasses
from mvjax._src.ops.runtime.blocks import map_blocks_either
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.outputs import from_scores


class _Prepared(NamedTuple):
    classes: Classes
    planes: Affine
    least_squared_norm: Float[Array, ""]


def run(linear: LinearClasses, X: Array, config: XlaConfig) -> Array:
    """Use the slopes. If some mean is so far away that their terms may cancel, check the result."""
    classes, (k, d) = linear.classes, linear.slopes.shape
    if (xla.is_small(classes, X) and k * d * d <= 2**20) or not xla.may_branch(classes):
        return xla.run(classes, X, config)

    def score(classes: Classes, X: Array, centre: Array, slopes: Array) -> Array:
        linear = LinearClasses(classes=classes, centre=centre, slopes=slopes)
        squared_norms = linear.squared_norms()
        return map_blocks_either(
            xla.too_far_to_expand(squared_norms, d),
            functools.partial(_by_slopes_and_check, config=config),
            functools.partial(_by_slopes, config=config),
            _Prepared(classes, linear.as_affine(), squared_norms.min()),
            X,
            block_rows(linear.as_affine(), config),
            config.unrolled_blocks,
        )

    return xla.with_derivative(score, classes, X, config, linear.centre, linear.slopes)


def linearise(result: Array, linear: LinearClasses, X: Array, config: XlaConfig) -> Array:
    """The slopes and the centre follow from the classes, so the derivative is that of distances."""
    return xla.linearise(result, linear.classes, X, config)


def _by_slopes(prepared: _Prepared, x: Array, config: XlaConfig) -> Array:
    return map_block(prepared.planes, x, config)


def _by_slopes_and_check(prepared: _Prepared, x: Array, config: XlaConfig) -> Array:
    """Keep the slopes' result, unless some row lies near a far class that has a close rival.

    Near a mean μ, scores are about ‖μ‖²/2, and so is their rounding error in units of eps. That
    matters only beside a small lead. For a row far from every mean, distances would do no better.
    """
    classes, k = prepared.classes, len(prepared.classes.means)
    if k <= 4 or xla.is_small(classes, x):
        return xla.score_by_subtraction(classes, x, config)
    scores = config.barrier(map_block(prepared.planes.replace(output="values"), x, config))
    top = scores.max(1)
    large = (
        top
        > jnp.maximum(
            prepared.least_squared_norm.astype(top.dtype), xla.expansion_limit(top, x.shape[1])
        )
        / 4
    )
    safe_lead = top * (256 * epsilon(top) if classes.output == "labels" else 1 / 16)
    contenders = (scores > (top - safe_lead)[:, None]).sum(1, dtype=jnp.int32)
    return lax.cond(
        worst_case((large & (contenders > 1)).any()),
        lambda: xla.score_far_classes(
            shared.whiten_means(promote(classes, x)[0], config), x, config
        ),
        lambda: from_scores(scores, classes.output, config),
    )
