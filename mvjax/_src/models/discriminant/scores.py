"""What one does with a fitted classifier."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mvjax._src.core import checks, faults
from mvjax._src.core.checks import Points, Policy
from mvjax._src.core.compiled import compiled, staged
from mvjax._src.linalg.arithmetic import safe_log
from mvjax._src.linalg.structures import Covariances, Diagonal
from mvjax._src.models.discriminant.kinds import MEANS_ONLY, check_has_covariance
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.gaussian.class_scores import score_classes
from mvjax._src.models.gaussian.singular_derivatives import with_exact_log_dets
from mvjax._src.models.gaussian.support import Support, far_if_off, may_be_singular
from mvjax._src.ops.affine import Affine, affine
from mvjax._src.ops.distances import Classes
from mvjax._src.ops.linear_decisions import LinearClasses, linear_decisions
from mvjax._src.ops.runtime.outputs import Nearest, Output, Ranking, Top


class Coefficients(NamedTuple):
    """The scores as polynomials: gₖ(x) = xᵀWₖx + wₖᵀx + wₖ₀."""

    quadratic: Float[Array, "k d d"]
    linear: Float[Array, "k d"]
    constant: Float[Array, " k"]


@compiled("missing")
def scores(model: Discriminant, X: Points, *, missing: Policy = "error") -> Float[Array, "*n k"]:
    """The discriminants gₖ(x), as the manual's table of kinds gives them.

    For the quadratic kind and naive Bayes they are log p(x | k) + log P(k); the other kinds leave
    out terms that all classes share. They serve to compare classes, so unlike :func:`log_joint`
    they stay finite in directions where no class has any variance.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored exactly, on its other features.

    Returns:
        k scores for each point; NaN for one that cannot be scored.

    >>> model = mv.discriminant.fit(X, y, 3)
    >>> mv.discriminant.scores(model, X).shape
    (150, 3)
    """
    return _scores_about(jnp.zeros_like(model.centre), model, X, missing)


@staged("missing")
def log_joint(model: Discriminant, X: Points, *, missing: Policy = "error") -> Float[Array, "*n k"]:
    """log p(x, k) = log p(x | k) + log P(k) in full, with no shared term left out.

    Args:
        model: A classifier of any kind that has a covariance.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored exactly, on its other features.

    Returns:
        k values for each point, whose ``logsumexp`` is log p(x); NaN for one that cannot be scored.
        They are −∞ for a point that strays in a direction where the classes have no variance.

    >>> model = mv.discriminant.fit(X, y, 3, kind="linear")
    >>> mv.discriminant.log_joint(model, X).shape
    (150, 3)
    """
    check_has_covariance(model.kind)
    return joint_densities(model, X, "scores", missing)


def joint_densities(model: Discriminant, X: Points, output: Output, missing: Policy) -> Array:
    """The ``output`` of :func:`log_joint`: the scores themselves, or their total."""
    return _joint_densities(model, X, output, missing, needs_support(model))


@functools.partial(jax.jit, static_argnames=("output", "missing", "singular"))
def _joint_densities(
    model: Discriminant, X: Points, output: Output, missing: Policy, singular: bool
) -> Array:
    X = checks.points(X, model, model.means.shape[-1])
    classes = classes_of(as_densities(model), output)
    values = score_classes(classes, X, missing, model.null_space, normalised=True)
    return far_if_off(values, -jnp.inf, support_of(model), X, missing) if singular else values


def as_densities(model: Discriminant) -> Discriminant:
    """The model for results in which the classes' determinants do not cancel."""
    structure = with_exact_log_dets(model.structure, model.null_space)
    return model.replace(structure=structure, slopes=model.slopes)


def needs_support(model: Discriminant) -> bool:
    """Whether the model may be singular, so that rows must be checked against its support."""
    return model.kind not in MEANS_ONLY and may_be_singular(model.structure, model.noise)


def support_of(model: Discriminant) -> Support:
    """The subspace on which the classes have their mass."""
    return Support(model.means, model.structure, model.null_space, model.noise)


@compiled("missing")
def centred_scores(model: Discriminant, X: Points, *, missing: Policy = "error") -> Array:
    """:func:`scores`, with the linear kind's measured from the centre and not from the origin."""
    return _scores_about(model.centre, model, X, missing)


@compiled("missing")
def predict(model: Discriminant, X: Points, *, missing: Policy = "error") -> Int[Array, "*n"]:
    """The most probable class of each point.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored exactly, on its other features.

    Returns:
        An int32 label for each point; −1 for one that cannot be scored.

    >>> model = mv.discriminant.fit(X, y, 3)
    >>> mv.discriminant.predict(model, X)[::50].tolist()
    [0, 1, 2]
    """
    return _decide(model, X, "labels", missing)


