"""The ways to make a normal: from rows, from moments and from parameters."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Real

from mvjax._core import checks, status
from mvjax._core.checks import Rows, Weights
from mvjax._core.compiled import compiled, refine_if, staged
from mvjax._core.records import Struct, static
from mvjax._core.status import Fault, Status
from mvjax._estimation.factoring import Factored, factor_full
from mvjax._estimation.intensity import with_intensity
from mvjax._estimation.layout import Layout, locate
from mvjax._estimation.refinement import Problem, factor_carefully
from mvjax._estimation.regularisation import Blend, Regularisation, blend_of
from mvjax._estimation.targets import Target
from mvjax._estimation.wide import WideScatter, factor_wide, is_wide, wide_scatter
from mvjax._linalg import lapack, rank
from mvjax._linalg.arithmetic import diagonal, from_diagonal
from mvjax._linalg.cholesky import inverse_cholesky, is_symmetric
from mvjax._linalg.structures import Full
from mvjax._rows.batch import Batch
from mvjax._rows.staging import HostBatch
from mvjax.gaussian._record import Gaussian, with_nan_if_faulty
from mvjax.moments import Moments, check_form, summarise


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
    if is_wide(rows) and options.suits_low_rank:
        wide = wide_scatter(rows, 1, True)
        return _from_wide(wide, with_intensity(options, wide, rows), allow_singular)
    return estimate(summarise(rows), rows, options, allow_singular=allow_singular)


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
            needs the rows. Without them, a direction of very little variance counts as one of none.

    Returns:
        The normal.

    >>> mv.gaussian.from_moments(mv.moments.compute(X)).mean.shape
    (4,)
    """
    options = Regularisation.given(ddof=ddof, shrinkage=shrinkage, target=target, ridge=ridge)
    return estimate(moments, None, options, allow_singular=allow_singular)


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
    return _settle(_from_semidefinite(mean, cov), None)


def estimate(
    moments: Moments,
    rows: Batch | HostBatch | None,
    options: Regularisation,
    *,
    allow_singular: bool,
) -> Gaussian:
    """The normal for ``moments``. ``rows`` are those behind them, if they can be read again."""
    check_form(moments, classes=False, full=True)
    options = with_intensity(options, moments, rows)
    attempt = _first_attempt(moments, options, rows is not None, allow_singular)
    return _settle(attempt, rows)


def of_definite(mean: Array, covariance: Array, fault: Fault) -> Gaussian:
    """The normal with a covariance that is known to its last digit, and must be definite."""
    variance = diagonal(covariance)
    noise, whitener = rank.last_digit_noise(variance), inverse_cholesky(covariance)
    definite, column = rank.is_definite(whitener, noise), status.first_index(variance <= noise)
    singular = status.first(fault, status.flag(~definite, Status.SINGULAR, column=column))
    structure = with_nan_if_faulty(Full.from_whiteners(covariance[None], whitener[None]), singular)
    # Scores do not read the fault, so this branch costs nothing unless the status is wanted.
    fault = refine_if(
        singular[0] == Status.SINGULAR.value, _name_if_indefinite, singular, covariance
    )
    return Gaussian(mean=mean, structure=structure, null_space=None, fault=fault)


def _name_if_indefinite(fault: Fault, covariance: Array) -> Fault:
    variance = jnp.abs(diagonal(covariance))
    padded = covariance + from_diagonal(rank.rounding_noise(variance, 0 * variance))
    indefinite = ~jnp.isfinite(lapack.inverse_cholesky(padded)) & (
        fault[0] == Status.SINGULAR.value
    )
    return status.first(status.flag(indefinite, Status.INDEFINITE), fault)


class _Attempt(Struct):
    """A normal from one factorisation, and what is needed to do better if that is doubtful."""

    model: Gaussian
    doubtful: Bool[Array, ""]
    problem: Problem
    allow_singular: bool = static()


@compiled()
def _from_definite(mean: ArrayLike, cov: ArrayLike) -> Gaussian:
    return of_definite(*_checked(mean, cov))


