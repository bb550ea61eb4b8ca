"""Expectation-maximisation."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mvjax._src.core import checks, faults
from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.branching import worst_case
from mvjax._src.core.buffers import borrows_arrays
from mvjax._src.core.checks import Rows, Weights
from mvjax._src.core.dtypes import epsilon
from mvjax._src.core.feature_names import keeps_names
from mvjax._src.core.options import current
from mvjax._src.core.sharded_batches import call_batching_on_shards
from mvjax._src.core.transforms import varying_like
from mvjax._src.io.staging import HostBatch, rows_to_stream
from mvjax._src.linalg.arithmetic import safe_log
from mvjax._src.models.discriminant.kinds import Kind, moments_needed
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.mixture.model import Mixture, components_of, count_parameters, options_for
from mvjax._src.models.mixture.start import split_key, start
from mvjax._src.moments.record import Moments
from mvjax._src.ops.distances import Classes
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.expectation import Expected, expect
from mvjax._src.solvers.regularisation import Regularisation
from mvjax._src.solvers.sources import RowsByPosterior

Seed = TypeVar("Seed")


class EmInputs(NamedTuple):
    """What every step of a fit shares. Convergence takes a change of less than ``tol``."""

    rows: Batch | HostBatch
    options: Regularisation
    tol: ArrayLike = 0.0


class Run(NamedTuple):
    """EM from one start.

    Attributes:
        model: The mixture that it has reached.
        history: The rows' mean log-density before each step. A scan leaves it empty.
    """

    model: Mixture
    history: list[Array]


@keeps_names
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
        n_init: How many starts to run. The likeliest result is kept.
        max_iter: The most steps to take. Reverse-mode derivatives go through those taken.
        tol: Stop once the gains in mean log-density are shrinking, and those to come are expected
            to sum to less than this; 0 takes every step.

    Returns:
        The mixture. Its ``converged`` says whether EM finished.

    >>> bool(mv.mixture.fit(jax.random.key(0), X, 3).converged)
    True
    """
    checks.whole_number("n_init", n_init, 1)
    checks.whole_number("max_iter", max_iter, 1)
    checks.whole_number("n_components", n_components, 1)
    rows = rows_to_stream(X, weights)
    d = rows.X.shape[1]
    shape = (
        n_init,
        n_components,
        d,
        1 if moments_needed(kind).diagonal or moments_needed(kind).pooled else d,
    )
    checks.size_limit("The starts", shape, jnp.float32, "Use a smaller n_init")
    options = options_for(rows, shrinkage, ridge, smoothing)

    def from_key(key: PRNGKeyArray, job: EmInputs) -> Mixture:
        start_from = functools.partial(
            start, rows=job.rows, k=n_components, kind=kind, options=job.options
        )
        seeds = split_key(key, int(n_init))
        return likeliest_run(start_from, seeds, job, int(max_iter), looks_ahead=True).model

    return call_batching_on_shards(from_key, key, EmInputs(rows, options, as_jit_argument(tol)))


@keeps_names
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
    checks.record("model", model, Mixture)
    rows = rows_to_stream(X, weights)
    job = EmInputs(rows, options_for(rows, shrinkage, ridge, smoothing))
    result = call_batching_on_shards(_advance, model, job)
    return result, result.log_likelihood


def likeliest_run(
    start_from: Callable[[Seed], Mixture],
    seeds: Sequence[Seed],
    job: EmInputs,
    max_iter: int,
    watch: Callable[[Run], None] = lambda run: None,
    *,
    looks_ahead: bool = False,
) -> Run:
    """Run EM from ``start_from(seed)`` for each seed, and keep the likeliest run with no fault.

    Rows on the host are stepped in Python, and ``watch`` is shown each run at its start and after
    every step. Otherwise the steps are a scan, and the starts are under ``vmap``. If it
    ``looks_ahead``, one small gain is not enough to stop: see :func:`_looking_ahead`.
    """
    in_python = isinstance(job.rows, HostBatch)

    def run_from(seed: Seed) -> Run:
        run = Run(start_from(seed), [])
        if not in_python:
            return Run(_scan(run.model, job, max_iter, looks_ahead), [])
        watch(run)
        state = _State.at_start(run.model, looks_ahead)
        while len(run.history) < max_iter and not _is_finished(run.model):
            state = state.advance(job)
            run.history.append(state.model.log_likelihood)
            run = Run(state.model, run.history)
            watch(run)
        return run

    if len(seeds) == 1:
        return run_from(seeds[0])
    if in_python:
        runs = [run_from(seed) for seed in seeds]
        best = _likeliest([r.model.fault for r in runs], [r.model.log_likelihood for r in runs])
        return runs[jax.device_get(best)]
    stack = jax.vmap(run_from)(jax.tree.map(lambda *each: jnp.stack(each), *seeds))
    best = _likeliest(stack.model.fault, stack.model.log_likelihood)
    return jax.tree.map(lambda a: a[best], stack)


