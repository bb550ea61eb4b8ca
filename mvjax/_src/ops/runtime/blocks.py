"""Visiting rows a block at a time: to map them, or to sum over them.

Both call ``function(operands, block)``. ``rows`` is a pytree of arrays of one length. Rows that fit
in one block take no loop. Otherwise values come from a loop that slices in place, so the input is
never copied. Slicing transposes badly, so derivatives come from a scan, and ``function`` must take
everything traced through ``operands``, not by closure.
"""

import functools
import operator
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from mvjax._src.core.branching import worst_case
from mvjax._src.core.transforms import with_jvp, with_tangent_of
from mvjax._src.linalg.arithmetic import two_sum

Operands = TypeVar("Operands")
Rows = TypeVar("Rows")
Result = TypeVar("Result")
Total = TypeVar("Total")
BlockFunction = Callable[[Operands, Rows], Result]


def map_blocks(
    function: BlockFunction[Operands, Rows, Result],
    operands: Operands,
    rows: Rows,
    size: int,
    unrolled: int = 1,
) -> Result:
    """``function`` of every block of ``size`` rows, joined into one result a row.

    Up to ``unrolled`` blocks take no loop.
    """
    return _visit(lambda *args: (function(*args), None), operands, rows, size, unrolled)[0]


def sum_blocks(
    function: BlockFunction[Operands, Rows, Result], operands: Operands, rows: Rows, size: int
) -> Result:
    """``function`` of every block of ``size`` rows, added up with no drift however many."""
    return _visit(lambda *args: (None, function(*args)), operands, rows, size)[1]


