"""The nearest-centroid classifier, as scikit-learn defines it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax._src.core import checks, faults
from mvjax._src.core.checks import PerClass
from mvjax._src.linalg.arithmetic import safe_divide, safe_sqrt
from mvjax._src.models.discriminant.fitting import from_moments, from_parameters
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.priors import priors_of
from mvjax._src.moments.algebra import total
from mvjax._src.moments.record import Moments


class Centroids(NamedTuple):
    """Shrunken centroids, and the two classifiers made from them.

    Attributes:
        euclidean: Picks the nearest centroid. It carries the fault of bad priors.
        standardised: Scores 2·log P(k), less the squared distance in pooled deviations.
        t_values: How far each centroid lies from the overall mean, in standard errors.
        deviations: The pooled deviation of each feature.
    """

    euclidean: Discriminant
    standardised: Discriminant
    priors: Float[Array, " k"]
    t_values: Float[Array, "k d"]
    deviations: Float[Array, " d"]


@jax.jit
def shrunken_centroids(
    moments: Moments, threshold: ArrayLike, priors: PerClass | None
) -> Centroids:
    """Move the means ``threshold`` standard errors toward the overall one (Tibshirani, 2002)."""
    (threshold,) = checks.scalars(moments.mean, threshold=threshold)
    overall = total(moments)
    deviations = safe_sqrt(jnp.nan_to_num(moments.variance(ddof=1)[0]))
    class_factors = safe_sqrt(safe_divide(1.0, moments.weight) - 1 / overall.weight)
    errors = class_factors[:, None] * (deviations + jnp.median(deviations))[None]
    t = safe_divide(moments.mean - overall.mean[None], errors)
    t = jnp.sign(t) * jnp.maximum(jnp.abs(t) - threshold, 0)
    centroids = jnp.where(threshold * errors > 0, overall.mean[None] + errors * t, moments.mean)

    priors, bad_priors = priors_of(moments.weight, priors)
    euclidean = from_moments(moments.replace(mean=centroids), kind="nearest_mean")
    # Doubling a normal model's scores halves its variances and squares its priors.
    variances = jnp.square(jnp.where(deviations > 0, deviations, 1)) / 2
    standardised = from_parameters(euclidean.means, variances, priors**2)
    return Centroids(
        euclidean.replace(fault=faults.first(bad_priors)), standardised, priors, t, deviations
    )
