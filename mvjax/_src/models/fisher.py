"""Fisher's projection: the record, its fit, and what one does with it."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from mvjax import moments as _moments
from mvjax._src.core import checks, faults
from mvjax._src.core.checks import Labels, PerClass, Points, Rows, Weights
from mvjax._src.core.compiled import compiled, staged
from mvjax._src.core.faulty_fields import nan_field_if_faulty
from mvjax._src.core.records import Record
from mvjax._src.linalg.arithmetic import matmul, safe_divide, safe_sqrt
from mvjax._src.linalg.cholesky import inverse_cholesky
from mvjax._src.linalg.eigen import principal_axes
from mvjax._src.models.discriminant.fitting import check_classes, of_estimate
from mvjax._src.models.discriminant.kinds import task_of
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.moments.record import Moments, degrees_of_freedom
from mvjax._src.ops.affine import Affine, affine
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.centroids import centroids_of
from mvjax._src.solvers.estimator import estimate
from mvjax._src.solvers.problem import Estimate, with_usable_weights
from mvjax._src.solvers.regularisation import Regularisation
from mvjax._src.solvers.targets import Target


class Fisher(Record):
    """The leading solutions of S_B w = λ S_W w.

    Attributes:
        directions: Each w, with unit pooled variance. Its largest standardised entry is positive.
        eigenvalues: Each λ, largest first.
        explained_variance_ratio: Each λ over the sum of all of them, kept or not.
        mean: The point that projects to the origin.
        rank: How many of the directions separate the classes. The others are zero, as is their λ:
            mask them in a loss, since a batch may lack a class.
        within_rank: How many directions have variance within the classes.
    """

    directions: Float[Array, "d r"]
    eigenvalues: Float[Array, " r"]
    explained_variance_ratio: Float[Array, " r"]
    mean: Float[Array, " d"]
    within_rank: Int[Array, ""]

    @property
    def rank(self) -> Int[Array, ""]:
        return (self.eigenvalues > 0).sum(-1, dtype=jnp.int32)


@staged("n_classes", "n_components")
def fit(
    X: Rows,
    y: Labels,
    n_classes: int,
    *,
    n_components: int | None = None,
    weights: Weights = None,
    priors: PerClass | None = None,
    shrinkage: ArrayLike | Literal["auto", "oas"] = 0.0,
    target: Target = "scaled",
    ridge: ArrayLike = 0.0,
    smoothing: ArrayLike = 0.0,
    ddof: ArrayLike = 0,
) -> Fisher:
    """Find the directions w that maximise wᵀS_B w / wᵀS_W w.

    Args:
        X: n × d rows.
        y: Each row's class, from 0; or n × k memberships, which multiply its weight.
        n_classes: How many classes there are, those with no rows included.
        n_components: How many directions to keep: at most, and by default, min(k − 1, d).
        weights: How many copies of each row there are; by default one.
        priors: What replaces the classes' shares of the weight in S_B.
        shrinkage, target, ridge, smoothing, ddof: These act on the pooled covariance as in
            :func:`mvjax.discriminant.fit`.

    Returns:
        The projection. If it cannot be fitted, its ``status`` says why and it holds NaN.

    >>> mv.fisher.fit(X, y, 3).directions.shape
    (4, 2)
    """
    checks.whole_number("n_classes", n_classes, 2)
    rows = Batch.checked(X, y, weights)
    options = Regularisation.given(
        ddof=ddof, shrinkage=shrinkage, target=target, ridge=ridge, smoothing=smoothing
    )
    options.check_shared()
    options, rows = with_usable_weights(options, rows)
    found = estimate(task_of("linear", n_classes), options, rows)
    return _of_estimate(found, n_components, priors, options.ddof)


@staged("n_components")
def from_moments(
    moments: Moments,
    *,
    n_components: int | None = None,
    priors: PerClass | None = None,
    shrinkage: ArrayLike | Literal["oas"] = 0.0,
    target: Target = "scaled",
    ridge: ArrayLike = 0.0,
    smoothing: ArrayLike = 0.0,
    ddof: ArrayLike = 0,
) -> Fisher:
    """Fisher's projection for class moments, such as those of a stream.

    Args:
        moments: The result of :func:`mvjax.moments.by_class`, pooled or not.
        n_components, priors, shrinkage, target, ridge, smoothing, ddof: As in :func:`fit`, but for
            ``shrinkage="auto"``, which needs the rows.

    Returns:
        The projection.

    >>> mv.fisher.from_moments(mv.moments.by_class(X, y, 3)).eigenvalues.shape
    (2,)
    """
    check_classes(moments)
    options = Regularisation.given(
        ddof=ddof, shrinkage=shrinkage, target=target, ridge=ridge, smoothing=smoothing
    )
    options.check_shared()
    found = estimate(task_of("linear", len(moments.weight)), options, None, moments)
    return _of_estimate(found, n_components, priors, ddof)


@functools.partial(jax.jit, static_argnames="n_components")
def _of_estimate(
    found: Estimate, n_components: int | None, priors: PerClass | None, ddof: ArrayLike
) -> Fisher:
    moments = found.problem.moments
    unbiasing = safe_divide(moments.weight.sum(), degrees_of_freedom(moments, ddof).sum())
    return of_classifier(of_estimate(found, "linear", priors), n_components, unbiasing)


@functools.partial(jax.jit, static_argnames="n_components")
def of_classifier(model: Discriminant, n_components: int | None, scale: ArrayLike = 1.0) -> Fisher:
    """The projection of a linear classifier, with S_B = ``scale`` · Σ P(k)(mₖ − m)(mₖ − m)ᵀ."""
    (k, d), within = model.means.shape, model.structure.first()
    r = min(k - 1, d) if n_components is None else n_components
    checks.whole_number("n_components", r, 1, min(k - 1, d))

    # Whitened, S_W is the identity, and S_B is the Gram matrix of the weighted class means.
    centroids = centroids_of(model.priors, model.means)
    weighted = safe_sqrt(model.priors * scale)[:, None] * centroids.offsets
    most = jnp.minimum((model.priors > 0).sum(dtype=jnp.int32) - 1, model.rank)
    values, axes = principal_axes(jnp.nan_to_num(within.whiten(weighted)), most)
    (directions,) = jax.vjp(within.whiten, weighted[:r])[1](axes[:, :r].T)
    loadings = directions * safe_sqrt(within.variances)[None]
    directions *= jnp.where(loadings.max(1) >= -loadings.min(1), 1.0, -1.0)[:, None]
    unless_faulty = functools.partial(nan_field_if_faulty, model.fault)
    return Fisher(
        directions=unless_faulty(directions.T),
        eigenvalues=unless_faulty(values[:r]),
        explained_variance_ratio=unless_faulty(safe_divide(values[:r], values.sum())),
        mean=centroids.centre,
        within_rank=model.rank,
        fault=model.fault,
    )


@compiled()
def transform(model: Fisher, X: Points) -> Float[Array, "*n r"]:
    """Project points on the directions.

    Args:
        model: The projection.
        X: Points of d features, with any leading axes.

    Returns:
        r coordinates for each point, about the mean.

    >>> mv.fisher.transform(mv.fisher.fit(X, y, 3), X).shape
    (150, 2)
    """
    X = checks.points(X, model, model.mean.shape[-1])
    return affine.at_points(Affine(centre=model.mean, matrix=model.directions), X)


@compiled("n_classes")
def scatter_matrices(
    X: Rows, y: Labels, n_classes: int, *, weights: Weights = None
) -> tuple[Float[Array, "d d"], Float[Array, "d d"]]:
    """The scatter between classes and the scatter within them.

    Args:
        X, y, n_classes, weights: As in :func:`fit`.

    Returns:
        Two d × d matrices: S_B = Σ nₖ(mₖ − m)(mₖ − m)ᵀ, then S_W, the sum of the class scatters.

    >>> between, within = mv.fisher.scatter_matrices(X, y, 3)
    >>> round(float(within[0, 0]), 1)
    39.0
    """
    moments = _moments.by_class(X, y, n_classes, weights=weights, pooled=True)
    offsets = centroids_of(moments.weight, moments.mean).offsets
    between = matmul(offsets.T, moments.weight[:, None] * offsets)
    return faults.nan_if_faulty(moments.fault, between), faults.nan_if_faulty(
        moments.fault, moments.scatter[0]
    )


@compiled()
def criterion(
    W: Real[ArrayLike, "d *r"], between: Real[ArrayLike, "d d"], within: Real[ArrayLike, "d d"]
) -> Float[Array, ""]:
    """Fisher's criterion J(W) = |WᵀS_B W| / |WᵀS_W W|.

    Args:
        W: d × r directions, or one as a vector.
        between, within: The two results of :func:`scatter_matrices`.

    Returns:
        One number. At Fisher's directions it is the product of their eigenvalues.

    >>> round(float(mv.fisher.criterion(jnp.eye(4)[2], *mv.fisher.scatter_matrices(X, y, 3))), 1)
    16.1
    """
    W, between, within = checks.floats(W=W, between=between, within=within)
    if W.ndim not in (1, 2) or not between.shape == within.shape == (len(W), len(W)):
        raise ValueError(
            "Expected W of shape (d,) or (d, r), and two d × d scatters; "
            f"got {W.shape}, {between.shape} and {within.shape}."
        )
    W = W.reshape(len(W), -1)
    W = matmul(W, inverse_cholesky(matmul(matmul(W.T, within), W)).T)
    return jnp.linalg.det(matmul(matmul(W.T, between), W))
