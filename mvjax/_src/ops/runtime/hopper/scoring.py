"""The limits and the configs of the Hopper kernel that scores. This imports no Pallas."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from mvjax._src.ops.runtime.problems import ranks_classes

MAX_FEATURES = 128  # beyond this, a tile's halves and products overflow the registers
MAX_ROWS = 2**31 - 2**20  # row numbers have 32 bits, and run a little past the last row

PRODUCTS = (1, 0), (0, 1), (0, 0)
"""The halves of a row and of a weight to multiply. The matrix unit truncates, so small go first."""


class Config(NamedTuple):
    """Upper limits, each lowered where a shape needs less or shared memory holds less.

    Attributes:
        warpgroups: Warpgroups in a thread block, up to 4. Each works on its own tiles of rows.
        stages: Tiles that each warpgroup has in shared memory, or on their way there.
        group: Classes in one launch: 4, 8 or 16 if quadratic, and a multiple of 8 if linear.
        blocks: Thread blocks. An H100 has 132 multiprocessors.
        interpret: Pallas's ``InterpretGPUParams``, to simulate the kernel on a CPU.
    """

    warpgroups: int
    stages: int
    group: int
    blocks: int
    interpret: object = None


def supports(operands: PyTree, X: Array) -> bool:
    """Whether the kernel serves these types, this many rows and features, and this output."""
    n, d = X.shape
    floats = [a for a in jax.tree.leaves(operands) if jnp.issubdtype(a.dtype, jnp.floating)]
    return (
        all(a.dtype == jnp.float32 for a in (X, *floats))
        and not jax.export.is_symbolic_dim(n)
        and 1 <= n <= MAX_ROWS
        and 1 <= d <= MAX_FEATURES
        and not ranks_classes(operands)
    )


NEEDS = f"a Hopper GPU, JAX 0.11.2, float32, at most {MAX_FEATURES} features and no top_k"
TWO_BLOCKS_EACH, ONE_BLOCK_EACH = Config(2, 3, 64, 264), Config(4, 3, 64, 132)
