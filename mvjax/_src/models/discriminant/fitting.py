"""The three ways to make a classifier: from rows, from moments and from parameters."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Real

from mvjax._src.core import checks, faults
from mvjax._src.core.checks import Labels, PerClass, Rows, Weights
from mvjax._src.core.compiled import staged
from mvjax._src.models.discriminant.kinds import (
    KINDS,
    MEANS_ONLY,
    Kind,
    check_covariances,
    covariance_shapes,
    moments_needed,
    task_of,
)
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.gaussian.support import noise_of
from mvjax._src.models.priors import priors_of
from mvjax._src.moments.record import Moments, check_form
from mvjax._src.moments.statistics import as_moments, parameter_checks
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers import estimator
from mvjax._src.solvers.intensity import Scatters, moments_of
from mvjax._src.solvers.problem import Estimate, with_usable_weights
from mvjax._src.solvers.regularisation import Blend, Regularisation
from mvjax._src.solvers.sources import Rereadable
from mvjax._src.solvers.targets import Target


@staged("n_classes", "kind")
def fit(
    X: Rows,
    y: Labels,
    n_classes: int,
    *,
    kind: Kind = "quadratic",
    weights: Weights = None,
    priors: PerClass | None = None,
    pooling: PerClass = 0.0,
    shrinkage: PerClass | Literal["auto", "oas"] = 0.0,
    target: Target = "scaled",
    ridge: PerClass = 0.0,
    smoothing: ArrayLike = 0.0,
    ddof: ArrayLike = 0,
) -> Discriminant:
    """Fit a classifier that models each class as a normal.

    With at most half as many rows as features, and a ridge, shrinkage or smoothing, the quadratic
    and linear kinds take O(n²d) time and O(nd) memory, and form nothing d × d until it is read.
    A matrix ``target`` rules that out.

    Args:
        X: n × d rows.
        y: Each row's class, from 0; or n × k memberships, which multiply its weight.
        n_classes: How many classes there are, those with no rows included.
        kind: One of :data:`KINDS`, which says how the covariances are constrained.
        weights: How many copies of each row there are; by default one.
        priors: Class probabilities, rescaled to sum to 1; by default each class's share of the
            weight. They move the intercepts alone.
        pooling: First, Sₖ ← (1 − pooling)·Sₖ + pooling·S, with S the pooled covariance.
        shrinkage: Then Sₖ ← (1 − shrinkage)·Sₖ + shrinkage·T. ``"auto"`` takes Ledoit and Wolf's
            intensity, for the quadratic and linear kinds; ``"oas"`` the oracle approximating one.
        target: T: ``"scaled"`` for (tr(D⁻¹Sₖ) / d)·D, with D the diagonal of S; ``"diagonal"`` for
            Sₖ's diagonal; ``"spherical"`` for (tr Sₖ / d)·I, which suits only columns in one unit;
            or a d × d covariance.
        ridge: Then Sₖ ← Sₖ + ridge·I. Like ``pooling`` and ``shrinkage``, it is a number, or one
            for each class.
        smoothing: Last, each variance gains this share of its column's overall variance. Unlike a
            ridge, it does not depend on units.
        ddof: 0 for maximum likelihood; 1 for the divisors nₖ − 1 and n − K.

    Returns:
        The classifier. If it cannot be fitted, its ``status`` says why and it scores NaN.

    >>> mv.discriminant.fit(X, y, 3).covariances.shape
    (3, 4, 4)
    """
    checks.whole_number("n_classes", n_classes, 2)
    rows = Batch.checked(X, y, weights)
    options = Regularisation.given(
        ddof=ddof,
        pooling=pooling,
        shrinkage=shrinkage,
        target=target,
        ridge=ridge,
        smoothing=smoothing,
    )
    options, rows = with_usable_weights(options, rows)
    return of_estimate(estimator.estimate(task_of(kind, n_classes), options, rows), kind, priors)


@staged("kind")
def from_moments(
    moments: Moments,
    *,
    kind: Kind = "quadratic",
    priors: PerClass | None = None,
    pooling: PerClass = 0.0,
    shrinkage: PerClass | Literal["oas"] = 0.0,
    target: Target = "scaled",
    ridge: PerClass = 0.0,
    smoothing: ArrayLike = 0.0,
    ddof: ArrayLike = 0,
) -> Discriminant:
    """Fit a classifier to class moments, such as those of a stream.

    Args:
        moments: The result of :func:`mvjax.moments.by_class`, in a form that serves ``kind``.
        kind, priors, pooling, shrinkage, target, ridge, smoothing, ddof: As in :func:`fit`, but
            for ``shrinkage="auto"``, which needs the rows.

    Returns:
        The classifier.

    >>> mv.discriminant.from_moments(mv.moments.by_class(X, y, 3)).means.shape
    (3, 4)
    """
    check_classes(moments)
    options = Regularisation.given(
        ddof=ddof,
        pooling=pooling,
        shrinkage=shrinkage,
        target=target,
        ridge=ridge,
        smoothing=smoothing,
    )
    return from_scatters(moments, None, kind, priors, options)


@staged("kind")
def from_parameters(
    means: Real[ArrayLike, "k d"],
    covariances: Real[ArrayLike, "..."] | None = None,
    priors: PerClass | None = None,
    *,
    kind: Kind | None = None,
) -> Discriminant:
    """The Bayes classifier for known normals.

    Args:
        means: k × d class means.
        covariances: Their shape picks the kind: k × d × d is quadratic, d × d linear, k × d naive
            Bayes, d diagonal linear, one number spherical, and None the nearest mean.
        priors: Class probabilities, rescaled to sum to 1; equal by default.
        kind: Name it to get naive Bayes when k = d, or the inner product.

    Returns:
        The classifier.

    >>> model = mv.discriminant.from_parameters([[0.0, 0.0], [2.0, 0.0]], jnp.eye(2))
    >>> mv.discriminant.predict_proba(model, [1.0, 5.0]).tolist()
    [0.5, 0.5]
    """
    kind = _kind_of(jnp.shape(means), None if covariances is None else jnp.shape(covariances), kind)
    moments, blend = _as_given(means, 1.0 if covariances is None else covariances, kind)
    task = dataclasses.replace(task_of(kind, len(moments.weight)), given=True)
    found = estimator.estimate(task, blend, None, moments)
    return of_estimate(found, kind, priors)


def _kind_of(means: tuple[int, ...], shape: tuple[int, ...] | None, kind: Kind | None) -> Kind:
    """The kind whose covariances have this ``shape``, given that of the ``means``."""
    if len(means) != 2 or means[0] < 2:
        raise ValueError(f"means must be k × d, with two classes or more; got shape {means}.")
    shapes = covariance_shapes(*means)
    kind = kind or next((name for name in KINDS if shapes[name] == shape), "quadratic")
    check_covariances(kind, means, shape)
    return kind


@functools.partial(jax.jit, static_argnames="kind")
def _as_given(means: ArrayLike, covariances: ArrayLike, kind: Kind) -> tuple[Moments, Blend]:
    means, given = checks.floats(means=means, covariances=covariances)
    (k, d), form = means.shape, moments_needed(kind)
    given = jnp.broadcast_to(given, (1 if form.pooled else k, d) + (() if form.diagonal else (d,)))
    causes = parameter_checks(means, 0 * given if kind in MEANS_ONLY else given)
    moments = as_moments(means, given, causes, pooled=form.pooled)
    return moments, Blend.as_given(given)


def n_parameters(model: Discriminant, *, means: bool = True, priors: bool = True) -> int:
    """Count a classifier's free parameters.

    Args:
        model: The classifier.
        means, priors: Whether to count these, as well as the covariances.

    Returns:
        The count, which depends only on the kind and the shapes.

    >>> mv.discriminant.n_parameters(mv.discriminant.fit(X, y, 3, kind="linear"))
    24
    """
    checks.record("model", model, Discriminant)
    k, d = model.means.shape[-2:]
    matrix = d * (d + 1) // 2
    covariances = dict(zip(KINDS, [k * matrix, matrix, k * d, d, 1, 0, 0], strict=True))[model.kind]
    return covariances + means * k * d + (priors and model.kind not in MEANS_ONLY) * (k - 1)


def check_classes(moments: Moments) -> None:
    """Refuse moments that are not those of two classes or more."""
    check_form(moments, classes=True, full=False)
    checks.whole_number("The number of classes", len(moments.weight), 2)


def from_scatters(
    scatters: Scatters,
    rows: Rereadable | None,
    kind: Kind,
    priors: PerClass | None,
    options: Regularisation,
) -> Discriminant:
    """The classifier for ``scatters``. ``rows`` are behind them, if they can be read again."""
    task = task_of(kind, len(moments_of(scatters).weight))
    return of_estimate(estimator.estimate(task, options, rows, scatters), kind, priors)


@functools.partial(jax.jit, static_argnames="kind")
def of_estimate(found: Estimate, kind: Kind, priors: PerClass | None) -> Discriminant:
    """The classifier with the means and covariances that were ``found``."""
    if kind in MEANS_ONLY and priors is not None:
        raise ValueError(f"kind={kind!r} has equal priors; 'spherical' takes others.")
    centroids, (structure, fault, null_space, *_) = found.problem.centroids, found.factors
    priors, bad_priors = priors_of(centroids.shares, 1.0 if kind in MEANS_ONLY else priors)
    is_plain = found.problem.blend.is_plain() if kind == "quadratic" else False
    return Discriminant(
        kind=kind,
        means=centroids.means,
        priors=priors,
        centre=centroids.centre,
        slopes=structure.first().solve(centroids.offsets) if len(structure) == 1 else None,
        structure=structure,
        null_space=null_space,
        noise=noise_of(found),
        is_plain=jnp.full(len(priors), is_plain, jnp.int32),
        fault=faults.first(fault, bad_priors),
    )
