"""The three ways to make a classifier: from rows, from moments and from parameters."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Real

from mvjax._core import checks, status
from mvjax._core.checks import Labels, PerClass, Rows, Weights
from mvjax._core.compiled import compiled, refine_if, staged
from mvjax._core.status import Fault, Status
from mvjax._estimation.expectation import RowsByPosterior
from mvjax._estimation.factoring import Factored, factor_diagonal, factor_full
from mvjax._estimation.intensity import with_intensity
from mvjax._estimation.layout import Layout, locate
from mvjax._estimation.priors import priors_of
from mvjax._estimation.refinement import Problem, Rereadable, factor_carefully
from mvjax._estimation.regularisation import Blend, Regularisation, blend_of
from mvjax._estimation.targets import Target
from mvjax._estimation.wide import WideScatter, factor_wide, is_wide, wide_scatter
from mvjax._linalg.arithmetic import diagonal
from mvjax._linalg.cholesky import is_symmetric
from mvjax._linalg.low_rank import LowRank
from mvjax._linalg.structures import Diagonal
from mvjax._rows.batch import Batch
from mvjax.discriminant._kinds import KINDS, MEANS_ONLY, Kind, form_of
from mvjax.discriminant._record import Discriminant
from mvjax.moments import Moments, check_form, diagonal_of, pool, summarise


class Attempt(NamedTuple):
    """A classifier from one factorisation, and what is needed to do better if that is doubtful."""

    model: Discriminant
    doubtful: Bool[Array, ""]
    layout: Layout
    blend: Blend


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
    target: Target = "spherical",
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
        target: T: ``"spherical"`` for (tr Sₖ / d)·I; ``"diagonal"`` for Sₖ's diagonal, which is
            free of units; or a d × d covariance.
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
    return estimate(scatters_for(rows, n_classes, kind, options), rows, kind, priors, options)


@staged("kind")
def from_moments(
    moments: Moments,
    *,
    kind: Kind = "quadratic",
    priors: PerClass | None = None,
    pooling: PerClass = 0.0,
    shrinkage: PerClass | Literal["oas"] = 0.0,
    target: Target = "spherical",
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
    check_form(moments, classes=True, full=False)
    checks.whole_number("The number of classes", len(moments.weight), 2)
    return estimate(moments, None, kind, priors, options)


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
    attempt = _from_parameters(means, covariances, priors, kind)
    return _settle(attempt, attempt.model.covariances, None)


@compiled("kind")
def _from_parameters(
    means: ArrayLike, covariances: ArrayLike | None, priors: PerClass | None, kind: Kind | None
) -> Attempt:
    shape = None if covariances is None else jnp.shape(covariances)
    means, given = checks.floats(
        means=means, covariances=1.0 if covariances is None else covariances
    )
    if means.ndim != 2 or len(means) < 2:
        raise ValueError(f"means must be k × d, with two classes or more; got shape {means.shape}.")
    k, d = means.shape
    shapes = dict(zip(KINDS, [(k, d, d), (d, d), (k, d), (d,), (), None, None], strict=True))
    kind = kind or next((name for name in KINDS if shapes[name] == shape), "quadratic")
    form = form_of(kind)
    if shapes[kind] != shape:
        raise ValueError(f"kind={kind!r} takes covariances of shape {shapes[kind]}; got {shape}.")

    given = jnp.broadcast_to(given, (1 if form.pooled else k, d) + (() if form.diagonal else (d,)))
    symmetric = jnp.isfinite(given) if form.diagonal else jax.vmap(is_symmetric)(given)
    variances = given if form.diagonal else diagonal(given)
    fault = status.first(
        status.of_parameters(means, symmetric), status.flag_column(variances < 0, Status.INDEFINITE)
    )
    weight, blend = jnp.ones_like(means[:, 0]), Blend.as_given(variances)
    return _assemble(kind, weight, means, given, blend, priors, fault, can_reread=False)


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
    k, d = model.means.shape[-2:]
    matrix = d * (d + 1) // 2
    covariances = dict(zip(KINDS, [k * matrix, matrix, k * d, d, 1, 0, 0], strict=True))[model.kind]
    return covariances + means * k * d + (priors and model.kind not in MEANS_ONLY) * (k - 1)


def check_classes(moments: Moments) -> None:
    """Refuse moments that are not those of two classes or more."""
    check_form(moments, classes=True, full=False)


def scatters_for(
    rows: Batch, n_classes: int, kind: Kind, options: Regularisation
) -> Moments | WideScatter:
    """The moments that ``kind`` needs or, for regularised wide rows, their low-rank form."""
    form = form_of(kind)
    if not form.diagonal and is_wide(rows) and options.suits_low_rank:
        return wide_scatter(rows, n_classes, form.pooled)
    return summarise(rows, n_classes, **form._asdict())


def estimate(
    moments: Moments | WideScatter,
    rows: Rereadable | None,
    kind: Kind,
    priors: PerClass | None,
    options: Regularisation,
) -> Discriminant:
    """The classifier for ``moments``. ``rows`` are those behind them, if they can be read again."""
    labelled = None if isinstance(rows, RowsByPosterior) else rows
    if isinstance(moments, WideScatter):
        return _from_wide(moments, kind, priors, with_intensity(options, moments, labelled))
    form = form_of(kind)
    check_form(moments, classes=True, full=not form.diagonal)
    if moments.pooled and not form.pooled:
        raise ValueError(f"kind={kind!r} needs each class's scatter: use pooled=False.")
    if isinstance(options.shrinkage, str):  # the intensity is that of the scatter that is shrunk
        shrunk = diagonal_of(moments) if form.diagonal else moments
        options = with_intensity(options, pool(shrunk) if form.pooled else shrunk, labelled)
    attempt = first_attempt(moments, kind, priors, options, rows is not None)
    return _settle(attempt, moments.scatter, rows)


@compiled("kind", "can_reread")
def first_attempt(
    moments: Moments, kind: Kind, priors: PerClass | None, options: Regularisation, can_reread: bool
) -> Attempt:
    """The classifier for ``moments``, if its covariances are not near singular."""
    form = form_of(kind)
    blend, fault = blend_of(moments, options, shared=form.pooled)
    if form.diagonal:
        covariances = blend.variances(diagonal_of(moments).scatter)
    else:
        covariances = blend.covariances(moments.scatter)
    if kind == "spherical":
        covariances = jnp.broadcast_to(covariances.mean(1, keepdims=True), covariances.shape)
    return _assemble(
        kind, moments.weight, moments.mean, covariances, blend, priors, fault, can_reread
    )


@compiled("kind")
def _from_wide(
    wide: WideScatter, kind: Kind, priors: PerClass | None, options: Regularisation
) -> Discriminant:
    blend, fault = blend_of(wide.moments, options, shared=form_of(kind).pooled)
    layout = locate(wide.moments.weight, wide.moments.mean)
    return _of_factors(kind, layout, factor_wide(wide, blend, layout), priors, fault)


@compiled()
def separates_off_span(model: Discriminant) -> Bool[Array, ""]:
    """Whether a low-rank model's classes differ mostly where only its floor gives any variance."""
    assert isinstance(model.structure, LowRank)
    return model.structure.first().share_off_span(model.means - model.centre[None]) > 0.5


