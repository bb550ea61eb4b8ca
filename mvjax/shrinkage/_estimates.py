"""The shrunk estimates of one covariance."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax import _checks, _status
from mvjax import moments as _moments
from mvjax._checks import Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels.products import divide
from mvjax._record import Record
from mvjax._status import Status
from mvjax.moments import Moments
from mvjax.moments._algebra import require
from mvjax.shrinkage._intensity import off_target, regularise, resolve


class Shrunk(Record):
    """A mean, a shrunk covariance, and the intensity in [0, 1] that was chosen for it."""

    mean: Float[Array, " d"]
    covariance: Float[Array, "d d"]
    shrinkage: Float[Array, ""]


@compiled()
def shrink(covariance: Real[ArrayLike, "*k d d"], shrinkage: ArrayLike) -> Float[Array, "*k d d"]:
    """(1 − shrinkage)·S + shrinkage·(tr S / d)·I, or NaN for an intensity outside [0, 1]."""
    (covariance,) = _checks.floats(covariance=covariance)
    if covariance.ndim < 2 or covariance.shape[-1] != covariance.shape[-2]:
        raise ValueError(f"covariance must be square; got shape {covariance.shape}.")
    shrinkage = jnp.broadcast_to(jnp.asarray(shrinkage, covariance.dtype), covariance.shape[:-2])
    shrunk = regularise(covariance, shrinkage, jnp.zeros_like(shrinkage))
    return _status.spoil(_status.of_options(blends=[shrinkage]), shrunk)


@compiled()
def ledoit_wolf(X: Rows, *, weights: Weights = None) -> Shrunk:
    """Ledoit and Wolf's (2004) estimate, whose intensity minimises the expected squared error."""
    moments = _moments.compute(_checks.rows(X), weights=weights)
    return with_intensity(moments, resolve("auto", moments, X, None, weights))


@compiled()
def oas(X: Rows, *, weights: Weights = None) -> Shrunk:
    """The oracle approximating estimate of Chen et al. (2010), which assumes normal rows."""
    return oas_from_moments(_moments.compute(_checks.rows(X), weights=weights))


@compiled()
def oas_from_moments(moments: Moments) -> Shrunk:
    """:func:`oas`, from moments. Like scikit-learn, it drops the paper's 2/d terms."""
    require(moments, classes=False, full=True)
    covariance = moments.covariance()
    unit = divide(covariance, jnp.trace(covariance))
    ratio = divide(jnp.square(unit).sum() + 1, (moments.weight + 1) * off_target(unit))
    return with_intensity(moments, jnp.clip(ratio, 0, 1))


@compiled()
def with_intensity(moments: Moments, shrinkage: Array) -> Shrunk:
    """The moments' covariance, shrunk by ``shrinkage``."""
    fault = _status.first(moments.fault, _status.flag(moments.weight <= 0, Status.TOO_FEW_ROWS))
    covariance = regularise(moments.covariance(), shrinkage, jnp.zeros_like(shrinkage))
    return Shrunk(mean=moments.mean, covariance=covariance, shrinkage=shrinkage, fault=fault)
