"""Factoring within-class covariances that are not near singular: the usual case.

Normals, classifiers and Fisher's projection share one rule. A direction with no variance within
the classes is left out, provided that the class means agree in it. If they do not, the classes are
separated with no variance at all, and no normal model describes them. Here that is settled for
constant columns. Any other doubt goes to `refinement`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._core import status
from mvjax._core.status import Fault, Status
from mvjax._estimation.layout import Layout
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import diagonal, from_diagonal, safe_divide, safe_sqrt
from mvjax._linalg.cholesky import whitener_of
from mvjax._linalg.structures import Covariances, Diagonal, Full


class Factored(NamedTuple):
    """Factored covariances, and what was found on the way.

    Attributes:
        null_space: For full covariances, the directions left out, as the rows that the whiteners
            leave at zero. They are orthonormal once the columns are standardised.
        doubtful: Whether a covariance is too near singular for this factorisation to be used.
    """

    structure: Covariances
    null_space: Float[Array, "d d"] | None
    fault: Fault
    doubtful: Bool[Array, ""]


def factor_diagonal(variances: Float[Array, "#k d"], layout: Layout) -> Factored:
    """Independent features, with those that are constant in every class left out."""
    varies, fault = varying_columns(variances, layout)
    scales = jnp.where(varies[None], safe_divide(1.0, safe_sqrt(variances)), 0)
    return Factored(Diagonal(values=variances, scales=scales), None, fault, jnp.array(False))


def factor_full(matrices: Float[Array, "#k d d"], layout: Layout, *, can_reread: bool) -> Factored:
    """One Cholesky factorisation each. If the rows can be read again, less noise is tolerated."""
    variances = diagonal(matrices)
    varies, fault = varying_columns(variances, layout)
    whiteners = whitener_of(matrices, varies)
    noise = 2 * rank.rounding_noise(*layout.class_columns(variances))
    if can_reread:
        noise += rank.resolution(variances) / rank.tolerable_share(variances) * variances
    trusted = rank.is_definite(whiteners, noise)
    structure = Full.from_whiteners(matrices, jnp.where(trusted[:, None, None], whiteners, 0))
    return Factored(structure, from_diagonal((~varies).astype(noise.dtype)), fault, ~trusted.all())


def varying_columns(
    variances: Float[Array, "#k d"], layout: Layout
) -> tuple[Bool[Array, " d"], Fault]:
    """Which columns vary within classes; at fault if a constant one tells classes apart."""
    variances, layout = lax.stop_gradient((variances, layout))
    columns = layout.columns(variances)
    standardised = layout.offsets * lax.rsqrt(rank.rounding_noise(*columns))[None]
    separates = ~((layout.shares[:, None] * jnp.square(standardised)).sum(0) <= 1)
    fault = status.flag_column(~columns.varies & separates, Status.ZERO_VARIANCE)
    if len(variances) == 1:
        return columns.varies, fault
    flat = columns.varies[None] & ~layout.class_columns(variances).varies
    label = status.first_index(flat.any(1))
    column = status.first_index(flat[label])
    flat_class = status.flag(flat, Status.SINGULAR_CLASS, label=label, column=column)
    return columns.varies, status.first(fault, flat_class)
