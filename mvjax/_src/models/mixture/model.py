"""The record of a mixture, and the ways to make one without EM."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Real

from mvjax import discriminant
from mvjax._src.core import checks, faults, validators
from mvjax._src.core.compiled import staged
from mvjax._src.core.records import Record
from mvjax._src.core.transforms import no_derivative_where
from mvjax._src.io.staging import HostBatch
from mvjax._src.models.discriminant.fitting import of_estimate
from mvjax._src.models.discriminant.kinds import (
    Kind,
    check_covariances,
    check_has_covariance,
    moments_needed,
    task_of,
)
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.moments.record import Moments
from mvjax._src.moments.rows import from_sums
from mvjax._src.moments.statistics import parameter_checks
from mvjax._src.ops.class_sums import Sums
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.sample import extents
from mvjax._src.solvers.estimator import estimate
from mvjax._src.solvers.regularisation import Regularisation
from mvjax._src.solvers.sources import Rereadable


class Mixture(Record):
    """A mixture of normals.

    Attributes:
        components: The normals as a classifier, whose priors are the mixing weights.
        weights, means, covariances, rank: Those of ``components``.
        n_iter: How many EM steps were taken.
        log_likelihood: The rows' mean log-density before the last step; −∞ before any.
        n_parameters: How many free parameters it has, for :func:`bic` and :func:`aic`.
        converged: Whether :func:`fit` stopped because that had little more to gain.
    """

    components: Discriminant
    n_iter: Int[Array, ""]
    log_likelihood: Float[Array, ""]
    n_parameters: Int[Array, ""]
    converged: Bool[Array, ""]

    @property
    def weights(self) -> Float[Array, " k"]:
        return self.components.priors

    @property
    def means(self) -> Float[Array, "k d"]:
        return self.components.means

    @property
    def covariances(self) -> Float[Array, "#k d d"] | Float[Array, "#k d"]:
        return self.components.covariances

    @property
    def rank(self) -> Int[Array, ""]:
        return self.components.rank


@staged("kind")
def from_parameters(
    weights: Real[ArrayLike, " k"],
    means: Real[ArrayLike, "k d"],
    covariances: Real[ArrayLike, "..."],
    *,
    kind: Kind = "quadratic",
) -> Mixture:
    """The mixture with known parameters, to score with or to start EM from.

    Args:
        weights: The mixing weights, rescaled to sum to 1.
        means: k × d means.
        covariances: k × d × d for the quadratic kind, d × d for the linear, k × d for naive
            Bayes, d for the diagonal linear, and one number for the spherical.
        kind: As in :func:`fit`.

    Returns:
        The mixture.

    >>> model = mv.mixture.from_parameters([1, 3], [[0.0], [5.0]], 1.0, kind="spherical")
    >>> model.weights.tolist()
    [0.25, 0.75]
    """
    return of_moments(_as_moments(weights, means, covariances, kind), None, kind, Regularisation())


def of_moments(
    moments: Moments, rows: Rereadable | None, kind: Kind, options: Regularisation
) -> Mixture:
    """The mixture, before any step, with the components that :func:`components_of` gives."""
    return _unstepped(components_of(moments, rows, kind, options), options)


def components_of(
    moments: Moments, rows: Rereadable | None, kind: Kind, options: Regularisation
) -> Discriminant:
    """A component for each class of ``moments``, which summarise ``rows``: EM's M step."""
    task = dataclasses.replace(task_of(kind, len(moments.weight)), given=rows is None)
    return of_estimate(estimate(task, options, rows, moments), kind, None)


def options_for(
    rows: Batch | HostBatch, shrinkage: ArrayLike, ridge: ArrayLike, smoothing: ArrayLike
) -> Regularisation:
    """A user's options, with what keeps far rows from raising the floor of ``smoothing``."""
    given = Regularisation.given(
        shrinkage=shrinkage, target="spherical", ridge=ridge, smoothing=smoothing
    )
    return given.replace(extents=extents(rows))


def count_parameters(components: Discriminant, options: Regularisation) -> Int[Array, ""]:
    """A mixture's free parameters. Shrinking in full leaves each covariance only one."""
    shrinkage = 0.0 if isinstance(options.shrinkage, str | None) else options.shrinkage
    in_all = discriminant.n_parameters(components)
    in_covariances = discriminant.n_parameters(components, means=False, priors=False)
    spherical = in_all - in_covariances + len(components.structure)
    return jnp.where(jnp.all(shrinkage == 1), spherical, in_all).astype(jnp.int32)


@jax.jit
def _unstepped(components: Discriminant, options: Regularisation) -> Mixture:
    return Mixture(
        components=components,
        n_iter=jnp.int32(0),
        log_likelihood=jnp.full((), -jnp.inf, components.means.dtype),
        n_parameters=count_parameters(components, options),
        converged=jnp.array(False),
        fault=components.fault,
    )


@functools.partial(jax.jit, static_argnames="kind")
def _as_moments(
    weights: ArrayLike, means: ArrayLike, covariances: ArrayLike, kind: Kind
) -> Moments:
    check_has_covariance(kind)
    weights, means, covariances = checks.floats(
        weights=weights, means=means, covariances=covariances
    )
    if means.ndim != 2 or weights.shape != means.shape[:1]:
        raise ValueError(
            f"Expected k weights and k × d means; got {weights.shape} and {means.shape}."
        )
    d, form = means.shape[1], moments_needed(kind)
    one = (d,) if form.diagonal else (d, d)
    check_covariances(kind, means.shape, covariances.shape)
    weights = no_derivative_where(weights == 0, weights)
    scales = weights.sum(keepdims=True) if form.pooled else weights
    covariances = jnp.broadcast_to(covariances, (len(scales), *one))
    fault = faults.first(validators.of_weights(weights), parameter_checks(means, covariances))
    second = lax.expand_dims(scales, range(1, covariances.ndim)) * covariances
    sums = Sums(jnp.sign(weights), weights, jnp.zeros_like(means), second)
    return from_sums(means, sums, fault, **form._asdict())
