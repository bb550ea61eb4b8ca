"""What the distances pass takes, and what it computes."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.records import Struct, static
from mvjax._src.linalg.structures import Covariances
from mvjax._src.ops.runtime.outputs import Output, from_scores


class Classes(Struct):
    """Class k scores a row x as offsets[k] − ½ (x − mₖ)ᵀΣₖ⁻¹(x − mₖ)."""

    means: Float[Array, "k d"]
    covariances: Covariances
    offsets: Float[Array, " k"]
    output: Output = static()

    @property
    def share_a_covariance(self) -> bool:
        """Whether two classes or more have one covariance between them."""
        return len(self.covariances) < len(self.means)


def run(classes: Classes, X: Float[Array, "n d"]) -> Array:
    """The ``classes.output`` of every row's scores."""
    centred = X[None] - classes.means[:, None]
    if classes.share_a_covariance:
        whitened = jnp.stack([classes.covariances.first().whiten(u) for u in centred])
    else:
        whitened = classes.covariances.map_classes(lambda one, u: one.whiten(u), centred)
    return from_scores(classes.offsets[None] - jnp.square(whitened).sum(2).T / 2, classes.output)
