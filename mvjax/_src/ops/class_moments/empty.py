"""Derivatives in the weights of a set of rows whose weights are all zero.

Such a set has no mean, yet a merge depends on its first sum, Σ w·(x − stored mean). That sum is
zero, and its derivative is carried as that of the mean's rounding error, which otherwise has none.
These functions change no value. They have no custom rules, which `scan` drops at second order.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.linalg.arithmetic import Compensated
from mvjax._src.ops.class_moments.reference import outer

Vectors = Float[Array, "*k d"]


def with_first_sum(mean: Compensated, weight: Float[Array, "*k"], first: Vectors) -> Compensated:
    """``mean``, carrying the derivative of ``first`` wherever there is no weight."""
    carried = jnp.where(weight[..., None] == 0, first, 0)
    return Compensated(
        mean.value, lax.stop_gradient(mean.error) + (carried - lax.stop_gradient(carried))
    )


def split_first_sum(mean: Compensated) -> tuple[Compensated, Vectors]:
    """The inverse of :func:`with_first_sum`."""
    error = lax.stop_gradient(mean.error)
    return Compensated(mean.value, error), mean.error - error


def with_first_sum_times(factor: Array, mean: Compensated) -> Compensated:
    """``mean``, once the weights are multiplied by ``factor``, which matches leading axes."""
    plain, first = split_first_sum(mean)
    factor = lax.expand_dims(factor, range(factor.ndim, first.ndim))
    return Compensated(plain.value, plain.error + factor * first)


def cross_products(
    first: Vectors, step: Vectors, *, diagonal: bool, pooled: bool, n_targets: int = 0
) -> Array:
    """``first stepᵀ + step firstᵀ``: what a first sum adds to a scatter taken ``step`` away."""
    products = functools.partial(outer, diagonal=diagonal, pooled=pooled, n_targets=n_targets)
    return products(first, step) + products(step, first)
