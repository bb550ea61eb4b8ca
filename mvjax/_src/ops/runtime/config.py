"""Everything about the XLA implementations that differs from one kind of device to another."""

import os
import re
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mvjax._src.core.options import Products, target_chip
from mvjax._src.linalg import halves
from mvjax._src.linalg.arithmetic import matmul

Tree = TypeVar("Tree")

_PRECISIONS: dict[Products, lax.PrecisionLike] = {
    "tf32": lax.Precision.HIGH,
    "bf16x6": lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
}

# These multiply 16-bit numbers over six times as fast as float32. An L4, an L40 or an RTX does not.
_STRONG_MATRIX_UNITS = re.compile(r"\b(A30|[AH][18]00|G?H200|B100|G?B[23]00)\b")
_LEAST_INTENSITY = 32  # multiply-adds for each entry moved; a product with fewer waits for memory


class XlaConfig(NamedTuple):
    """Block sizes and strategies. Only ``products`` changes a result by more than rounding.

    Attributes:
        block_entries: How many entries a block's largest temporary should have.
        panel_rows: How many rows make one product of a Gram matrix. Longer ones drift.
        gap_run_rows: How many rows with missing values share one size of factorisation.
        steps: Whether a block works through its classes, or its features, a few at a time so as
            to stay in cache, or takes them all at once so as to launch few kernels.
        few_bins: How values are summed into a few bins. Scatter-adds collide on a GPU.
        ranking: How rows are grouped by label. XLA makes counting one native loop on a CPU.
        argmax: How the best class is found. A CPU vectorises a maximum, but not an argmax.
        top_k: How the best few are found. A GPU's ``lax.top_k`` mostly sorts whole rows.
        unrolled_blocks: Up to this many blocks are sliced in line. A GPU fuses such a slice into
            a product, but copies one that a loop takes.
        barriers: Whether to keep XLA from fusing into products, which halves a CPU's speed.
        products: How float32 is multiplied when scoring: as the option says, or from halves.
    """

    block_entries: int
    panel_rows: int
    gap_run_rows: int
    steps: Literal["in turn", "at once"]
    few_bins: Literal["scatter", "product"]
    ranking: Literal["counting", "sorting"]
    argmax: Literal["matching", "native"]
    top_k: Literal["native", "without sorting"]
    unrolled_blocks: int
    barriers: bool
    products: Products | Literal["split"] = "float32"

    def block_rows(self, in_turn: int, at_once: int | None = None) -> int:
        """Rows a block, given the entries a row in the largest temporary of each of ``steps``."""
        width = in_turn if self.steps == "in turn" or at_once is None else at_once
        rows = self.block_entries // width
        # A product needs about 2,048 rows to run at speed, so wide rows get more memory.
        rows = max(rows, min(2048, 8 * rows), 8)
        return 1 << rows.bit_length() - 1

    def strip_columns(self, height: int) -> int:
        """Columns a strip, given the entries a column in its largest temporary."""
        return max(self.block_entries // height, 64)

    def barrier(self, arrays: Tree) -> Tree:
        """``arrays``, stored before they are read if this config has barriers."""
        return lax.optimization_barrier(arrays) if self.barriers else arrays

    def scoring_product(self, a: Array, b: Array) -> Array:
        """``a @ b`` for rows being scored: the one place where users may trade away accuracy."""
        products = self.products
        if products == "auto":
            products = "bf16x6" if _pays_on_matrix_units(a, b) else "float32"
        if products == "float32" or a.dtype != jnp.float32:
            return matmul(a, b)
        if products == "split":
            return halves.product(a, b)
        return jnp.matmul(a, b, precision=_PRECISIONS[products])


def _pays_on_matrix_units(a: Array, b: Array) -> bool:
    """Whether six bfloat16 products of many rows would be quicker than one in float32."""
    d, e = a.shape[-1], b.shape[-1]
    if not isinstance(d * e, int) or d * e < _LEAST_INTENSITY * (d + e):
        return False
    return _STRONG_MATRIX_UNITS.search(target_chip()) is not None


def for_cores(cores: int) -> XlaConfig:
    """The config for a CPU. XLA splits each step of a block among the cores, so blocks grow."""
    return XlaConfig(
        block_entries=2**18 * max(cores, 2),  # each core's share stays in its own cache
        panel_rows=512,
        gap_run_rows=256 * max(cores, 2),
        steps="in turn",
        few_bins="scatter" if cores < 8 else "product",  # a scatter-add runs on one core
        ranking="counting",
        argmax="matching",
        top_k="native",
        unrolled_blocks=1,
        barriers=True,
    )


CPU = for_cores(getattr(os, "process_cpu_count", os.cpu_count)() or 1)

GPU = XlaConfig(
    block_entries=2**28,  # keeps launches few, for a temporary of 1 GB in float32
    panel_rows=4096,
    gap_run_rows=16384,
    steps="at once",
    few_bins="product",
    ranking="sorting",
    argmax="native",
    top_k="without sorting",
    unrolled_blocks=8,
    barriers=False,
    products="auto",
)

GPU_CANDIDATES = (
    GPU,
    GPU._replace(block_entries=2**26),
    GPU._replace(block_entries=2**23),  # a block's temporaries stay in a 50 MB cache
    GPU._replace(panel_rows=1024),
    GPU._replace(products="float32"),
)
"""The configs that ``python -m mvjax.tune`` times, the default first."""

SMALL = GPU._replace(
    block_entries=2**23,
    panel_rows=512,
    gap_run_rows=512,
    top_k="native",
    unrolled_blocks=1,
    barriers=True,
    products="float32",
)
"""The config for rows that :func:`are_few`, on every device: no loop, and few operations."""


def are_few(X: Array | jax.ShapeDtypeStruct) -> bool:
    """Whether ``X`` is so small that compiling costs more than tuning or shortcuts would gain."""
    n = X.shape[0]
    return not jax.export.is_symbolic_dim(n) and (n <= 256 or (n <= 4096 and X.size <= 2**18))
