"""Fewer rows than features: solve an n × n system, and express the slopes through the rows."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax import _checks, _status
from mvjax import moments as _moments
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.blocks import defuse
from mvjax._kernels.control import worst_case
from mvjax._kernels.groups import outer_sum
from mvjax._kernels.products import divide, matmul, sqrt, working_dtype
from mvjax._status import Status
from mvjax.moments import Moments
from mvjax.regression._model import Regression, fault_of


class Rooted(NamedTuple):
    """Rows and targets, centred and scaled by √w, so that the problem is an unweighted one."""

    moments: Moments  # diagonal, of the two side by side
    mean: Float[Array, " d+t"]
    root: Float[Array, " n"]
    A: Float[Array, "n d"]
    B: Float[Array, "n t"]
    ones: Float[Array, " n"]  # the unit vector that centring took out of both, if any


def rooted(X: Array, Y: Array, weights: Array | None, intercept: bool) -> Rooted:
    """The unweighted problem with no intercept that has the same slopes."""
    (n, d), dtype = X.shape, working_dtype(X, Y)
    _checks.room("The rows' Gram matrix", (n, n), dtype, "Use fewer rows")
    data = defuse(jnp.concatenate([X.astype(dtype), Y.astype(dtype)], 1), weights)
    moments = _moments.compute(data, weights=weights, diagonal=True)
    root = jnp.ones(n, dtype) if weights is None else sqrt(weights.astype(dtype))
    mean, lost = (a * float(intercept) for a in (moments.mean, moments._lost[2]))
    data = root[:, None] * (data - mean[None] - lost[None])
    ones = divide(root, sqrt(moments.weight)) * float(intercept)
    return Rooted(moments, mean, root, data[:, :d], data[:, d:], ones)


def filled_gram(A: Array, root: Array, ones: Array) -> tuple[Float[Array, "n n"], Array]:
    """AAᵀ made definite, and the size of what was added.

    Centring and zero weights each leave a direction that neither rows nor targets have any part
    in. Filling those in changes no solution.
    """
    size = lax.stop_gradient(jnp.square(A).sum() / len(A))
    size = jnp.where(size > 0, size, 1)
    empty = linalg.from_diagonal((root == 0).astype(A.dtype))
    return outer_sum(A.T, A.T) + size * (jnp.outer(ones, ones) + empty), size


def solve_dual(
    X: Array, Y: Array, weights: Array | None, ridge: Any, intercept: bool
) -> Regression:
    """The ridge solution; with no ridge, the one of least norm in equilibrated columns."""
    moments, mean, root, A, B, ones = rooted(X, Y, weights, intercept)
    (n, d), eps = A.shape, float(jnp.finfo(A.dtype).eps)
    (ridge,) = _checks.scalars(A, ridge=ridge)
    variance = divide(jnp.square(A).sum(0), moments.weight)
    scale = jnp.where(variance > linalg.noise(variance, mean[:d]), divide(1.0, sqrt(variance)), 0)
    scale = jnp.where(ridge > 0, 1, scale)
    A *= scale[None]
    gram, size = filled_gram(A, root, ones)
    gram += ridge * jnp.eye(n, dtype=A.dtype)
    trial = linalg.inverse_cholesky(lax.stop_gradient(gram))
    condition = lax.stop_gradient(linalg.noise_share(trial, linalg.diagonal(gram)).max())

    def by_cholesky() -> tuple[Array, Array]:
        whitener = linalg.inverse_cholesky(gram)
        dual = linalg.solve(whitener, B)
        coef = matmul(A.T, dual)
        correction = linalg.solve(whitener, B - matmul(A, coef) - ridge * dual)
        return coef + matmul(A.T, correction), jnp.int32(n)

    def by_svd() -> tuple[Array, Array]:
        padding = linalg.from_diagonal(sqrt(ridge + jnp.where(root == 0, size, 0)))
        wide = jnp.concatenate([A, jnp.sqrt(size) * ones[:, None], padding], 1)
        inverse = jnp.linalg.pinv(wide, rtol=4 * math.sqrt(d) * eps)
        return matmul(inverse[:d], B), jnp.round((wide * inverse.T).sum()).astype(jnp.int32)

    coef, rank = lax.cond(worst_case(~(condition < eps**-0.5)), by_svd, by_cholesky)
    residuals, total_ss = B - matmul(A, coef), jnp.square(B).sum(0)
    # Whichever way it came, the solution must satisfy the normal equations.
    unmet = jnp.abs(matmul(A.T, residuals) - ridge * coef)
    slack = eps ** (1 / 3) * jnp.outer(jnp.linalg.norm(A, axis=0), jnp.sqrt(total_ss))
    coef *= scale[:, None]
    return Regression(
        coef=coef,
        intercept=mean[d:] - matmul(mean[:d], coef),
        centre=mean[:d],
        level=mean[d:],
        whitener=None,
        rank=rank - int(intercept) - (root == 0).sum(dtype=jnp.int32),
        condition=jnp.nan_to_num(condition, nan=jnp.inf),
        count=moments.count,
        weight=moments.weight,
        residual_ss=jnp.square(residuals).sum(0),
        total_ss=total_ss,
        ridge=ridge,
        has_intercept=intercept,
        fault=_status.first(
            fault_of(moments, ridge), _status.flag(~(unmet <= slack), Status.ILL_CONDITIONED)
        ),
    )


@compiled("intercept")
def singular_values(X: Array, Y: Array, weights: Array | None, intercept: bool) -> Array:
    """Those of the weighted, centred rows."""
    return jnp.linalg.svdvals(rooted(X, Y, weights, intercept).A)