@compiled()
def _from_semidefinite(mean: ArrayLike, cov: ArrayLike) -> _Attempt:
    mean, cov, fault = _checked(mean, cov)
    fault = status.first(fault, status.flag_column(diagonal(cov) < 0, Status.INDEFINITE))
    # The mean adds no noise to a covariance that was given.
    layout = locate(jnp.ones_like(mean[:1]), jnp.zeros_like(mean)[None])
    blend = Blend.as_given(diagonal(cov)[None])
    return _attempt(mean, layout, blend, cov[None], fault, can_reread=False, allow_singular=True)


def _checked(mean: ArrayLike, cov: ArrayLike) -> tuple[Array, Array, Fault]:
    mean, cov = checks.floats(mean=mean, cov=cov)
    if mean.ndim != 1 or cov.shape != mean.shape * 2:
        raise ValueError(
            f"Expected a mean of shape (d,) and a covariance of shape (d, d); got {mean.shape} "
            f"and {cov.shape}. Use jax.vmap for a batch of them."
        )
    return mean, cov, status.of_parameters(mean, is_symmetric(cov))


@compiled("can_reread", "allow_singular")
def _first_attempt(
    moments: Moments, options: Regularisation, can_reread: bool, allow_singular: bool
) -> _Attempt:
    assert not isinstance(options.shrinkage, str)
    checks.scalars(moments.mean, shrinkage=options.shrinkage, ridge=options.ridge)
    one_class = jax.tree.map(lambda a: a[None], moments).replace(fault=moments.fault)
    blend, fault = blend_of(one_class, options, shared=True)
    layout = locate(one_class.weight, one_class.mean)
    return _attempt(
        moments.mean, layout, blend, one_class.scatter, fault, can_reread, allow_singular
    )


@compiled("allow_singular")
def _from_wide(wide: WideScatter, options: Regularisation, allow_singular: bool) -> Gaussian:
    assert not isinstance(options.shrinkage, str)
    checks.scalars(wide.centred, shrinkage=options.shrinkage, ridge=options.ridge)
    blend, fault = blend_of(wide.moments, options, shared=True)
    layout = locate(wide.moments.weight, wide.moments.mean)
    return _of_factors(layout.centre, factor_wide(wide, blend, layout), fault, allow_singular)


def _attempt(
    mean: Array,
    layout: Layout,
    blend: Blend,
    scatter: Array,
    fault: Fault,
    can_reread: bool,
    allow_singular: bool,
) -> _Attempt:
    factored = factor_full(blend.covariances(scatter), layout, can_reread=can_reread)
    if not allow_singular:
        constant = ~layout.columns(factored.structure.variances).varies
        fault = status.first(fault, status.flag_column(constant, Status.SINGULAR))
    model = _of_factors(mean, factored, fault, allow_singular)
    return _Attempt(
        model=model,
        doubtful=factored.doubtful & (model.status == 0),
        problem=Problem(layout=layout, blend=blend, scatter=scatter, orthogonal=True),
        allow_singular=allow_singular,
    )


def _settle(attempt: _Attempt, rows: Batch | HostBatch | None) -> Gaussian:
    """The attempt's model or, if that is doubtful, one that is factored with care."""
    return refine_if(attempt.doubtful, _refactor, attempt.model, attempt, rows)


def _refactor(model: Gaussian, attempt: _Attempt, rows: Batch | HostBatch | None) -> Gaussian:
    factored = factor_carefully(attempt.problem, rows)
    return _of_factors(model.mean, factored, model.fault, attempt.allow_singular)


@compiled("allow_singular")
def _of_factors(mean: Array, factored: Factored, fault: Fault, allow_singular: bool) -> Gaussian:
    fault = status.first(fault, factored.fault)
    if not allow_singular:
        deficient = ~factored.doubtful & (factored.structure.rank[0] < len(mean))
        fault = status.first(fault, status.flag(deficient, Status.SINGULAR))
    return Gaussian(
        mean=mean,
        structure=with_nan_if_faulty(factored.structure, fault),
        null_space=factored.null_space,
        fault=fault,
    )
