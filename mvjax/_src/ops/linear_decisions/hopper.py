"""The pass of linear decisions as a Hopper kernel."""

from jax import lax
from jaxtyping import Array, PyTree

from mvjax._src.core import options
from mvjax._src.ops.affine import hopper as affine
from mvjax._src.ops.distances.xla import too_far_to_expand
from mvjax._src.ops.linear_decisions import xla
from mvjax._src.ops.linear_decisions.reference import LinearClasses
from mvjax._src.ops.runtime import hopper
from mvjax._src.ops.runtime.config import GPU
from mvjax._src.ops.runtime.hopper import scoring
from mvjax._src.ops.runtime.kernel import Kernel


def run(linear: LinearClasses, X: Array, config: scoring.Config) -> PyTree:
    """The affine kernel, unless a mean is so far away that its terms may cancel."""
    return lax.cond(
        too_far_to_expand(linear.squared_norms(), X.shape[1]),
        lambda: xla.run(linear, X, GPU),
        lambda: affine.run(linear.as_affine(), X, config),
    )


def supports(linear: LinearClasses, X: Array) -> bool:
    """Whether the kernel serves these classes and rows. It needs a branch."""
    return options.current().refine and scoring.supports(linear, X)


KERNEL = Kernel(
    name="mosaic",
    needs=f"refine=True, {scoring.NEEDS}",
    supports=supports,
    runs_on=hopper.runs_on,
    configs=(scoring.TWO_BLOCKS_EACH, scoring.ONE_BLOCK_EACH),
    run=run,
)
