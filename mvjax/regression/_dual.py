"""Fewer rows than features: solve an n × n system, and express the slopes through the rows."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mvjax import _checks, _status
from mvjax import moments as _moments
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.blocks import defuse
from mvjax._kernels.control import worst_case
from mvjax._kernels.groups import outer_sum
from mvjax._kernels.products import divide, matmul, sqrt, working_dtype
from mvjax._status import Status
from mvjax.regression._model import Regression


def solve_dual(
    X: Array, Y: Array, weights: Array | None, ridge: Any, intercept: bool
) -> Regression:
    """The ridge solution; with no ridge, the one of least norm in equilibrated columns."""
    (n, d), dtype = X.shape, working_dtype(X, Y)
    _checks.room("The rows' Gram matrix", (n, n), dtype, "Use fewer rows")
    eps = float(jnp.finfo(dtype).eps)
    data = defuse(jnp.concatenate([X.astype(dtype), Y.astype(dtype)], 1), weights)
    moments = _moments.compute(data, weights=weights, diagonal=True)
    (ridge,) = _checks.scalars(data, ridge=ridge)
    root = jnp.ones(n, dtype) if weights is None else sqrt(weights.astype(dtype))
    mean, lost = (a * float(intercept) for a in (moments.mean, moments._lost[2]))
    data = root[:, None] * (data - mean[None] - lost[None])
    squares = jnp.square(data).sum(0)
    variance = divide(squares[:d], moments.weight)
    scale = jnp.where(variance > linalg.noise(variance, mean[:d]), divide(1.0, sqrt(variance)), 0)
    scale = jnp.where(ridge > 0, 1, scale)
    A, B = data[:, :d] * scale[None], data[:, d:]

    # Centring and zero weights each leave a direction that neither A nor B has any part in.
    # Filling those in changes no solution, and makes the system definite.
    size = lax.stop_gradient(jnp.square(A).sum() / n)
    size = jnp.where(size > 0, size, 1)
    ones = root * sqrt(divide(size, moments.weight)) * float(intercept)
    extra = ridge + jnp.where(root == 0, size, 0)
    gram = outer_sum(A.T, A.T) + ones[:, None] * ones[None] + linalg.from_diagonal(extra)
    trial = linalg.inverse_cholesky(lax.stop_gradient(gram))
    condition = lax.stop_gradient(linalg.noise_share(trial, linalg.diagonal(gram)).max())

    def by_cholesky() -> tuple[Array, Array]:
        whitener = linalg.inverse_cholesky(gram)
        dual = linalg.solve(whitener, B)
        coef = matmul(A.T, dual)
        correction = linalg.solve(whitener, B - matmul(A, coef) - ridge * dual)
        return coef + matmul(A.T, correction), jnp.int32(n)

    def by_svd() -> tuple[Array, Array]:
        wide = jnp.concatenate([A, ones[:, None], linalg.from_diagonal(sqrt(extra))], 1)
        inverse = jnp.linalg.pinv(wide, rtol=4 * math.sqrt(d) * eps)
        return matmul(inverse[:d], B), jnp.round((wide * inverse.T).sum()).astype(jnp.int32)

    coef, rank = lax.cond(worst_case(~(condition < eps**-0.5)), by_svd, by_cholesky)
    residuals = B - matmul(A, coef)
    unmet = jnp.abs(matmul(A.T, residuals) - ridge * coef)
    slack = eps ** (1 / 3) * (jnp.sqrt(squares[:d]) * scale)[:, None] * jnp.sqrt(squares[d:])[None]
    coef *= scale[:, None]
    level = mean[d:] + lost[d:] - matmul(lost[:d], coef)
    return Regression(
        coef=coef,
        intercept=level - matmul(mean[:d], coef),
        centre=mean[:d],
        level=level,
        whitener=None,
        rank=rank - int(intercept) - (root == 0).sum(dtype=jnp.int32),
        condition=jnp.nan_to_num(condition, nan=jnp.inf),
        count=moments.count,
        weight=moments.weight,
        residual_ss=jnp.square(residuals).sum(0),
        total_ss=squares[d:],
        ridge=ridge,
        has_intercept=intercept,
        fault=_status.first(
            moments.fault,
            _status.flag(moments.weight <= 0, Status.TOO_FEW_ROWS),
            _status.of_options(penalties=[ridge]),
            _status.flag(~(unmet <= slack) & (squares[:d, None] > 0), Status.ILL_CONDITIONED),
        ),
    )


@compiled()
def singular_values(model: Regression, X: Array, weights: Array | None) -> Array:
    """Those of the weighted, centred rows that ``model`` was fitted to."""
    centred = defuse(X, weights).astype(model.centre.dtype) - model.centre[None]
    root = 1.0 if weights is None else sqrt(weights.astype(centred.dtype))[:, None]
    return jnp.linalg.svdvals(root * centred)
