"""The floor under the variances of nearly redundant columns, and checks that it is harmless."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core import faults
from mvjax._src.core import options as settings
from mvjax._src.core.dtypes import epsilon
from mvjax._src.core.status import Fault, Status
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import diagonal, matmul
from mvjax._src.linalg.lapack import finite_or_zero
from mvjax._src.linalg.structures import Full
from mvjax._src.moments.record import Moments, with_class_axis
from mvjax._src.moments.rows import summarise
from mvjax._src.moments.statistics import as_moments
from mvjax._src.ops.fill_gaps import Normal, fill_gaps
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers import estimator
from mvjax._src.solvers.problem import Task
from mvjax._src.solvers.redundancy import are_indicators
from mvjax._src.solvers.regularisation import Blend, Regularisation


def floored_precision(
    mean: Array, covariance: Array
) -> tuple[Float[Array, "d d"], Bool[Array, ""]]:
    """Σ⁻¹, and whether the variances needed a floor to have one.

    A redundant column cannot be dropped, since it is the best guide to a gap in its twin. So if
    some direction is near null, every variance gains √eps of itself, whatever the columns' order.
    A constant column is independent of the rest, so any variance serves it.
    """
    moments = as_moments(mean[None], covariance[None], [], pooled=True)

    def whitener_with(floor: Array) -> Array:
        with settings.options(refine=False):  # the floor takes the place of a rank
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
def check_rows(fault: Fault, mean: Array, covariance: Array, rows: Batch) -> Fault:
    """:func:`check_moments`, from rows that a normal fills."""
    normal = Normal(mean=mean, precision=floored_precision(mean, covariance)[0])
    filled = rows._replace(X=fill_gaps(normal, rows.X))
    lost = _lost_to_floor(summarise(filled, 1, pooled=True), filled)
    return faults.first(fault, faults.flag_column(lost, Status.ILL_CONDITIONED))


@jax.jit
def check_moments(fault: Fault, moments: Moments) -> Fault:
    """Check that the floor spoils no column, since any may come to have gaps."""
    lost = _lost_to_floor(with_class_axis(moments), None)
    return faults.first(fault, faults.flag_column(lost, Status.ILL_CONDITIONED))


def _lost_to_floor(moments: Moments, rows: Batch | None) -> Bool[Array, " d"]:
    """The columns that the others would predict far better with no floor under the variances.

    Such a column is a small difference of large ones. A rare level of a one-hot block is that too,
    but it is missing only with the whole block.
    """
    found = estimator.estimate(Task(), Regularisation(), rows, moments)
    structure, null = found.factors.structure.first(), found.factors.null_space
    assert isinstance(structure, Full)
    assert null is not None
    columns = found.problem.centroids.columns(structure.variances[None])
    units, floored = columns.own_units(), floored_precision(moments.mean[0], structure.matrices)[0]
    whitener = structure.whiteners * units[None]
    precision = matmul(whitener.T, whitener)
    # A null direction determines each column in which it has a larger part than rounding gives it.
    tilt = rank.resolution(units) ** 2 * jnp.square(precision).sum(0)
    is_determined = jnp.square(null * units[None]).sum(0) > tilt
    at_best = jnp.where(is_determined, 0, 1 / diagonal(precision))
    unexplained = 1 / (diagonal(floored) * columns.variance)
    by_chance = 2 * len(units) / moments.count[0] * unexplained
    if rows is not None:  # a column of a few large values may follow the errors of the fillings
        by_chance *= jnp.maximum(_kurtosis(rows, moments.mean, units) / 3, 1)
    is_lost = columns.varies & (unexplained - at_best > 0.1 + by_chance)
    return is_lost & ~are_indicators(found.problem)


def _kurtosis(rows: Batch, mean: Float[Array, "1 d"], deviation: Array) -> Float[Array, " d"]:
    standard = (rows.X.astype(mean.dtype) - mean) / deviation[None]
    if rows.weights is None:
        return (standard**4).mean(0)
    weights = rows.weights.astype(mean.dtype)[:, None]
    return jnp.where(weights > 0, weights * standard**4, 0).sum(0) / weights.sum()


@jax.jit
def rank_above_floor(mean: Array, covariance: Array) -> Int[Array, ""]:
    columns = rank.Columns(diagonal(covariance), mean)
    scale = jnp.where(columns.varies, 1 / columns.own_units(), 0)
    values = jnp.linalg.eigvalsh(
        finite_or_zero(covariance * scale[..., None] * scale[..., None, :])
    )
    return (values > epsilon(values) ** 0.5).sum(-1, dtype=jnp.int32)
