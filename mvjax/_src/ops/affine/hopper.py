"""The affine pass as a Hopper kernel, for outputs of class scores."""

from jaxtyping import Array, PyTree

from mvjax._src.ops.affine.reference import Affine
from mvjax._src.ops.runtime import hopper
from mvjax._src.ops.runtime.hopper import scoring
from mvjax._src.ops.runtime.kernel import Kernel


def run(affine: Affine, X: Array, config: scoring.Config) -> PyTree:
    """Score ``X`` in one read for each group of classes."""
    from mvjax._src.ops.runtime.hopper import scoring_weights  # it imports Pallas

    assert affine.output != "values"
    assert affine.output != "squared_norms"
    return scoring_weights.linear(
        X, affine.centre, affine.matrix, affine.offsets, affine.output, config
    )


def supports(affine: Affine, X: Array) -> bool:
    """Whether the kernel serves this map and these rows."""
    are_scores = affine.output not in ("values", "squared_norms")
    return are_scores and not affine.skip_missing and scoring.supports(affine, X)


KERNEL = Kernel(
    name="mosaic",
    needs=f"class scores of rows with no gaps, {scoring.NEEDS}",
    supports=supports,
    runs_on=hopper.runs_on,
    configs=(scoring.ONE_BLOCK_EACH, scoring.TWO_BLOCKS_EACH),
    run=run,
)
