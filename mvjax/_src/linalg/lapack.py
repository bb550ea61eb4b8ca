"""LAPACK's factorisations, as constants to derivatives and safe to batch.

No solver is given NaN. Where the input holds any, so does an eigenvector or a triangular factor.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from mvjax._src.linalg.arithmetic import diagonal, matmul, row_gram

Result = TypeVar("Result")
Matrices = Float[Array, "*batch d d"]


def finite_or_zero(a: Array) -> Array:
    """``a`` as an iterative solver must get it: on a GPU, NaN may fail the whole call."""
    return jnp.where(jnp.isfinite(a), a, 0)


def stored(factors: Result) -> Result:
    """``factors``, worked out once. XLA would compile their last steps anew for every reader."""
    return jax.tree.map(lax.optimization_barrier, factors)


def _of_each_matrix(function: Callable[..., Result]) -> Callable[..., Result]:
    """``function`` of stacks of matrices that have the same leading axes, with no derivative."""

    @jax.custom_batching.custom_vmap
    def one_at_a_time(*stacks: Array) -> Result:
        batch = stacks[0].shape[:-2]
        if all(size == 1 for size in batch):
            return function(*stacks)
        result = lax.platform_dependent(
            [lax.collapse(stack, 0, -2) for stack in stacks],
            cpu=lambda flat: lax.map(lambda each: function(*each), flat),
            default=lambda flat: function(*flat),
        )
        return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), result)

    @one_at_a_time.def_vmap
    def _(size: int, batched: list[bool], *stacks: Array) -> tuple[Result, PyTree]:
        pairs = zip(stacks, batched, strict=True)
        result = one_at_a_time(*(a if along else lax.broadcast(a, (size,)) for a, along in pairs))
        return result, jax.tree.map(lambda _: True, result)

    # In older releases, two batched calls that run at once can each wait for the other's thread.
    chosen = function if jax.__version_info__ >= (0, 11, 2) else one_at_a_time
    return functools.wraps(function)(lambda *stacks: chosen(*lax.stop_gradient(stacks)))


@_of_each_matrix
def cholesky(covariance: Matrices) -> Matrices:
    """The lower Cholesky factor, from the lower triangle; NaN unless that is positive definite."""
    return jnp.linalg.cholesky(covariance, symmetrize_input=False)


@_of_each_matrix
def invert_triangle(lower: Matrices) -> Matrices:
    """W = L⁻¹, such that WL is as near the identity as rounding allows. LW may not be."""
    eye = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    # A solve from the right would do, but is three times as slow for small matrices.
    return stored(lax.linalg.triangular_solve(lower.mT, eye, left_side=True, lower=False)).mT


def inverse_cholesky(covariance: Matrices) -> Matrices:
    """The inverse of the lower Cholesky factor."""
    return invert_triangle(cholesky(covariance))


@_of_each_matrix
def eigh(symmetric: Matrices) -> tuple[Float[Array, "*batch d"], Matrices]:
    """The eigenvalues, smallest first, and the eigenvectors as columns."""
    values, vectors = jnp.linalg.eigh(finite_or_zero(symmetric), symmetrize_input=False)
    return stored((values + 0 * diagonal(symmetric), vectors + 0 * symmetric))


@_of_each_matrix
def qr(a: Matrices) -> tuple[Matrices, Matrices]:
    """An orthogonal and an upper-triangular factor."""
    q, r = jnp.linalg.qr(finite_or_zero(a))
    return stored((q, r + 0 * a[..., : r.shape[-2], :]))


@_of_each_matrix
def lq(a: Float[Array, "*batch n d"]) -> tuple[Matrices, Matrices]:
    """A lower-triangular factor, and orthonormal rows that span those of ``a`` at any rank."""
    packed, taus = jnp.linalg.qr(finite_or_zero(a).mT, mode="raw")
    r = taus.shape[-1]
    # On a GPU, jaxlib forms the basis of one matrix at a time, if its rows have over 128 entries.
    basis = lax.platform_dependent(
        packed[..., :r, :], taus, cpu=_basis_by_lapack, default=_basis_by_products
    )
    return jnp.tril(packed[..., :r]) + 0 * a[..., :r], basis


def _basis_by_lapack(packed: Float[Array, "*batch r d"], taus: Float[Array, "*batch r"]) -> Array:
    return lax.linalg.householder_product(packed.mT, taus).mT


def _basis_by_products(packed: Float[Array, "*batch r d"], taus: Float[Array, "*batch r"]) -> Array:
    """The leading rows of a product of Householder reflections, by its compact WY form.

    With the reflections' vectors as the rows of V, the product is I − VᵀTV. Here T⁻¹ is the strict
    lower triangle of VVᵀ, with 1/τ on the diagonal. Each τ multiplies instead, as it may be zero.
    """
    row, column = (lax.broadcasted_iota(jnp.int32, packed.shape, packed.ndim - i) for i in (2, 1))
    eye = (row == column).astype(packed.dtype)
    vectors = jnp.where(column > row, packed, eye)
    amounts = lax.linalg.triangular_solve(
        row_gram(vectors) * taus[..., None, :],
        vectors[..., : taus.shape[-1]].mT * taus[..., None, :],
        lower=True,
        unit_diagonal=True,
    )
    approximate = eye - matmul(amounts, vectors)
    # Repeated rows give reflections that are nearly parallel, and the form then loses a digit.
    # One step of Gram–Schmidt restores it.
    return approximate - matmul(jnp.tril(row_gram(approximate), -1), approximate)


def as_lower_triangle(a: Matrices) -> Matrices:
    """The lower-triangular L with LᵀL = aᵀa and no negative diagonal. Leading zero rows stay."""
    upper = qr(a[..., ::-1, ::-1])[1]
    return stored(jnp.where(diagonal(upper)[..., None] < 0, -upper, upper)[..., ::-1, ::-1])


def heights(a: Matrices) -> Float[Array, "*batch d"]:
    """How far each row is from the span of those before it. Their product is |det a|."""
    return jnp.abs(diagonal(qr(a.mT)[1]))


@_of_each_matrix
def inverse(a: Matrices) -> Matrices:
    """The inverse, by elimination."""
    return jnp.linalg.inv(a)


@_of_each_matrix
def svd(a: Matrices) -> tuple[Matrices, Float[Array, "*batch d"], Matrices]:
    """U, s and Vᵀ, with a = U diag(s) Vᵀ and the largest singular value first."""
    left, values, right = jnp.linalg.svd(finite_or_zero(a), full_matrices=False)
    return left, values, right
