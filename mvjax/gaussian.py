"""The multivariate normal distribution.

>>> g = mv.gaussian.fit(X)
>>> mv.gaussian.logpdf(g, X).shape
(150,)
"""

import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray, Real

from mvjax._core import checks, status
from mvjax._core.checks import Points, Policy, Rows, Weights
from mvjax._core.compiled import compiled
from mvjax._core.records import Record
from mvjax._core.status import Fault, Status
from mvjax._estimation.intensity import ledoit_wolf_intensity
from mvjax._estimation.regularisation import shrink_to_sphere
from mvjax._estimation.scoring import score_classes
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import diagonal, matmul
from mvjax._linalg.cholesky import inverse_cholesky, is_symmetric, whitener_of
from mvjax._linalg.structures import Full
from mvjax._passes.affine import Affine, affine
from mvjax._passes.distances import Classes
from mvjax._passes.outputs import Output
from mvjax._rows.batch import Batch
from mvjax.moments import Moments, check_form, summarise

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

    @property
    def structure(self) -> Full:
        """The covariance, as the passes take it."""
        return Full(matrices=self.covariance[None], whiteners=self.whitener[None])


@compiled()
def fit(
    X: Rows,
    *,
    weights: Weights = None,
    ddof: ArrayLike = 0,
    shrinkage: ArrayLike | Literal["auto"] = 0.0,
    ridge: ArrayLike = 0.0,
) -> Gaussian:
    """The normal with the mean and covariance of some rows.

    Args:
        X: n × d rows.
        weights: How many copies of each row there are; by default one.
        ddof: 0 for maximum likelihood; 1 for the divisor n − 1.
        shrinkage: Σ ← (1 − shrinkage)·Σ + shrinkage·(tr Σ / d)·I. ``"auto"`` takes Ledoit and
            Wolf's intensity.
        ridge: Then Σ ← Σ + ridge·I.

    Returns:
        The normal. If it cannot be fitted, its ``status`` says why and it scores NaN.

    >>> mv.gaussian.fit(X).covariance.shape
    (4, 4)
    """
    rows = Batch.checked(X, weights=weights)
    moments = summarise(rows)
    if isinstance(shrinkage, str):
        checks.choice("A named shrinkage", shrinkage, ["auto"])
        shrinkage = ledoit_wolf_intensity(moments, rows)
    return from_moments(moments, ddof=ddof, shrinkage=shrinkage, ridge=ridge)


@compiled()
def from_moments(
    moments: Moments, *, ddof: ArrayLike = 0, shrinkage: ArrayLike = 0.0, ridge: ArrayLike = 0.0
) -> Gaussian:
    """The normal for moments, such as those of a stream.

    Args:
        moments: The result of :func:`mvjax.moments.compute`.
        ddof, shrinkage, ridge: As in :func:`fit`, but for ``"auto"``, which needs the rows.

    Returns:
        The normal.

    >>> mv.gaussian.from_moments(mv.moments.compute(X)).mean.shape
    (4,)
    """
    check_form(moments, classes=False, full=True)
    ddof, shrinkage, ridge = checks.scalars(
        moments.mean, ddof=ddof, shrinkage=shrinkage, ridge=ridge
    )
    covariance = shrink_to_sphere(moments.covariance(ddof), shrinkage)
    covariance += ridge * jnp.eye(len(covariance), dtype=ridge.dtype)
    fault = status.first(
        moments.fault,
        status.flag(moments.weight <= jnp.maximum(ddof, 0), Status.TOO_FEW_ROWS),
        status.of_options(blends=[shrinkage], penalties=[ridge]),
    )
    noise = rank.rounding_noise(diagonal(covariance), moments.mean)
    return _factor(moments.mean, covariance, fault, noise)


