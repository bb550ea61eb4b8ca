"""The two ways to visit rows: map them, or sum over them, a block at a time.

Both take ``function(params, block)``. ``rows`` is a pytree of arrays of one length, and whatever
else is traced goes in ``params``. Blocks are sliced in place, so the input is never copied.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mvjax._kernels.control import differentiate_as, worst_case
from mvjax._kernels.products import add_exactly, working_dtype
from mvjax._kernels.shards import on_shards

BlockFunction = Callable[[Any, Any], Any]

CPU_ENTRIES = 2**19  # stays in cache, yet is worth splitting between cores
GPU_ENTRIES = 2**26  # keeps launches few, and temporaries under 1 GB


class Blocks(NamedTuple):
    """Rows a block, on each kind of device."""

    cpu: int
    gpu: int


def blocks(width: int, gpu_width: int | None = None) -> Blocks:
    """Blocks for a function whose largest temporary has ``width`` entries a row."""
    # A product needs about 2,048 rows to run at speed, so wide rows get more room.
    cpu = max(CPU_ENTRIES // width, min(2048, 8 * CPU_ENTRIES // width))
    gpu = GPU_ENTRIES // (gpu_width or width)
    return Blocks(*(1 << max(size, 8).bit_length() - 1 for size in (cpu, gpu)))


def map_rows(function: BlockFunction, params: Any, rows: Any, size: Blocks) -> Any:
    """``function`` of every block, joined into one result a row."""
    return on_shards(functools.partial(_visit, _map, function, size), params, rows)


def sum_rows(function: BlockFunction, params: Any, rows: Any, size: Blocks) -> Any:
    """``function`` of every block, added up with no drift however many there are."""
    return on_shards(functools.partial(_visit, _sum, function, size), params, rows, merge=add)


def map_rows_either(
    hard: Array, careful: BlockFunction, quick: BlockFunction, params: Any, rows: Any, size: Blocks
) -> Any:
    """:func:`map_rows` of ``careful`` if ``hard``, and of ``quick`` otherwise."""

    # Outside the loop, the branch lets slicing fuse with the arithmetic. Inside, it leaves
    # reverse mode no copy of the rows to keep for the arm not taken.
    def outside(hard: Array, params: Any, rows: Any) -> Any:
        arms = (functools.partial(map_rows, arm, size=size) for arm in (careful, quick))
        return lax.cond(hard, *arms, params, rows)

    def inside(_: Any, hard: Array, params: Any, rows: Any) -> Any:
        arms = [jax.checkpoint(arm) for arm in (careful, quick)]
        return map_rows(
            lambda p, block: lax.cond(p[0], *arms, p[1], block), (hard, params), rows, size
        )

    return differentiate_as(outside, inside)(worst_case(hard), params, rows)


def map_points(function: Callable[[Array], Any], X: Array) -> Any:
    """Lift a function of rows to one point, or to points with several leading axes."""
    if X.ndim == 2:
        return function(X)
    result = function(X.reshape(-1, X.shape[-1]))
    return jax.tree.map(lambda a: a.reshape(X.shape[:-1] + a.shape[1:]), result)


def add(a: Any, b: Any) -> Any:
    """The sum of two pytrees."""
    return jax.tree.map(jnp.add, a, b)


def defuse(rows: Any, weights: Array | None) -> Any:
    """Zero what multiplying by a zero weight would not remove: NaN, and what may square to ∞."""
    if weights is None:
        return rows

    def defused(x: Array) -> Array:
        dtype = working_dtype(x)
        tame = jnp.abs(x.astype(dtype)) < float(jnp.finfo(dtype).max) ** 0.4
        return jnp.where(tame | (weights != 0)[:, None], x, jnp.zeros_like(x))

    return jax.tree.map(defused, rows)


def length(rows: Any) -> Any:
    """How many rows there are."""
    return jax.tree.leaves(rows)[0].shape[0]


def _visit(
    loop: Callable[..., Any], function: BlockFunction, size: Blocks, params: Any, rows: Any
) -> Any:
    n = length(rows)

    def run(size: int, params: Any, rows: Any) -> Any:
        if jax.export.is_symbolic_dim(n):
            return loop(function, jax.core.min_dim(n, size), params, rows)
        if n <= size:
            return function(params, rows)
        return differentiate_as(
            functools.partial(loop, function, size),
            functools.partial(_scan, function, size, loop is _sum),
        )(params, rows)

    if size.cpu == size.gpu or (not jax.export.is_symbolic_dim(n) and n <= min(size)):
        return run(size.cpu, params, rows)
    return lax.platform_dependent(
        params, rows, cpu=functools.partial(run, size.cpu), default=functools.partial(run, size.gpu)
    )


def _slice(rows: Any, start: Any, size: Any) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), rows)


def _map(function: BlockFunction, size: Any, params: Any, rows: Any) -> Any:
    n = length(rows)
    function = jax.jit(function)  # one trace serves the shapes and the loop

    def step(i: Array, out: Any) -> Any:
        # Slices clamp, so the last block overlaps the one before and rewrites the same values.
        part = function(params, _slice(rows, i * size, size))
        return jax.tree.map(
            lambda o, p: lax.dynamic_update_slice_in_dim(o, p, i * size, 0), out, part
        )

    shapes = jax.eval_shape(function, params, _slice(rows, 0, size))
    out = jax.tree.map(lambda s: jnp.zeros_like(s, shape=(n, *s.shape[1:])), shapes)
    return lax.fori_loop(0, (n + size - 1) // size, step, out)


def _sum(function: BlockFunction, size: int, params: Any, rows: Any) -> Any:
    count, rest = divmod(length(rows), size)
    function = jax.jit(function)

    def step(i: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        total, lost = carry
        part = add(function(params, _slice(rows, i * size, size)), lost)
        return add(total, part), jax.tree.map(lambda a, b: add_exactly(a, b)[1], total, part)

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, params, _slice(rows, 0, size)))
    tail = function(params, _slice(rows, count * size, rest)) if rest else zero
    return add(*lax.fori_loop(0, count, step, (tail, zero)))


def _scan(function: BlockFunction, size: int, summed: bool, _: Any, params: Any, rows: Any) -> Any:
    """The form to differentiate. Transposing a slice would touch every row once a block."""
    count, rest = divmod(length(rows), size)
    function = jax.checkpoint(function, prevent_cse=False)  # keep no residual but the rows
    stacked = jax.tree.map(lambda a: a[: count * size].reshape(count, size, *a.shape[1:]), rows)
    tail = function(params, _slice(rows, count * size, rest)) if rest else None
    if summed:
        shapes = jax.eval_shape(function, params, _slice(rows, 0, size))
        start = tail if rest else jax.tree.map(jnp.zeros_like, shapes)
        return lax.scan(lambda total, b: (add(total, function(params, b)), None), start, stacked)[0]
    body = jax.tree.map(
        lambda a: lax.collapse(a, 0, 2), lax.map(lambda b: function(params, b), stacked)
    )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), body, tail) if rest else body
