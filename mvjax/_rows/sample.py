"""What a small sample of the rows can tell that their moments cannot."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mvjax._core.dtypes import working_dtype
from mvjax._rows.batch import Batch
from mvjax._rows.shards import on_shards
from mvjax._rows.staging import HostBatch

_ROWS = 257


def typical_steps(rows: Batch | HostBatch) -> Float[Array, " d"]:
    """The median difference between unequal values of each column; NaN if there are none."""
    if isinstance(rows.X, np.ndarray):
        stride = -(-len(rows.X) // _ROWS)
        weights = None if rows.weights is None else jnp.asarray(rows.weights[::stride])
        return _of_device_rows(Batch(jnp.asarray(rows.X[::stride], float), weights=weights))
    return _of_device_rows(Batch._make((rows.X, None, rows.weights, None)))


@jax.jit
def _of_device_rows(batch: Batch) -> Float[Array, " d"]:
    return on_shards(_of_shard, None, lax.stop_gradient(batch), jnp.fmin)


def _of_shard(_: None, batch: Batch) -> Float[Array, " d"]:
    stride = -(-len(batch.X) // _ROWS)
    sample = jax.tree.map(lambda a: lax.slice_in_dim(a, 0, None, stride), batch)
    x = sample.X.astype(working_dtype(sample.X))
    x = jnp.where(sample.weights_or_ones(x.dtype)[:, None] > 0, x, jnp.nan)
    steps = jnp.abs(x - jnp.roll(x, 1, axis=0))
    ordered = jnp.sort(jnp.where(steps > 0, steps, jnp.nan), axis=0)  # NaN goes last
    middle = (steps > 0).sum(0, keepdims=True, dtype=jnp.int32) // 2
    return jnp.take_along_axis(ordered, middle, axis=0)[0]
