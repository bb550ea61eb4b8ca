"""The one rule for what counts as singular.

A covariance is known only up to its rounding ``noise``. A column is *redundant* when the variance
left in it, given the columns before it, is no more than the noise in that same direction. Noise
scales with each column, so this is a decision on equilibrated columns: units do not enter.
"""

import math

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from mvjax._linalg import tiny
from mvjax._linalg.arithmetic import diagonal, from_diagonal, matmul
from mvjax._linalg.cholesky import general_or_entrywise, inverse_cholesky


def resolution(d: int, dtype: DTypeLike) -> float:
    """The share of a column's variance that forming and factoring a d × d scatter can blur."""
    return (32 + 4 * math.sqrt(d)) * float(jnp.finfo(dtype).eps)


def last_digit_noise(variance: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
    """The noise in variances that were given, not estimated."""
    info = jnp.finfo(variance.dtype)
    return lax.stop_gradient(2 * float(info.eps) * jnp.abs(variance) + float(info.tiny / info.eps))


def rounding_noise(variance: Array, size: Array) -> Array:
    """The noise in estimated variances: from summing, and from rounding values of this ``size``."""
    summing = resolution(variance.shape[-1], variance.dtype) * variance
    rounding = jnp.square(float(jnp.finfo(size.dtype).eps) * size)
    return lax.stop_gradient(summing + rounding + last_digit_noise(jnp.zeros_like(variance)))


def noise_share(whitener: Array, noise: Array) -> Array:
    """How much of each whitened coordinate's unit variance is noise."""
    return jnp.square(whitener * jnp.sqrt(noise)[..., None, :]).sum(-1)


def is_definite(whitener: Float[Array, "d d"], noise: Float[Array, " d"]) -> Bool[Array, ""]:
    """Whether the covariance behind ``whitener`` stands above its noise in every column."""
    return general_or_entrywise(
        lambda *args: (noise_share(*args) < 1).all(), tiny.is_definite, whitener, noise
    )


def precisions_on_axes(
    whitener: Float[Array, "d d"], axes: Float[Array, "d d"], noise: Float[Array, " d"]
) -> tuple[Float[Array, " d"], Bool[Array, ""]]:
    """Σ⁻¹'s diagonal in an orthonormal basis, and whether the rest of it is only noise."""
    turned = matmul(whitener, axes)
    precision = matmul(turned.T, turned)
    values = diagonal(precision)
    slack = noise_share(whitener, noise).max() * jnp.outer(jnp.sqrt(values), jnp.sqrt(values))
    return values, (jnp.abs(precision - from_diagonal(values)) <= slack).all()


def independent_columns(
    covariance: Float[Array, "d d"], noise: Float[Array, " d"] | Float[Array, "d d"]
) -> tuple[Bool[Array, " d"], Float[Array, "d d"]]:
    """Which columns are not redundant, and the whitener of covariance + noise that shows it."""
    covariance, noise = lax.stop_gradient((covariance, noise))
    if noise.ndim == 1:
        probe = inverse_cholesky(covariance + from_diagonal(noise))
        return noise_share(probe, noise) < 0.5, probe
    probe = inverse_cholesky(covariance + noise)
    return (matmul(probe, noise) * probe).sum(1) < 0.5, probe
