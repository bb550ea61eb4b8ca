"""Ridge regression for many penalties at once, with exact leave-one-out error."""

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
    if len(X) < X.shape[1]:
        path = _wide(defuse(X, weights).astype(dtype), Y, weights, ridges, intercept)
    else:
        path = _tall(X, Y, weights, ridges, intercept)
    names = "coef", "intercept", "loo_error"
    fields = {name: _status.spoil(path.fault, getattr(path, name)) for name in names}
    return path.replace(
        **{name: a[..., 0] if jnp.ndim(y) == 1 else a for name, a in fields.items()}
    )


def _tall(X: Array, Y: Array, weights: Array | None, ridges: Array, intercept: bool) -> RidgePath:
    d = X.shape[1]
    moments = joint_moments(X, Y, weights=weights)
    second, mean = second_moments(moments, intercept), moments.mean * float(intercept)
    eye = jnp.eye(d, dtype=second.dtype)

    def evaluate(basis: Array, gains: Array, problem: Any) -> tuple[Array, Array]:
        """Given (Σ + penalty·I)⁻¹ = basisᵀ diag(gains) basis, for each penalty."""
        second, mean, weight, rows = problem
        coef = einsum("ed,re,et->rdt", basis, gains, matmul(basis, second[:d, d:]))

        def block(params: Any, rows: Any) -> Array:
            basis, gains, coef, mean, weight = params
            x, y = (a.astype(mean.dtype) for a in defuse(rows[:2], rows[2]))
            w = jnp.ones_like(x[:, 0]) if rows[2] is None else rows[2].astype(x.dtype)
            u = x - mean[None, :d]
            leverage = (matmul(jnp.square(matmul(u, basis.T)), gains.T) + float(intercept)) / weight
            residuals = (y - mean[None, d:])[:, None] - einsum("nd,rdt->nrt", u, coef)
            left_out = residuals / (1 - jnp.where(w < 1, w, 1)[:, None] * leverage)[..., None]
            return (w[:, None, None] * left_out * left_out).sum(0) / weight

        size = blocks(max(d, len(gains) * Y.shape[1]))
        return coef, sum_rows(block, (basis, gains, coef, mean, weight), rows, size)

    def together(penalties: Array, problem: Any) -> tuple[Array, Array]:
        # Whitening at a middle penalty first keeps the eigenvalues accurate whatever the units.
        middle = jnp.sqrt(penalties.min()) * jnp.sqrt(penalties.max())
        whitener = linalg.inverse_cholesky(problem[0][:d, :d] + middle * eye)
        values, axes = jnp.linalg.eigh(matmul(whitener, whitener.T))
        basis = matmul(axes.T, whitener)
        gains = 1 / (1 + (penalties - middle)[:, None] * values[None])
        variance = linalg.diagonal(problem[0])[:d] + middle
        blur = gains * linalg.noise_share(basis, linalg.noise(variance, 0 * variance))[None]
        usable = ((gains > 0) & (blur < 0.1)).all(1, keepdims=True)
        return evaluate(basis, jnp.where(usable, gains, jnp.nan), problem)

    def one_by_one(_: Any, penalties: Array, problem: Any) -> tuple[Array, Array]:
        # Eigenvectors have no derivative where eigenvalues tie, but each solution does.
        def one(penalty: Array) -> Any:
            basis = linalg.inverse_cholesky(problem[0][:d, :d] + penalty * eye)
            return jax.tree.map(lambda a: a[0], evaluate(basis, jnp.ones_like(eye[:1]), problem))

        return lax.map(jax.checkpoint(one), penalties)

    problem = second, mean, moments.weight, (X, Y, weights)
    coef, errors = differentiate_as(together, one_by_one)(divide(ridges, moments.weight), problem)
    return RidgePath(
        ridges=ridges,
        coef=coef,
        intercept=mean[None, d:] - einsum("d,rdt->rt", mean[:d], coef),
        loo_error=errors,
        fault=_status.first(
            moments.fault,
            _status.flag(moments.count < 2, Status.TOO_FEW_ROWS),
            _status.flag(~((ridges > 0) & (ridges < jnp.inf)), Status.BAD_PENALTY),
            _status.flag(jnp.isnan(errors).all(), Status.ILL_CONDITIONED),
        ),
    )


def _wide(X: Array, Y: Array, weights: Array | None, ridges: Array, intercept: bool) -> RidgePath:
    """Every solution lies in the span of the rows, so solve in an orthonormal basis of that."""
    w = jnp.ones_like(X[:, 0]) if weights is None else weights.astype(X.dtype)
    centre = divide(matmul(w, X), w.sum()) * float(intercept)
    U = X - centre[None]
    span = jnp.linalg.qr(lax.stop_gradient(U).T)[0]
    Z = matmul(U, span)
    path = _tall(Z, Y, weights, ridges, intercept)
    # Zero in value, this term is the derivative of the span: β = Uᵀ(w·residuals) / ridge.
    fitted = path.intercept[:, None] + einsum("nm,rmt->rnt", Z, path.coef)
    dual = w[None, :, None] * (defuse(Y, weights).astype(X.dtype)[None] - fitted)
    outside = U - matmul(Z, span.T)
    drift = (
        einsum("nd,rnt->rdt", outside - lax.stop_gradient(outside), dual) / ridges[:, None, None]
    )
    coef = einsum("dm,rmt->rdt", span, path.coef) + drift
    return path.replace(coef=coef, intercept=path.intercept - einsum("d,rdt->rt", centre, coef))