@compiled("missing")
def predict_log_proba(
    model: Discriminant, X: Points, *, missing: Policy = "error"
) -> Float[Array, "*n k"]:
    """log P(k | x), computed as a logarithm and so finite far from every class.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored exactly, on its other features.

    Returns:
        k log posteriors for each point; NaN for one that cannot be scored.

    >>> model = mv.discriminant.fit(X, y, 3)
    >>> round(float(mv.discriminant.predict_log_proba(model, X)[0, 1]))
    -59
    """
    return _decide(model, X, "log_proba", missing)


@compiled("missing")
def predict_proba(
    model: Discriminant, X: Points, *, missing: Policy = "error"
) -> Float[Array, "*n k"]:
    """The posterior probabilities P(k | x).

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored exactly, on its other features.

    Returns:
        k probabilities for each point; NaN for one that cannot be scored.

    >>> model = mv.discriminant.fit(X, y, 3)
    >>> mv.discriminant.predict_proba(model, X)[70].argmax().tolist()
    2
    """
    return _decide(model, X, "proba", missing)


@compiled("k", "missing")
def top_k(model: Discriminant, X: Points, k: int, *, missing: Policy = "error") -> Ranking:
    """The ``k`` most probable classes of each point, with no score of the others ever stored.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        k: How many classes to keep for each point.
        missing: With ``"marginalize"``, a row with NaNs is scored exactly, on its other features.

    Returns:
        The pair ``(labels, log_proba)``, the best class first. The log posteriors are among all
        classes. A point that cannot be scored has −1 and NaN throughout.

    >>> labels, log_proba = mv.discriminant.top_k(mv.discriminant.fit(X, y, 3), X, 2)
    >>> labels[70].tolist(), round(float(jnp.exp(log_proba[70, 0])), 2)
    ([2, 1], 0.67)
    """
    checks.whole_number("k", k, 1, model.means.shape[-2])
    return _decide(model, X, Top(k), missing)


@staged("missing")
def mahalanobis_sq(
    model: Discriminant, X: Points, *, missing: Policy = "error"
) -> Float[Array, "*n k"]:
    """(x − mₖ)ᵀSₖ⁻¹(x − mₖ) for each point and class; Euclidean for the kinds with no covariance.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored exactly, on its other features.

    Returns:
        k squared distances for each point. A class with prior 0 is infinitely far. So is every
        class from a point that strays in a direction where they have no variance.

    >>> model = mv.discriminant.fit(X, y, 3)
    >>> mv.discriminant.mahalanobis_sq(model, X).shape
    (150, 3)
    """
    return _distances(model, X, "distances", missing, needs_support(model))


@staged("missing")
def nearest(model: Discriminant, X: Points, *, missing: Policy = "error") -> Nearest:
    """Each point's nearest class by Mahalanobis distance, storing nothing of size n × k.

    Priors do not enter, but a class with prior 0 is never the nearest. The distance is a common
    score for telling rows that belong to no class. A point that strays in a direction where the
    classes have no variance is infinitely far, and is labelled by the other directions.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored exactly, on its other features.

    Returns:
        The pair ``(label, distance_sq)``; −1 and NaN for a point that cannot be scored.

    >>> label, distance_sq = mv.discriminant.nearest(mv.discriminant.fit(X, y, 3), X)
    >>> int(label[0]), round(float(distance_sq[0]), 2)
    (0, 0.46)
    """
    return _distances(model, X, "nearest", missing, needs_support(model))


@functools.partial(jax.jit, static_argnames=("output", "missing", "singular"))
def _distances(
    model: Discriminant, X: Points, output: Output, missing: Policy, singular: bool
) -> Any:
    X = checks.points(X, model, model.means.shape[-1])
    present = faults.nan_if_faulty(model.fault, safe_log(jnp.sign(model.priors)))
    classes = Classes(
        means=model.means, covariances=model.structure, offsets=present, output=output
    )
    result: Any = score_classes(classes, X, missing, model.null_space, normalised=False)
    if not singular:
        return result
    squared = result.distance_sq if output == "nearest" else result
    squared = far_if_off(squared, jnp.inf, support_of(model), X, missing)
    return result._replace(distance_sq=squared) if output == "nearest" else squared


