"""Float32 products from matrix units that multiply float16.

A float32 that is scaled into float16's range splits into a high and a low half. Three products,
high·high, high·low and low·high, then keep about 22 bits. All scales are powers of two, so they
round nothing.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float


def power_of_two_below(limit: int, size: Array) -> tuple[Array, Array]:
    """A power of two that brings each float32 ``size`` just under 2**limit, and its inverse."""
    exponent = lax.bitcast_convert_type(size, jnp.int32) & np.int32(0x7F800000)
    exponent = jnp.maximum(exponent, np.int32(32 << 23))  # a size of zero gets a finite scale
    inverse = exponent - np.int32((limit - 1) << 23)
    scale = np.int32(254 << 23) - inverse
    return lax.bitcast_convert_type(scale, jnp.float32), lax.bitcast_convert_type(
        inverse, jnp.float32
    )


def split_in_halves(x: Array) -> tuple[Array, Array]:
    """Two float16 arrays that sum to ``x``. Integers do the rounding, so XLA cannot undo it."""
    bits = (lax.bitcast_convert_type(x, jnp.int32) + np.int32(0x1000)) & np.int32(-0x2000)
    high = lax.bitcast_convert_type(bits, jnp.float32)
    return high.astype(jnp.float16), (x - high).astype(jnp.float16)


class Equilibrated(NamedTuple):
    """Matrices in float16's range: W x is class_scales · (weights @ (feature_scales · x))."""

    weights: Float[Array, "k r d"]
    feature_scales: Float[Array, " d"]
    class_scales: Float[Array, " k"]


def equilibrate(matrices: Float[Array, "k r d"]) -> Equilibrated:
    """Scale each feature, and then each class, by the power of two that suits float16."""
    shrink, feature_scales = power_of_two_below(1, jnp.abs(matrices).max((0, 1)))
    weights = matrices * shrink[None, None]
    grow, class_scales = power_of_two_below(14, jnp.abs(weights).max((1, 2)))
    return Equilibrated(weights * grow[:, None, None], feature_scales, class_scales)


def product(a: Float[Array, "n d"], b: Float[Array, "d r"]) -> Float[Array, "n r"]:
    """``a @ b`` in float32, from one float16 product of the halves side by side."""
    weights, feature_scales, column_scales = equilibrate(b.T[:, None])
    a = a * feature_scales[None]
    grow, shrink = power_of_two_below(14, jnp.abs(a).max(1, keepdims=True))
    (a_high, a_low), (b_high, b_low) = split_in_halves(a * grow), split_in_halves(weights[:, 0])
    # Small terms first: a matrix unit truncates each sum to the precision of the total.
    left = jnp.concatenate([a_low, a_high, a_high], 1)
    right = jnp.concatenate([b_high, b_low, b_high], 1)
    result = jnp.matmul(left, right.T, preferred_element_type=jnp.float32)
    return result * shrink * column_scales[None]
