"""The record of a fitted classifier, and the three ways to make one."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax._core import checks, status
from mvjax._core.checks import Labels, PerClass, Rows, Weights
from mvjax._core.compiled import compiled
from mvjax._core.records import Record, static
from mvjax._core.status import Fault, Status
from mvjax._estimation import within
from mvjax._estimation.intensity import with_intensity
from mvjax._estimation.priors import priors_of
from mvjax._estimation.regularisation import Regularisation, blend_of
from mvjax._linalg.arithmetic import diagonal
from mvjax._linalg.cholesky import is_symmetric
from mvjax._linalg.structures import Covariances, Diagonal, Full
from mvjax._rows.batch import Batch
from mvjax._rows.staging import HostBatch
from mvjax.discriminant._kinds import KINDS, MEANS_ONLY, Kind, form_of
from mvjax.moments import Moments, check_form, diagonal_of, summarise


class Discriminant(Record):
    """One normal for each class, factored once.

    Attributes:
        means: The class means. A class with no rows sits at ``centre``.
        covariances: Matrices, or variances for the diagonal kinds. The class axis is 1 if shared.
        whiteners: Their inverse Cholesky factors, zero in constant and redundant columns.
        priors: The class probabilities.
        centre: The mean of all rows.
        slopes: S⁻¹(mₖ − centre) if the covariance is shared, and otherwise None.
    """

    kind: Kind = static()
    means: Float[Array, "k d"]
    covariances: Float[Array, "#k d d"] | Float[Array, "#k d"]
    whiteners: Float[Array, "#k d d"] | Float[Array, "#k d"]
    priors: Float[Array, " k"]
    centre: Float[Array, " d"]
    slopes: Float[Array, "k d"] | None

    @property
    def structure(self) -> Covariances:
        """The covariances, as the passes take them."""
        if form_of(self.kind).diagonal:
            return Diagonal(values=self.covariances, scales=self.whiteners)
        return Full(matrices=self.covariances, whiteners=self.whiteners)


@compiled("n_classes", "kind")
def fit(
    X: Rows,
    y: Labels,
    n_classes: int,
    *,
    kind: Kind = "quadratic",
    weights: Weights = None,
    priors: PerClass | None = None,
    pooling: PerClass = 0.0,
    shrinkage: PerClass | Literal["auto"] = 0.0,
    ridge: PerClass = 0.0,
    smoothing: ArrayLike = 0.0,
    ddof: ArrayLike = 0,
) -> Discriminant:
    """Fit a classifier that models each class as a normal.

    Args:
        X: n × d rows.
        y: Each row's class, from 0.
        n_classes: How many classes there are, those with no rows included.
        kind: One of :data:`KINDS`, which says how the covariances are constrained.
        weights: How many copies of each row there are; by default one.
        priors: Class probabilities, rescaled to sum to 1; by default each class's share of the
            weight. They move the intercepts alone.
        pooling: First, Sₖ ← (1 − pooling)·Sₖ + pooling·S, with S the pooled covariance.
        shrinkage: Then Sₖ ← (1 − shrinkage)·Sₖ + shrinkage·(tr Sₖ / d)·I. ``"auto"`` takes Ledoit
            and Wolf's intensity, for the quadratic and linear kinds.
        ridge: Then Sₖ ← Sₖ + ridge·I. These three are each a number, or one for each class.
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
    options = Regularisation(
        ddof=ddof, pooling=pooling, shrinkage=shrinkage, ridge=ridge, smoothing=smoothing
    )
    moments = summarise(rows, n_classes, **form_of(kind)._asdict())
    return estimate(moments, rows, kind, priors, options)


@compiled("kind")
def from_moments(
    moments: Moments,
    *,
    kind: Kind = "quadratic",
    priors: PerClass | None = None,
    pooling: PerClass = 0.0,
    shrinkage: PerClass = 0.0,
    ridge: PerClass = 0.0,
    smoothing: ArrayLike = 0.0,
    ddof: ArrayLike = 0,
) -> Discriminant:
    """Fit a classifier to class moments, such as those of a stream.

    Args:
        moments: The result of :func:`mvjax.moments.by_class`, in a form that serves ``kind``.
        kind, priors, pooling, shrinkage, ridge, smoothing, ddof: As in :func:`fit`, but for
            ``shrinkage="auto"``, which needs the rows.

    Returns:
        The classifier.

    >>> mv.discriminant.from_moments(mv.moments.by_class(X, y, 3)).means.shape
    (3, 4)
    """
    options = Regularisation(
        ddof=ddof, pooling=pooling, shrinkage=shrinkage, ridge=ridge, smoothing=smoothing
    )
    return estimate(moments, None, kind, priors, options)


@compiled("kind")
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
        status.of_parameters(means, symmetric), status.flag_column(variances < 0, Status.SINGULAR)
    )
    return _assemble(kind, jnp.ones_like(means[:, 0]), means, given, priors, fault)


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


def estimate(
    moments: Moments,
    rows: Batch | HostBatch | None,
    kind: Kind,
    priors: PerClass | None,
    options: Regularisation,
) -> Discriminant:
    """The classifier for ``moments``. ``rows`` are those behind them, if they can be read again."""
    form = form_of(kind)
    check_form(moments, classes=True, full=not form.diagonal)
    checks.whole_number("The number of classes", len(moments.weight), 2)
    if moments.pooled and not form.pooled:
        raise ValueError(f"kind={kind!r} needs each class's scatter: use pooled=False.")
    moments = diagonal_of(moments) if form.diagonal else moments
    return _from_options(moments, kind, priors, with_intensity(options, moments, rows))


@compiled("kind")
def _from_options(
    moments: Moments, kind: Kind, priors: PerClass | None, options: Regularisation
) -> Discriminant:
    blend, fault = blend_of(moments, options, shared=form_of(kind).pooled)
    covariances = blend.covariances(moments)
    if kind == "spherical":
        covariances = jnp.broadcast_to(covariances.mean(1, keepdims=True), covariances.shape)
    return _assemble(kind, moments.weight, moments.mean, covariances, priors, fault)


def _assemble(
    kind: Kind,
    weight: Array,
    means: Array,
    covariances: Array,
    priors: PerClass | None,
    fault: Fault,
) -> Discriminant:
    if kind in MEANS_ONLY and priors is not None:
        raise ValueError(f"kind={kind!r} has equal priors; 'spherical' takes others.")
    layout = within.locate(weight, means)
    priors, bad_priors = priors_of(weight, 1.0 if kind in MEANS_ONLY else priors)
    structure: Covariances
    if kind in MEANS_ONLY:
        covariances = whiteners = jnp.ones_like(means[:1])
        structure, singular = Diagonal(values=covariances, scales=whiteners), fault
    elif form_of(kind).diagonal:
        structure, singular = within.factor_diagonal(covariances, layout)
        whiteners = structure.scales
    else:
        structure, singular = within.factor_full(covariances, layout)
        whiteners = structure.whiteners
    return Discriminant(
        kind=kind,
        means=layout.means,
        covariances=covariances,
        whiteners=whiteners,
        priors=priors,
        centre=layout.centre,
        slopes=structure.first().solve(layout.offsets) if len(structure) == 1 else None,
        fault=status.first(fault, bad_priors, singular),
    )
