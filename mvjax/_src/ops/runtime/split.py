"""The split kernel of a scoring pass: its XLA code, with every product made from float16 halves.

It keeps float32's accuracy on any GPU with matrix units. Unlike in a fused kernel, the products
go through memory, which matters less the wider the rows are.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array

from mvjax._src.core.dtypes import working_dtype
from mvjax._src.ops.runtime.config import GPU, XlaConfig
from mvjax._src.ops.runtime.kernel import Kernel

Operands = TypeVar("Operands")


class Config(NamedTuple):
    """How many entries a block's largest product has."""

    block_entries: int = 2**27


def split_kernel(
    xla: Callable[[Operands, Array, XlaConfig], Array],
) -> Kernel[Operands, Array, Array]:
    """The split implementation of the pass whose XLA implementation is ``xla``."""

    def run(operands: Operands, X: Array, config: Config) -> Array:
        return xla(operands, X, GPU._replace(block_entries=config.block_entries, products="split"))

    return Kernel(
        name="split",
        needs="a GPU and float32",
        supports=lambda operands, X: working_dtype(operands, X) == jnp.float32,
        runs_on=lambda chip: chip != "cpu",
        configs=(Config(),),
        run=run,
    )
