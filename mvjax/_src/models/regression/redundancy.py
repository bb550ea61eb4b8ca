"""What a regression's rows leave undetermined, if some of their columns are redundant.

The rows fix a combination vᵀβ of the slopes only if v has no part along a null direction. Rounding
tilts those directions, so a part counts only if it is more than the tilt explains.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._src.core.dtypes import epsilon
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.models.regression.model import Regression
from mvjax._src.ops.affine import Affine, affine

_MOST_TILT = 1e-4  # as a share of a variance


def undetermined_terms(model: Regression) -> Bool[Array, " p"]:
    """Whether each term cannot be told apart from others. The intercept, if any, comes first."""
    model, d = lax.stop_gradient(model), len(model.centre)
    if model.null_space is None or model.variances is None or model.whitener is None:
        return jnp.full(d + model.has_intercept, model.rank < d)
    parts, distances = (jnp.square(a).sum(0) for a in (model.null_space, model.whitener))
    slopes = (parts > _tilt(model) * distances) | (parts * model.variances > _MOST_TILT)
    if not model.has_intercept:
        return slopes
    centre = jnp.where(slopes, model.centre, 0)
    part, distance = (
        jnp.square(matmul(a, centre)).sum(keepdims=True) for a in (model.null_space, model.whitener)
    )
    return jnp.concatenate([_is_off(model, part, distance), slopes])


@jax.jit
def nan_off_the_rows(distances: Float[Array, "*n"], model: Regression, X: Array) -> Array:
    """The squared ``distances`` of some points, or NaN for those that break a redundancy."""
    if model.null_space is None:
        return distances
    model, matrix, X, known = lax.stop_gradient((model, model.null_space.T, X, distances))
    null = Affine(centre=model.centre, matrix=matrix, output="squared_norms")
    return jnp.where(_is_off(model, affine.at_points(null, X), known), jnp.nan, distances)


def _is_off(model: Regression, parts: Array, distances: Array) -> Array:
    """Whether points lie further along the null directions than the fitted rows may have."""
    assert model.null_space is not None
    assert model.variances is not None
    noise = rank.rounding_noise(model.variances, model.centre)
    spread = rank.noise_share(model.null_space, noise).sum().astype(parts.dtype)
    return parts > 64 * spread + _tilt(model).astype(parts.dtype) * distances


def _tilt(model: Regression) -> Float[Array, ""]:
    """The most that rounding adds to a point's squared null part, for each unit of distance."""
    assert model.null_space is not None
    storing = rank.noise_share(model.null_space, jnp.square(epsilon(model.centre) * model.centre))
    summing = rank.resolution(model.centre) ** 2 * model.condition
    return jnp.minimum(summing + 4 * storing.sum(), _MOST_TILT)
