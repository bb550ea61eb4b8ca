"""Eigenvectors, with derivatives that survive tied eigenvalues."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._core.dtypes import epsilon
from mvjax._linalg.arithmetic import diagonal, matmul, safe_divide


@jax.custom_jvp
def principal_axes(a: Float[Array, "k d"]) -> tuple[Float[Array, " r"], Float[Array, "d r"]]:
    """The min(k, d) leading eigenvalues of aᵀa, largest first, and their eigenvectors.

    Tied eigenvalues have no preferred vectors, so their derivative takes no turn within a tie.
    That keeps the ones tied at zero from putting NaN in the derivative of the others.
    """
    _, singular, axes = jnp.linalg.svd(a, full_matrices=False)
    return singular**2, axes.T


@principal_axes.defjvp
def _(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (a,), (da,) = primals, tangents
    values, axes = principal_axes(a)
    pushed = matmul(da.T, matmul(a, axes)) + matmul(a.T, matmul(da, axes))
    within = matmul(axes.T, pushed)

    def inverse_unless_tied(gap: Array) -> Array:
        tied = jnp.abs(gap) <= 8 * epsilon(a) * jnp.sqrt(values[0] * values)[None]
        return safe_divide(1.0, jnp.where(tied, 0, gap))

    turn = matmul(axes, within * inverse_unless_tied(values[None] - values[:, None]))
    tilt = (pushed - matmul(axes, within)) * inverse_unless_tied(values[None])
    return (values, axes), (diagonal(within), turn + tilt)
