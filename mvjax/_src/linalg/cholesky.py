"""Whiteners: the inverses W of Cholesky factors, for which W Σ Wᵀ = I."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._src.linalg import lapack, tiny
from mvjax._src.linalg.arithmetic import congruence, diagonal, matmul, symmetrised


def general_or_entrywise(
    general: Callable[..., Array],
    entrywise: Callable[..., Array],
    matrices: Array,
    *args: Array,
    many: int = tiny.MANY,
) -> Array:
    """``general(matrices, *args)``, or ``entrywise`` for many tiny ones; with no derivative."""
    matrices, *rest = lax.stop_gradient((matrices, *args))
    if matrices.shape[-1] <= tiny.MAX_FEATURES:
        general = tiny.unrolled_if_many_problems(
            general, entrywise, math.prod(matrices.shape[:-2]), many
        )
    return general(matrices, *rest)


@jax.custom_jvp
def inverse_cholesky(covariance: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """The lower-triangular whitener W with W Σ Wᵀ = I; not finite unless Σ is positive definite."""
    return general_or_entrywise(
        lambda a: lapack.inverse_cholesky(symmetrised(a)), tiny.inverse_cholesky, covariance
    )


@inverse_cholesky.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    whitener = inverse_cholesky(*primals)
    # A failed factorisation that the caller discards must not put NaN in the gradient.
    finite = jnp.where(jnp.isfinite(whitener), whitener, 0)
    return whitener, whitener_change(finite, congruence(finite, symmetrised(*tangents)))


def whitener_change(whitener: Array, change: Array) -> Array:
    """dW = −Φ(A)W, given A = W dΣ Wᵀ. Φ keeps the lower triangle, and half of the diagonal."""
    rows, columns = (lax.broadcasted_iota(jnp.int32, change.shape, change.ndim - i) for i in (2, 1))
    shares = jnp.sign(rows - columns).astype(change.dtype) + 1
    return matmul(change * (shares / -2), whitener)


@jax.custom_jvp
def invert(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """The inverse of a factor or a whitener; differentiable, and safe to batch."""
    return lapack.inverse(matrix)


@invert.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = invert(*primals)
    return inverse, -matmul(matmul(inverse, tangents[0]), inverse)


def whitener_of(
    covariance: Float[Array, "*batch d d"], kept: Bool[Array, " d"]
) -> Float[Array, "*batch d d"]:
    """The whitener of the ``kept`` columns, with zero rows and columns for the rest; a constant."""
    expand = functools.partial(lax.expand_dims, dimensions=range(covariance.ndim - 2))
    pairs = expand(kept[:, None] & kept[None])
    eye = expand(jnp.eye(len(kept), dtype=covariance.dtype))
    # A fit stores its whiteners, so unrolling gains it less than a density, which fuses them away.
    forms, padded = (
        (lapack.inverse_cholesky, tiny.inverse_cholesky),
        jnp.where(pairs, covariance, eye),
    )
    return jnp.where(pairs, general_or_entrywise(*forms, padded, many=4 * tiny.MANY), 0)


def solve(whitener: Float[Array, "r d"], b: Float[Array, "d t"]) -> Float[Array, "d t"]:
    """Σ⁻¹b, given Σ's whitener."""
    return matmul(whitener.T, matmul(whitener, b))


def is_symmetric(matrix: Float[Array, "d d"]) -> Bool[Array, ""]:
    """Whether a covariance is finite and, as correlations go, symmetric to three digits."""
    slack = 1e-3

    def general(matrix: Array) -> Array:
        deviation = jnp.sqrt(jnp.abs(diagonal(matrix)))
        return (jnp.abs(matrix - matrix.T) <= slack * jnp.outer(deviation, deviation)).all()

    return general_or_entrywise(general, functools.partial(tiny.is_symmetric, slack=slack), matrix)
