"""The multivariate normal distribution.

>>> g = mv.gaussian.fit(X)
>>> mv.gaussian.logpdf(g, X).shape
(150,)
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray, Real

from mvjax import _checks, _status
from mvjax import moments as _moments
from mvjax._checks import Points, Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import distances, gaps, linalg
from mvjax._kernels.blocks import map_points
from mvjax._kernels.products import matmul
from mvjax._record import Record
from mvjax._status import Fault, Status
from mvjax.moments import Moments
from mvjax.moments._algebra import require
from mvjax.shrinkage._intensity import regularise, resolve

__all__ = [
    "Gaussian",
    "condition",
    "ellipse",
    "fit",
    "from_covariance",
    "from_moments",
    "logpdf",
    "mahalanobis_sq",
    "marginal",
    "project",
    "sample",
    "whiten",
]


class Gaussian(Record):
    """A normal distribution, factored once.

    Attributes:
        mean: μ.
        covariance: Σ.
        whitener: The inverse W of Σ's Cholesky factor, so that W Σ Wᵀ = I.
    """

    mean: Float[Array, " d"]
    covariance: Float[Array, "d d"]
    whitener: Float[Array, "d d"]


@compiled()
def fit(
    X: Rows,
    *,
    weights: Weights = None,
    ddof: ArrayLike = 0,
    shrinkage: ArrayLike | str = 0.0,
    ridge: ArrayLike = 0.0,
) -> Gaussian:
    """The normal with the mean and covariance of the rows.

    The covariance is shrunk by ``shrinkage`` toward (tr Σ / d)·I, then gains ``ridge``·I.
    ``shrinkage="auto"`` takes Ledoit and Wolf's intensity.
    """
    moments = _moments.compute(_checks.rows(X), weights=weights)
    shrinkage = resolve(shrinkage, moments, X, None, weights)
    return from_moments(moments, ddof=ddof, shrinkage=shrinkage, ridge=ridge)


@compiled()
def from_moments(
    moments: Moments, *, ddof: ArrayLike = 0, shrinkage: ArrayLike = 0.0, ridge: ArrayLike = 0.0
) -> Gaussian:
    """:func:`fit`, from moments."""
    require(moments, classes=False, full=True)
    ddof, shrinkage, ridge = _checks.scalars(
        moments.mean, ddof=ddof, shrinkage=shrinkage, ridge=ridge
    )
    covariance = regularise(moments.covariance(ddof), shrinkage, ridge)
    fault = _status.first(
        moments.fault,
        _status.flag(moments.weight <= jnp.maximum(ddof, 0), Status.TOO_FEW_ROWS),
        _status.of_options(blends=[shrinkage], penalties=[ridge]),
    )
    noise = linalg.noise(linalg.diagonal(covariance), moments.mean)
    return _factor(moments.mean, covariance, fault, noise)


@compiled("allow_singular")
def from_covariance(
    mean: Real[ArrayLike, " d"], cov: Real[ArrayLike, "d d"], *, allow_singular: bool = False
) -> Gaussian:
    """The normal with this mean and covariance. Use ``vmap`` for many at once.

    With ``allow_singular``, densities and distances ignore constant and redundant features.
    """
    mean, cov = _checks.floats(mean=mean, cov=cov)
    if mean.ndim != 1 or cov.shape != mean.shape * 2:
        raise ValueError(
            f"Expected a mean of shape (d,) and a covariance of shape (d, d); got {mean.shape} "
            f"and {cov.shape}. Use jax.vmap for a batch of them."
        )
    fault = _status.of_parameters(mean, linalg.is_symmetric(cov))
    if not allow_singular:
        return _factor(mean, cov, fault)
    kept, probe = linalg.reveal(cov, linalg.noise(linalg.diagonal(cov), mean))
    fault = _status.first(fault, _status.flag(~jnp.isfinite(probe), Status.SINGULAR))
    return Gaussian(mean=mean, covariance=cov, whitener=linalg.whitener_of(cov, kept), fault=fault)


@compiled("missing")
def logpdf(g: Gaussian, X: Points, *, missing: str = "error") -> Float[Array, "*n"]:
    """The log-density −½ (d log 2π + log|Σ| + (x−μ)ᵀΣ⁻¹(x−μ)) of each row.

    With ``missing="marginalize"``, a row with NaNs gets the density of its other features.
    """
    return _score(lambda distance, normaliser: normaliser - distance / 2, g, X, missing)


@compiled("missing")
def mahalanobis_sq(g: Gaussian, X: Points, *, missing: str = "error") -> Float[Array, "*n"]:
    """(x−μ)ᵀΣ⁻¹(x−μ) for each row, as a sum of whitened squares and so never negative."""
    return _score(lambda distance, _: distance, g, X, missing)


@compiled()
def whiten(g: Gaussian, X: Points) -> Float[Array, "*n d"]:
    """W(x − μ): rows with zero mean and identity covariance under ``g``."""
    X = _checks.points(X, g, g.mean.shape[-1])
    matrix = _status.spoil(g.fault, g.whitener.T)
    return map_points(lambda X: distances.map_affine(X, g.mean, matrix), X)


@compiled()
def project(g: Gaussian, W: Real[ArrayLike, "d *r"]) -> Gaussian:
    """The distribution of Wᵀx, with mean Wᵀμ and covariance WᵀΣW. A vector gives one feature."""
    _checks.single(g)
    W, mean, covariance = _checks.floats(W=W, mean=g.mean, covariance=g.covariance)
    if W.ndim not in (1, 2) or len(W) != len(mean):
        raise ValueError(f"W must have shape ({len(mean)}, r) or ({len(mean)},); got {W.shape}.")
    W = W.reshape(len(mean), -1)
    return _factor(matmul(mean, W), matmul(matmul(W.T, covariance), W), g.fault)


@compiled("features")
def marginal(g: Gaussian, features: Sequence[int]) -> Gaussian:
    """The distribution of ``features`` alone, in the order given."""
    chosen = _positions(g, features)
    return _factor(g.mean[chosen], g.covariance[np.ix_(chosen, chosen)], g.fault)


@compiled("features")
def condition(g: Gaussian, features: Sequence[int], values: Real[ArrayLike, " r"]) -> Gaussian:
    """The distribution of the other features, in their order, once ``features`` take ``values``.

    >>> mv.gaussian.condition(mv.gaussian.fit(X), [0, 1], [6.0, 3.0]).mean.shape
    (2,)
    """
    given = _positions(g, features)
    rest = np.setdiff1d(np.arange(len(g.mean)), given)
    values = jnp.atleast_1d(_checks.real("values", values)).astype(g.mean.dtype)
    if values.shape != given.shape or not rest.size:
        raise ValueError(
            f"Expected one value for each feature given, and a feature left over; got {len(given)} "
            f"of {len(g.mean)} features, and values of shape {values.shape}."
        )
    known = marginal(g, features)
    gain = matmul(g.covariance[np.ix_(rest, given)], known.whitener.T)
    mean = g.mean[rest] + matmul(gain, matmul(known.whitener, values - known.mean))
    fault = _status.first(known.fault, _status.flag(~jnp.isfinite(values), Status.NOT_FINITE))
    return _factor(mean, g.covariance[np.ix_(rest, rest)] - matmul(gain, gain.T), fault)


@compiled("n")
def sample(key: PRNGKeyArray, g: Gaussian, n: int) -> Float[Array, "n d"]:
    """``n`` draws μ + Lz, with L the Cholesky factor; differentiable in μ and Σ."""
    _checks.single(g)
    _checks.whole("n", n, 0)
    z = jax.random.normal(key, (n, len(g.mean)), g.mean.dtype)
    return _colour(g, z)


@compiled("n_points")
def ellipse(g: Gaussian, level: ArrayLike = 0.95, *, n_points: int = 128) -> Float[Array, "n 2"]:
    """A closed outline of the ellipse that holds ``level`` of a two-feature normal's mass."""
    if g.mean.shape != (2,):
        raise ValueError(
            f"An ellipse needs two features; got a mean of shape {g.mean.shape}. "
            "Choose them with marginal or project."
        )
    (level,) = _checks.scalars(g.mean, level=level)
    angle = jnp.linspace(0, 2 * math.pi, n_points, dtype=g.mean.dtype)
    circle = jnp.sqrt(-2 * jnp.log1p(-level)) * jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1)
    return _colour(g, circle)


