"""Moments from statistics that were worked out elsewhere."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Real

from mvjax._src.core import checks, faults, validators
from mvjax._src.core.compiled import compiled
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Status
from mvjax._src.linalg import arithmetic, rank
from mvjax._src.linalg.arithmetic import Compensated
from mvjax._src.linalg.cholesky import is_symmetric
from mvjax._src.moments.float_range import of_given_means
from mvjax._src.moments.record import Moments, Totals, from_totals


@compiled()
def from_statistics(
    weight: Real[ArrayLike, "..."],
    mean: Real[ArrayLike, "*k d"],
    covariance: Real[ArrayLike, "..."],
    ddof: ArrayLike = 0,
) -> Moments:
    """The moments of rows that are known only by their number, mean and covariance.

    Args:
        weight: The number of rows, or the sum of their weights: one number, or one for each class.
        mean: d entries, or k × d for classes.
        covariance: d × d, or k × d × d for classes; 1 × d × d if it is pooled over them. An array
            of the shape of ``mean`` holds variances, even if k = d, and gives diagonal moments.
        ddof: What was taken from the weight to give the covariance's divisor.

    Returns:
        Moments that merge with any others of their form. Their ``count`` is the weight, rounded up.

    >>> mv.moments.from_statistics(11, jnp.zeros(2), jnp.eye(2), ddof=1).scatter.tolist()
    [[10.0, 0.0], [0.0, 10.0]]
    """
    mean, covariance = checks.floats(mean=mean, covariance=covariance)
    weight, classes = checks.real("weight", weight).astype(mean.dtype), mean.shape[:-1]
    (ddof,) = checks.scalars(mean, ddof=ddof)
    diagonal, full = covariance.shape == mean.shape, mean.shape + mean.shape[-1:]
    pooled = mean.ndim == 2 and len(mean) > 1 and covariance.shape == (1, *full[1:])
    known_form = diagonal or pooled or covariance.shape == full
    if mean.ndim not in (1, 2) or weight.shape not in ((), classes) or not known_form:
        raise ValueError(
            "Expected a weight, mean and covariance of shapes (), (d,) and (d, d), or (k,), (k, d) "
            f"and (k, d, d), or (1, d, d) if it is pooled; got {weight.shape}, {mean.shape} and "
            f"{covariance.shape}."
        )
    weight = jnp.broadcast_to(weight, classes)
    freedom = jnp.where(weight > 0, weight - ddof, 0)
    divisor = freedom.sum(keepdims=True) if pooled else freedom
    divisor = lax.expand_dims(divisor, range(divisor.ndim, covariance.ndim))
    # The statistics of no rows are often given as NaN.
    mean = jnp.where(weight[..., None] == 0, 0, mean)
    covariance = jnp.where(divisor == 0, 0, covariance)
    given, variances = parameter_checks(mean, covariance), covariance
    if not diagonal:
        variances, covariance = arithmetic.diagonal(covariance), covariance / 2 + covariance.mT / 2
    stack = covariance.reshape(-1, *mean.shape[-1:] * (1 if diagonal else 2))
    noise = 32 * rank.rounding_noise(jnp.abs(variances), 0 * variances).reshape(stack.shape[:2])
    fault = faults.first(
        validators.of_weights(weight),
        given,
        faults.flag_column(variances < 0, Status.INDEFINITE),
        faults.flag_class(rank.is_indefinite(stack, noise), Status.INDEFINITE),
        faults.flag(~(freedom >= 0), Status.TOO_FEW_ROWS),
    )
    totals = Totals(
        *map(Compensated.exactly, (jnp.ceil(weight), weight, mean, divisor * covariance))
    )
    return from_totals(totals, fault, diagonal=diagonal, pooled=pooled)


def parameter_checks(means: jax.Array, covariances: jax.Array) -> Checks:
    """Check that given means are finite, and so are their variances or symmetric covariances."""
    if covariances.ndim == means.ndim:
        variances, sound = covariances, jnp.isfinite(covariances)
    else:
        variances = arithmetic.diagonal(covariances)
        sound = (is_symmetric if means.ndim == 1 else jax.vmap(is_symmetric))(covariances)
    return [
        faults.flag(~jnp.isfinite(means), Status.NOT_FINITE),
        faults.flag(~sound, Status.BAD_COVARIANCE),
        of_given_means(means, variances),
    ]


def as_moments(
    means: jax.Array, covariances: jax.Array, causes: Checks, *, pooled: bool
) -> Moments:
    """Known parameters as classes of unit weight, whose scatters are the covariances themselves."""
    ones, diagonal = jnp.ones_like(means[:, 0]), covariances.ndim == 2
    variances = covariances if diagonal else arithmetic.diagonal(covariances)
    covariances = covariances if diagonal else arithmetic.symmetrised(covariances)
    fault = faults.first(causes, faults.flag_column(variances < 0, Status.INDEFINITE))
    totals = Totals(*map(Compensated.exactly, (ones, ones, means, covariances)))
    return from_totals(totals, fault, diagonal=diagonal, pooled=pooled)
