"""The passes over discrete features: count them by class, and look their scores up.

A table has one column for every category of every feature, feature after feature. A binary
feature may lie between 0 and 1, and then counts toward both of its categories.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mvjax._kernels.blocks import Blocks, blocks, map_rows, sum_rows
from mvjax._kernels.distances import Finish
from mvjax._kernels.groups import sum_by_label
from mvjax._kernels.products import scoring_product, working_dtype


def starts(sizes: tuple[int, ...]) -> np.ndarray:
    """The table column of each feature's first category."""
    return np.cumsum((0, *sizes[:-1]), dtype=np.int32)


def _columns(x: Array, sizes: tuple[int, ...]) -> tuple[Array, Bool[Array, "n d"]]:
    """Each entry's table column, and whether it has one. Strays go one past the end."""
    code = x.astype(jnp.int32)
    known = (code >= 0) & (code < np.array(sizes, np.int32)[None]) & (code.astype(x.dtype) == x)
    return jnp.where(known, code + starts(sizes)[None], sum(sizes)), known


def _halves(x: Array) -> tuple[Array, Array, Bool[Array, "n d"]]:
    """How far each binary entry counts as 0 and as 1, and whether it counts at all."""
    known = (x >= 0) & (x <= 1)
    return jnp.where(known, 1 - x, 0), jnp.where(known, x, 0), known


def count(
    rows: Any, k: int, sizes: tuple[int, ...], binary: bool, dtype: Any
) -> tuple[Float[Array, " k"], Float[Array, "k c"], Float[Array, " d"]]:
    """The weight of each class, its weight in each category, and each feature's stray entries."""
    width = sum(sizes)

    def block(_: None, rows: Any) -> tuple[Array, Array, Array]:
        x, y, w = rows
        y = jnp.clip(y.astype(jnp.int32), 0, k - 1)
        w = jnp.ones(len(x), dtype) if w is None else w.astype(dtype)
        total = functools.partial(sum_by_label, labels=y, k=k)
        if binary:
            *halves, known = _halves(x.astype(dtype))
            table = jnp.stack([total(w[:, None] * half) for half in halves], 2).reshape(k, width)
        else:
            columns, known = _columns(x, sizes)
            cells = (y[:, None] * (width + 1) + columns).ravel()
            table = sum_by_label(jnp.repeat(w, len(sizes)), cells, k * (width + 1))
            table = table.reshape(k, -1)[:, :-1]
        return total(w), table, (~known & (w != 0)[:, None]).astype(dtype).sum(0)

    # A block should outweigh the table that it is added to.
    size = blocks(len(sizes), max(2 * len(sizes), min(k, 256)))
    least = k * width // len(sizes)
    return sum_rows(block, None, rows, Blocks(max(size.cpu, least), max(size.gpu, least)))


def map_lookups(
    finish: Finish,
    offsets: Float[Array, " k"],
    X: Array,
    table: Float[Array, "k c"],
    sizes: tuple[int, ...],
    binary: bool,
) -> Any:
    """``finish(offsets, (sums, (x, known)))``: rows' sums over the entries that are known."""
    k, d = len(table), len(sizes)

    def by_product(params: Any, x: Array) -> Any:
        offsets, table = params
        dtype = working_dtype(x, table)
        *halves, known = _halves(x.astype(dtype))
        logs = table.astype(dtype).reshape(k, d, 2).T
        # 0·log 0 is 0, so impossible values are counted apart from the rest.
        never = logs == -jnp.inf
        both = jnp.concatenate([jnp.where(never, 0, logs), never.astype(dtype)], axis=2)
        sums = scoring_product(halves[0], both[0]) + scoring_product(halves[1], both[1])
        return finish(offsets, (jnp.where(sums[:, k:] > 0, -jnp.inf, sums[:, :k]), (x, known)))

    def by_gather(params: Any, x: Array) -> Any:
        offsets, table = params
        columns, known = _columns(x, sizes)
        entries = jnp.pad(table.T, ((0, 1), (0, 0)))
        sums = lax.platform_dependent(entries, columns, cpu=_sum_in_turn, default=_sum_together)
        return finish(offsets, (sums, (x, known)))

    size = blocks(max(d, 2 * k)) if binary else blocks(4 * max(d, k), k * d)
    return map_rows(by_product if binary else by_gather, (offsets, table), X, size)


def _sum_together(entries: Float[Array, "c k"], columns: Int[Array, "n d"]) -> Float[Array, "n k"]:
    return entries.at[columns].get(mode="promise_in_bounds").sum(1)


def _sum_in_turn(entries: Float[Array, "c k"], columns: Int[Array, "n d"]) -> Float[Array, "n k"]:
    """A few features a step: a CPU fuses gathers into additions, but not into a reduction."""

    def add(sums: Array, group: Array) -> tuple[Array, None]:
        return sums + sum(entries.at[c].get(mode="promise_in_bounds") for c in group), None

    (n, d), step = columns.shape, 8
    whole = d // step * step
    sums, _ = add(jnp.zeros((n, entries.shape[1]), entries.dtype), columns.T[whole:])
    return lax.scan(add, sums, columns.T[:whole].reshape(d // step, step, n))[0]