def _assemble(
    kind: Kind,
    weight: Array,
    means: Array,
    covariances: Array,
    blend: Blend,
    priors: PerClass | None,
    fault: Fault,
    can_reread: bool,
) -> Attempt:
    if kind in MEANS_ONLY and priors is not None:
        raise ValueError(f"kind={kind!r} has equal priors; 'spherical' takes others.")
    layout = locate(weight, means)
    if kind in MEANS_ONLY:
        ones = jnp.ones_like(means[:1])
        factored = Factored(Diagonal(values=ones, scales=ones), None, fault, jnp.array(False))
    elif form_of(kind).diagonal:
        factored = factor_diagonal(covariances, layout)
    else:
        factored = factor_full(covariances, layout, can_reread=can_reread)
    model = _of_factors(kind, layout, factored, 1.0 if kind in MEANS_ONLY else priors, fault)
    # Care also shows whether a singular class is the effect of a singular pooled covariance.
    unsettled = (model.status == 0) | (model.status == Status.SINGULAR_CLASS.value)
    return Attempt(model, factored.doubtful & unsettled, layout, blend)


def _of_factors(
    kind: Kind, layout: Layout, factored: Factored, priors: PerClass | None, fault: Fault
) -> Discriminant:
    priors, bad_priors = priors_of(layout.shares, priors)
    unfactored = Discriminant(
        kind=kind,
        means=layout.means,
        priors=priors,
        centre=layout.centre,
        slopes=None,
        structure=factored.structure,
        null_space=None,
        fault=status.first(fault, bad_priors),
    )
    return _with_factors(unfactored, factored)


def _settle(attempt: Attempt, scatter: Array, rows: Rereadable | None) -> Discriminant:
    """The attempt's model or, if that is doubtful, one that is factored with care."""
    if form_of(attempt.model.kind).diagonal:
        return attempt.model
    problem = Problem(layout=attempt.layout, blend=attempt.blend, scatter=scatter)
    return refine_if(attempt.doubtful, _refactor, attempt.model, problem, rows)


def _refactor(model: Discriminant, problem: Problem, rows: Rereadable | None) -> Discriminant:
    return _with_factors(model, factor_carefully(problem, rows))


@compiled()
def _with_factors(model: Discriminant, factored: Factored) -> Discriminant:
    structure, offsets = factored.structure, model.means - model.centre[None]
    is_effect = model.status == Status.SINGULAR_CLASS.value
    finds_cause = is_effect & (factored.fault[0] == Status.ZERO_VARIANCE.value)
    return model.replace(
        structure=structure,
        null_space=factored.null_space,
        slopes=structure.first().solve(offsets) if len(structure) == 1 else None,
        fault=jnp.where(finds_cause, factored.fault, status.first(model.fault, factored.fault)),
    )
