"""Fill NaNs with column means, or by regression on each row's other features."""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core import checks, faults, validators
from mvjax._src.core import options as settings
from mvjax._src.core.branching import refine_if
from mvjax._src.core.checks import Points, Rows, Weights
from mvjax._src.core.compiled import compiled, staged
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.records import Record
from mvjax._src.core.status import Fault, Status
from mvjax._src.models.impute.em import observed_moments, run_em
from mvjax._src.models.impute.floor import (
    check_moments,
    check_rows,
    floored_precision,
    rank_above_floor,
)
from mvjax._src.moments.record import Moments, check_form
from mvjax._src.moments.rows import summarise
from mvjax._src.ops.fill_gaps import Normal, fill_gaps
from mvjax._src.ops.runtime.batch import Batch

_Method = Literal["mean", "regression"]


class Imputer(Record):
    """The normal that gaps are filled from.

    Attributes:
        mean: The column means; 0 for a column with no observed value.
        covariance: The maximum-likelihood covariance, or None for mean imputation.
        rank: How many directions have more variance than the floor that filling puts under them.
        n_iter: How many EM steps were taken.
        converged: Whether the last of them moved the estimate by less than ``tol``.
    """

    mean: Float[Array, " d"]
    covariance: Float[Array, "d d"] | None
    n_iter: Int[Array, ""]
    converged: Bool[Array, ""]

    @property
    def rank(self) -> Int[Array, ""] | None:
        return None if self.covariance is None else rank_above_floor(self.mean, self.covariance)


@staged("method")
def fit(
    X: Rows,
    *,
    method: _Method = "regression",
    weights: Weights = None,
    max_iter: ArrayLike = 1000,
    tol: ArrayLike | None = None,
) -> Imputer:
    """Estimate a normal from rows with NaNs.

    Args:
        X: n × d rows, with NaN for each missing value.
        method: ``"mean"`` takes each column's observed mean. ``"regression"`` finds the mean and
            covariance by EM, whose loop has forward derivatives but no reverse ones.
        weights: How many copies of each row there are; by default one.
        max_iter: The most EM steps to take.
        tol: EM stops once no mean or covariance moves by more than this, in units of the columns'
            deviations. The default is 2e-5 in float32 and 4e-11 in float64. Redundant columns need
            only settle to √eps.

    Returns:
        The imputer. Its ``converged`` says whether EM finished. Its status is ``ILL_CONDITIONED``
        if a column is known from a difference of others that is too small for the rows' type.

    >>> bool(mv.impute.fit(X.at[::7, 2].set(jnp.nan)).converged)
    True
    """
    checks.choice("method", method, get_args(_Method))
    rows = Batch.checked(X, weights=weights)
    model, floored = _fit(rows, method, max_iter, tol)
    return _with_floor_checked(model, floored, rows)


@staged("method")
def from_moments(moments: Moments, *, method: _Method = "regression") -> Imputer:
    """An imputer from the moments of complete rows.

    Args:
        moments: The result of :func:`mvjax.moments.compute`.
        method: As in :func:`fit`.

    Returns:
        The imputer.

    >>> mv.impute.from_moments(mv.moments.compute(X)).covariance.shape
    (4, 4)
    """
    checks.choice("method", method, get_args(_Method))
    check_form(moments, classes=False, full=method == "regression")
    model, floored = _from_moments(moments, method)
    return _with_floor_checked(model, floored, moments)


@compiled()
def transform(model: Imputer, X: Points) -> Float[Array, "*n d"]:
    """Replace each NaN by its mean: given the row's other features, under regression.

    Args:
        model: The imputer.
        X: Points of d features, with any leading axes.

    Returns:
        ``X`` with its observed values unchanged. A row with none gets the mean.

    >>> imputer = mv.impute.from_moments(mv.moments.compute(X))
    >>> round(float(mv.impute.transform(imputer, X.at[0, 2].set(jnp.nan))[0, 2]), 1)
    1.5
    """
    X = checks.points(X, model, model.mean.shape[-1])
    mean = faults.nan_if_faulty(model.fault, model.mean)
    if model.covariance is None:
        dtype = working_dtype(X, mean)
        return jnp.where(
            jnp.isnan(X), jnp.broadcast_to(mean, X.shape).astype(dtype), X.astype(dtype)
        )
    precision, _ = floored_precision(model.mean, model.covariance)
    return fill_gaps.at_points(Normal(mean=mean, precision=precision), X)


def default_tol(dtype: DTypeLike) -> float:
    """The ``tol`` of :func:`fit` for rows of this type."""
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


@functools.partial(jax.jit, static_argnames="method")
def _fit(
    rows: Batch, method: _Method, max_iter: ArrayLike, tol: ArrayLike | None
) -> tuple[Imputer, Bool[Array, ""]]:
    """The imputer, and whether its variances needed a floor."""
    weight, mean, variance = observed_moments(rows)
    fault = faults.first(
        validators.of_weights(rows.weights),
        validators.of_sums(mean, variance),
        faults.flag(weight <= 0, Status.TOO_FEW_ROWS),
    )
    if method == "mean":
        return _without_em(mean, None, fault), jnp.array(False)

    checks.size_limit("The covariance", (len(mean),) * 2, mean.dtype, "Use method='mean'")
    (tol,) = checks.scalars(mean, tol=default_tol(mean.dtype) if tol is None else tol)
    estimate, n_iter, converged = run_em(rows, weight, mean, variance, max_iter, tol)
    lost = faults.flag(~jnp.isfinite(estimate.mean), Status.SINGULAR)
    at_means = rows._replace(X=jnp.where(jnp.isnan(rows.X), mean[None], rows.X.astype(mean.dtype)))
    out_of_range = summarise(lax.stop_gradient(at_means), diagonal=True).fault
    return Imputer(
        mean=estimate.mean,
        covariance=estimate.covariance,
        n_iter=n_iter,
        converged=converged,
        fault=faults.first(fault, out_of_range, lost),
    ), estimate.floored


@functools.partial(jax.jit, static_argnames="method")
def _from_moments(moments: Moments, method: _Method) -> tuple[Imputer, Bool[Array, ""]]:
    fault = faults.first(moments.fault, faults.flag(moments.weight <= 0, Status.TOO_FEW_ROWS))
    if method == "mean":
        return _without_em(moments.mean, None, fault), jnp.array(False)
    covariance = moments.covariance()
    _, floored = floored_precision(moments.mean, covariance)
    return _without_em(moments.mean, covariance, fault), floored


def _without_em(mean: Array, covariance: Array | None, fault: Fault) -> Imputer:
    return Imputer(
        mean=mean,
        covariance=covariance,
        n_iter=jnp.int32(0),
        converged=jnp.array(True),
        fault=fault,
    )


def _with_floor_checked(model: Imputer, floored: Array, source: Batch | Moments) -> Imputer:
    """``model``, with a fault if it is ``floored`` and that may spoil what it fills in."""
    if model.covariance is None:
        return model
    if not settings.current().refine:
        fault = faults.first(model.fault, faults.flag(floored, Status.UNRESOLVED))
        return model.replace(fault=fault)
    if isinstance(source, Moments):
        fault = refine_if(floored, check_moments, model.fault, lax.stop_gradient(source))
    else:
        fixed = lax.stop_gradient((model.mean, model.covariance, source))
        fault = refine_if(floored, check_rows, model.fault, *fixed)
    return model.replace(fault=fault)
