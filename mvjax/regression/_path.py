"""Ridge regression for many penalties at once, with exact leave-one-out error."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax import _status
from mvjax._checks import Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.blocks import blocks, defuse, sum_rows
from mvjax._kernels.control import differentiate_as
from mvjax._kernels.products import divide, einsum, matmul, working_dtype
from mvjax._record import Record
from mvjax._status import Status
from mvjax.moments import Moments
from mvjax.regression._dual import filled_gram, rooted
from mvjax.regression._fit import joint_moments
from mvjax.regression._model import Targets, checked
from mvjax.regression._primal import second_moments


class RidgePath(Record):
    """A solution for each ridge. One too small to resolve at this precision has NaNs.

    Attributes:
        loo_error: The weighted mean squared error of predicting each row from the others. A weight
            counts copies, so one copy is left out, or the whole row if its weight is under 1.
    """

    ridges: Float[Array, " r"]
    coef: Float[Array, "r d *t"]
    intercept: Float[Array, "r *t"]
    loo_error: Float[Array, "r *t"]


@compiled("intercept")
def ridge_path(
    X: Rows,
    y: Targets,
    ridges: Real[ArrayLike, " r"],
    *,
    weights: Weights = None,
    intercept: bool = True,
) -> RidgePath:
    """Fit every one of the positive ``ridges``, from one factorisation and two passes.

    >>> path = mv.regression.ridge_path(X[:, :3], X[:, 3], [0.1, 10.0, 1000.0])
    >>> int(path.loo_error.argmin())
    0
    """
    X, Y, weights = checked(X, y, weights)
    dtype = working_dtype(X, Y)
    ridges = jnp.asarray(ridges, dtype)
    if ridges.ndim != 1 or ridges.size == 0:
        raise ValueError(f"ridges must be a vector of one or more; got shape {ridges.shape}.")
    d = X.shape[1]
    moments, coef, errors = (_dual if len(X) < d else _primal)(X, Y, weights, ridges, intercept)
    mean = moments.mean * float(intercept)
    fault = _status.first(
        moments.fault,
        _status.flag(moments.count < 2, Status.TOO_FEW_ROWS),
        _status.flag(~((ridges > 0) & (ridges < jnp.inf)), Status.BAD_PENALTY),
        _status.flag(jnp.isnan(errors).all(), Status.ILL_CONDITIONED),
    )
    coef, offset, errors = (
        _status.spoil(fault, a[..., 0] if jnp.ndim(y) == 1 else a)
        for a in (coef, mean[None, d:] - einsum("d,rdt->rt", mean[:d], coef), errors)
    )
    return RidgePath(ridges=ridges, coef=coef, intercept=offset, loo_error=errors, fault=fault)


def _primal(
    X: Array, Y: Array, weights: Array | None, ridges: Array, intercept: bool
) -> tuple[Moments, Array, Array]:
    d, moments = X.shape[1], joint_moments(X, Y, weights=weights)
    second, mean = second_moments(moments, intercept), moments.mean * float(intercept)

    def block(params: Any, rows: Any) -> Array:
        basis, gains, coef, mean, weight = params
        x, y = (a.astype(mean.dtype) for a in defuse(rows[:2], rows[2]))
        w = jnp.ones_like(x[:, 0]) if rows[2] is None else rows[2].astype(x.dtype)
        u = x - mean[None, :d]
        leverage = (matmul(jnp.square(matmul(u, basis.T)), gains.T) + float(intercept)) / weight
        residuals = (y - mean[None, d:])[:, None] - einsum("nd,rdt->nrt", u, coef)
        left_out = residuals / (1 - jnp.where(w < 1, w, 1)[:, None] * leverage)[..., None]
        return (w[:, None, None] * left_out * left_out).sum(0) / weight

    def evaluate(basis: Array, gains: Array, _: Array, problem: Any) -> tuple[Array, Array]:
        cross, mean, weight, rows = problem
        coef = einsum("ed,re,et->rdt", basis, gains, matmul(basis, cross))
        size = blocks(max(d, len(gains) * Y.shape[1]))
        return coef, sum_rows(block, (basis, gains, coef, mean, weight), rows, size)

    problem = second[:d, d:], mean, moments.weight, (X, Y, weights)
    coef, errors = _along(evaluate, second[:d, :d], divide(ridges, moments.weight), problem)
    return moments, coef, errors


def _dual(
    X: Array, Y: Array, weights: Array | None, ridges: Array, intercept: bool
) -> tuple[Moments, Array, Array]:
    moments, _, root, A, B, ones = rooted(X, Y, weights, intercept)
    gram, size = filled_gram(A, root, ones)

    def evaluate(basis: Array, gains: Array, ridges: Array, problem: Any) -> tuple[Array, Array]:
        # With G the inverse, residuals are ridge·GB, and 1 − leverage is ridge·diag G: no
        # difference is taken, though the fit all but interpolates.
        A, B, ones, size, copies, weight = problem
        dual = einsum("en,re,et->rnt", basis, gains, matmul(basis, B))
        inverse = matmul(gains, jnp.square(basis)) - jnp.outer(1 / (size + ridges), ones**2)
        kept = (copies - 1)[None] + ridges[:, None] * inverse
        left_out = dual * divide(jnp.outer(ridges, copies), kept)[..., None]
        return einsum("nd,rnt->rdt", A, dual), jnp.square(left_out).sum(1) / weight

    problem = A, B, ones, size, jnp.where(root > 1, root**2, 1), moments.weight
    coef, errors = _along(evaluate, gram, ridges, problem)
    return moments, coef, errors


def _along(evaluate: Callable[..., Any], matrix: Array, penalties: Array, problem: Any) -> Any:
    """``evaluate(basis, gains, ...)``, where (matrix + penalty·I)⁻¹ = basisᵀ diag(gains) basis."""

    def whitener(matrix: Array, penalty: Array) -> Array:
        return linalg.inverse_cholesky(matrix + penalty * jnp.eye(len(matrix), dtype=matrix.dtype))

    def together(matrix: Array, penalties: Array, problem: Any) -> Any:
        # Whitening at a middle penalty first keeps the eigenvalues accurate whatever the units.
        middle = jnp.sqrt(penalties.min()) * jnp.sqrt(penalties.max())
        rough = whitener(matrix, middle)
        values, axes = jnp.linalg.eigh(matmul(rough, rough.T))
        basis = matmul(axes.T, rough)
        gains = 1 / (1 + (penalties - middle)[:, None] * values[None])
        variance = linalg.diagonal(matrix) + middle
        blur = gains * linalg.noise_share(basis, linalg.noise(variance, 0 * variance))[None]
        usable = ((gains > 0) & (blur < 0.1)).all(1, keepdims=True)
        return evaluate(basis, jnp.where(usable, gains, jnp.nan), penalties, problem)

    def one_by_one(_: Any, matrix: Array, penalties: Array, problem: Any) -> Any:
        # Eigenvectors have no derivative where eigenvalues tie, but each solution does.
        def one(penalty: Array) -> Any:
            gains = jnp.ones_like(matrix[:1])
            result = evaluate(whitener(matrix, penalty), gains, penalty[None], problem)
            return jax.tree.map(lambda a: a[0], result)

        return lax.map(jax.checkpoint(one), penalties)

    return differentiate_as(together, one_by_one)(matrix, penalties, problem)
