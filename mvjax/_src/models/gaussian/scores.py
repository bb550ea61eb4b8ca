"""Densities, distances and draws."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax._src.core import checks, faults
from mvjax._src.core.checks import Points, Policy
from mvjax._src.core.compiled import compiled, staged
from mvjax._src.linalg.lapack import finite_or_zero
from mvjax._src.linalg.low_rank import LowRank
from mvjax._src.models.gaussian.class_scores import score_classes
from mvjax._src.models.gaussian.record import Gaussian
from mvjax._src.models.gaussian.support import Support, far_if_off, may_be_singular
from mvjax._src.models.tails import beyond_ratio
from mvjax._src.ops.affine import Affine, affine
from mvjax._src.ops.distances import Classes
from mvjax._src.ops.marginals import Marginals, marginals
from mvjax._src.ops.runtime.outputs import Output


@staged("missing")
def logpdf(g: Gaussian, X: Points, *, missing: Policy = "error") -> Float[Array, "*n"]:
    """The log-density −½ (d log 2π + log|Σ| + (x−μ)ᵀΣ⁻¹(x−μ)).

    Args:
        g: The normal.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored on its other features.

    Returns:
        A value for each point: −∞ off a singular normal's subspace, and NaN if it is not finite.

    >>> g = mv.gaussian.fit(X)
    >>> round(float(mv.gaussian.logpdf(g, X).sum()), 1)
    -379.9
    """
    return _score(g, X, "scores", missing, may_be_singular(g.structure, g.noise))


@staged("missing")
def mahalanobis_sq(g: Gaussian, X: Points, *, missing: Policy = "error") -> Float[Array, "*n"]:
    """The squared Mahalanobis distance (x−μ)ᵀΣ⁻¹(x−μ), which is never negative.

    Args:
        g: The normal.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored on its other features.

    Returns:
        A value for each point: ∞ off a singular normal's subspace, and NaN if it is not finite.

    >>> g = mv.gaussian.fit(X)
    >>> round(float(mv.gaussian.mahalanobis_sq(g, X).mean()), 3)
    4.0
    """
    return _score(g, X, "distances", missing, may_be_singular(g.structure, g.noise))


@staged()
def projected_mahalanobis_sq(g: Gaussian, X: Points) -> Float[Array, "*n"]:
    """:func:`mahalanobis_sq` by the pseudo-inverse alone, as scikit-learn has it."""
    return _score(g, X, "distances", "error", False)


@staged("missing")
def tail_probability(
    g: Gaussian,
    X: Points,
    *,
    n_fitted: ArrayLike | None = None,
    ddof: ArrayLike = 0,
    missing: Policy = "error",
) -> Float[Array, "*n"]:
    """The chance that a new normal row lies farther out than each point, by Mahalanobis distance.

    An alarm that sounds when this is under α is false for a share α of rows, if they are normal.

    Args:
        g: The normal. A singular one counts only the directions that have variance, and gives 0
            to a point off their span.
        X: Points of d features, with any leading axes.
        n_fitted: How many rows ``g`` was fitted to. The chance is then exact, by the F
            distribution, for rows that were not among those. Without it, ``g`` is taken as the
            truth, and χ² raises too many alarms unless the rows far outnumber d.
        ddof: The ``ddof`` of that fit.
        missing: With ``"marginalize"``, a row with NaNs is judged on its other features, whose rank
            gives the degrees of freedom. A row with none gets 1.

    Returns:
        A probability for each point; NaN for one that is not finite. All are NaN where the F rule
        does not hold: if ``n_fitted`` is no more than the rank of ``g``, or is given for a normal
        that is shrunk, pooled, diagonal or conditional, or has a ridge or smoothing.

    >>> g, point = mv.gaussian.fit(X[:10]), X[14]
    >>> f"{mv.gaussian.tail_probability(g, point, n_fitted=10):.2f}"
    '0.03'
    """
    return _tail_probability(g, X, n_fitted, ddof, missing, may_be_singular(g.structure, g.noise))


@functools.partial(jax.jit, static_argnames=("missing", "singular"))
def _tail_probability(
    g: Gaussian,
    X: Points,
    n_fitted: ArrayLike | None,
    ddof: ArrayLike,
    missing: Policy,
    singular: bool,
) -> Array:
    if missing == "marginalize":
        X = checks.points(X, g, g.mean.shape[-1])
        observed = Marginals(
            classes=_as_class(g, "distances"),
            null_space=g.null_space,
            normalised=False,
            with_ranks=True,
        )
        squared, rank = marginals.at_points(observed, X)
        squared = _far_if_off(squared[..., 0], jnp.inf, g, X, missing, singular)
    else:
        squared, rank = _score(g, X, "distances", missing, singular), g.rank
    is_off = squared == jnp.inf
    tail = _beyond(jnp.where(is_off, 1, squared), jnp.maximum(rank, 1), g, n_fitted, ddof)
    tail = jnp.where(rank == 0, 0 * tail + 1, tail)  # a NaN stays, here and below
    return jnp.where(is_off, 0 * tail, tail)


def _beyond(
    squared: Array, rank: Array, g: Gaussian, n_fitted: ArrayLike | None, ddof: ArrayLike
) -> Array:
    least, rank = float(jnp.finfo(squared.dtype).tiny) ** 0.5, rank.astype(squared.dtype)
    squared = jnp.where(squared < least, least, squared)  # logarithms need more than zero
    if n_fitted is None:
        return jax.scipy.special.gammaincc(rank / 2, squared / 2)
    n, ddof = checks.scalars(squared, n_fitted=n_fitted, ddof=ddof)
    ratio = squared / (n - ddof) * (n / (n + 1))
    holds = (n > g.rank.astype(n.dtype)) & (g.is_plain != 0)
    freedom = jnp.where(holds, n - rank, jnp.nan)
    tail = beyond_ratio(ratio, rank, freedom, len(g.mean))
    return jnp.where(tail > 1, 1, tail)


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
    matrix = faults.nan_if_faulty(g.fault, g.whitener.T)
    return affine.at_points(Affine(centre=g.mean, matrix=matrix), X)


@compiled()
def precision(g: Gaussian) -> Float[Array, "d d"]:
    """Σ⁻¹, or its pseudo-inverse."""
    inverse = g.structure.first().precision()
    if g.null_space is not None or isinstance(g.structure, LowRank):
        return inverse
    drops_columns = g.rank < len(inverse)  # as singular normals of format 1 do
    return lax.cond(
        drops_columns,
        lambda: jnp.linalg.pinv(finite_or_zero(g.covariance), hermitian=True),
        lambda: inverse,
    )


@functools.partial(jax.jit, static_argnames=("output", "missing", "singular"))
def _score(g: Gaussian, X: Points, output: Output, missing: Policy, singular: bool) -> Array:
    X = checks.points(X, g, g.mean.shape[-1])
    is_density = output == "scores"
    values = score_classes(_as_class(g, output), X, missing, g.null_space, normalised=is_density)
    return _far_if_off(values[..., 0], -jnp.inf if is_density else jnp.inf, g, X, missing, singular)


def _as_class(g: Gaussian, output: Output) -> Classes:
    # Zero or, if the normal has a fault, NaN in both value and derivative.
    offsets = jax.lax.stop_gradient(0 * g.structure.log_det) * g.structure.log_det
    return Classes(means=g.mean[None], covariances=g.structure, offsets=offsets, output=output)


def _far_if_off(
    values: Array, far: float, g: Gaussian, X: Array, missing: Policy, singular: bool
) -> Array:
    if not singular or g.noise is None:
        return values
    support = Support(g.mean[None], g.structure, g.null_space, g.noise)
    return far_if_off(values, far, support, X, missing)
