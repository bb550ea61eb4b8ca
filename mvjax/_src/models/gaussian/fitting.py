"""The ways to make a normal: from rows, from moments and from parameters."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Real

from mvjax._src.core import checks, faults
from mvjax._src.core import options as settings
from mvjax._src.core.branching import refine_if
from mvjax._src.core.checks import Rows, Weights
from mvjax._src.core.compiled import staged
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Fault, Status
from mvjax._src.io.staging import HostBatch
from mvjax._src.linalg import lapack, rank
from mvjax._src.linalg.arithmetic import diagonal, from_diagonal
from mvjax._src.linalg.cholesky import inverse_cholesky
from mvjax._src.linalg.structures import moving_null
from mvjax._src.models.gaussian.record import Gaussian, of_whitener, with_nan_if_faulty
from mvjax._src.models.gaussian.singular_derivatives import with_exact_log_dets
from mvjax._src.models.gaussian.support import noise_of
from mvjax._src.moments.doubled import is_doubled
from mvjax._src.moments.record import Moments, check_form, with_class_axis
from mvjax._src.moments.statistics import as_moments, parameter_checks
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers import estimator
from mvjax._src.solvers.problem import Estimate, Task, with_usable_weights
from mvjax._src.solvers.regularisation import Blend, Regularisation
from mvjax._src.solvers.summarised import Summarised
from mvjax._src.solvers.targets import Target

_NORMAL = Task(orthogonal=True)


@staged("allow_singular")
def fit(
    X: Rows,
    *,
    weights: Weights = None,
    ddof: ArrayLike = 0,
    shrinkage: ArrayLike | Literal["auto", "oas"] = 0.0,
    target: Target = "spherical",
    ridge: ArrayLike = 0.0,
    allow_singular: bool = False,
) -> Gaussian:
    """The normal with the mean and covariance of some rows.

    With at most half as many rows as features, and a ridge or shrinkage, it takes O(n²d) time and
    O(nd) memory, and forms nothing d × d until it is read. A matrix ``target`` rules that out.

    Args:
        X: n × d rows.
        weights: How many copies of each row there are; by default one.
        ddof: 0 for maximum likelihood; 1 for the divisor n − 1.
        shrinkage: Σ ← (1 − shrinkage)·Σ + shrinkage·T. ``"auto"`` takes Ledoit and Wolf's
            intensity, and ``"oas"`` the oracle approximating one.
        target: T: ``"spherical"`` for (tr Σ / d)·I; ``"diagonal"`` for Σ's diagonal, which is free
            of units; or a d × d covariance.
        ridge: Then Σ ← Σ + ridge·I.
        allow_singular: Accept constant and redundant columns. See :class:`Gaussian`.

    Returns:
        The normal. If it cannot be fitted, its ``status`` says why and it scores NaN.

    >>> mv.gaussian.fit(X).covariance.shape
    (4, 4)
    """
    rows = Batch.checked(X, weights=weights)
    options = Regularisation.given(ddof=ddof, shrinkage=shrinkage, target=target, ridge=ridge)
    options.check_shared()
    task = Task(orthogonal=True, may_be_singular=bool(allow_singular))
    options, rows = with_usable_weights(options, rows)
    return _of_estimate(estimator.estimate(task, options, rows), allow_singular)


@staged("allow_singular")
def from_moments(
    moments: Moments,
    *,
    ddof: ArrayLike = 0,
    shrinkage: ArrayLike | Literal["oas"] = 0.0,
    target: Target = "spherical",
    ridge: ArrayLike = 0.0,
    allow_singular: bool = False,
) -> Gaussian:
    """The normal for moments, such as those of a stream.

    Args:
        moments: The result of :func:`mvjax.moments.compute`.
        ddof, shrinkage, target, ridge, allow_singular: As in :func:`fit`, but for ``"auto"``, which
            needs the rows. A direction that moments cannot tell from a redundant one is a fault.

    Returns:
        The normal.

    >>> mv.gaussian.from_moments(mv.moments.compute(X)).mean.shape
    (4,)
    """
    options = Regularisation.given(ddof=ddof, shrinkage=shrinkage, target=target, ridge=ridge)
    options.check_shared()
    check_form(moments, classes=False, full=True)
    found = estimator.estimate(_NORMAL, options, None, with_class_axis(moments))
    return _of_estimate(found, allow_singular)


@staged("allow_singular")
def from_covariance(
    mean: Real[ArrayLike, " d"], cov: Real[ArrayLike, "d d"], *, allow_singular: bool = False
) -> Gaussian:
    """The normal with a given mean and covariance. Use ``vmap`` for many at once.

    Args:
        mean: A vector of d entries.
        cov: A symmetric, positive definite d × d matrix.
        allow_singular: Accept a semidefinite matrix. See :class:`Gaussian`.

    Returns:
        The normal, differentiable in both arguments.

    >>> mv.gaussian.from_covariance(jnp.zeros(2), 4 * jnp.eye(2)).whitener.tolist()
    [[0.5, 0.0], [0.0, 0.5]]
    """
    if not allow_singular:
        return _from_definite(mean, cov)
    mean, moments, blend = _as_given(mean, cov)
    return _of_estimate(estimator.estimate(_NORMAL, blend, None, moments), True).replace(mean=mean)


def from_scatter(
    rows: HostBatch | None,
    moments: Moments,
    shrinkage: Literal["auto", "oas"] | None,
    *,
    centred: bool,
) -> tuple[Gaussian, ArrayLike | str | None]:
    """The normal, singular or not, for ``moments``; and the intensity of its shrinkage, if any.

    ``rows`` are behind the moments, if they can be read again. Unless the normal is ``centred``,
    its mean is zero.
    """
    task, scatters = Task(orthogonal=True, centred=centred), with_class_axis(moments)
    options = estimator.resolve_shrinkage(task, Regularisation(shrinkage=shrinkage), rows, scatters)
    stands_in = rows is None and not (centred or is_doubled(moments))
    source = Summarised(moments) if stands_in else rows
    return _of_estimate(
        estimator.estimate(task, options, source, scatters), True
    ), options.shrinkage


@functools.partial(jax.jit, static_argnames="allow_singular")
def _of_estimate(found: Estimate, allow_singular: bool) -> Gaussian:
    centroids, (structure, fault, null_space, *_) = found.problem.centroids, found.factors
    if not allow_singular:
        constant = ~centroids.columns(structure.variances).varies
        deficient = structure.rank[0] < len(centroids.centre)
        singular = (
            faults.flag_column(constant, Status.SINGULAR),
            faults.flag(deficient, Status.SINGULAR),
        )
        fault = faults.first(fault, *singular)
    elif null_space is not None:
        structure = with_exact_log_dets(structure, moving_null(null_space, structure.first()))
    return Gaussian(
        mean=centroids.centre,
        structure=with_nan_if_faulty(structure, fault),
        null_space=null_space,
        noise=noise_of(found) if allow_singular else None,
        is_plain=found.problem.blend.is_plain()[0].astype(jnp.int32),
        fault=fault,
    )


@jax.jit
def _from_definite(mean: ArrayLike, cov: ArrayLike) -> Gaussian:
    """The normal with a covariance that is known to its last digit, and must be definite."""
    mean, covariance, causes = _checked(mean, cov)
    noise, whitener = rank.last_digit_noise(diagonal(covariance)), inverse_cholesky(covariance)
    fault = faults.first(causes, faults.flag(~rank.is_definite(whitener, noise), Status.SINGULAR))
    normal = of_whitener(mean, covariance, whitener, fault)
    # Scores do not read the fault, so this costs nothing unless the status is wanted.
    if not settings.current().refine:
        return normal.replace(fault=_diagnose(fault, covariance))
    is_singular = fault[0] == Status.SINGULAR.value
    return normal.replace(fault=refine_if(is_singular, _diagnose, fault, covariance))


def _diagnose(fault: Fault, covariance: Array) -> Fault:
    """Say of a singular covariance whether it is indefinite, or which column has no variance."""
    variance, is_singular = diagonal(covariance), fault[0] == Status.SINGULAR.value
    padded = covariance + from_diagonal(rank.rounding_noise(jnp.abs(variance), 0 * variance))
    indefinite = ~jnp.isfinite(lapack.inverse_cholesky(padded)) & jnp.isfinite(covariance).all()
    constant = variance <= rank.last_digit_noise(variance)
    return faults.first(
        faults.flag(is_singular & indefinite, Status.INDEFINITE),
        faults.flag_column(is_singular & constant, Status.SINGULAR),
        fault,
    )


@jax.jit
def _as_given(mean: ArrayLike, cov: ArrayLike) -> tuple[Array, Moments, Blend]:
    """A given covariance as moments about zero, since the mean adds no noise to it."""
    mean, cov, causes = _checked(mean, cov)
    moments = as_moments(jnp.zeros_like(mean)[None], cov[None], causes, pooled=True)
    return mean, moments, Blend.as_given(cov)


def _checked(mean: ArrayLike, cov: ArrayLike) -> tuple[Array, Array, Checks]:
    mean, cov = checks.mean_and_matrix(mean, cov, "cov")
    return mean, cov, parameter_checks(mean, cov)
