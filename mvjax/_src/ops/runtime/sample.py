"""Small samples of the rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mvjax._src.core.dtypes import working_dtype
from mvjax._src.io.staging import HostBatch
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.shards import on_shards

_ROWS = 257


def steps_finer_than(step: Float[Array, " d"], rows: Batch | HostBatch) -> Float[Array, " d"]:
    """Positive where over a quarter of a column's steps between rows of a class are under ``step``.

    The other steps may be those between clusters that have no labels.
    """
    return _count_steps(step, _on_device(rows))


def extents(rows: Batch | HostBatch) -> Float[Array, " d"]:
    """A robust range: each column's median spacing times their number; NaN if it is constant.

    Neither far rows nor the gaps between clusters raise it.
    """
    return _extents(_on_device(rows))


def _on_device(rows: Batch | HostBatch) -> Batch:
    """Device rows as they are, or a sample of host rows."""
    given = Batch._make((rows.X, rows.labels, rows.weights, None))
    if isinstance(rows.X, jax.Array):
        return given
    return jax.tree.map(lambda a: jnp.asarray(a[:: -(-len(rows.X) // _ROWS)], float), given)


def _sampled(batch: Batch) -> Batch:
    """Evenly spaced rows as floats, with NaN for those that have no weight."""
    stride = -(-len(batch.X) // _ROWS)
    sample = jax.tree.map(lambda a: lax.slice_in_dim(a, 0, None, stride), batch)
    x = jnp.where(sample.has_weight()[:, None], sample.X.astype(working_dtype(sample.X)), jnp.nan)
    return sample._replace(X=x)


def _steps_within_classes(sample: Batch) -> Float[Array, "n d"]:
    """Each row less the next one of its class; zero for the last."""
    rows = lax.iota(jnp.int32, len(sample.X))
    if sample.labels is None:
        return jnp.diff(sample.X, axis=0)
    labels = sample.labels.argmax(1) if sample.is_soft else sample.labels
    follows = (labels[:, None] == labels[None]) & (rows[:, None] < rows[None])
    return sample.X - sample.X[jnp.maximum(lax.argmax(follows, 1, jnp.int32), rows)]


@jax.jit
def _count_steps(step: Array, batch: Batch) -> Float[Array, " d"]:
    def of_shard(step: Array, batch: Batch) -> Array:
        steps = jnp.abs(_steps_within_classes(_sampled(batch))).astype(step.dtype)
        return jnp.where(steps > 0, 4 * (steps < step[None]).astype(step.dtype) - 1, 0).sum(0)

    return on_shards(of_shard, step, batch, jnp.add)


@jax.jit
def _extents(batch: Batch) -> Float[Array, " d"]:
    def of_shard(_: None, batch: Batch) -> Array:
        spacings = jnp.diff(jnp.sort(_sampled(batch).X, axis=0), axis=0, append=jnp.nan)
        count = (spacings > 0).sum(0, keepdims=True, dtype=jnp.int32)
        ordered = jnp.sort(jnp.where(spacings > 0, spacings, jnp.nan), axis=0)  # NaN goes last
        median = jnp.take_along_axis(ordered, jnp.maximum(count - 1, 0) // 2, axis=0)
        return (count.astype(spacings.dtype) * median)[0]

    return on_shards(of_shard, None, lax.stop_gradient(batch), jnp.fmax)


def draw_rows(key: PRNGKeyArray, rows: Batch | HostBatch, count: int) -> Batch:
    """About ``count`` rows drawn by weight, whole on each device; or all, if there are no more."""
    if isinstance(rows, Batch):
        return _draw_from_devices(key, rows, count)
    n, w = len(rows.X), rows.weights
    if n <= count:
        return Batch.checked(np.array(rows.X), weights=w)
    shares = None if w is None else np.divide(w, np.sum(w, dtype=float), dtype=float)
    chosen = np.random.default_rng(int(jax.random.bits(key, dtype="uint32"))).choice(
        n, count, p=shares
    )
    return Batch.checked(np.asarray(rows.X[np.sort(chosen)]))


@functools.partial(jax.jit, static_argnums=2)
def _draw_from_devices(key: PRNGKeyArray, batch: Batch, count: int) -> Batch:
    def draw(key: PRNGKeyArray, shard: Batch) -> Batch:
        n, w = len(shard.X), shard.weights_or_ones(working_dtype(shard.X))
        own = -(-count * n // len(batch.X))
        if n <= own:
            return Batch(shard.X, weights=w)
        chosen = jax.random.choice(key, n, (own,), p=None if shard.weights is None else w)
        usable = (w >= 0).all() & (w[chosen] > 0)  # a negative weight makes the sample's negative
        return Batch(
            shard.X[chosen], weights=jnp.where(usable, w.sum() / own, jnp.minimum(w.min(), 0))
        )

    sample = on_shards(draw, key, batch)
    mesh = jax.typeof(sample.X).sharding.mesh
    if not mesh.explicit_axes:
        return sample
    return jax.sharding.reshard(sample, jax.NamedSharding(mesh, jax.P()))
