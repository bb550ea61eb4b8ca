"""Covariances shrunk toward a target, by a given or an estimated intensity."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax._src.core import checks, faults, validators
from mvjax._src.core.checks import Rows, Weights
from mvjax._src.core.compiled import compiled
from mvjax._src.core.records import Record
from mvjax._src.core.status import Status
from mvjax._src.moments.record import Moments, check_form
from mvjax._src.moments.rows import summarise
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.intensity import ledoit_wolf_intensity, oas_intensity
from mvjax._src.solvers.targets import SPHERICAL, Target, shrink_toward, target_checks


class Shrunk(Record):
    """A mean, a shrunk covariance, and the intensity in [0, 1] that was chosen for it."""

    mean: Float[Array, " d"]
    covariance: Float[Array, "d d"]
    shrinkage: Float[Array, ""]


@compiled()
def shrink(
    covariance: Real[ArrayLike, "*k d d"], shrinkage: ArrayLike, *, target: Target = SPHERICAL
) -> Float[Array, "*k d d"]:
    """Blend a covariance with a target.

    Args:
        covariance: A d × d matrix S, or a stack of them.
        shrinkage: The intensity: one number, or one for each matrix.
        target: T: ``"spherical"`` for (tr S / d)·I; ``"diagonal"`` for the diagonal of S, which is
            free of units; or a d × d covariance.

    Returns:
        (1 − shrinkage)·S + shrinkage·T; NaN for an intensity outside [0, 1], or a bad target.

    >>> mv.shrinkage.shrink([[3.0, 1.0], [1.0, 1.0]], 0.5).tolist()
    [[2.5, 0.5], [0.5, 1.5]]
    """
    if isinstance(shrinkage, str):
        raise ValueError(
            f"shrinkage must be a number; got {str(shrinkage)!r}. An intensity depends on the "
            "number of rows: use oas, oas_from_moments or ledoit_wolf, from this module."
        )
    (covariance,) = checks.floats(covariance=covariance)
    if covariance.ndim < 2 or covariance.shape[-1] != covariance.shape[-2]:
        raise ValueError(f"covariance must be square; got shape {covariance.shape}.")
    shrinkage = jnp.broadcast_to(jnp.asarray(shrinkage, covariance.dtype), covariance.shape[:-2])
    fault = faults.first(
        validators.of_options(blends=[shrinkage]), target_checks(target, covariance)
    )
    return faults.nan_if_faulty(fault, shrink_toward(target, covariance, shrinkage))


@compiled()
def ledoit_wolf(X: Rows, *, weights: Weights = None, target: Target = SPHERICAL) -> Shrunk:
    """Ledoit and Wolf's (2004) estimate, whose intensity minimises the expected squared error.

    Args:
        X: n × d rows.
        weights: How many copies of each row there are; by default one.
        target: As in :func:`shrink`. For ``"diagonal"``, the intensity is that of standardised
            columns.

    Returns:
        The mean, the shrunk covariance and the intensity.

    >>> mv.shrinkage.ledoit_wolf(X).covariance.shape
    (4, 4)
    """
    rows = Batch.checked(X, weights=weights)
    moments = summarise(rows)
    return _shrunk_by(moments, ledoit_wolf_intensity(moments, rows, target), target)


@compiled()
def oas(X: Rows, *, weights: Weights = None, target: Target = SPHERICAL) -> Shrunk:
    """The oracle approximating estimate of Chen et al. (2010), which assumes normal rows.

    Like scikit-learn's, it leaves out the paper's 2/d terms.

    Args:
        X: n × d rows.
        weights: How many copies of each row there are; by default one.
        target: As in :func:`shrink`. For ``"diagonal"``, the intensity is that of standardised
            columns.

    Returns:
        The mean, the shrunk covariance and the intensity.

    >>> round(float(mv.shrinkage.oas(X).shrinkage), 2)
    0.02
    """
    return oas_from_moments(summarise(Batch.checked(X, weights=weights)), target=target)


@compiled()
def oas_from_moments(moments: Moments, *, target: Target = SPHERICAL) -> Shrunk:
    """The estimate of :func:`oas`, for moments such as those of a stream.

    Args:
        moments: The result of :func:`mvjax.moments.compute`.
        target: As in :func:`oas`.

    Returns:
        The mean, the shrunk covariance and the intensity.

    >>> mv.shrinkage.oas_from_moments(mv.moments.compute(X)).covariance.shape
    (4, 4)
    """
    check_form(moments, classes=False, full=True)
    return _shrunk_by(moments, oas_intensity(moments, target), target)


def _shrunk_by(moments: Moments, shrinkage: Array, target: Target) -> Shrunk:
    """The moments' covariance, shrunk by ``shrinkage``."""
    fault = faults.first(
        moments.fault,
        faults.flag(moments.weight <= 0, Status.TOO_FEW_ROWS),
        target_checks(target, moments.mean),
    )
    covariance = faults.nan_if_faulty(fault, shrink_toward(target, moments.covariance(), shrinkage))
    return Shrunk(mean=moments.mean, covariance=covariance, shrinkage=shrinkage, fault=fault)
