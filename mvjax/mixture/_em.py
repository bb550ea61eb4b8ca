"""Expectation-maximisation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mvjax._core import checks, status
from mvjax._core.checks import Rows, Weights
from mvjax._core.compiled import borrows_arrays, compiled
from mvjax._core.dtypes import epsilon
from mvjax._core.status import Fault
from mvjax._core.transforms import varying_like, worst_case
from mvjax._estimation.expectation import Expected, RowsByPosterior, expect
from mvjax._estimation.regularisation import Regularisation
from mvjax._linalg.arithmetic import safe_log
from mvjax._passes.distances import Classes
from mvjax._rows.batch import Batch
from mvjax._rows.staging import HostBatch, rows_to_stream
from mvjax.discriminant import Discriminant, Kind, form_of
from mvjax.mixture._model import Mixture, of_moments
from mvjax.mixture._start import start
from mvjax.moments import Moments


@borrows_arrays
def fit(
    key: PRNGKeyArray,
    X: Rows,
    n_components: int,
    *,
    kind: Kind = "quadratic",
    weights: Weights = None,
    shrinkage: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
    smoothing: ArrayLike = 1e-6,
    n_init: int = 1,
    max_iter: int = 100,
    tol: ArrayLike = 1e-3,
) -> Mixture:
    """Fit a mixture of normals by EM, from k-means++ starts.

    A component that collapses on a few rows keeps the variance that ``smoothing`` and ``ridge``
    give it; with neither, the mixture gets ``Status.SINGULAR_CLASS``. One whose weight falls below
    eps² is emptied: its weight is 0 from then on, and it is never predicted.

    Args:
        key: A JAX random key, for the starts.
        X: n × d rows. A memory map is read a chunk at a time, outside ``jit``.
        n_components: How many normals to mix.
        kind: One of the discriminants' kinds that has a covariance. For a spherical covariance
            of its own in each component, use ``"naive_bayes"`` with ``shrinkage=1``.
        weights: How many copies of each row there are; by default one.
        shrinkage, ridge: As in :func:`mvjax.discriminant.fit`, at every step.
        smoothing: Last, each variance gains this share of its column's variance within components,
            and this share squared of its overall variance.
        n_init: How many starts to run, under ``vmap``. The likeliest result is kept.
        max_iter: The most steps to take. Reverse-mode derivatives go through those taken.
        tol: Stop once the mean log-density changes by less than this; 0 takes every step.

    Returns:
        The mixture. Its ``converged`` says whether EM finished.

    >>> bool(mv.mixture.fit(jax.random.key(0), X, 3).converged)
    True
    """
    checks.whole_number("n_init", n_init, 1)
    checks.whole_number("max_iter", max_iter, 1)
    rows = rows_to_stream(X, weights)
    options = Regularisation.given(shrinkage=shrinkage, ridge=ridge, smoothing=smoothing)
    if isinstance(rows, Batch):
        return _fit_on_device(key, rows, options, tol, n_components, kind, n_init, max_iter)
    runs = []
    for own_key in jax.random.split(key, n_init):
        model = start(own_key, rows, n_components, kind, options)
        while model.n_iter < max_iter and not _is_finished(model):
            model = advance(model, rows, options, tol)
        runs.append(model)
    return _likeliest(jax.tree.map(lambda *each: jnp.stack(each), *runs))


@borrows_arrays
def step(
    model: Mixture,
    X: Rows,
    *,
    weights: Weights = None,
    shrinkage: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
    smoothing: ArrayLike = 1e-6,
) -> tuple[Mixture, Float[Array, ""]]:
    """One step of EM, in one visit to the rows and with nothing of size n × k stored.

    Like any fit, it reads the rows again if a covariance is nearly singular.

    Args:
        model: The mixture so far, from :func:`init`, :func:`from_parameters` or a step.
        X, weights, shrinkage, ridge, smoothing: As in :func:`fit`.

    Returns:
        The improved mixture, and the rows' mean log-density under ``model``.

    >>> model, before = mv.mixture.step(mv.mixture.init(jax.random.key(0), X, 3), X)
    >>> bool(mv.mixture.step(model, X)[1] > before)
    True
    """
    options = Regularisation.given(shrinkage=shrinkage, ridge=ridge, smoothing=smoothing)
    result = advance(model, rows_to_stream(X, weights), options, 0.0)
    return result, result.log_likelihood


def advance(
    model: Mixture, rows: Batch | HostBatch, options: Regularisation, tol: ArrayLike
) -> Mixture:
    """:func:`step`, for rows that have been checked, noting whether it has converged."""
    kind = model.components.kind
    labelled = RowsByPosterior(rows, _joint_classes(model.components, np.zeros(rows.X.shape[1:])))
    moments, log_likelihood = _conclude(expect(labelled, **form_of(kind)._asdict()), model.fault)
    return _follow(model, of_moments(moments, labelled, kind, options), log_likelihood, tol)


@compiled()
def _joint_classes(components: Discriminant, row: ArrayLike) -> Classes:
    """The components as classes whose scores are log p(x, k), for points shaped like ``row``."""
    checks.points(row, components, components.means.shape[-1])
    structure = components.structure
    offsets = safe_log(components.priors) + structure.log_normaliser
    return Classes(means=components.means, covariances=structure, offsets=offsets, output="scores")


@compiled()
def _conclude(expected: Expected, earlier: Fault) -> tuple[Moments, Float[Array, ""]]:
    """The moments with their emptied components' weight at zero, and the mean log-density."""
    moments, total = expected.moments, expected.moments.weight.sum()
    fault = status.first(earlier, moments.fault)
    weight = jnp.where(moments.weight < epsilon(total) ** 2 * total, 0, moments.weight)
    log_likelihood = status.nan_if_faulty(fault, expected.log_likelihood.value / total)
    return moments.replace(weight=weight, fault=fault), log_likelihood


