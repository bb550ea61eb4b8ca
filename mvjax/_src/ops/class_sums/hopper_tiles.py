"""The sizes and the split that set the fitting kernel's rounding. They need no Pallas."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TILE = 64
"""The rows that the matrix unit sums, and the columns that one warpgroup takes."""

GROUP = 32
"""The most tiles added one after another in registers, and the most such groups in one run."""

SIDE = 16
"""The most classes, or targets plus one, whose sums can be taken beside one Gram matrix."""

SQUARE_AND_CROSS = ((1, 0, 2), (0, 1, 1), (1, 0, 1), (0, 0, 0))
"""The products of pieces, small ones first, as (sum, left piece, right piece).

The Gram matrix is the symmetric part of sum 0 plus twice sum 1.
"""


def split(x: Array, *, rounded: bool = True) -> tuple[Array, ...]:
    """Three bfloat16 arrays, largest first, that add up to float32 ``x``; NaN if it is not finite.

    Truncated pieces all have the sign of ``x``. Rounded ones are smaller, and of either sign.
    """

    def leading(x: Array) -> Array:  # with integers, since XLA may delete a cast and its inverse
        bits = lax.bitcast_convert_type(x, jnp.int32) + np.int32(0x8000 if rounded else 0)
        return lax.bitcast_convert_type(bits & np.int32(-0x10000), jnp.float32)

    high = leading(x)
    middle = leading(x - high)
    return tuple(piece.astype(jnp.bfloat16) for piece in (high, middle, x - high - middle))
