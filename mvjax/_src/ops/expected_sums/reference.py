"""What the pass of expected sums takes, and what it computes."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.linalg.arithmetic import einsum, matmul
from mvjax._src.ops.fill_gaps.reference import Normal, condition_each
from mvjax._src.ops.runtime.batch import Batch


class ExpectedSums(NamedTuple):
    """The expectations of Σ w·u and Σ w·uuᵀ given the observed entries, with u = x − mean."""

    first: Float[Array, " d"]
    second: Float[Array, "d d"]


def run(normal: Normal, batch: Batch) -> ExpectedSums:
    X = jnp.where(jnp.isnan(batch.X), jnp.nan, batch.zero_unweighted_extremes().X)
    u, covariances = condition_each(normal, X)
    w = batch.weights_or_ones(u.dtype)
    return ExpectedSums(
        matmul(w, u), einsum("n,nde->de", w, u[..., None] * u[:, None] + covariances)
    )
