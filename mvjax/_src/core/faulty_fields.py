"""NaN in a field of a faulty model, which reaches a gradient only if the field is used."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mvjax._src.core.faults import nan_if_faulty
from mvjax._src.core.status import Fault


@jax.custom_jvp
def nan_field_if_faulty(fault: Fault, field: Array) -> Array:
    """:func:`nan_if_faulty`, but for a cotangent of zero, which stays zero.

    So a faulty member of a stack that nothing reads leaves the gradient of the others finite.
    """
    return nan_if_faulty(fault, field)


@nan_field_if_faulty.defjvp
def _(primals: tuple[Fault, Array], tangents: tuple[object, Array]) -> tuple[Array, Array]:
    fault, field = primals
    factor = nan_if_faulty(fault, jnp.ones_like(field))
    # A linear solve is the one operation with a custom transpose that vmap can batch.
    change = lax.custom_linear_solve(
        lambda same: same,
        tangents[1],
        solve=lambda _, tangent: tangent * factor,
        transpose_solve=lambda _, ct: lax.select(ct == 0, ct, ct * factor),
    )
    return field * factor, change