@compiled("allow_singular")
def from_covariance(
    mean: Real[ArrayLike, " d"], cov: Real[ArrayLike, "d d"], *, allow_singular: bool = False
) -> Gaussian:
    """The normal with a given mean and covariance. Use ``vmap`` for many at once.

    Args:
        mean: A vector of d entries.
        cov: A symmetric, positive definite d × d matrix.
        allow_singular: Let densities and distances ignore constant and redundant features.

    Returns:
        The normal, differentiable in both arguments.

    >>> mv.gaussian.from_covariance(jnp.zeros(2), 4 * jnp.eye(2)).whitener.tolist()
    [[0.5, 0.0], [0.0, 0.5]]
    """
    mean, cov = checks.floats(mean=mean, cov=cov)
    if mean.ndim != 1 or cov.shape != mean.shape * 2:
        raise ValueError(
            f"Expected a mean of shape (d,) and a covariance of shape (d, d); got {mean.shape} "
            f"and {cov.shape}. Use jax.vmap for a batch of them."
        )
    fault = status.of_parameters(mean, is_symmetric(cov))
    if not allow_singular:
        return _factor(mean, cov, fault)
    kept, probe = rank.independent_columns(cov, rank.rounding_noise(diagonal(cov), mean))
    fault = status.first(fault, status.flag(~jnp.isfinite(probe), Status.SINGULAR))
    return Gaussian(mean=mean, covariance=cov, whitener=whitener_of(cov, kept), fault=fault)


@compiled("missing")
def logpdf(g: Gaussian, X: Points, *, missing: Policy = "error") -> Float[Array, "*n"]:
    """The log-density −½ (d log 2π + log|Σ| + (x−μ)ᵀΣ⁻¹(x−μ)).

    Args:
        g: The normal.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored on its other features.

    Returns:
        A value for each point; NaN for one that is not finite.

    >>> g = mv.gaussian.fit(X)
    >>> round(float(mv.gaussian.logpdf(g, X).sum()), 1)
    -379.9
    """
    return _score(g, X, "scores", missing)


@compiled("missing")
def mahalanobis_sq(g: Gaussian, X: Points, *, missing: Policy = "error") -> Float[Array, "*n"]:
    """The squared Mahalanobis distance (x−μ)ᵀΣ⁻¹(x−μ), which is never negative.

    Args:
        g: The normal.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored on its other features.

    Returns:
        A value for each point; NaN for one that is not finite.

    >>> g = mv.gaussian.fit(X)
    >>> round(float(mv.gaussian.mahalanobis_sq(g, X).mean()), 3)
    4.0
    """
    return _score(g, X, "distances", missing)


@compiled()
def whiten(g: Gaussian, X: Points) -> Float[Array, "*n d"]:
    """W(x − μ), which has zero mean and identity covariance under ``g``.

    Args:
        g: The normal.
        X: Points of d features, with any leading axes.

    Returns:
        An array of the shape of ``X``.

    >>> round(float(mv.gaussian.whiten(mv.gaussian.fit(X), X).var()), 3)
    1.0
    """
    X = checks.points(X, g, g.mean.shape[-1])
    matrix = status.nan_if_faulty(g.fault, g.whitener.T)
    return affine.at_points(Affine(centre=g.mean, matrix=matrix), X)


@compiled()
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
    W, mean, covariance = checks.floats(W=W, mean=g.mean, covariance=g.covariance)
    if W.ndim not in (1, 2) or len(W) != len(mean):
        raise ValueError(f"W must have shape ({len(mean)}, r) or ({len(mean)},); got {W.shape}.")
    W = W.reshape(len(mean), -1)
    return _factor(matmul(mean, W), matmul(matmul(W.T, covariance), W), g.fault)


@compiled("features")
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
    return _factor(g.mean[chosen], g.covariance[np.ix_(chosen, chosen)], g.fault)


@compiled("features")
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
    fault = status.first(known.fault, status.flag(~jnp.isfinite(values), Status.NOT_FINITE))
    return _factor(mean, g.covariance[np.ix_(rest, rest)] - matmul(gain, gain.T), fault)


