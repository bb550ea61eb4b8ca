"""The look-up pass in plain JAX, for every device."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mvjax._src.core.dtypes import promote
from mvjax._src.ops.look_up.reference import Lookup, finish
from mvjax._src.ops.runtime.blocks import map_blocks
from mvjax._src.ops.runtime.config import XlaConfig


def run(lookup: Lookup, X: Array, config: XlaConfig) -> Array:
    k, d = len(lookup.table), X.shape[1]
    if lookup.layout.binary:
        look_up, size = _look_up_by_product, config.block_rows(max(d, 2 * k))
    else:
        look_up, size = _look_up_by_gather, config.block_rows(4 * max(d, k), at_once=k * d)
    return map_blocks(functools.partial(look_up, config=config), lookup, X, size)


def _look_up_by_product(lookup: Lookup, x: Array, config: XlaConfig) -> Array:
    lookup, x = promote(lookup, x)
    k, (as_zero, as_one) = len(lookup.table), lookup.layout.binary_shares(x)
    logs = lookup.table.reshape(k, -1, 2).T
    # 0·log 0 is 0, so impossible values are counted apart from the rest.
    impossible = logs == -jnp.inf
    if_zero, if_one = jnp.concatenate(
        [jnp.where(impossible, 0, logs), impossible.astype(x.dtype)], 2
    )
    sums = config.scoring_product(as_zero, if_zero) + config.scoring_product(as_one, if_one)
    return finish(lookup, x, jnp.where(sums[:, k:] > 0, -jnp.inf, sums[:, :k]), config)


def _look_up_by_gather(lookup: Lookup, x: Array, config: XlaConfig) -> Array:
    entries, columns = jnp.pad(lookup.table.T, ((0, 1), (0, 0))), lookup.layout.columns(x)
    if config.steps == "at once":
        return finish(lookup, x, entries.at[columns].get(mode="promise_in_bounds").sum(1), config)

    # A few features a step: a CPU fuses gathers into additions, but not into a reduction.
    def add_features(sums: Array, group: Array) -> tuple[Array, None]:
        return sums + sum(entries.at[c].get(mode="promise_in_bounds") for c in group), None

    (n, d), step = columns.shape, 8
    whole = d // step * step
    nothing = jnp.zeros_like(columns, entries.dtype, shape=(n, entries.shape[1]))
    sums, _ = add_features(nothing, columns.T[whole:])
    sums, _ = lax.scan(add_features, sums, columns.T[:whole].reshape(d // step, step, n))
    return finish(lookup, x, sums, config)
