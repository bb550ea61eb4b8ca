"""Fisher's projection: the directions along which classes lie furthest apart for their spread.

>>> projection = mv.fisher.fit(X, y, 3)
>>> mv.fisher.transform(projection, X).shape
(150, 2)
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax import _checks, _posterior, _status, _within
from mvjax import moments as _moments
from mvjax._checks import Labels, PerClass, Points, Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import distances, linalg
from mvjax._kernels.blocks import map_points
from mvjax._kernels.products import divide, matmul, sqrt
from mvjax._record import Record
from mvjax._status import Fault
from mvjax.moments import Moments
from mvjax.moments._algebra import freedom_of, require
from mvjax.shrinkage._intensity import resolve

__all__ = ["Fisher", "criterion", "fit", "from_moments", "scatter_matrices", "transform"]


class Fisher(Record):
    """The leading solutions of S_B w = λ S_W w.

    Attributes:
        directions: Each w, with unit pooled variance. Its largest standardised entry is positive.
        eigenvalues: Each λ, largest first.
        explained_variance_ratio: Each λ over the sum of all of them, kept or not.
        mean: The point that projects to the origin.
    """

    directions: Float[Array, "d r"]
    eigenvalues: Float[Array, " r"]
    explained_variance_ratio: Float[Array, " r"]
    mean: Float[Array, " d"]


@compiled("n_classes", "n_components")
def fit(
    X: Rows,
    y: Labels,
    n_classes: int,
    *,
    n_components: int | None = None,
    weights: Weights = None,
    priors: PerClass | None = None,
    shrinkage: ArrayLike | str = 0.0,
    ridge: ArrayLike = 0.0,
    smoothing: ArrayLike = 0.0,
    ddof: ArrayLike = 0,
) -> Fisher:
    """Maximise wᵀS_B w / wᵀS_W w, for ``n_components`` directions: at most min(k − 1, d).

    ``priors`` replace the classes' shares in S_B. The other options act on the pooled covariance
    as in :func:`mvjax.discriminant.fit`.
    """
    moments = _moments.by_class(X, y, n_classes, weights=weights, pooled=True)
    return from_moments(
        moments,
        n_components=n_components,
        priors=priors,
        shrinkage=resolve(shrinkage, moments, X, y, weights),
        ridge=ridge,
        smoothing=smoothing,
        ddof=ddof,
    )


@compiled("n_components")
def from_moments(
    moments: Moments,
    *,
    n_components: int | None = None,
    priors: PerClass | None = None,
    shrinkage: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
    smoothing: ArrayLike = 0.0,
    ddof: ArrayLike = 0,
) -> Fisher:
    """:func:`fit`, from the result of :func:`mvjax.moments.by_class`."""
    require(moments, classes=True, full=True)
    _checks.whole("The number of classes", len(moments.weight), 2)
    shrinkage, ridge = _checks.scalars(moments.mean, shrinkage=shrinkage, ridge=ridge)
    within, fault = _within.estimate(
        moments, shared=True, ddof=ddof, shrinkage=shrinkage, ridge=ridge, smoothing=smoothing
    )
    whiteners, singular = _within.factor(within, _within.locate(moments.weight, moments.mean))
    priors, bad_priors = _posterior.priors_of(moments.weight, priors)
    shares = priors * divide(moments.weight.sum(), freedom_of(moments, ddof).sum())
    fault = _status.first(fault, bad_priors, singular)
    return _from_factor(moments.mean, shares, within[0], whiteners[0], n_components, fault)


def _from_factor(
    means: Float[Array, "k d"],
    shares: Float[Array, " k"],
    within: Float[Array, "d d"],
    whitener: Float[Array, "d d"],
    n_components: int | None,
    fault: Fault,
) -> Fisher:
    """The projection of Σ shareₖ (mₖ − m)(mₖ − m)ᵀ against a factored pooled covariance."""
    most = min(len(means) - 1, means.shape[1])
    r = most if n_components is None else n_components
    _checks.whole("n_components", r, 1, most)

    # Whitened, S_W is the identity, and S_B is the Gram matrix of the weighted class means.
    classes = _within.locate(shares, means)
    spread = sqrt(shares)[:, None] * matmul(classes.means - classes.centre[None], whitener.T)
    values, axes = linalg.principal_axes(jnp.nan_to_num(spread))
    directions = matmul(whitener.T, axes[:, :r])
    loadings = directions * sqrt(linalg.diagonal(within))[:, None]
    directions *= jnp.where(loadings.max(0) >= -loadings.min(0), 1.0, -1.0)[None]
    return Fisher(
        directions=_status.spoil(fault, directions),
        eigenvalues=_status.spoil(fault, values[:r]),
        explained_variance_ratio=_status.spoil(fault, divide(values[:r], values.sum())),
        mean=classes.centre,
        fault=fault,
    )


@compiled()
def transform(model: Fisher, X: Points) -> Float[Array, "*n r"]:
    """The rows' coordinates along the directions, about the mean."""
    X = _checks.points(X, model, model.mean.shape[-1])
    return map_points(lambda X: distances.map_affine(X, model.mean, model.directions), X)


@compiled("n_classes")
def scatter_matrices(
    X: Rows, y: Labels, n_classes: int, *, weights: Weights = None
) -> tuple[Float[Array, "d d"], Float[Array, "d d"]]:
    """``(between, within)``: S_B = Σ nₖ(mₖ − m)(mₖ − m)ᵀ, and the summed class scatters S_W."""
    moments = _moments.by_class(X, y, n_classes, weights=weights, pooled=True)
    classes = _within.locate(moments.weight, moments.mean)
    offsets = classes.means - classes.centre[None]
    between = matmul(offsets.T, moments.weight[:, None] * offsets)
    return _status.spoil(moments.fault, between), _status.spoil(moments.fault, moments.scatter[0])


@compiled()
def criterion(
    W: Real[ArrayLike, "d *r"], between: Real[ArrayLike, "d d"], within: Real[ArrayLike, "d d"]
) -> Float[Array, ""]:
    """J(W) = |WᵀS_B W| / |WᵀS_W W|; for one direction, wᵀS_B w / wᵀS_W w.

    At Fisher's directions it is the product of their eigenvalues.
    """
    W, between, within = _checks.floats(W=W, between=between, within=within)
    if W.ndim not in (1, 2) or not between.shape == within.shape == (len(W), len(W)):
        raise ValueError(
            "Expected W of shape (d,) or (d, r), and two d × d scatters; "
            f"got {W.shape}, {between.shape} and {within.shape}."
        )
    W = W.reshape(len(W), -1)
    W = matmul(W, linalg.inverse_cholesky(matmul(matmul(W.T, within), W)).T)
    return jnp.linalg.det(matmul(matmul(W.T, between), W))
