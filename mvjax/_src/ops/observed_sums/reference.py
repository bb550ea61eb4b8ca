"""What the pass of observed sums takes, and what it computes."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.dtypes import promote
from mvjax._src.ops.runtime.batch import Batch


class ObservedSums(NamedTuple):
    """Σ w over all rows; and Σ w, Σ w·u and Σ w·u² over each column's observed u = x − centre."""

    weight: Float[Array, ""]
    observed: Float[Array, " d"]
    first: Float[Array, " d"]
    second: Float[Array, " d"]


def run(centre: Float[Array, " d"], batch: Batch) -> ObservedSums:
    centre, x = promote(centre, batch.zero_unweighted_extremes().X)
    missing = jnp.isnan(batch.X)
    w = batch.weights_or_ones(x.dtype)[:, None]
    seen, u = (jnp.where(missing, 0, a) for a in (w, x - centre[None]))
    return ObservedSums(w.sum(), seen.sum(0), (seen * u).sum(0), (seen * u * u).sum(0))
