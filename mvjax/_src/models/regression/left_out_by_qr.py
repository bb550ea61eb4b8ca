"""Leave-one-out errors of rows that a ridge fits almost exactly.

Such an error is a residual over 1 − leverage, and both are then small differences. But with C the
projector off the columns of the rows stacked on their penalty, they are (Ceᵢ)ᵀCy and ‖Ceᵢ‖², which
are sums of small terms. Leverages sum to at most d + 1, so at most twice as many rows need that.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.core.dtypes import epsilon
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import from_diagonal, matmul
from mvjax._src.linalg.lapack import finite_or_zero
from mvjax._src.models.regression.dual import Unweighted


def errors_by_qr(given: Unweighted, penalties: Float[Array, " d"]) -> Float[Array, " t"]:
    """The mean squared errors under these ``penalties``; NaN where rounding decides them."""
    (n, d), A = given.A.shape, given.A
    # Rounding must not be all that holds up a redundant column, nor nothing a constant one.
    squares = lax.stop_gradient(jnp.square(A).sum(0))
    least = jnp.where(squares > 0, rank.resolution(A) ** 2 * squares, 1)
    # With no intercept, its column is zero and a penalty takes its place.
    unused = jnp.all(given.projected_out == 0, keepdims=True)[0].astype(A.dtype)
    padding = from_diagonal(jnp.concatenate([unused, jnp.sqrt(jnp.maximum(penalties, least))]))
    stacked = jnp.concatenate([jnp.concatenate([given.projected_out, A], 1), padding])
    basis, _ = jnp.linalg.qr(finite_or_zero(stacked))

    def rest(a: Array) -> Array:  # twice, since the columns may explain nearly all of it
        a -= matmul(basis, matmul(basis.T, a))
        return a - matmul(basis, matmul(basis.T, a))

    leverage = jnp.square(basis[:n]).sum(1)
    _, high = lax.top_k(lax.stop_gradient(leverage), min(n, 2 * (d + 1)))
    apart = rest(jax.nn.one_hot(high, len(basis), dtype=A.dtype).T)
    padded = rest(jnp.pad(given.B, ((0, d + 1), (0, 0))))
    residuals = padded[:n].at[high].set(matmul(apart.T, padded))
    kept = (1 - leverage).at[high].set(jnp.square(apart).sum(0))
    copies = jnp.where(given.root > 1, given.root**2, 1)
    growth = jnp.square(copies / (copies - 1 + kept))
    errors = matmul(growth, jnp.square(residuals))
    noise = growth.sum() * epsilon(A) ** 2 * jnp.square(residuals).mean(0)
    holds = noise <= rank.tolerable_share(A) * errors
    return jnp.where(holds, errors, jnp.nan) / given.moments.weight
