"""The distances pass as a Hopper kernel, for a full covariance a class."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from mvjax._src.core import options
from mvjax._src.linalg.halves import equilibrate
from mvjax._src.linalg.structures import Full
from mvjax._src.ops.distances import xla
from mvjax._src.ops.distances.reference import Classes
from mvjax._src.ops.runtime import hopper
from mvjax._src.ops.runtime.config import GPU
from mvjax._src.ops.runtime.hopper import scoring
from mvjax._src.ops.runtime.kernel import Kernel
from mvjax._src.ops.runtime.outputs import from_scores

MAX_DEVIATIONS = 500
"""How far a mean may lie from the one centre. Whitened rows err by about 1e-7 of that distance."""

_SMALLEST_WEIGHT = 2.0**-3  # below this, float16's low half runs out of exponents


def run(classes: Classes, X: Array, config: scoring.Config) -> PyTree:
    """Whiten the rows about one centre. XLA takes over if that would cost digits."""
    from mvjax._src.ops.runtime.hopper import scoring_weights  # it imports Pallas

    assert isinstance(classes.covariances, Full)
    whiteners = classes.covariances.whiteners
    if len(classes.means) == 1:
        squared = scoring_weights.to_one_mean(X, classes.means[0], whiteners[0], config)
        return from_scores(classes.offsets[None] - squared[:, None] / 2, classes.output, GPU)

    # An empty class scores −inf wherever it lies, so it has no say in the centre or the scales.
    present = classes.offsets != -jnp.inf
    centre = jnp.where(present[:, None], classes.means, 0).sum(0)
    centre /= jnp.maximum(present.sum(dtype=centre.dtype), 1)
    scaled = equilibrate(jnp.where(present[:, None, None], jnp.tril(whiteners), 0))
    matrices, feature_scales, class_scales = scaled
    shifts = (matrices * ((centre[None] - classes.means) * feature_scales[None])[:, None]).sum(2)
    too_far = jnp.square(shifts * class_scales[:, None]).sum(1) > MAX_DEVIATIONS**2
    sizes = jnp.abs(matrices).max(1)  # small where another class is far narrower in that feature
    too_uneven = (sizes > 0) & (sizes < _SMALLEST_WEIGHT)
    return lax.cond(
        too_far.any() | too_uneven.any(),
        lambda: xla.run(classes, X, GPU),
        lambda: scoring_weights.quadratic(
            X, centre, scaled, shifts, classes.offsets, classes.output, config
        ),
    )


def supports(classes: Classes, X: Array) -> bool:
    """Whether the kernel serves these classes and rows. Two classes or more need a branch."""
    each_full = isinstance(classes.covariances, Full) and not classes.share_a_covariance
    may_run = options.current().refine or len(classes.means) == 1
    return each_full and may_run and scoring.supports(classes, X)


KERNEL = Kernel(
    name="mosaic",
    needs=f"a full covariance a class, refine=True, {scoring.NEEDS}",
    supports=supports,
    runs_on=hopper.runs_on,
    configs=(
        scoring.Config(3, 3, 16, 132),
        scoring.Config(2, 3, 16, 264),
        scoring.Config(4, 3, 8, 132),
    ),
    run=run,
)