@compiled()
def _follow(before: Mixture, after: Mixture, log_likelihood: Array, tol: ArrayLike) -> Mixture:
    (tol,) = checks.scalars(log_likelihood, tol=tol)
    change = log_likelihood - before.log_likelihood.astype(log_likelihood.dtype)
    return after.replace(
        n_iter=before.n_iter + 1, log_likelihood=log_likelihood, converged=jnp.abs(change) < tol
    )


@compiled("k", "kind", "n_init", "max_iter")
def _fit_on_device(
    key: PRNGKeyArray,
    rows: Batch,
    options: Regularisation,
    tol: ArrayLike,
    k: int,
    kind: Kind,
    n_init: int,
    max_iter: int,
) -> Mixture:
    @jax.checkpoint
    def unless_finished(model: Mixture) -> Mixture:
        # Under vmap the step runs while any start needs it, and those that are finished stay.
        stay = functools.partial(jnp.where, _is_finished(model))
        return jax.tree.map(stay, model, advance(model, rows, options, tol))

    def one_step(model: Mixture, _: None) -> tuple[Mixture, None]:
        return lax.cond(worst_case(~_is_finished(model)), unless_finished, lambda m: m, model), None

    def run(key: PRNGKeyArray) -> Mixture:
        first = start(key, rows, k, kind, options)
        return lax.scan(one_step, varying_like(first, first.means), length=max_iter)[0]

    keys = jax.random.split(key, n_init)
    return run(keys[0]) if n_init == 1 else _likeliest(jax.vmap(run)(keys))


def _is_finished(model: Mixture) -> Bool[Array, ""]:
    return model.converged | (model.status != 0)


def _likeliest(stack: Mixture) -> Mixture:
    best = jnp.where(stack.status == 0, stack.log_likelihood, -jnp.inf).argmax()
    return jax.tree.map(lambda a: a[best], stack)
