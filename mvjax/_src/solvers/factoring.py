"""Factoring covariances that are not near singular: the usual case.

All models share one rule. A direction with no variance within the classes is left out, provided
that the class means agree in it. If they do not, the classes are separated with no variance at all,
and no normal model describes them. Here that is settled for constant columns. Any other case goes
to `refinement`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._src.core import faults
from mvjax._src.core.dtypes import epsilon
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Status
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import diagonal, from_diagonal, safe_divide, safe_sqrt
from mvjax._src.linalg.cholesky import whitener_of
from mvjax._src.linalg.structures import Diagonal, Full
from mvjax._src.solvers.centroids import Centroids


class Conditioning(NamedTuple):
    """How far one factorisation can be trusted, in each whitened coordinate.

    Attributes:
        improvable: Whether a second pass over the rows would add digits that are worth having.
        unresolved: Whether there is too little variance for the factor to be used at all.
    """

    improvable: Bool[Array, "#k d"]
    unresolved: Bool[Array, "#k d"]


def factor_diagonal(
    variances: Float[Array, "#k d"], centroids: Centroids
) -> tuple[Diagonal, Checks]:
    """Independent features, with those that are constant in every class left out."""
    varies, checks = varying_columns(variances, centroids)
    scales = jnp.where(varies[None], safe_divide(1.0, safe_sqrt(variances)), 0)
    return Diagonal(values=variances, scales=scales), checks


def factor_full(
    matrices: Float[Array, "#k d d"], centroids: Centroids
) -> tuple[Full, Float[Array, "d d"], Conditioning, Checks]:
    """One Cholesky factorisation of each covariance; their null space; and their conditioning."""
    variances = diagonal(matrices)
    varies, checks = varying_columns(variances, centroids)
    whiteners = whitener_of(matrices, varies)
    conditioning = conditioning_of(whiteners, centroids.class_columns(variances))
    null_space = from_diagonal((~varies).astype(variances.dtype))
    return Full.from_whiteners(matrices, whiteners), null_space, conditioning, checks


def conditioning_of(whiteners: Float[Array, "#k d d"], columns: rank.Columns) -> Conditioning:
    """How far the whiteners that one Cholesky factorisation gave can be trusted."""
    variances, noise = columns.variance, 2 * rank.rounding_noise(*columns)
    margin = rank.resolution(variances) / rank.tolerable_share(variances) * variances
    margin += rank.full_precision_variance(variances)  # a second pass scales the rows up first
    return Conditioning(*(~(rank.noise_share(whiteners, n) < 1) for n in (noise + margin, noise)))


def varying_columns(
    variances: Float[Array, "#k d"], centroids: Centroids
) -> tuple[Bool[Array, " d"], Checks]:
    """Which columns vary within classes. A constant one must not tell the classes apart."""
    variances, centroids = lax.stop_gradient((variances, centroids))
    columns = centroids.columns(variances)
    checks: list[Checks] = []
    if len(centroids.means) > 1:
        in_the_means = rank.rounding_noise(
            columns.variance[None], jnp.abs(centroids.means) + jnp.abs(centroids.centre)[None]
        )
        standardised = centroids.offsets * lax.rsqrt(in_the_means)
        separates = ~((centroids.shares[:, None] * jnp.square(standardised)).sum(0) <= 1)
        checks.append(faults.flag_column(~columns.varies & separates, Status.ZERO_VARIANCE))
    if len(variances) > 1:
        flat = columns.varies[None] & ~centroids.class_columns(variances).varies
        checks.append(faults.flag_column(flat, Status.SINGULAR_CLASS, by_class=True))
    return columns.varies, checks


def outweighs_underflow(variances: Array) -> Bool[Array, ""]:
    """Whether all ``variances`` are so large that what a pass lost to underflow does not matter."""
    # With any weights that are not themselves too small, underflow costs a variance at most eps².
    return variances.min() > 1024 * epsilon(variances) ** 2
