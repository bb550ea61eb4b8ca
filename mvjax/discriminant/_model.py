"""The record, and the three ways to make one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax import _checks, _posterior, _status, _within
from mvjax import moments as _moments
from mvjax._checks import Labels, PerClass, Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.products import sqrt
from mvjax._record import Record, static
from mvjax._status import Fault, Status
from mvjax.moments import Moments
from mvjax.moments._algebra import diagonal_of, require
from mvjax.shrinkage._intensity import resolve


class Form(NamedTuple):
    """How a kind constrains its covariances, and so which moments it needs."""

    diagonal: bool
    pooled: bool


FORMS = {
    "quadratic": Form(diagonal=False, pooled=False),
    "linear": Form(diagonal=False, pooled=True),
    "naive_bayes": Form(diagonal=True, pooled=False),
    "diagonal_linear": Form(diagonal=True, pooled=True),
    "spherical": Form(diagonal=True, pooled=True),
    "nearest_mean": Form(diagonal=True, pooled=True),
    "inner_product": Form(diagonal=True, pooled=True),
}
KINDS = tuple(FORMS)
MEANS_ONLY = ("nearest_mean", "inner_product")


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

    kind: str = static()
    means: Float[Array, "k d"]
    covariances: Float[Array, "#k d d"] | Float[Array, "#k d"]
    whiteners: Float[Array, "#k d d"] | Float[Array, "#k d"]
    priors: Float[Array, " k"]
    centre: Float[Array, " d"]
    slopes: Float[Array, "k d"] | None


@compiled("n_classes", "kind")
def fit(
    X: Rows,
    y: Labels,
    n_classes: int,
    *,
    kind: str = "quadratic",
    weights: Weights = None,
    priors: PerClass | None = None,
    pooling: PerClass = 0.0,
    shrinkage: PerClass | str = 0.0,
    ridge: PerClass = 0.0,
    smoothing: ArrayLike = 0.0,
    ddof: ArrayLike = 0,
) -> Discriminant:
    """Fit a classifier of one of :data:`KINDS`.

    Args:
        priors: Class probabilities, rescaled to sum to 1; by default each class's share of the
            weight. They move the intercepts alone.
        pooling: First, Sₖ ← (1 − pooling)·Sₖ + pooling·S, with S the pooled covariance.
        shrinkage: Then Sₖ ← (1 − shrinkage)·Sₖ + shrinkage·(tr Sₖ / d)·I. ``"auto"`` takes Ledoit
            and Wolf's intensity, for the quadratic and linear kinds.
        ridge: Then Sₖ ← Sₖ + ridge·I. These three are each a number, or one for each class.
        smoothing: Last, each variance gains this share of its column's overall variance. Unlike a
            ridge, it does not depend on units.
        ddof: 0 for maximum likelihood; 1 for the divisors nₖ − 1 and n − K.
    """
    _checks.whole("n_classes", n_classes, 2)
    form = form_of(kind)
    moments = _moments.by_class(X, y, n_classes, weights=weights, **form._asdict())
    if isinstance(shrinkage, str) and form.diagonal:
        raise ValueError(
            f"shrinkage={shrinkage!r} needs kind 'quadratic' or 'linear', not {kind!r}."
        )
    return from_moments(
        moments,
        kind=kind,
        priors=priors,
        pooling=pooling,
        shrinkage=resolve(shrinkage, moments, X, y, weights),
        ridge=ridge,
        smoothing=smoothing,
        ddof=ddof,
    )


@compiled("kind")
def from_moments(
    moments: Moments,
    *,
    kind: str = "quadratic",
    priors: PerClass | None = None,
    pooling: PerClass = 0.0,
    shrinkage: PerClass = 0.0,
    ridge: PerClass = 0.0,
    smoothing: ArrayLike = 0.0,
    ddof: ArrayLike = 0,
) -> Discriminant:
    """:func:`fit`, from the result of :func:`mvjax.moments.by_class`."""
    form = form_of(kind)
    require(moments, classes=True, full=not form.diagonal)
    _checks.whole("The number of classes", len(moments.weight), 2)
    if moments.pooled and not form.pooled:
        raise ValueError(f"kind={kind!r} needs each class's scatter: use pooled=False.")
    moments = diagonal_of(moments) if form.diagonal else moments
    covariances, fault = _within.estimate(
        moments,
        shared=form.pooled,
        ddof=ddof,
        pooling=pooling,
        shrinkage=shrinkage,
        ridge=ridge,
        smoothing=smoothing,
    )
    if kind == "spherical":
        covariances = jnp.broadcast_to(covariances.mean(1, keepdims=True), covariances.shape)
    if kind in MEANS_ONLY:
        covariances = jnp.ones_like(covariances[:1])
    return _assemble(kind, moments.weight, moments.mean, covariances, priors, fault)


@compiled("kind")
def from_parameters(
    means: Real[ArrayLike, "k d"],
    covariances: Real[ArrayLike, "..."] | None = None,
    priors: PerClass | None = None,
    *,
    kind: str | None = None,
) -> Discriminant:
    """The Bayes classifier for known normals. Priors are equal by default.

    The shape of ``covariances`` picks the kind: k × d × d is quadratic, d × d linear, k × d naive
    Bayes, d diagonal linear, one number spherical, and None the nearest mean. Name the ``kind`` to
    get naive Bayes when k = d, or the inner product.

    >>> model = mv.discriminant.from_parameters([[0.0, 0.0], [2.0, 0.0]], jnp.eye(2))
    >>> mv.discriminant.predict_proba(model, [1.0, 5.0]).tolist()
    [0.5, 0.5]
    """
    shape = None if covariances is None else jnp.shape(covariances)
    means, given = _checks.floats(means=means, covariances=1.0 if shape is None else covariances)
    if means.ndim != 2 or len(means) < 2:
        raise ValueError(f"means must be k × d, with two classes or more; got shape {means.shape}.")
    k, d = means.shape
    shapes = dict(zip(KINDS, [(k, d, d), (d, d), (k, d), (d,), (), None, None], strict=True))
    kind = kind or next((name for name in KINDS if shapes[name] == shape), "quadratic")
    form = form_of(kind)
    if shapes[kind] != shape:
        raise ValueError(f"kind={kind!r} takes covariances of shape {shapes[kind]}; got {shape}.")

    given = jnp.broadcast_to(given, (1 if form.pooled else k, d) + (() if form.diagonal else (d,)))
    symmetric = jnp.isfinite(given) if form.diagonal else jax.vmap(linalg.is_symmetric)(given)
    variances = given if form.diagonal else linalg.diagonal(given)
    fault = _status.first(
        _status.of_parameters(means, symmetric), _status.flag_column(variances < 0, Status.SINGULAR)
    )
    return _assemble(kind, jnp.ones_like(means[:, 0]), means, given, priors, fault)


def n_parameters(model: Discriminant, *, means: bool = True, priors: bool = True) -> int:
    """How many free parameters the kind has. Turn off both options to count the covariances' alone.

    >>> mv.discriminant.n_parameters(mv.discriminant.fit(X, y, 3, kind="linear"))
    24
    """
    k, d = model.means.shape[-2:]
    matrix = d * (d + 1) // 2
    spread = dict(zip(KINDS, [k * matrix, matrix, k * d, d, 1, 0, 0], strict=True))[model.kind]
    return spread + means * k * d + (priors and model.kind not in MEANS_ONLY) * (k - 1)


def form_of(kind: str) -> Form:
    """The moments that ``kind`` needs."""
    _checks.choice("kind", kind, KINDS)
    return FORMS[kind]


def times_precision(whitener: Array, vectors: Float[Array, "k d"]) -> Float[Array, "k d"]:
    """S⁻¹v for each of ``vectors``, given the whitener of one S."""
    if whitener.ndim == 1:
        return vectors * whitener[None] * whitener[None]
    return linalg.solve(whitener, vectors.T).T


def _assemble(
    kind: str, weight: Array, means: Array, covariances: Array, priors: Any, fault: Fault
) -> Discriminant:
    classes = _within.locate(weight, means)
    if kind in MEANS_ONLY and priors is not None:
        raise ValueError(f"kind={kind!r} has equal priors; 'spherical' takes others.")
    priors, bad_priors = _posterior.priors_of(weight, 1.0 if kind in MEANS_ONLY else priors)
    if kind in MEANS_ONLY:
        whiteners, singular = sqrt(covariances), fault
    else:
        whiteners, singular = _within.factor(covariances, classes)
    offsets = classes.means - classes.centre[None]
    return Discriminant(
        kind=kind,
        means=classes.means,
        covariances=covariances,
        whiteners=whiteners,
        priors=priors,
        centre=classes.centre,
        slopes=times_precision(whiteners[0], offsets) if len(whiteners) == 1 else None,
        fault=_status.first(fault, bad_priors, singular),
    )
