"""Raising a ridge by a different amount for each target, without factoring again.

If W whitens S + αP, then (S + (α + δ)P)⁻¹ = Wᵀ(I + δ·WPWᵀ)⁻¹W. One singular value decomposition of
W√P diagonalises the middle factor for every δ.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._src.core.dtypes import epsilon
from mvjax._src.linalg import lapack
from mvjax._src.linalg.arithmetic import matmul


class Damped(NamedTuple):
    """Solutions, and for each whether its δ is too far from α to keep most of its digits."""

    values: Float[Array, "d t"]
    needs_refit: Bool[Array, " t"]


def damp(
    whitener: Float[Array, "d e"],
    factors: Float[Array, " e"] | None,
    extra: Float[Array, " t"],
    z: Float[Array, "d t"],
) -> Damped:
    """(I + extra[j]·WPWᵀ)⁻¹z[:, j] for each j, where P has the diagonal ``factors``, or ones."""
    factors = jnp.ones_like(whitener[0]) if factors is None else factors
    axes, roots, _ = lapack.svd(whitener * jnp.sqrt(lax.stop_gradient(factors))[None])
    reach = jnp.sqrt(lax.stop_gradient(extra))

    def times(z: Array) -> Array:
        return z + extra[None] * matmul(whitener, factors[:, None] * matmul(whitener.T, z))

    def solve(_: object, z: Array) -> Array:
        return matmul(axes, matmul(axes.T, z) / (1 + jnp.square(jnp.outer(roots, reach))))

    # Each root is good to eps of the largest, which tells on those that matter beside 1/√δ.
    lost = roots[0] * reach / jnp.maximum(roots[-1] * reach, 1)
    values = lax.custom_linear_solve(times, z, solve, symmetric=True)
    return Damped(values, lost > 4 * epsilon(z) ** -0.25)