@compiled("n")
def sample(key: PRNGKeyArray, g: Gaussian, n: int) -> Float[Array, "n d"]:
    """Random draws μ + Lz, with L the Cholesky factor; differentiable in μ and Σ.

    Args:
        key: A JAX random key.
        g: The normal.
        n: How many rows to draw.

    Returns:
        n × d rows.

    >>> mv.gaussian.sample(jax.random.key(0), mv.gaussian.fit(X), 10).shape
    (10, 4)
    """
    checks.not_a_stack(g)
    checks.whole_number("n", n, 0)
    z = jax.random.normal(key, (n, len(g.mean)), g.mean.dtype)
    return _colour(g, z)


@compiled("n_points")
def ellipse(g: Gaussian, level: ArrayLike = 0.95, *, n_points: int = 128) -> Float[Array, "n 2"]:
    """The outline of the smallest region that holds a share of a two-feature normal's mass.

    Args:
        g: A normal of two features.
        level: The share, between 0 and 1.
        n_points: How many points to give. The last repeats the first.

    Returns:
        n_points × 2 coordinates.

    >>> mv.gaussian.ellipse(mv.gaussian.marginal(mv.gaussian.fit(X), [0, 1])).shape
    (128, 2)
    """
    if g.mean.shape != (2,):
        raise ValueError(
            f"An ellipse needs two features; got a mean of shape {g.mean.shape}. "
            "Choose them with marginal or project."
        )
    (level,) = checks.scalars(g.mean, level=level)
    angle = jnp.linspace(0, 2 * math.pi, n_points, dtype=g.mean.dtype)
    circle = jnp.sqrt(-2 * jnp.log1p(-level)) * jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1)
    return _colour(g, circle)


@compiled()
def precision(g: Gaussian) -> Float[Array, "d d"]:
    """Σ⁻¹, or its pseudo-inverse."""
    inverse = g.structure.first().precision()
    singular = g.structure.rank[0] < len(inverse)
    return lax.cond(
        singular, lambda: jnp.linalg.pinv(g.covariance, hermitian=True), lambda: inverse
    )


def _colour(g: Gaussian, z: Array) -> Array:
    """The inverse of :func:`whiten`. WΣ is the Cholesky factor's transpose, even if singular."""
    factor = status.nan_if_faulty(g.fault, matmul(g.whitener, g.covariance))
    return affine(Affine(centre=jnp.zeros_like(g.mean), matrix=factor, offsets=g.mean), z)


def _factor(mean: Array, covariance: Array, fault: Fault, noise: Array | None = None) -> Gaussian:
    variance = diagonal(covariance)
    noise = rank.last_digit_noise(variance) if noise is None else noise
    whitener = inverse_cholesky(covariance)
    singular = status.flag(
        ~rank.is_definite(whitener, noise),
        Status.SINGULAR,
        column=status.first_index(variance <= noise),
    )
    fault = status.first(fault, singular)
    return Gaussian(mean=mean, covariance=covariance, whitener=whitener, fault=fault)


def _score(g: Gaussian, X: Points, output: Output, missing: Policy) -> Array:
    X = checks.points(X, g, g.mean.shape[-1])
    offsets = status.nan_if_faulty(g.fault, jnp.zeros(1, g.mean.dtype))
    one_class = Classes(means=g.mean[None], covariances=g.structure, offsets=offsets, output=output)
    return score_classes(one_class, X, missing, normalised=output == "scores")[..., 0]


def _positions(g: Gaussian, features: Sequence[int]) -> np.ndarray:
    checks.not_a_stack(g)
    chosen, d = np.atleast_1d(features), len(g.mean)
    valid = chosen.dtype.kind == "i" and chosen.ndim == 1 and ((-d <= chosen) & (chosen < d)).all()
    if not valid or len(np.unique(chosen % d)) < len(chosen):
        raise ValueError(f"features must be distinct positions among {d}; got {features}.")
    return chosen % d
