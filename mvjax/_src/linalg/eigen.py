"""Eigenvectors, with derivatives that survive tied eigenvalues."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mvjax._src.core.dtypes import epsilon
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import diagonal, matmul, safe_divide


@jax.custom_jvp
def principal_axes(
    a: Float[Array, "k d"], most: Int[Array, ""]
) -> tuple[Float[Array, " r"], Float[Array, "d r"]]:
    """The min(k, d) leading eigenvalues of aᵀa, largest first, and their eigenvectors.

    Those past the first ``most``, or lost in rounding, are exactly zero, as are their vectors. Such
    a vector's derivative is rounding error over rounding error, and would spoil the second
    derivative of the others. Tied eigenvalues have no preferred vectors, so their derivative takes
    no turn within a tie.
    """
    _, singular, axes = jnp.linalg.svd(a, full_matrices=False)
    kept = jnp.arange(len(singular), dtype=jnp.int32) < most
    kept &= singular > rank.resolution(singular) * singular[0]
    return jnp.where(kept, singular**2, 0), jnp.where(kept[None], axes.T, 0)


@principal_axes.defjvp
def _(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (a, most), (da, _) = primals, tangents
    values, axes = principal_axes(a, most)
    pushed = matmul(da.T, matmul(a, axes)) + matmul(a.T, matmul(da, axes))
    within = matmul(axes.T, pushed)

    def inverse_unless_tied(gap: Array) -> Array:
        tied = jnp.abs(gap) <= 8 * epsilon(a) * jnp.sqrt(values[0] * values)[None]
        return safe_divide(1.0, jnp.where(tied, 0, gap))

    turn = matmul(axes, within * inverse_unless_tied(values[None] - values[:, None]))
    tilt = (pushed - matmul(axes, within)) * inverse_unless_tied(values[None])
    return (values, axes), (diagonal(within), turn + tilt)