@compiled()
def coefficients(model: Discriminant) -> Coefficients:
    """The scores as polynomials in x.

    Args:
        model: The classifier.

    Returns:
        Wₖ, wₖ and wₖ₀, which reproduce :func:`scores`. Priors move wₖ₀ alone.

    >>> mv.discriminant.coefficients(mv.discriminant.fit(X, y, 3)).linear.shape
    (3, 4)
    """
    checks.not_a_stack(model)
    k, d = model.means.shape
    checks.size_limit(
        "The quadratic coefficients", (k, d, d), model.means.dtype, "Use model.slopes"
    )
    structure = model.structure
    precisions = structure.map_classes(lambda one, _: one.precision(), None, len(structure))
    precisions = jnp.broadcast_to(precisions, (k, d, d))
    quadratic, linear = -precisions / 2, _times_precision(structure, model.means)
    constant = -(linear * model.means).sum(1) / 2
    if not _shares_covariance(model):
        constant += as_densities(model).structure.log_normaliser
    elif model.kind == "linear":
        quadratic = jnp.zeros_like(quadratic)
    elif model.kind == "nearest_mean":
        quadratic, linear, constant = 2 * quadratic, 2 * linear, 2 * constant
    elif model.kind == "inner_product":
        quadratic, constant = jnp.zeros_like(quadratic), jnp.zeros_like(constant)
    terms = quadratic, linear, constant + log_priors(model)
    return Coefficients(*(faults.nan_if_faulty(model.fault, term) for term in terms))


@compiled()
def centred_plane(model: Discriminant) -> tuple[Float[Array, "k d"], Float[Array, " k"]]:
    """The slopes and intercepts of the linear kind's :func:`centred_scores`."""
    assert model.slopes is not None
    midpoints = (model.means + model.centre[None]) / 2
    return model.slopes, log_priors(model) - (model.slopes * midpoints).sum(1)


def _decide(model: Discriminant, X: Points, output: Output, missing: Policy) -> Any:
    """Labels or posteriors. These ignore any term that all classes share, which saves work."""
    X = checks.points(X, model, model.means.shape[-1])
    if model.kind == "inner_product":
        return _inner_products(model, X, output, missing)
    classes = classes_of(model, output)
    if model.slopes is not None and missing == "error":
        slopes = 2 * model.slopes if model.kind == "nearest_mean" else model.slopes
        linear = LinearClasses(classes=classes, centre=model.centre, slopes=slopes)
        return linear_decisions.at_points(linear, X)
    return score_classes(
        classes, X, missing, model.null_space, normalised=not _shares_covariance(model)
    )


def _scores_about(origin: Array, model: Discriminant, X: Points, missing: Policy) -> Array:
    """The scores. The linear kind's are minus half the distances, less that to ``origin``."""
    X = checks.points(X, model, model.means.shape[-1])
    if model.kind == "inner_product":
        return _inner_products(model, X, "scores", missing)
    classes = classes_of(model if _shares_covariance(model) else as_densities(model), "scores")
    if model.kind != "linear" or not _shares_covariance(model):
        return score_classes(
            classes, X, missing, model.null_space, normalised=not _shares_covariance(model)
        )
    if missing == "error":
        slopes = _times_precision(model.structure, model.means - origin[None])
        planes = LinearClasses(classes=classes, centre=origin, slopes=slopes).as_affine()
        return affine.at_points(planes, X)
    with_origin = classes.replace(
        means=jnp.concatenate([origin[None], model.means]), offsets=jnp.pad(classes.offsets, (1, 0))
    )
    both = score_classes(with_origin, X, missing, model.null_space, normalised=False)
    return both[..., 1:] - both[..., :1]


def _shares_covariance(model: Discriminant) -> bool:
    return len(model.structure) == 1


def _inner_products(model: Discriminant, X: Array, output: Output, missing: Policy) -> Array:
    checks.choice("missing", missing, checks.POLICIES)
    planes = Affine(
        centre=jnp.zeros_like(model.centre),
        matrix=model.means.T,
        offsets=log_priors(model),
        output=output,
        skip_missing=missing == "marginalize",
    )
    return affine.at_points(planes, X)


def _times_precision(structure: Covariances, vectors: Float[Array, "k d"]) -> Float[Array, "k d"]:
    """Sₖ⁻¹vₖ for each class."""
    by_covariance = vectors.reshape(len(structure), -1, vectors.shape[1])
    solved = structure.map_classes(lambda one, own: one.solve(own), by_covariance, len(structure))
    return solved.reshape(vectors.shape)


def classes_of(model: Discriminant, output: Output) -> Classes:
    """The classifier as the passes take it, without the normals' normalising constants."""
    covariances = model.structure
    if model.kind == "nearest_mean":  # its score is minus the whole squared distance, not half
        ones = jnp.ones_like(model.means[:1])
        covariances = Diagonal(values=ones / 2, scales=math.sqrt(2) * ones)
    return Classes(
        means=model.means, covariances=covariances, offsets=log_priors(model), output=output
    )


def log_priors(model: Discriminant) -> Float[Array, " k"]:
    """Each class's prior term in the scores, or NaN if the model has a fault."""
    priors = jnp.sign(model.priors) if model.kind in MEANS_ONLY else model.priors
    return faults.nan_if_faulty(model.fault, safe_log(priors))
