"""Which features keep a point from a class, and which favour one class over another."""

import functools

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax._src.core import checks
from mvjax._src.core.checks import Points
from mvjax._src.core.compiled import staged
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.discriminant.scores import classes_of, nearest, needs_support, support_of
from mvjax._src.models.gaussian.leave_feature_out import (
    fall_in_distance,
    fall_in_log_odds,
    normals_of,
)

_Classes = Real[ArrayLike, ""] | Real[ArrayLike, "*n"]


@staged()
def contributions(
    model: Discriminant, X: Points, labels: _Classes | None = None
) -> Float[Array, "*n d"]:
    """How far the squared distance to a class falls when each feature alone is left out.

    These are :func:`mvjax.gaussian.contributions`, under the normal of each point's own class.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        labels: One class, or one for each point; by default each point's :func:`nearest`.

    Returns:
        An array of the shape of ``X``. It is NaN throughout for a point that is not finite, or
        whose class is out of range, as −1 is, or has prior 0.

    >>> model, point = mv.discriminant.fit(X, y, 3), X[0].at[3].add(1)
    >>> int(mv.discriminant.contributions(model, point, 0).argmax())
    3
    """
    labels = nearest(model, X).label if labels is None else labels
    return _contributions(model, X, labels, needs_support(model))


@functools.partial(jax.jit, static_argnames="singular")
def _contributions(model: Discriminant, X: Points, labels: _Classes, singular: bool) -> Array:
    X = checks.points(X, model, model.means.shape[-1])
    normals = normals_of(model.means, model.structure, model.priors != 0, model.fault)
    return fall_in_distance(normals, support_of(model) if singular else None, X, labels)


@staged()
def evidence(model: Discriminant, X: Points, a: _Classes, b: _Classes) -> Float[Array, "*n d"]:
    """How far the log-odds of class a over class b fall when each feature alone is left out.

    That is log p(xⱼ | the others, a) − log p(xⱼ | the others, b), so a positive value favours a.
    Priors do not enter. The values sum to the log-likelihood ratio only for the diagonal kinds.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        a, b: Each is one class, or one for each point.

    Returns:
        An array of the shape of ``X``. It is NaN throughout for a point that is not finite, or if
        a class is out of range, as −1 is, or has prior 0. A constant column has 0. One that the
        others determine has 0 too, or NaN for a point off the model's subspace.

    >>> model = mv.discriminant.fit(X, y, 3)
    >>> best = mv.discriminant.top_k(model, X, 2).labels
    >>> values = mv.discriminant.evidence(model, X, best[:, 0], best[:, 1])
    >>> [round(value, 1) for value in values[70].tolist()]
    [0.7, -1.7, -0.4, 0.4]
    """
    return _evidence(model, X, a, b, needs_support(model))


@functools.partial(jax.jit, static_argnames="singular")
def _evidence(model: Discriminant, X: Points, a: _Classes, b: _Classes, singular: bool) -> Array:
    X = checks.points(X, model, model.means.shape[-1])
    covariances = classes_of(model, "scores").covariances
    normals = normals_of(model.means, covariances, model.priors != 0, model.fault)
    normals = normals.replace(inner_product=model.kind == "inner_product")
    return fall_in_log_odds(normals, support_of(model) if singular else None, X, a, b)
