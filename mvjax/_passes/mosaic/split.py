"""Float32 products from a matrix unit that multiplies bfloat16."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import BFloat16, Float32

PIECES = 3

# The pairs of pieces whose products bring that of the leading pair, (0, 0), to float32 accuracy.
# The other three come to less than 2**-21 of it, and typically 2**-24.
CORRECTIONS = ((0, 1), (0, 2), (1, 0), (1, 1), (2, 0))


def split(x: Float32[Array, "*shape"]) -> tuple[BFloat16[Array, "*shape"], ...]:
    """Three bfloat16 arrays, largest first, that hold 8 each of the 24 significant bits of `x`.

    Their sum is exactly `x` unless a piece underflows (|x| < 2**-103), and NaN where `x` is not
    finite.
    """
    high = _leading_bits(x)
    rest = x - high
    middle = _leading_bits(rest)
    return tuple(piece.astype(jnp.bfloat16) for piece in (high, middle, rest - middle))


def _leading_bits(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    # A mask, because XLA may delete a cast to bfloat16 and back, which would leave no remainder.
    bits = lax.bitcast_convert_type(x, jnp.uint32) & np.uint32(0xFFFF0000)
    return lax.bitcast_convert_type(bits, jnp.float32)
