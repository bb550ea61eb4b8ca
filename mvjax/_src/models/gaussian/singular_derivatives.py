"""What the estimator's derivative leaves to the few results that depend on a subspace's frame.

Distances and posteriors are the same in any frame, so a training step pays for none of this.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.core import options
from mvjax._src.core.transforms import is_traced, no_derivative_where, with_jvp
from mvjax._src.linalg.arithmetic import from_diagonal, gram, matmul
from mvjax._src.linalg.cholesky import inverse_cholesky, invert
from mvjax._src.linalg.structures import Covariances, Full

Matrix = Float[Array, "d d"]


def public_whiteners(structure: Covariances) -> Array:
    """The whiteners, with no derivative if columns are redundant: rounding may then turn them."""
    whiteners = structure.whitener_arrays()
    if not (isinstance(structure, Full) and is_traced(whiteners)):
        return whiteners
    is_redundant = structure.rank < (whiteners != 0).any(-2).sum(-1, dtype=jnp.int32)
    undefined = jnp.broadcast_to(is_redundant[..., None, None], whiteners.shape)
    return no_derivative_where(undefined, whiteners)


def with_exact_log_dets(structure: Covariances, null_space: Array | None) -> Covariances:
    """Covariances, with the derivative of the term that their determinants share.

    The estimator gives tr(Σ⁻dΣ), where Σ⁻ = WᵀW may be a pseudo-inverse in rescaled columns.
    As the null directions N turn by dN, a pseudo-determinant also gains 2·tr(dN (N⁺ − K)), where K
    is the part of (W + N)⁻¹ that inverts N.
    """
    if null_space is None or not isinstance(structure, Full) or not options.current().refine:
        return structure
    units = jnp.sqrt(lax.stop_gradient(structure.variances[:1]))
    frame = null_space, structure.whiteners[0], jnp.where(units > 0, units, 1)
    # Under vmap, JAX needs the zero to be batched as its derivative is.
    shared, _ = with_jvp(lambda frame: (0 * frame[0][:1, 0], frame), _shared_term)(frame)
    return structure.replace(log_dets=structure.log_dets + shared)


def _shared_term(
    found: tuple[Array, tuple[Array, ...]], frame: tuple[Array, ...]
) -> tuple[Array, tuple[Array, ...]]:
    _, (null, whitener, units) = found
    dual = _transposed_pseudo_inverse(null) - invert(((whitener + null) * units).T) * units
    return 2 * (jnp.where(_is_row(null), dual, 0) * frame[0]).sum()[None], frame


def _transposed_pseudo_inverse(null: Matrix) -> Matrix:
    """(NNᵀ)⁻¹N, by Cholesky QR taken twice, which is either accurate or NaN."""
    padding = from_diagonal((~_is_row(null)[:, 0]).astype(null.dtype))
    first = inverse_cholesky(gram(null) + padding)
    nearly = matmul(first, null)
    second = inverse_cholesky(gram(nearly) + padding)
    return matmul(matmul(second, first).T, matmul(second, nearly))


def _is_row(null: Matrix) -> Array:
    return (null != 0).any(1, keepdims=True)
