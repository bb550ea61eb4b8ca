"""Fill NaNs with column means, or by regression on each row's other features."""

from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core import checks, faults, validators
from mvjax._src.core.checks import Points, Rows, Weights
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import epsilon, working_dtype
from mvjax._src.core.options import options
from mvjax._src.core.records import Record
from mvjax._src.core.status import Fault, Status
from mvjax._src.core.transforms import varying_like
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import diagonal, from_diagonal, matmul, safe_divide, safe_sqrt
from mvjax._src.linalg.lapack import finite_or_zero
from mvjax._src.moments.record import Moments, check_form
from mvjax._src.moments.statistics import as_moments
from mvjax._src.ops.expected_sums import ExpectedSums, expected_sums
from mvjax._src.ops.fill_gaps import Normal, fill_gaps
from mvjax._src.ops.observed_sums import observed_sums
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers import estimator
from mvjax._src.solvers.problem import Task
from mvjax._src.solvers.regularisation import Blend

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
        return None if self.covariance is None else _rank(self.mean, self.covariance)


@compiled("method")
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
            deviations. The default is 2e-5 in float32 and 4e-11 in float64.

    Returns:
        The imputer. Its ``converged`` says whether EM finished.

    >>> bool(mv.impute.fit(X.at[::7, 2].set(jnp.nan)).converged)
    True
    """
    checks.choice("method", method, get_args(_Method))
    rows = Batch.checked(X, weights=weights)
    weight, mean, variance = _observed_moments(rows)
    fault = faults.first(
        validators.of_weights(rows.weights),
        validators.of_sums(mean, variance),
        faults.flag(weight <= 0, Status.TOO_FEW_ROWS),
    )
    if method == "mean":
        return _without_em(mean, None, fault)

    checks.size_limit("The covariance", (len(mean),) * 2, mean.dtype, "Use method='mean'")
    (tol,) = checks.scalars(mean, tol=default_tol(mean.dtype) if tol is None else tol)
    estimate, n_iter, converged = _run_em(rows, weight, mean, variance, max_iter, tol)
    lost = faults.flag(~jnp.isfinite(estimate.mean), Status.SINGULAR)
    return Imputer(
        mean=estimate.mean,
        covariance=estimate.covariance,
        n_iter=n_iter,
        converged=converged,
        fault=faults.first(fault, lost),
    )


@compiled("method")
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
    fault = faults.first(moments.fault, faults.flag(moments.weight <= 0, Status.TOO_FEW_ROWS))
    covariance = moments.covariance() if method == "regression" else None
    return _without_em(moments.mean, covariance, fault)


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
    precision, _ = _precision(model.mean, model.covariance)
    return fill_gaps.at_points(Normal(mean=mean, precision=precision), X)


def default_tol(dtype: DTypeLike) -> float:
    """The ``tol`` of :func:`fit` for rows of this type."""
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


def _without_em(mean: Array, covariance: Array | None, fault: Fault) -> Imputer:
    return Imputer(
        mean=mean,
        covariance=covariance,
        n_iter=jnp.int32(0),
        converged=jnp.array(True),
        fault=fault,
    )


def _observed_moments(
    rows: Batch,
) -> tuple[Float[Array, ""], Float[Array, " d"], Float[Array, " d"]]:
    """The rows' weight, and each column's mean and variance over the entries that it has."""
    mean = jnp.zeros(rows.X.shape[1], working_dtype(rows.X))
    for _ in range(2):  # the second pass, about the first one's mean, restores the lost digits
        sums = observed_sums(mean, rows)
        shift = safe_divide(sums.first, sums.observed)
        mean += shift
    return sums.weight, mean, jnp.maximum(safe_divide(sums.second, sums.observed) - shift**2, 0)


class _Estimate(NamedTuple):
    """A normal, and whether its precision needed a floor under the variances."""

    mean: Float[Array, " d"]
    covariance: Float[Array, "d d"]
    precision: Float[Array, "d d"]
    floored: Bool[Array, ""]


class _Progress(NamedTuple):
    """Where EM stands."""

    estimate: _Estimate
    n_iter: Int[Array, ""]
    converged: Bool[Array, ""]


def _run_em(
    rows: Batch, weight: Array, mean: Array, variance: Array, max_iter: ArrayLike, tol: Array
) -> _Progress:
    """EM from independent columns with this ``mean`` and ``variance``."""
    varies = rank.Columns(variance, mean).varies
    scale = jnp.where(varies, safe_divide(1.0, safe_sqrt(variance)), 0)

    def step(progress: _Progress) -> _Progress:
        old = progress.estimate
        sums = expected_sums(Normal(mean=old.mean, precision=old.precision), rows)
        new = _maximise(sums, old.mean, weight, varies)
        move = jnp.maximum(
            (jnp.abs(new.mean - old.mean) * scale).max(),
            (jnp.abs(new.covariance - old.covariance) * jnp.outer(scale, scale)).max(),
        )
        # Next to a floored column, the steps themselves are only this accurate.
        enough = jnp.where(old.floored, jnp.maximum(tol, epsilon(mean) ** 0.5), tol)
        return _Progress(new, progress.n_iter + 1, ~(move > enough))

    def unfinished(progress: _Progress) -> Bool[Array, ""]:
        return ~progress.converged & (progress.n_iter < jnp.asarray(max_iter, jnp.int32))

    precision = from_diagonal(jnp.where(varies, scale**2, 1))
    independent = _Estimate(mean, from_diagonal(variance), precision, floored=jnp.array(False))
    start = _Progress(independent, jnp.int32(0), converged=jnp.array(False))
    return lax.while_loop(unfinished, step, varying_like(start, mean))


def _maximise(sums: ExpectedSums, centre: Array, weight: Array, varies: Array) -> _Estimate:
    """The M step, from sums about ``centre``. Only a column that ``varies`` gets any variance."""
    shift = jnp.where(varies, sums.first / weight, 0)
    covariance = sums.second / weight - jnp.outer(shift, shift)
    covariance = jnp.where(varies[:, None] & varies[None], (covariance + covariance.T) / 2, 0)
    mean = centre + shift
    return _Estimate(mean, covariance, *_precision(mean, covariance))


def _precision(mean: Array, covariance: Array) -> tuple[Float[Array, "d d"], Bool[Array, ""]]:
    """Σ⁻¹, and whether the variances needed a floor to have one.

    A redundant column cannot be dropped, since it is the best guide to a gap in its twin. So if
    some direction is near null, every variance gains √eps of itself, whatever the columns' order.
    A constant column is independent of the rest, so any variance serves it.
    """
    moments = as_moments(mean[None], covariance[None], [], pooled=True)

    def whitener_with(floor: Array) -> Array:
        with options(refine=False):  # the floor takes the place of a rank
            found = estimator.estimate(
                Task(), Blend.as_given(mean)._replace(added=floor[None]), None, moments
            )
        structure, _, null_space, *_ = found.factors
        assert null_space is not None
        return structure.whitener_arrays()[0] + null_space

    columns = rank.Columns(diagonal(covariance), mean)
    floor = jnp.where(columns.varies, epsilon(mean) ** 0.5 * columns.variance, 0)
    floored = rank.noise_share(whitener_with(floor), floor).sum() > 0.5
    whitener = whitener_with(jnp.where(floored, floor, 0))
    return matmul(whitener.T, whitener), floored


@jax.jit
def _rank(mean: Array, covariance: Array) -> Int[Array, ""]:
    columns = rank.Columns(diagonal(covariance), mean)
    scale = jnp.where(columns.varies, 1 / columns.own_units(), 0)
    values = jnp.linalg.eigvalsh(
        finite_or_zero(covariance * scale[..., None] * scale[..., None, :])
    )
    return (values > epsilon(values) ** 0.5).sum(-1, dtype=jnp.int32)
