"""Normals made from another: projections, marginals and conditionals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax._src.core import checks, faults, options
from mvjax._src.core.branching import refine_if
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import cast_floats
from mvjax._src.core.feature_names import dropped, picked, without_known
from mvjax._src.core.status import Fault, Status
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import (
    diagonal,
    diagonal_congruence,
    from_diagonal,
    matmul,
    row_products,
)
from mvjax._src.linalg.cholesky import inverse_cholesky
from mvjax._src.linalg.low_rank import LowRank
from mvjax._src.models.gaussian.draws import root_of
from mvjax._src.models.gaussian.record import Gaussian, of_whitener


@compiled(names=dropped)
def project(g: Gaussian, W: Real[ArrayLike, "d *r"]) -> Gaussian:
    """The distribution of Wᵀx.

    Args:
        g: The distribution of x.
        W: A d × r matrix, or a vector for one feature.

    Returns:
        The normal with mean Wᵀμ and covariance WᵀΣW.

    >>> mv.gaussian.project(mv.gaussian.fit(X), jnp.ones((4, 2)).at[0, 0].set(0)).mean.shape
    (2,)
    """
    checks.not_a_stack(g)
    W, mean = checks.floats(W=W, mean=g.mean)
    if W.ndim not in (1, 2) or len(W) != len(mean):
        raise ValueError(f"W must have shape ({len(mean)}, r) or ({len(mean)},); got {W.shape}.")
    W = W.reshape(len(mean), -1)
    checks.size_limit("The covariance", (W.shape[1],) * 2, W.dtype, "Project on fewer directions")
    return _of_combinations(cast_floats(g, W.dtype), W.T)


@compiled("features", names=picked("features"))
def marginal(g: Gaussian, features: Sequence[int]) -> Gaussian:
    """The distribution of some features alone.

    Args:
        g: The normal.
        features: Distinct positions, which must be known while tracing.

    Returns:
        The normal of those features, in the order given.

    >>> mv.gaussian.marginal(mv.gaussian.fit(X), [0, 1]).mean.shape
    (2,)
    """
    return _of_combinations(g, _picks(g, _positions(g, features)))


@compiled("features", names=without_known)
def condition(g: Gaussian, features: Sequence[int], values: Real[ArrayLike, " r"]) -> Gaussian:
    """The distribution of the other features, once some are known.

    Args:
        g: The normal.
        features: The distinct positions of the known features.
        values: Their values.

    Returns:
        The normal of the other features, in their order.

    >>> mv.gaussian.condition(mv.gaussian.fit(X), [0, 1], [6.0, 3.0]).mean.shape
    (2,)
    """
    given = _positions(g, features)
    rest = np.setdiff1d(np.arange(len(g.mean)), given)
    values = jnp.atleast_1d(checks.real("values", values)).astype(g.mean.dtype)
    if values.shape != given.shape or not rest.size:
        raise ValueError(
            f"Expected one value for each feature given, and a feature left over; got {len(given)} "
            f"of {len(g.mean)} features, and values of shape {values.shape}."
        )
    known, residual = _refined(_regress, g, _picks(g, given), _picks(g, rest))
    not_finite = faults.flag(~jnp.isfinite(values), Status.NOT_FINITE)
    fault = faults.first(_fault_of(known, g), not_finite, _fault_of(residual, g))
    mean = g.mean[rest] - matmul(residual.M[:, given], values - g.mean[given])
    return of_whitener(mean, residual.covariance, residual.whitener, fault, is_plain=0)


class _Combinations(NamedTuple):
    """Mx, with its covariance and whitener."""

    M: Float[Array, "r d"]
    covariance: Float[Array, "r r"]
    whitener: Float[Array, "r r"]


def _of_combinations(g: Gaussian, M: Float[Array, "r d"]) -> Gaussian:
    (found,) = _refined(lambda by_root, g, M: (_factor(by_root, g, M),), g, M)
    fault = _fault_of(found, g)
    return of_whitener(matmul(M, g.mean), found.covariance, found.whitener, fault, g.is_plain)


def _refined(
    find: Callable[..., tuple[_Combinations, ...]], g: Gaussian, *matrices: Array
) -> tuple[_Combinations, ...]:
    """``find(by_root, g, *matrices)``: by the covariance or, if that lacks digits, by its root."""
    if not options.current().refine:
        return find(True, g, *matrices)
    first = find(False, g, *matrices)
    shares = jnp.concatenate([_noise_shares(found, g, passes=1) for found in first])
    is_noisy = ~(shares < rank.tolerable_share(shares)).all()
    return refine_if(is_noisy, lambda _, *args: find(True, *args), first, g, *matrices)


def _regress(
    by_root: bool, g: Gaussian, known: Float[Array, "r d"], others: Float[Array, "rest d"]
) -> tuple[_Combinations, _Combinations]:
    """The ``known`` combinations, and the residuals of the ``others`` on them."""
    factored = _factor(by_root, g, known)
    whitened = matmul(factored.whitener, known)
    if by_root:
        roots, weights = _roots(g, whitened)
        for _step in range(2):  # the second mends what rounding did to the first
            others -= matmul(row_products(_roots(g, others)[0] * weights[None], roots), whitened)
    else:
        others -= matmul(row_products(others, g.structure.first().times(whitened)), whitened)
    return factored, _factor(by_root, g, others)


def _factor(by_root: bool, g: Gaussian, M: Float[Array, "r d"]) -> _Combinations:
    """By Cholesky of the covariance; or by shifted Cholesky QR of a root, which squares nothing."""
    if not by_root:
        covariance = row_products(g.structure.first().times(M), M)
        return _Combinations(M, covariance, inverse_cholesky(covariance))
    roots, weights = _roots(g, M)
    covariance = diagonal_congruence(roots, weights)
    shift = from_diagonal(rank.rounding_noise(diagonal(covariance), jnp.zeros_like(M[:, 0])))
    whitener = inverse_cholesky(covariance + 4 * shift)
    for _step in range(2):  # whatever the last one was, the next is right; so is its derivative
        whitener = lax.stop_gradient(whitener)
        nearly = diagonal_congruence(matmul(whitener, roots), weights)
        whitener = matmul(inverse_cholesky(nearly), whitener)
    return _Combinations(M, covariance, whitener)


def _roots(g: Gaussian, M: Float[Array, "r d"]) -> tuple[Float[Array, "r m"], Float[Array, " m"]]:
    """R and w, such that the covariance of Mx is R diag(w) Rᵀ."""
    if isinstance(one := g.structure.first(), LowRank):
        roots = jnp.concatenate([M, row_products(M, one.rows)], 1)
        return roots, jnp.concatenate([one.floors, one.shares])
    return row_products(M, root_of(g)), jnp.ones_like(g.mean)


def _fault_of(found: _Combinations, g: Gaussian) -> Fault:
    variance = diagonal(found.covariance)
    return faults.first(
        g.fault,
        faults.flag_column(variance <= rank.last_digit_noise(variance), Status.SINGULAR),
        faults.flag(~(_noise_shares(found, g, passes=2) < 1), Status.SINGULAR),
    )


def _noise_shares(found: _Combinations, g: Gaussian, passes: int) -> Float[Array, " r"]:
    noise = rank.rounding_noise(g.structure.variances[0], jnp.zeros_like(g.mean), passes)
    return rank.noise_share(lax.stop_gradient(matmul(found.whitener, found.M)), noise)


def _picks(g: Gaussian, chosen: np.ndarray) -> Float[Array, "r d"]:
    shape = len(chosen), len(g.mean)
    checks.size_limit("The covariance's rows", shape, g.mean.dtype, "Choose fewer features")
    return jax.nn.one_hot(chosen, len(g.mean), dtype=g.mean.dtype)


def _positions(g: Gaussian, features: Sequence[int]) -> np.ndarray:
    checks.not_a_stack(g)
    chosen, d = np.atleast_1d(features), len(g.mean)
    valid = chosen.dtype.kind == "i" and chosen.ndim == 1 and ((-d <= chosen) & (chosen < d)).all()
    if not valid or len(np.unique(chosen % d)) < len(chosen):
        raise ValueError(f"features must be distinct positions among {d}; got {features}.")
    return chosen % d
