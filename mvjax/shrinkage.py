"""Covariances shrunk toward a multiple of the identity, by a given or an estimated intensity.

>>> estimate = mv.shrinkage.ledoit_wolf(X)
>>> round(float(estimate.shrinkage), 4)
0.0076
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax._core import checks, status
from mvjax._core.checks import Rows, Weights
from mvjax._core.compiled import compiled
from mvjax._core.records import Record
from mvjax._core.status import Status
from mvjax._estimation.intensity import ledoit_wolf_intensity, oas_intensity
from mvjax._estimation.regularisation import shrink_to_sphere
from mvjax._rows.batch import Batch
from mvjax.moments import Moments, check_form, summarise

__all__ = ["Shrunk", "ledoit_wolf", "oas", "oas_from_moments", "shrink"]


class Shrunk(Record):
    """A mean, a shrunk covariance, and the intensity in [0, 1] that was chosen for it."""

    mean: Float[Array, " d"]
    covariance: Float[Array, "d d"]
    shrinkage: Float[Array, ""]


@compiled()
def shrink(covariance: Real[ArrayLike, "*k d d"], shrinkage: ArrayLike) -> Float[Array, "*k d d"]:
    """Blend a covariance with a multiple of the identity.

    Args:
        covariance: A d × d matrix S, or a stack of them.
        shrinkage: The intensity: one number, or one for each matrix.

    Returns:
        (1 − shrinkage)·S + shrinkage·(tr S / d)·I, or NaN for an intensity outside [0, 1].

    >>> mv.shrinkage.shrink([[3.0, 1.0], [1.0, 1.0]], 0.5).tolist()
    [[2.5, 0.5], [0.5, 1.5]]
    """
    (covariance,) = checks.floats(covariance=covariance)
    if covariance.ndim < 2 or covariance.shape[-1] != covariance.shape[-2]:
        raise ValueError(f"covariance must be square; got shape {covariance.shape}.")
    shrinkage = jnp.broadcast_to(jnp.asarray(shrinkage, covariance.dtype), covariance.shape[:-2])
    shrunk = shrink_to_sphere(covariance, shrinkage)
    return status.nan_if_faulty(status.of_options(blends=[shrinkage]), shrunk)


@compiled()
def ledoit_wolf(X: Rows, *, weights: Weights = None) -> Shrunk:
    """Ledoit and Wolf's (2004) estimate, whose intensity minimises the expected squared error.

    Args:
        X: n × d rows.
        weights: How many copies of each row there are; by default one.

    Returns:
        The mean, the shrunk covariance and the intensity.

    >>> mv.shrinkage.ledoit_wolf(X).covariance.shape
    (4, 4)
    """
    rows = Batch.checked(X, weights=weights)
    moments = summarise(rows)
    return _shrunk_by(moments, ledoit_wolf_intensity(moments, rows))


@compiled()
def oas(X: Rows, *, weights: Weights = None) -> Shrunk:
    """The oracle approximating estimate of Chen et al. (2010), which assumes normal rows.

    Like scikit-learn's, it leaves out the paper's 2/d terms.

    Args:
        X: n × d rows.
        weights: How many copies of each row there are; by default one.

    Returns:
        The mean, the shrunk covariance and the intensity.

    >>> round(float(mv.shrinkage.oas(X).shrinkage), 2)
    0.02
    """
    return oas_from_moments(summarise(Batch.checked(X, weights=weights)))


@compiled()
def oas_from_moments(moments: Moments) -> Shrunk:
    """The estimate of :func:`oas`, for moments such as those of a stream.

    Args:
        moments: The result of :func:`mvjax.moments.compute`.

    Returns:
        The mean, the shrunk covariance and the intensity.

    >>> mv.shrinkage.oas_from_moments(mv.moments.compute(X)).covariance.shape
    (4, 4)
    """
    check_form(moments, classes=False, full=True)
    return _shrunk_by(moments, oas_intensity(moments))


@compiled()
def _shrunk_by(moments: Moments, shrinkage: Array) -> Shrunk:
    """The moments' covariance, shrunk by ``shrinkage``."""
    fault = status.first(moments.fault, status.flag(moments.weight <= 0, Status.TOO_FEW_ROWS))
    covariance = shrink_to_sphere(moments.covariance(), shrinkage)
    return Shrunk(mean=moments.mean, covariance=covariance, shrinkage=shrinkage, fault=fault)
