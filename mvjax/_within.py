"""Within-class covariances: estimated, regularised, and factored on the columns that matter.

Classifiers and Fisher's projection share one rule. A column that is redundant within the classes
is dropped, provided that the class means agree with that; if they do not, the classes are
separated with no spread at all, and no normal model describes them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax import _checks, _status
from mvjax import moments as _moments
from mvjax._checks import PerClass
from mvjax._kernels import linalg
from mvjax._kernels.products import divide, einsum, matmul, sqrt
from mvjax._status import Fault, Status
from mvjax.moments import Moments
from mvjax.moments._algebra import diagonal_of, freedom_of
from mvjax.shrinkage._intensity import regularise


class Classes(NamedTuple):
    """Where the classes lie. One with no rows has no share, and sits at the centre."""

    shares: Float[Array, " k"]
    means: Float[Array, "k d"]
    centre: Float[Array, " d"]


def locate(weight: Float[Array, " k"], means: Float[Array, "k d"]) -> Classes:
    """The classes' shares of the weight, their means, and the mean of those."""
    shares = divide(weight, weight.sum())
    start = means[weight.argmax()]  # offsets from it are exact in a constant column
    centre = start + matmul(shares, means - start[None])
    return Classes(shares, jnp.where(weight[:, None] > 0, means, centre[None]), centre)


def estimate(
    moments: Moments,
    *,
    shared: bool,
    ddof: ArrayLike,
    shrinkage: PerClass,
    pooling: PerClass = 0.0,
    ridge: PerClass = 0.0,
    smoothing: ArrayLike = 0.0,
) -> tuple[Array, Fault]:
    """A covariance for each class, or one for all if ``shared`` and no option tells them apart."""
    k, dtype = len(moments.weight), moments.mean.dtype
    (smoothing,) = _checks.scalars(moments.mean, smoothing=smoothing)
    pooling = _checks.per_class("pooling", pooling, k, dtype)
    shrinkage = _checks.per_class("shrinkage", shrinkage, k, dtype)
    ridge = _checks.per_class("ridge", ridge, k, dtype)

    present, freedom = moments.weight > 0, freedom_of(moments, ddof)
    covariances = divide(moments.scatter.sum(0, keepdims=True), freedom.sum())
    short = _status.flag(~(freedom.sum() > 0), Status.TOO_FEW_ROWS)
    if not shared:
        blend = lax.expand_dims(jnp.where(present, pooling, 1), range(1, covariances.ndim))
        covariances = (1 - blend) * divide(moments.scatter, freedom) + blend * covariances
        negative = _status.flag(freedom < 0, Status.TOO_FEW_ROWS, label=_status.index(freedom < 0))
        short = _status.first(short, negative)
    covariances = regularise(covariances, shrinkage, ridge, diagonal=moments.diagonal)
    floor = _floor(moments, smoothing)
    covariances += (floor if moments.diagonal else linalg.from_diagonal(floor))[None]
    options = _status.of_options(blends=[pooling, shrinkage], penalties=[ridge, smoothing])
    return covariances, _status.first(moments.fault, options, short)


def _floor(moments: Moments, smoothing: Array) -> Float[Array, " d"]:
    """A share of each varying column's overall variance, and at least enough to tell from noise."""
    overall = _moments.total(diagonal_of(moments))
    variance = divide(overall.scatter, overall.weight)
    least = 4 * linalg.noise(0 * variance, jnp.abs(moments.mean).max(0))
    floor = smoothing * variance
    return jnp.where((smoothing > 0) & (variance > least) & (floor < least), least, floor)


def factor(covariances: Array, classes: Classes) -> tuple[Array, Fault]:
    """Whiteners for matrices or for variances, with zeros for the columns that are dropped."""
    shares, means, centre = lax.stop_gradient(classes)
    full, shared = covariances.ndim == 3, len(covariances) == 1
    pooled = covariances[0] if shared else einsum("k,k...->...", shares, covariances)
    variances = linalg.diagonal(covariances) if full else covariances
    noise = linalg.noise(linalg.diagonal(pooled) if full else pooled, jnp.abs(means).max(0))
    offsets = means - centre[None]

    if full:
        kept, probe = linalg.reveal(pooled, noise)
        whiteners = linalg.whitener_of(covariances, kept)
        common = whiteners[0] if shared else linalg.whitener_of(pooled, kept)
        explained = matmul(pooled, linalg.solve(common, offsets.T))
        unexplained = matmul(probe, offsets.T - explained).T
    else:
        kept = pooled > noise
        whiteners = jnp.where(kept[None], divide(1.0, sqrt(variances)), 0)
        unexplained = offsets * lax.rsqrt(noise)[None]
    separates = ~kept & ~(matmul(shares, jnp.square(unexplained)) <= 1)
    fault = _status.flag_column(separates, Status.ZERO_VARIANCE)
    if shared:
        return whiteners, fault

    noise = linalg.noise(variances, means)
    flat = kept[None] & (variances <= noise)
    blurred = ~(linalg.noise_share(whiteners, noise) < 1) if full else flat
    label = _status.index(blurred.any(1))
    singular = _status.flag(
        blurred, Status.SINGULAR_CLASS, label=label, column=_status.index(flat[label])
    )
    return whiteners, _status.first(fault, singular)