class _State(NamedTuple):
    """A mixture and, if convergence depends on it, its latest gain in mean log-density."""

    model: Mixture
    gain: Float[ArrayLike, ""] | None

    @classmethod
    def at_start(cls, model: Mixture, looks_ahead: bool) -> "_State":
        return cls(model, np.array(np.inf, model.log_likelihood.dtype) if looks_ahead else None)

    def advance(self, job: EmInputs) -> "_State":
        model = _advance(self.model, job)
        if self.gain is None:
            return _State(model, None)
        likelihoods = self.model.log_likelihood, model.log_likelihood
        converged, gain = _looking_ahead(*likelihoods, self.gain, model.n_iter, job.tol)
        return _State(model.replace(converged=converged), gain)


@jax.jit
def _looking_ahead(
    before: Array, after: Array, last_gain: ArrayLike, n_iter: Array, tol: ArrayLike
) -> tuple[Bool[Array, ""], Float[Array, ""]]:
    """Whether the gains to come sum to less than ``tol``, and the gain from the latest step.

    Near a maximum they shrink by a steady ratio, and so sum as a geometric series. Near a saddle
    they shrink ever more slowly before they grow, so a gain is also taken to last for as many steps
    again as have been taken.
    """
    before, after = lax.stop_gradient((before, after))
    (tol,) = checks.scalars(after, tol=tol)
    gain = jnp.abs(after - before.astype(after.dtype))
    shrinks = gain < tol * (1 - gain / last_gain)
    is_noise = gain <= 2 * epsilon(after) * jnp.maximum(jnp.abs(after), 1)
    return (shrinks & (gain * n_iter.astype(gain.dtype) < tol)) | (is_noise & (gain < tol)), gain


@functools.partial(jax.jit, static_argnames=("max_iter", "looks_ahead"))
def _scan(first: Mixture, job: EmInputs, max_iter: int, looks_ahead: bool) -> Mixture:
    """Take ``max_iter`` steps, in which a mixture that is finished stays as it is."""

    @jax.checkpoint
    def unless_finished(state: _State) -> _State:
        stay = functools.partial(jnp.where, _is_finished(state.model))
        return jax.tree.map(stay, state, state.advance(job))

    def one_step(state: _State, _: None) -> tuple[_State, None]:
        if not current().refine:
            return unless_finished(state), None
        # The branch only saves work: under vmap, the step runs while any mixture needs it.
        needed = worst_case(jnp.logical_not(_is_finished(state.model)))
        return lax.cond(needed, unless_finished, lambda same: same, state), None

    state = varying_like(_State.at_start(first, looks_ahead), first.means)
    return lax.scan(one_step, state, length=max_iter)[0].model


def _is_finished(model: Mixture) -> Bool[ArrayLike, ""]:
    # Values that can be read are compared on the host, which compiles nothing. Tracers pass as is.
    converged, fault = jax.device_get((model.converged, model.fault))
    return converged | (fault[0] != 0)


@jax.jit
def _likeliest(
    each_fault: Array | list[Array], log_likelihoods: Array | list[Array]
) -> Int[Array, ""]:
    usable = jnp.asarray(each_fault)[:, 0] == 0
    return jnp.where(usable, jnp.asarray(log_likelihoods), -jnp.inf).argmax()


def _advance(model: Mixture, job: EmInputs) -> Mixture:
    """The mixture after one more step."""
    kind = model.components.kind
    classes = _joint_classes(model.components, np.zeros(job.rows.X.shape[1:]))
    labelled = RowsByPosterior(job.rows, classes)
    expected = expect(labelled, **moments_needed(kind)._asdict())
    moments, stepped = _conclude(expected, model, job.options, job.tol)
    components = components_of(moments, labelled, kind, job.options)
    return stepped.replace(components=components, fault=components.fault)


@jax.jit
def _joint_classes(components: Discriminant, row: ArrayLike) -> Classes:
    """The components as classes whose scores are log p(x, k), for points shaped like ``row``."""
    checks.points(row, components, components.means.shape[-1])
    structure = components.structure
    offsets = safe_log(components.priors) + structure.log_normaliser
    return Classes(means=components.means, covariances=structure, offsets=offsets, output="scores")


@jax.jit
def _conclude(
    expected: Expected, before: Mixture, options: Regularisation, tol: ArrayLike
) -> tuple[Moments, Mixture]:
    """The moments with emptied components' weight at zero, and ``before`` with the step counted."""
    moments, total = expected.moments, expected.moments.weight.sum()
    fault = faults.first(before.fault, moments.fault)
    weight = jnp.where(moments.weight < epsilon(total) ** 2 * total, 0, moments.weight)
    log_likelihood = faults.nan_if_faulty(fault, expected.log_likelihood.value / total)
    (tol,) = checks.scalars(log_likelihood, tol=tol)
    change = log_likelihood - before.log_likelihood.astype(log_likelihood.dtype)
    return moments.replace(weight=weight, fault=fault), before.replace(
        n_iter=before.n_iter + 1,
        log_likelihood=log_likelihood,
        n_parameters=count_parameters(before.components, options),
        converged=jnp.abs(change) < tol,
    )