def map_blocks_either(
    needs_refinement: Array,
    accurate: BlockFunction[Operands, Rows, Result],
    quick: BlockFunction[Operands, Rows, Result],
    operands: Operands,
    rows: Rows,
    size: int,
    unrolled: int = 1,
) -> Result:
    """:func:`map_blocks` of ``accurate`` if ``needs_refinement``, and of ``quick`` otherwise.

    If blocks may be ``unrolled``, ``quick`` runs in any case. Inside a branch, a GPU would not fuse
    the centring of rows into their product.
    """
    if unrolled > 1:
        result = map_blocks(quick, operands, rows, size, unrolled)
        arms = lambda: map_blocks(accurate, operands, rows, max(size // 4, 1)), lambda: result
        return lax.cond(worst_case(needs_refinement), *arms)
    each = (functools.partial(map_blocks, arm, size=size) for arm in (accurate, quick))
    return lax.cond(worst_case(needs_refinement), *each, operands, rows)


def map_columns(
    function: BlockFunction[Operands, Rows, Result], operands: Operands, columns: Rows, size: int
) -> Result:
    """``function`` of every strip of ``size`` columns, joined along the last axis."""
    t = jax.tree.leaves(columns)[0].shape[-1]
    if t <= size:
        return function(operands, columns)
    function = jax.jit(function)

    def in_place(operands: Operands, columns: Rows) -> Result:
        def of_strip(start: int | Array) -> Result:
            strip = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size, -1), columns)
            return function(operands, strip)

        def step(i: Array, out: Result) -> Result:  # the last strip overlaps the one before
            put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=i * size, axis=-1)
            return jax.tree.map(put, out, of_strip(i * size))

        one = jax.eval_shape(lambda: of_strip(0))
        out = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(*a.shape[:-1], t)), one)
        return lax.fori_loop(0, -(-t // size), step, out)

    return with_jvp(in_place, lambda _, *args: function(*args))(operands, columns)


def each_class(
    function: Callable[[Operands], tuple[Result, Total]], classes: Operands
) -> tuple[Result, Total]:
    """``function`` of each class in turn: its first results stacked, and its second added up.

    Reverse mode recomputes each class's temporaries, so it keeps nothing of size n × k × d.
    """
    function = jax.checkpoint(function, prevent_cse=False)

    def step(total: Total, one: Operands) -> tuple[Total, Result]:
        own, part = function(one)
        return add(total, part), own

    _, zero = zeros_like_result(function, jax.tree.map(lambda a: a[0], classes))
    total, stacked = lax.scan(step, zero, classes)
    return stacked, total


def add(a: Result, b: Result) -> Result:
    """The sum of two pytrees, array by array."""
    return jax.tree.map(jnp.add, a, b)


def count_rows(rows: PyTree) -> int:
    """The length of the arrays in ``rows``, which is symbolic when exporting for any length."""
    return jax.tree.leaves(rows)[0].shape[0]


def zeros_like_result(function: Callable[..., Result], *args: PyTree) -> Result:
    """Zeros with the shapes and types of ``function(*args)``, to start a loop from."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))


def _slice(rows: Rows, start: int | Array, size: int) -> Rows:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), rows)


def _tail(rows: Rows, start: int) -> Rows:
    return jax.tree.map(lambda a: lax.slice_in_dim(a, start, None), rows)


def _visit(
    function: BlockFunction[Operands, Rows, tuple[Result, Total]],
    operands: Operands,
    rows: Rows,
    size: int,
    unrolled: int = 1,
) -> tuple[Result, Total]:
    """``function`` of every block: its first results joined, and its second added up."""
    n = count_rows(rows)
    if jax.export.is_symbolic_dim(n):
        return _in_place(jax.jit(function), jax.core.min_dim(n, size), operands, rows)
    if n <= size:
        return function(operands, rows)
    function = jax.jit(function)  # one trace serves the shapes and both loops
    return with_jvp(
        functools.partial(_in_place if n > unrolled * size else _in_line, function, size),
        lambda _, *args: _by_scan(function, size, *args),
    )(operands, rows)


def _in_place(
    function: BlockFunction[Operands, Rows, tuple[Result, Total]],
    size: int,
    operands: Operands,
    rows: Rows,
) -> tuple[Result, Total]:
    n = count_rows(rows)
    one, part = jax.eval_shape(function, operands, _slice(rows, 0, size))
    zero = jax.tree.map(jnp.zeros_like, part)
    out = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(n, *a.shape[1:])), one)
    # Slices clamp, so a map's last block overlaps the one before and rewrites the same values.
    count, start = (n + size - 1) // size, zero
    if zero is not None and n % size:
        count, (_, start) = n // size, function(operands, _tail(rows, n // size * size))

    def step(i: Array, state: tuple[Result, Total, Total]) -> tuple[Result, Total, Total]:
        out, total, rounding_error = state
        lines, part = function(operands, _slice(rows, i * size, size))
        out = jax.tree.map(
            lambda o, a: lax.dynamic_update_slice_in_dim(o, a, i * size, 0), out, lines
        )
        part = add(part, rounding_error)
        return out, add(total, part), jax.tree.map(lambda a, b: two_sum(a, b).error, total, part)

    out, total, rounding_error = lax.fori_loop(0, count, step, (out, start, zero))
    return out, add(total, rounding_error)


def _in_line(
    function: BlockFunction[Operands, Rows, tuple[Result, Total]],
    size: int,
    operands: Operands,
    rows: Rows,
) -> tuple[Result, Total]:
    """A map with no loop. Its blocks are of one size, and the last overlaps the one before."""
    n = count_rows(rows)
    blocks: list[Result] = []
    size = -(-n // -(-n // size))
    for start in range(0, n, size):
        if blocks:
            # Unless it must wait, XLA fuses the blocks side by side and keeps every temporary. But
            # it fuses a centre into a product only if no barrier lies between.
            after, blocks[-1] = lax.optimization_barrier((operands, blocks[-1]))
            operands = jax.tree.map(lambda a, held: held if a.ndim > 1 else a, operands, after)
        overlap = max(start + size - n, 0)
        block = jax.tree.map(operator.itemgetter(slice(start - overlap, start + size)), rows)
        lines, no_total = function(operands, block)
        blocks.append(_tail(lines, overlap))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *blocks), no_total


def _by_scan(
    function: BlockFunction[Operands, Rows, tuple[Result, Total]],
    size: int,
    operands: Operands,
    rows: Rows,
) -> tuple[Result, Total]:
    """The same, in a form for which reverse mode keeps no residual but the rows.

    A block's values are sliced in place, and only its derivative comes from the stack of blocks.
    So the stack, which would be a copy of the rows, is never read, and the compiler drops it.
    """
    count, rest = divmod(count_rows(rows), size)
    stacked = jax.tree.map(lambda a: a[: count * size].reshape(count, size, *a.shape[1:]), rows)
    fixed = lax.stop_gradient(rows)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_block(operands: Operands, fixed: Rows, i: Array, block: Rows) -> tuple[Result, Total]:
        return function(
            operands, jax.tree.map(with_tangent_of, _slice(fixed, i * size, size), block)
        )

    def step(total: Total, numbered: tuple[Array, Rows]) -> tuple[Total, Result]:
        lines, part = of_block(operands, fixed, *numbered)
        return add(total, part), lines

    if rest:
        tail, start = jax.checkpoint(function)(operands, _tail(rows, count * size))
    else:
        _, start = zeros_like_result(function, operands, _slice(rows, 0, size))
    total, blocks = lax.scan(step, start, (jnp.arange(count, dtype=jnp.int32), stacked))
    out = jax.tree.map(lambda a: lax.collapse(a, 0, 2), blocks)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), out, tail) if rest else out, total
