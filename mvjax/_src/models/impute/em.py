"""EM for one normal, from rows with gaps."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core.dtypes import epsilon, working_dtype
from mvjax._src.core.transforms import varying_like
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import diagonal, from_diagonal, safe_divide, safe_sqrt
from mvjax._src.models.impute.floor import floored_precision
from mvjax._src.ops.expected_sums import ExpectedSums, expected_sums
from mvjax._src.ops.fill_gaps import Normal
from mvjax._src.ops.observed_sums import observed_sums
from mvjax._src.ops.runtime.batch import Batch


def observed_moments(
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


def run_em(
    rows: Batch, weight: Array, mean: Array, variance: Array, max_iter: ArrayLike, tol: Array
) -> _Progress:
    """EM from independent columns with this ``mean`` and ``variance``."""
    varies = rank.Columns(variance, mean).varies
    scale = jnp.where(varies, safe_divide(1.0, safe_sqrt(variance)), 0)

    def step(progress: _Progress) -> _Progress:
        old = progress.estimate
        sums = expected_sums(Normal(mean=old.mean, precision=old.precision), rows)
        new = _maximise(sums, old.mean, weight, varies)
        # In the columns that need the floor, the steps themselves are only accurate to about √eps.
        noise = 8 * epsilon(mean) * diagonal(old.precision) * variance
        enough = jnp.maximum(
            tol, jnp.where(old.floored, jnp.minimum(noise, epsilon(mean) ** 0.5), 0)
        )
        moves = jnp.abs(new.covariance - old.covariance) * jnp.outer(scale, scale)
        unsettled = (moves > jnp.maximum(enough[:, None], enough[None])).any()
        unsettled |= (jnp.abs(new.mean - old.mean) * scale > enough).any()
        return _Progress(new, progress.n_iter + 1, ~unsettled)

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
    return _Estimate(mean, covariance, *floored_precision(mean, covariance))
