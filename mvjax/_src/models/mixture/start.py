"""Where EM starts: k-means++ and a few steps of k-means, on a random sample of the rows."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from mvjax._src.core import checks, faults
from mvjax._src.core.buffers import borrows_arrays
from mvjax._src.core.checks import Rows, Weights
from mvjax._src.core.feature_names import keeps_names
from mvjax._src.core.sharded_batches import call_batching_on_shards
from mvjax._src.core.transforms import varying_like
from mvjax._src.io.staging import HostBatch, rows_to_stream
from mvjax._src.linalg.arithmetic import matmul, safe_divide, safe_sqrt
from mvjax._src.linalg.structures import Diagonal
from mvjax._src.models.discriminant.kinds import Kind, check_has_covariance, moments_needed
from mvjax._src.models.mixture.model import Mixture, of_moments, options_for
from mvjax._src.moments.record import Moments
from mvjax._src.moments.rows import summarise
from mvjax._src.ops.distances import Classes, distances
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.outputs import Output
from mvjax._src.ops.runtime.sample import draw_rows
from mvjax._src.solvers.regularisation import Regularisation

_KMEANS_STEPS = 10


@keeps_names
@borrows_arrays
def init(
    key: PRNGKeyArray,
    X: Rows,
    n_components: int,
    *,
    kind: Kind = "quadratic",
    weights: Weights = None,
    shrinkage: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
    smoothing: ArrayLike = 1e-6,
) -> Mixture:
    """A start for EM, from k-means++ on the standardised columns of a sample of the rows.

    Args:
        key: A JAX random key.
        X, n_components, kind, weights, shrinkage, ridge, smoothing: As in :func:`fit`.

    Returns:
        A mixture whose components have the clusters' means and their pooled covariance.

    >>> mv.mixture.init(jax.random.key(0), X, 3).means.shape
    (3, 4)
    """
    rows = rows_to_stream(X, weights)
    options = options_for(rows, shrinkage, ridge, smoothing)
    return call_batching_on_shards(start, key, rows, n_components, kind, options)


def start(
    key: PRNGKeyArray, rows: Batch | HostBatch, k: int, kind: Kind, options: Regularisation
) -> Mixture:
    """:func:`init`, for rows that have been checked."""
    check_has_covariance(kind)
    checks.whole_number("n_components", k, 1, len(rows.X))
    k = int(k)
    for_sample, for_seeds = split_key(key, 2)
    sample = draw_rows(for_sample, rows, max(4096, 64 * k))
    moments, clusters = _cluster(for_seeds, sample, k, kind)
    return of_moments(moments, clusters, kind, options.replace(pooling=1.0))


@functools.partial(jax.jit, static_argnames="count")
def split_key(key: PRNGKeyArray, count: int) -> list[PRNGKeyArray]:
    """``count`` new keys. To split and then unpack outside ``jit`` would compile for each."""
    return list(jax.random.split(key, count))


@functools.partial(jax.jit, static_argnames=("k", "kind"))
def _cluster(key: PRNGKeyArray, sample: Batch, k: int, kind: Kind) -> tuple[Moments, Batch]:
    """The moments of ``sample`` by k-means cluster, and its rows with those labels."""
    moving = sample.zero_unweighted_extremes()
    sample = lax.stop_gradient(moving)  # the labels have no derivative
    overall = summarise(sample, diagonal=True)
    x = (sample.X.astype(overall.mean.dtype) - overall.mean[None]) * safe_divide(
        1.0, safe_sqrt(overall.variance())
    )[None]
    standardised = Batch(x, weights=sample.weights_or_ones(x.dtype))

    def move_to_means(centres: Array, _: None) -> tuple[Array, None]:
        clusters = summarise(
            standardised._replace(labels=_to(centres, x, "labels")), k, diagonal=True
        )
        return jnp.where(clusters.weight[:, None] > 0, clusters.mean, centres), None

    centres, _ = lax.scan(move_to_means, _seeds(key, standardised, k), length=_KMEANS_STEPS)
    labelled = moving._replace(labels=_to(centres, x, "labels"))
    moments = summarise(labelled, k, **moments_needed(kind)._asdict())
    return moments.replace(fault=faults.first(overall.fault, moments.fault)), labelled


def _seeds(key: PRNGKeyArray, batch: Batch, k: int) -> Float[Array, "k d"]:
    """Greedy k-means++: each seed is the best of a few rows, drawn by their squared distances."""
    x, w = batch.X, batch.weights_or_ones(batch.X.dtype)
    trials = 2 + int(math.log(k))

    def add_seed(squared: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        candidates = x[jax.random.categorical(key, jnp.log(w * squared), shape=(trials,))]
        after = jnp.minimum(squared[:, None], _to(candidates, x, "distances"))
        best = matmul(w, after).argmin()
        return after[:, best], candidates[best]

    # No two standardised rows are so far apart, so the first seed is drawn by weight alone.
    far = jnp.full_like(w, 4 * jnp.square(x).sum(1).max() + 1)
    # Inside shard_map, a key must differ between devices, by its type, wherever the odds do.
    return lax.scan(add_seed, far, jax.random.split(varying_like(key, far), k))[1]


def _to(centres: Array, x: Array, output: Output) -> Array:
    """The Euclidean distances, or the nearest, of ``centres`` for each row."""
    ones = jnp.ones_like(centres[:1])
    unit, offsets = Diagonal(values=ones, scales=ones), jnp.zeros_like(centres[:, 0])
    return distances(Classes(means=centres, covariances=unit, offsets=offsets, output=output), x)
