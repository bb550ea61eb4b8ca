"""Which scoring jobs the Hopper kernel serves, and in which configs. This imports no Pallas."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from mvjax._src.core import options
from mvjax._src.linalg.structures import Full
from mvjax._src.ops.runtime import hopper
from mvjax._src.ops.runtime.dispatch import Kernel
from mvjax._src.ops.runtime.problems import ranks_classes

if TYPE_CHECKING:  # The passes import this module.
    from mvjax._src.ops.affine.reference import Affine
    from mvjax._src.ops.distances.reference import Classes
    from mvjax._src.ops.linear_decisions.reference import LinearClasses

MAX_FEATURES = 128  # beyond this, a tile's halves and products overflow the registers
MAX_ROWS = 2**31 - 2**20  # row numbers have 32 bits, and run a little past the last row

MAX_DEVIATIONS = 500
"""How far a mean may lie from the one centre. Whitened rows err by about 1e-7 of that distance."""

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


def _serves_rows(operands: PyTree, X: Array) -> bool:
    n, d = X.shape
    floats = [a for a in jax.tree.leaves(operands) if jnp.issubdtype(a.dtype, jnp.floating)]
    return (
        all(a.dtype == jnp.float32 for a in (X, *floats))
        and not jax.export.is_symbolic_dim(n)
        and 1 <= n <= MAX_ROWS
        and 1 <= d <= MAX_FEATURES
        and not ranks_classes(operands)
    )


def _serves_classes(classes: "Classes", X: Array) -> bool:
    each_full = isinstance(classes.covariances, Full) and not classes.share_a_covariance
    branches = len(classes.means) > 1  # to an exact route, for far classes
    return each_full and (options.current().refine or not branches) and _serves_rows(classes, X)


def _serves_planes(planes: "Affine", X: Array) -> bool:
    scores = planes.output not in ("values", "squared_norms")
    return scores and not planes.skip_missing and _serves_rows(planes, X)


def _run(pass_name: str, operands: PyTree, X: Array, config: Config) -> PyTree:
    from mvjax._src.ops.runtime.hopper import scoring_models

    return getattr(scoring_models, pass_name)(operands, X, config)


_NEEDS = f"a Hopper GPU, JAX 0.11.2, float32, at most {MAX_FEATURES} features and no top_k"
_TWO_BLOCKS_EACH, _ONE_BLOCK_EACH = Config(2, 3, 64, 264), Config(4, 3, 64, 132)

DISTANCES: "Kernel[Classes, Array, Array]" = Kernel(
    name="mosaic",
    needs=f"a full covariance a class, refine=True, {_NEEDS}",
    supports=_serves_classes,
    runs_on=hopper.runs_on,
    configs=(Config(3, 3, 16, 132), Config(2, 3, 16, 264), Config(4, 3, 8, 132)),
    run=functools.partial(_run, "distances"),
)

LINEAR_DECISIONS: "Kernel[LinearClasses, Array, Array]" = Kernel(
    name="mosaic",
    needs=f"refine=True, {_NEEDS}",
    supports=lambda linear, X: options.current().refine and _serves_rows(linear, X),
    runs_on=hopper.runs_on,
    configs=(_TWO_BLOCKS_EACH, _ONE_BLOCK_EACH),
    run=functools.partial(_run, "linear_decisions"),
)

AFFINE: "Kernel[Affine, Array, Array]" = Kernel(
    name="mosaic",
    needs=f"class scores of rows with no gaps, {_NEEDS}",
    supports=_serves_planes,
    runs_on=hopper.runs_on,
    configs=(_ONE_BLOCK_EACH, _TWO_BLOCKS_EACH),
    run=functools.partial(_run, "affine"),
)
