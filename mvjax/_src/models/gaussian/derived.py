"""Normals made from another: projections, marginals and conditionals."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Real

from mvjax._src.core import checks, faults
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import cast_floats
from mvjax._src.core.feature_names import dropped, picked, without_known
from mvjax._src.core.status import Status
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.models.gaussian.fitting import of_definite
from mvjax._src.models.gaussian.record import Gaussian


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
    covariance = cast_floats(g.structure.first(), W.dtype)
    return of_definite(matmul(mean, W), matmul(covariance.times(W.T), W), g.fault, g.is_plain)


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
    chosen = _positions(g, features)
    shape = len(chosen), len(g.mean)
    checks.size_limit("The covariance's rows", shape, g.mean.dtype, "Choose fewer features")
    picks = jax.nn.one_hot(chosen, len(g.mean), dtype=g.mean.dtype)
    covariance = g.structure.first().times(picks)[:, chosen]
    return of_definite(g.mean[chosen], covariance, g.fault, g.is_plain)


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
    known = marginal(g, features)
    gain = matmul(g.covariance[np.ix_(rest, given)], known.whitener.T)
    mean = g.mean[rest] + matmul(gain, matmul(known.whitener, values - known.mean))
    fault = faults.first(known.fault, faults.flag(~jnp.isfinite(values), Status.NOT_FINITE))
    covariance = g.covariance[np.ix_(rest, rest)] - matmul(gain, gain.T)
    return of_definite(mean, covariance, fault, is_plain=0)


def _positions(g: Gaussian, features: Sequence[int]) -> np.ndarray:
    checks.not_a_stack(g)
    chosen, d = np.atleast_1d(features), len(g.mean)
    valid = chosen.dtype.kind == "i" and chosen.ndim == 1 and ((-d <= chosen) & (chosen < d)).all()
    if not valid or len(np.unique(chosen % d)) < len(chosen):
        raise ValueError(f"features must be distinct positions among {d}; got {features}.")
    return chosen % d
