"""What one does with a fitted classifier."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mvjax import _checks, _posterior, _status
from mvjax._checks import Points
from mvjax._compiled import compiled
from mvjax._kernels import distances, gaps, linalg
from mvjax._kernels.blocks import blocks, map_points, map_rows
from mvjax._kernels.products import log, matmul
from mvjax.discriminant._model import MEANS_ONLY, Discriminant, times_precision


class Coefficients(NamedTuple):
    """The scores as polynomials: gₖ(x) = xᵀWₖx + wₖᵀx + wₖ₀."""

    quadratic: Float[Array, "k d d"]
    linear: Float[Array, "k d"]
    constant: Float[Array, " k"]


@compiled("missing")
def scores(model: Discriminant, X: Points, *, missing: str = "error") -> Float[Array, "*n k"]:
    """The discriminants gₖ(x), as the manual's table of kinds gives them.

    For the quadratic kind and naive Bayes they are log p(x | k) + log P(k); the other kinds leave
    out terms that all classes share. With ``missing="marginalize"``, here and below, a row with
    NaNs is scored exactly on its other features.
    """
    return apply(_posterior.scores, model, X, missing, origin=jnp.zeros_like(model.centre))


@compiled("missing")
def centred_scores(model: Discriminant, X: Points, *, missing: str = "error") -> Array:
    """:func:`scores`, with the linear kind's measured from the centre and not from the origin."""
    return apply(_posterior.scores, model, X, missing, origin=model.centre)


@compiled("missing")
def predict(model: Discriminant, X: Points, *, missing: str = "error") -> Int[Array, "*n"]:
    """The most probable class of each row, or −1 for a row that cannot be scored."""
    return apply(_posterior.labels, model, X, missing)


@compiled("missing")
def predict_log_proba(
    model: Discriminant, X: Points, *, missing: str = "error"
) -> Float[Array, "*n k"]:
    """log P(k | x), computed as a logarithm and so finite far from every class."""
    return apply(_posterior.log_proba, model, X, missing)


@compiled("missing")
def predict_proba(
    model: Discriminant, X: Points, *, missing: str = "error"
) -> Float[Array, "*n k"]:
    """P(k | x)."""
    return apply(_posterior.proba, model, X, missing)


@compiled("missing")
def mahalanobis_sq(
    model: Discriminant, X: Points, *, missing: str = "error"
) -> Float[Array, "*n k"]:
    """(x − mₖ)ᵀSₖ⁻¹(x − mₖ) for each row and class; Euclidean for the kinds with no covariance.

    A class with prior 0 is infinitely far, so the least distance is an out-of-distribution score.
    """

    def finish(beyond: Array, block: tuple[Array, Array]) -> Array:
        return -_posterior.scores(-block[0] - beyond.astype(block[0].dtype)[None])

    beyond = _status.spoil(model.fault, jnp.where(model.priors > 0, 0 * model.priors, jnp.inf))
    run = gaps.pass_for(missing)
    X = _checks.points(X, model, model.means.shape[-1])
    return map_points(lambda X: run(finish, beyond, X, model.means, model.whiteners), X)


@compiled()
def coefficients(model: Discriminant) -> Coefficients:
    """Wₖ, wₖ and wₖ₀, which reproduce :func:`scores`. Priors move wₖ₀ alone."""
    _checks.single(model)
    k, d = model.means.shape
    _checks.room("The quadratic coefficients", (k, d, d), model.means.dtype, "Use model.slopes")
    full = model.whiteners.ndim == 3
    whiteners = jnp.broadcast_to(model.whiteners, (k, *model.whiteners.shape[1:]))
    linear = jax.vmap(times_precision)(whiteners, model.means[:, None])[:, 0]
    precisions = matmul(whiteners.mT, whiteners) if full else linalg.from_diagonal(whiteners**2)
    terms = [-precisions / 2, linear, -(linear * model.means).sum(1) / 2]
    if model.slopes is None:
        terms[2] += linalg.log_constants(whiteners)
    elif model.kind == "linear":
        terms[0] = jnp.zeros_like(precisions)
    elif model.kind == "nearest_mean":
        terms = [2 * term for term in terms]
    elif model.kind == "inner_product":
        terms = [jnp.zeros_like(precisions), linear, jnp.zeros_like(terms[2])]
    terms[2] += log_priors(model)
    return Coefficients(*(_status.spoil(model.fault, term) for term in terms))


@compiled()
def centred_plane(model: Discriminant) -> tuple[Float[Array, "k d"], Float[Array, " k"]]:
    """The slopes and intercepts of the linear kind's :func:`centred_scores`."""
    assert model.slopes is not None
    return model.slopes, log_priors(model) - (
        model.slopes * (model.means + model.centre[None])
    ).sum(1) / 2


def apply(
    decide: Callable[[Array], Any],
    model: Discriminant,
    X: Points,
    missing: str,
    origin: Array | None = None,
) -> Any:
    """``decide`` on each block of scores.

    Linear scores are minus half the distances, less that to ``origin``. With no origin, scores
    may be off by any term that all classes share, which is quicker and keeps more digits.
    """
    X = _checks.points(X, model, model.means.shape[-1])
    run, means, offsets = gaps.pass_for(missing), model.means, log_priors(model)
    shared, steepness = model.slopes is not None, 1.0 if model.kind == "nearest_mean" else 0.5
    linear = origin is not None and shared and model.kind == "linear"

    def finish(offsets: Array, block: tuple[Array, Array]) -> Any:
        distance, normaliser = block
        distance = distance[:, 1:] - distance[:, :1] if linear else distance
        offsets = offsets.astype(distance.dtype)[None]
        return decide(
            offsets + (0 if shared else normaliser.astype(distance.dtype)) - steepness * distance
        )

    def affine(plane: tuple[Array, Array, Array], x: Array) -> Any:
        x = x if missing == "error" else jnp.where(jnp.isnan(x), jnp.zeros_like(x), x)
        return decide(distances.block_affine(plane, x))

    def rows(X: Array) -> Any:
        size = blocks(max(means.shape))
        if model.kind == "inner_product":
            return map_rows(affine, (jnp.zeros_like(model.centre), means.T, offsets), X, size)
        if origin is None and shared and missing == "error":
            plane = model.centre, model.slopes
            return distances.map_linear_scores(finish, offsets, X, means, model.whiteners, plane)
        if origin is None or not linear:
            return run(finish, offsets, X, means, model.whiteners)
        if missing == "marginalize":
            return run(finish, offsets, X, jnp.concatenate([origin[None], means]), model.whiteners)
        slopes = times_precision(model.whiteners[0], means - origin[None])
        reach = (slopes * (means - origin[None])).sum(1)
        return map_rows(affine, (origin, slopes.T, offsets - reach / 2), X, size)

    return map_points(rows, X)


def log_priors(model: Discriminant) -> Float[Array, " k"]:
    """Each class's prior term in the scores, or NaN if the model has a fault."""
    priors = jnp.sign(model.priors) if model.kind in MEANS_ONLY else model.priors
    return _status.spoil(model.fault, log(priors))
