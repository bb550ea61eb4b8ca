"""What the pass that fills gaps takes, and what it computes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.records import Struct
from mvjax._src.linalg.arithmetic import matmul


def condition_plainly(x: Array, mean: Array, precision: Array) -> tuple[Array, Array]:
    """For references: one centred row with its gaps filled, and their covariance, as d × d."""
    missing = jnp.isnan(x)
    pairs, u = missing[:, None] & missing[None], jnp.where(missing, 0, x - mean)
    covariance = jnp.linalg.inv(jnp.where(pairs, precision, jnp.eye(len(x), dtype=x.dtype)))
    covariance = jnp.where(pairs, covariance, 0)
    return u - matmul(covariance, matmul(precision, u)), covariance


class Normal(Struct):
    """The distribution that gaps are conditioned under."""

    mean: Float[Array, " d"]
    precision: Float[Array, "d d"]


def run(normal: Normal, X: Float[Array, "n d"]) -> Float[Array, "n d"]:
    u, _ = condition_each(normal, X)
    return jnp.where(jnp.isnan(X), u + normal.mean[None], X)


def condition_each(normal: Normal, X: Array) -> tuple[Array, Array]:
    return jax.vmap(condition_plainly, (0, None, None))(X, normal.mean, normal.precision)
