"""What the pass of mixture sums takes, and what it computes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.ops.class_sums import class_sums
from mvjax._src.ops.class_sums.reference import Sums, SumsAbout
from mvjax._src.ops.distances import distances
from mvjax._src.ops.distances.reference import Classes
from mvjax._src.ops.runtime.batch import Batch


class Components(NamedTuple):
    """Classes whose scores are log p(x, k), and the sums to take of the rows."""

    classes: Classes
    about: SumsAbout


class MixtureSums(NamedTuple):
    """The class sums, with each row's posteriors as its memberships; and Σ w·log p(x)."""

    sums: Sums
    log_likelihood: Float[Array, ""]


def run(components: Components, batch: Batch) -> MixtureSums:
    """The sums over all rows."""
    batch = batch.zero_unweighted_extremes()
    memberships, log_likelihood = posteriors(
        distances.reference(components.classes, batch.X), batch
    )
    sums = class_sums.reference(components.about, batch._replace(labels=memberships))
    return MixtureSums(sums, log_likelihood)


def posteriors(scores: Float[Array, "n k"], batch: Batch) -> tuple[Array, Array]:
    top = lax.stop_gradient(scores.max(1, keepdims=True))
    relative = jnp.exp(scores - top)
    total = relative.sum(1, keepdims=True)
    log_density = (top + jnp.log(total))[:, 0]
    return relative / total, (batch.weights_or_ones(scores.dtype) * log_density).sum()
