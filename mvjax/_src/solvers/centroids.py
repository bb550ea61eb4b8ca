"""The means of the classes, with their shares of the weight."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.core.dtypes import epsilon
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import einsum, matmul, safe_divide


class Centroids(NamedTuple):
    """The classes' shares of the weight, their means, and the mean of those.

    A class with no rows has no share, and sits at the centre.

    Attributes:
        sizes: The size of the values whose last digit is noise in each class's variances.
    """

    shares: Float[Array, " k"]
    means: Float[Array, "k d"]
    centre: Float[Array, " d"]
    sizes: Float[Array, "k d"]

    @property
    def offsets(self) -> Float[Array, "k d"]:
        """The means, less the centre."""
        return self.means - self.centre[None]

    def columns(self, variances: Float[Array, "#k d"]) -> rank.Columns:
        """The columns of the pooled covariance, given the variances of all classes or of each."""
        return rank.Columns(self.pool(variances), self._pooled_size())

    def class_columns(self, variances: Float[Array, "#k d"]) -> rank.Columns:
        """The columns of each covariance."""
        shared = len(variances) == 1
        return rank.Columns(variances, self._pooled_size()[None] if shared else self.sizes)

    def _pooled_size(self) -> Float[Array, " d"]:
        """Each class's rounding enters the pooled variance only by its share."""
        if len(self.sizes) == 1:
            return self.sizes[0]
        eps, shares = epsilon(self.sizes), lax.stop_gradient(self.shares)
        return jnp.sqrt((shares[:, None] * jnp.square(eps * self.sizes)).sum(0)) / eps

    def pool(self, each: Array) -> Array:
        """The mean, by weight, of an array for each class; or the one that they share."""
        return each[0] if len(each) == 1 else einsum("k,k...->...", self.shares, each)


def centroids_of(
    weight: Float[Array, " k"],
    means: Float[Array, "k d"],
    squares: Float[Array, "#k d"] | None = None,
) -> Centroids:
    """The centroids of classes with these weights and means, and any known scatters."""
    shares, sizes = safe_divide(weight, weight.sum()), jnp.abs(lax.stop_gradient(means))
    if squares is not None:  # values that are all equal have no noise, however large they are
        variances = lax.stop_gradient(safe_divide(jnp.broadcast_to(squares, means.shape), weight))
        sizes = jnp.minimum(sizes, 8 / epsilon(sizes) * jnp.sqrt(jnp.abs(variances)))
    if len(means) == 1:
        return Centroids(shares, means, means[0], sizes)
    # Offsets from one of the means are exact in a constant column.
    start = lax.stop_gradient(means)[weight.argmax()]
    centre = start + matmul(shares, means - start[None])
    return Centroids(shares, jnp.where(weight[:, None] > 0, means, centre[None]), centre, sizes)