def _colour(g: Gaussian, z: Array) -> Array:
    """The inverse of :func:`whiten`. WΣ is the Cholesky factor's transpose, even if singular."""
    factor = _status.spoil(g.fault, matmul(g.whitener, g.covariance))
    return distances.map_affine(z, jnp.zeros_like(g.mean), factor, g.mean)


def _factor(mean: Array, covariance: Array, fault: Fault, noise: Array | None = None) -> Gaussian:
    variance = linalg.diagonal(covariance)
    noise = linalg.last_digit(variance) if noise is None else noise
    whitener = linalg.inverse_cholesky(covariance)
    singular = _status.flag(
        ~linalg.is_definite(whitener, noise),
        Status.SINGULAR,
        column=_status.index(variance <= noise),
    )
    fault = _status.first(fault, singular)
    return Gaussian(mean=mean, covariance=covariance, whitener=whitener, fault=fault)


def _score(combine: Callable[[Array, Array], Array], g: Gaussian, X: Points, missing: str) -> Array:
    X = _checks.points(X, g, g.mean.shape[-1])

    def finish(fault: Fault, block: tuple[Array, Array]) -> Any:
        distance, normaliser = block
        values = combine(distance, normaliser.astype(distance.dtype))[:, 0]
        return _status.spoil(fault, jnp.where(jnp.isfinite(values), values, jnp.nan))

    run = gaps.pass_for(missing)
    return map_points(lambda X: run(finish, g.fault, X, g.mean[None], g.whitener[None]), X)


def _positions(g: Gaussian, features: Sequence[int]) -> np.ndarray:
    _checks.single(g)
    chosen, d = np.atleast_1d(features), len(g.mean)
    valid = chosen.dtype.kind == "i" and chosen.ndim == 1 and ((-d <= chosen) & (chosen < d)).all()
    if not valid or len(np.unique(chosen % d)) < len(chosen):
        raise ValueError(f"features must be distinct positions among {d}; got {features}.")
    return chosen % d
