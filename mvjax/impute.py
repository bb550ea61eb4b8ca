"""Fill NaNs with column means, or by regression on each row's other features.

>>> gappy = X.at[::7, 2].set(jnp.nan)
>>> filled = mv.impute.transform(mv.impute.fit(gappy), gappy)
>>> bool(jnp.abs(filled - X).max() < 1)
True
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from mvjax import _checks, _status
from mvjax._checks import Points, Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import gaps, linalg
from mvjax._kernels.blocks import map_points
from mvjax._kernels.products import divide, matmul, sqrt, working_dtype
from mvjax._record import Record
from mvjax._status import Status
from mvjax.moments import Moments
from mvjax.moments._algebra import require

__all__ = ["Imputer", "fit", "from_moments", "transform"]

_METHODS = ("mean", "regression")


class Imputer(Record):
    """The normal that gaps are filled from.

    Attributes:
        mean: The column means; 0 for a column with no observed value.
        covariance: The maximum-likelihood covariance, or None for mean imputation.
        n_iter: How many EM steps were taken.
        converged: Whether the last of them moved the estimate by less than ``tol``.
    """

    mean: Float[Array, " d"]
    covariance: Float[Array, "d d"] | None
    n_iter: Int[Array, ""]
    converged: Bool[Array, ""]


@compiled("method")
def fit(
    X: Rows,
    *,
    method: str = "regression",
    weights: Weights = None,
    max_iter: ArrayLike = 1000,
    tol: ArrayLike | None = None,
) -> Imputer:
    """Estimate a normal from rows with NaNs: its mean from the observed values, or all by EM.

    EM stops once no mean or covariance moves by more than ``tol``, in units of the columns'
    deviations. The default is 2e-5 in float32 and 4e-11 in float64. Its loop has forward
    derivatives but no reverse ones.
    """
    _checks.choice("method", method, _METHODS)
    X = _checks.rows(X)
    weights, dtype = _checks.weights(weights, X), working_dtype(X)
    weight, mean, variance = gaps.observed_moments(X, weights)
    fault = _status.first(
        _status.of_weights(weights),
        _status.flag_column(~jnp.isfinite(variance), Status.NOT_FINITE),
        _status.flag(weight <= 0, Status.TOO_FEW_ROWS),
    )
    start = Imputer(mean=mean, covariance=None, fault=fault, **_settled())
    if method == "mean":
        return start

    _checks.room("The covariance", (len(mean),) * 2, dtype, "Use method='mean'")
    eps = float(jnp.finfo(dtype).eps)
    (tol,) = _checks.scalars(mean, tol=eps ** (2 / 3) if tol is None else tol)
    scale = jnp.where(variance > linalg.noise(variance, mean), divide(1.0, sqrt(variance)), 0)
    pairs = scale[:, None] * scale[None]

    def step(now: Imputer) -> Imputer:
        assert now.covariance is not None
        precision, floored = _precision(now)
        first, second = gaps.expected_sums(X, weights, now.mean, precision)
        shift = jnp.where(scale > 0, first / weight, 0)
        covariance = jnp.where(pairs > 0, second / weight - shift[:, None] * shift[None], 0)
        covariance = (covariance + covariance.T) / 2
        mean = now.mean + shift
        moves = jnp.abs(mean - now.mean) * scale, jnp.abs(covariance - now.covariance) * pairs
        # Next to a floored column, the steps themselves are only this accurate.
        enough = jnp.where(floored, jnp.maximum(tol, eps**0.5), tol)
        converged = ~(jnp.maximum(moves[0].max(), moves[1].max()) > enough)
        return now.replace(
            mean=mean, covariance=covariance, n_iter=now.n_iter + 1, converged=converged
        )

    model = lax.while_loop(
        lambda now: ~now.converged & (now.n_iter < jnp.asarray(max_iter, jnp.int32)),
        step,
        start.replace(covariance=linalg.from_diagonal(variance), converged=jnp.array(False)),
    )
    lost = _status.flag(~jnp.isfinite(model.mean), Status.SINGULAR)
    return model.replace(fault=_status.first(fault, lost))


@compiled("method")
def from_moments(moments: Moments, *, method: str = "regression") -> Imputer:
    """An imputer from the moments of complete rows."""
    _checks.choice("method", method, _METHODS)
    require(moments, classes=False, full=method == "regression")
    fault = _status.first(moments.fault, _status.flag(moments.weight <= 0, Status.TOO_FEW_ROWS))
    covariance = moments.covariance() if method == "regression" else None
    return Imputer(mean=moments.mean, covariance=covariance, fault=fault, **_settled())


@compiled()
def transform(model: Imputer, X: Points) -> Float[Array, "*n d"]:
    """``X`` with each NaN at its mean: given the row's other features, under regression.

    A row with no observed value gets the mean. Observed values come back unchanged.
    """
    X = _checks.points(X, model, model.mean.shape[-1])
    mean = _status.spoil(model.fault, model.mean)
    if model.covariance is None:
        dtype = working_dtype(X, mean)
        return jnp.where(
            jnp.isnan(X), jnp.broadcast_to(mean, X.shape).astype(dtype), X.astype(dtype)
        )
    return map_points(lambda X: gaps.fill_gaps(X, mean, _precision(model)[0]), X)


def _settled() -> dict[str, Any]:
    return {"n_iter": jnp.int32(0), "converged": jnp.array(True)}


def _precision(model: Imputer) -> tuple[Float[Array, "d d"], Bool[Array, ""]]:
    """Σ⁻¹, and whether a redundant column needed a floor under its variance to have one.

    Such a column cannot be dropped, since it is the best guide to a gap in its twin. A constant
    column is independent of the rest, so any variance serves it.
    """
    assert model.covariance is not None
    variance = linalg.diagonal(model.covariance)
    constant = variance <= linalg.noise(variance, model.mean)
    floor = jnp.where(constant, 1, float(jnp.finfo(variance.dtype).eps) ** 0.5 * variance)
    kept, _ = linalg.reveal(model.covariance, floor)
    whitener = linalg.inverse_cholesky(
        model.covariance + linalg.from_diagonal(jnp.where(kept, 0, floor))
    )
    return matmul(whitener.T, whitener), (~kept & ~constant).any()
