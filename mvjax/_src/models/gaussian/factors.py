"""Normals from the parameters that training moves: a Cholesky factor, or a precision."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Real

from mvjax._src.core import checks, faults
from mvjax._src.core.compiled import compiled
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Status
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import diagonal, matmul
from mvjax._src.linalg.cholesky import inverse_cholesky, invert, is_symmetric
from mvjax._src.models.gaussian.record import Gaussian, of_whitener
from mvjax._src.moments.float_range import of_given_means


@compiled()
def from_cholesky(mean: Real[ArrayLike, " d"], lower: Real[ArrayLike, "d d"]) -> Gaussian:
    """The normal with covariance LLᵀ. That is never factored, so L may be ill-conditioned.

    Args:
        mean: A vector of d entries.
        lower: L. Only its lower triangle is read. Its diagonal may have any sign, but no zero.

    Returns:
        The normal, differentiable in both arguments.

    >>> mv.gaussian.from_cholesky(jnp.zeros(2), [[2.0, 0.0], [1.0, 1.0]]).covariance.tolist()
    [[4.0, 2.0], [2.0, 2.0]]
    """
    mean, lower = checks.mean_and_matrix(mean, lower, "lower")
    lower = jnp.tril(lower)
    lower = jnp.where(diagonal(lower)[None] < 0, -lower, lower)
    return _of_lower(mean, lower, faults.flag_column(diagonal(lower) == 0, Status.BAD_FACTOR))


@compiled()
def from_precision(mean: Real[ArrayLike, " d"], precision: Real[ArrayLike, "d d"]) -> Gaussian:
    """The normal with a given mean and inverse covariance.

    Args:
        mean: A vector of d entries.
        precision: Σ⁻¹: a symmetric, positive definite d × d matrix.

    Returns:
        The normal, differentiable in both arguments.

    >>> mv.gaussian.from_precision(jnp.zeros(2), 4 * jnp.eye(2)).covariance.tolist()
    [[0.25, 0.0], [0.0, 0.25]]
    """
    mean, precision = checks.mean_and_matrix(mean, precision, "precision")
    # With the features reversed, the precision's whitener is the transpose of Σ's Cholesky factor.
    backward = jnp.flip(precision)
    whitener = inverse_cholesky(backward)
    definite = rank.is_definite(whitener, rank.last_digit_noise(diagonal(backward)))
    fault = faults.flag(~(definite & is_symmetric(precision)), Status.BAD_PRECISION)
    return _of_lower(mean, jnp.flip(whitener).T, fault)


def _of_lower(mean: Array, lower: Array, causes: Checks) -> Gaussian:
    """The normal whose covariance has the Cholesky factor ``lower``."""
    covariance = matmul(lower, lower.T)
    whitener = jnp.tril(invert(lower.T).T)  # an upper triangle needs no elimination
    fault = faults.first(
        faults.flag(~jnp.isfinite(mean), Status.NOT_FINITE),
        causes,
        of_given_means(mean, diagonal(covariance)),
        faults.flag(~(jnp.isfinite(covariance) & jnp.isfinite(whitener)), Status.BAD_FACTOR),
    )
    return of_whitener(mean, covariance, whitener, fault).replace(null_space=jnp.zeros_like(lower))
