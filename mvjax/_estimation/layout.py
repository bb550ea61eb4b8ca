"""Where classes lie."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._linalg import rank
from mvjax._linalg.arithmetic import einsum, matmul, safe_divide


class Layout(NamedTuple):
    """The classes' shares of the weight, their means, and the mean of those.

    A class with no rows has no share, and sits at the centre.
    """

    shares: Float[Array, " k"]
    means: Float[Array, "k d"]
    centre: Float[Array, " d"]

    @property
    def offsets(self) -> Float[Array, "k d"]:
        """The means, less the centre."""
        return self.means - self.centre[None]

    def columns(self, variances: Float[Array, "#k d"]) -> rank.Columns:
        """The columns of the pooled covariance, given the variances of all classes or of each."""
        return rank.Columns(self.pool(variances), jnp.abs(self.means).max(0))

    def class_columns(self, variances: Float[Array, "#k d"]) -> rank.Columns:
        """The columns of each covariance."""
        size = jnp.abs(self.means)
        return rank.Columns(variances, size.max(0, keepdims=True) if len(variances) == 1 else size)

    def pool(self, each: Array) -> Array:
        """The mean, by weight, of an array for each class; or the one that they share."""
        return each[0] if len(each) == 1 else einsum("k,k...->...", self.shares, each)


def locate(weight: Float[Array, " k"], means: Float[Array, "k d"]) -> Layout:
    """The layout of classes with these weights and means."""
    shares = safe_divide(weight, weight.sum())
    if len(means) == 1:
        return Layout(shares, means, means[0])
    start = lax.stop_gradient(means)[
        weight.argmax()
    ]  # offsets from it are exact in a constant column
    centre = start + matmul(shares, means - start[None])
    return Layout(shares, jnp.where(weight[:, None] > 0, means, centre[None]), centre)
