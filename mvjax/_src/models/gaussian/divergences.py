"""How far one normal is from another."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._src.core import checks, faults, options
from mvjax._src.core.branching import worst_case
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import cast_floats, epsilon, working_dtype
from mvjax._src.core.transforms import with_jvp
from mvjax._src.linalg import lapack, rank
from mvjax._src.linalg.arithmetic import congruence, from_diagonal, matmul
from mvjax._src.models.gaussian.draws import root_of
from mvjax._src.models.gaussian.record import Gaussian


@compiled()
def kl(a: Gaussian, b: Gaussian) -> Float[Array, ""]:
    """The Kullback-Leibler divergence KL(a ‖ b): the mean under ``a`` of log a(x) − log b(x).

    Args:
        a, b: Normals of the same features.

    Returns:
        The divergence in nats. It is infinite if they are singular on different subspaces, or only
        one is singular, and NaN if either has a fault.

    >>> a = mv.gaussian.from_covariance(jnp.zeros(2), jnp.eye(2))
    >>> float(mv.gaussian.kl(a, mv.gaussian.from_covariance(jnp.ones(2), jnp.eye(2))))
    1.0
    """
    a, b = _comparable(a, b)
    # The second moment of a, about the mean of b, is the sum of these rows' outer products.
    rows = jnp.concatenate([root_of(a), (a.mean - b.mean)[None]])
    squares = jnp.square(b.structure.first().whiten(rows)).sum()
    log_ratio = b.structure.log_det[0] - a.structure.log_det[0]
    divergence = (squares - a.rank.astype(squares.dtype) + log_ratio) / 2
    divergence -= lax.stop_gradient(jnp.minimum(divergence, 0))  # rounding, with derivatives kept
    apart = (a.rank != b.rank) | ((b.rank < len(b.mean)) & _leave_subspace(rows, b))
    return faults.nan_if_faulty(
        faults.first(a.fault, b.fault), jnp.where(apart, jnp.inf, divergence)
    )


@compiled()
def frechet(a: Gaussian, b: Gaussian) -> Float[Array, ""]:
    """The squared Fréchet distance ‖μₐ − μᵦ‖² + tr(Σₐ + Σᵦ − 2(ΣₐΣᵦ)^½), as in FID.

    It is computed as a sum of squares, so it is never negative and keeps its digits near zero. Its
    gradient is finite at equal and at singular covariances. Second derivatives in the covariances
    are NaN if either is singular to working precision.

    Args:
        a, b: Normals of the same features, which may be singular.

    Returns:
        The square of their 2-Wasserstein distance; NaN if either has a fault.

    >>> a = mv.gaussian.from_covariance(jnp.zeros(2), jnp.eye(2))
    >>> float(mv.gaussian.frechet(a, mv.gaussian.from_covariance(jnp.ones(2), 9 * jnp.eye(2))))
    10.0
    """
    a, b = _comparable(a, b)
    trace = _procrustes_residual(options.current().refine, root_of(a), root_of(b))
    distance = jnp.square(a.mean - b.mean).sum() + trace
    return faults.nan_if_faulty(faults.first(a.fault, b.fault), distance)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _procrustes_residual(may_branch: bool, a: Float[Array, "d d"], b: Float[Array, "d d"]) -> Array:
    """The least ‖a − Qb‖² over orthogonal Q."""
    return jnp.square(a - matmul(_polar_factor(may_branch, a, b), b)).sum()


@_procrustes_residual.defjvp
def _(
    may_branch: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Q is at a minimum, so its own change enters only the second derivative.
    (a, b), (da, db) = primals, tangents
    rotation = with_jvp(functools.partial(_polar_factor, may_branch), _polar_factor_change)(a, b)
    apart = a - matmul(rotation, b)
    return jnp.square(apart).sum(), 2 * (apart * (da - matmul(rotation, db))).sum()


def _polar_factor_change(rotation: Array, a: Array, b: Array) -> Float[Array, "d d"]:
    """A function with the polar factor's derivative. Q changes by QΩ, to keep Qᵀabᵀ symmetric.

    With H that symmetric product, HΩ + ΩH is twice the skew part of its change. That is solved on
    H's own axes.
    """
    product = matmul(rotation.T, matmul(a, b.T))
    symmetric = (product + product.T) / 2
    values, axes = lapack.eigh(lax.stop_gradient(symmetric))
    resolved = values[0] > rank.resolution(values) * values[-1]
    inverses = jnp.where(resolved, 1 / (values[:, None] + values[None]), jnp.nan)

    def times(spin: Array) -> Array:
        return matmul(symmetric, spin) + matmul(spin, symmetric)

    def solve(_: object, skew: Array) -> Array:
        return congruence(axes, congruence(axes.T, skew) * inverses)

    return matmul(
        rotation, lax.custom_linear_solve(times, product - product.T, solve, symmetric=True)
    )


def _polar_factor(
    may_branch: bool, a: Float[Array, "d d"], b: Float[Array, "d d"]
) -> Float[Array, "d d"]:
    """The orthogonal Q that minimises ‖a − Qb‖: the polar factor of abᵀ.

    That product squares the rows, so its small directions are lost beside a large one. Where that
    could show in the distance, they are rotated again among themselves.
    """
    left, values, right = lapack.svd(matmul(a, b.T))
    a, b, eps = matmul(left.T, a), matmul(right, b), epsilon(a)

    def rotate_the_small() -> Array:
        limit = eps**0.5 * values[0]
        small = values < limit
        settled = from_diagonal(jnp.full_like(values, limit))
        inner = lapack.svd(jnp.where(small[:, None] & small[None], matmul(a, b.T), settled))
        return matmul(matmul(left, inner[0]), matmul(inner[2], right))

    if not may_branch:
        return rotate_the_small()
    close = jnp.square(a - b).sum() < 1000 * len(a) * eps * values[0]
    return lax.cond(worst_case(close), rotate_the_small, lambda: matmul(left, right))


def _comparable(a: Gaussian, b: Gaussian) -> tuple[Gaussian, Gaussian]:
    checks.not_a_stack(a)
    checks.not_a_stack(b)
    if a.mean.shape != b.mean.shape:
        raise ValueError(f"The normals have {len(a.mean)} and {len(b.mean)} features.")
    return cast_floats((a, b), working_dtype(a.mean, b.mean))


def _leave_subspace(rows: Float[Array, "n d"], g: Gaussian) -> Bool[Array, ""]:
    """Whether ``rows`` lie off the span of the covariance, by more than rounding explains."""
    off = rows - matmul(matmul(rows, g.structure.whitener_arrays()[0].T), root_of(g))
    variance = g.structure.variances[0] + jnp.square(rows).sum(0)
    noise = rank.rounding_noise(variance, g.mean) + jnp.square(8 * epsilon(off) * g.mean)
    return (jnp.square(off).sum(0) > noise).any()
