"""What the pass of fourth powers takes, and what it computes."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.records import Struct
from mvjax._src.ops.runtime.batch import Batch


class ScaledMeans(Struct):
    """Each class's mean, and the factors that its centred rows are multiplied by."""

    means: Float[Array, "k d"]
    scales: Float[Array, "k d"]


def run(classes: ScaledMeans, batch: Batch) -> Float[Array, " k"]:
    """Σ w ‖sₖ ∘ (x − mₖ)‖⁴ over the rows of each class."""
    x = batch.zero_unweighted_extremes().X
    squares = jnp.square((x[:, None] - classes.means[None]) * classes.scales[None]).sum(2)
    return (batch.class_weights(len(classes.means), squares.dtype) * squares * squares).sum(0)
