"""The two ways to visit rows a block at a time: map them, or sum over them.

Both call ``function(operands, block)``. ``rows`` is a pytree of arrays of one length. Blocks are
sliced in place, so the input is never copied. Slicing transposes badly, so derivatives come from
a second loop, and ``function`` must take everything traced through ``operands``, not by closure.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from mvjax._core.transforms import differentiate_as, worst_case
from mvjax._linalg.arithmetic import two_sum

Operands = TypeVar("Operands")
Rows = TypeVar("Rows")
Result = TypeVar("Result")
Total = TypeVar("Total")
BlockFunction = Callable[[Operands, Rows], Result]


def map_blocks(
    function: BlockFunction[Operands, Rows, Result], operands: Operands, rows: Rows, size: int
) -> Result:
    """``function`` of every block of ``size`` rows, joined into one result a row."""
    n = count_rows(rows)
    if jax.export.is_symbolic_dim(n):
        return _map_in_place(function, jax.core.min_dim(n, size), operands, rows)
    if n <= size:
        return function(operands, rows)
    return differentiate_as(
        functools.partial(_map_in_place, function, size),
        lambda _, *args: _map_by_scan(function, size, *args),
    )(operands, rows)


def sum_blocks(
    function: BlockFunction[Operands, Rows, Result], operands: Operands, rows: Rows, size: int
) -> Result:
    """``function`` of every block of ``size`` rows, added up with no drift however many."""
    if count_rows(rows) <= size:
        return function(operands, rows)
    return differentiate_as(
        functools.partial(_sum_in_place, function, size),
        lambda _, *args: _sum_by_scan(function, size, *args),
    )(operands, rows)


def map_blocks_either(
    needs_care: Array,
    careful: BlockFunction[Operands, Rows, Result],
    quick: BlockFunction[Operands, Rows, Result],
    operands: Operands,
    rows: Rows,
    size: int,
    *,
    quick_first: bool = False,
) -> Result:
    """:func:`map_blocks` of ``careful`` if ``needs_care``, and of ``quick`` otherwise.

    With ``quick_first``, ``quick`` runs in any case. Inside a branch, a GPU would not fuse the
    centring of rows into their product.
    """

    # Outside the loop, the branch lets slicing fuse with the arithmetic. Inside, it leaves
    # reverse mode no copy of the rows to keep for the arm not taken.
    def branch_outside(needs_care: Array, operands: Operands, rows: Rows) -> Result:
        if quick_first:
            result = map_blocks(quick, operands, rows, size)
            return lax.cond(
                needs_care,
                lambda: map_blocks(careful, operands, rows, max(size // 4, 1)),
                lambda: result,
            )
        arms = (functools.partial(map_blocks, arm, size=size) for arm in (careful, quick))
        return lax.cond(needs_care, *arms, operands, rows)

    def either(choice: tuple[Array, Operands], block: Rows) -> Result:
        needs_care, operands = choice
        return lax.cond(needs_care, jax.checkpoint(careful), jax.checkpoint(quick), operands, block)

    def branch_inside(_: Result, needs_care: Array, operands: Operands, rows: Rows) -> Result:
        return map_blocks(either, (needs_care, operands), rows, size)

    return differentiate_as(branch_outside, branch_inside)(worst_case(needs_care), operands, rows)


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


def _map_in_place(
    function: BlockFunction[Operands, Rows, Result], size: int, operands: Operands, rows: Rows
) -> Result:
    n = count_rows(rows)
    function = jax.jit(function)  # one trace serves the shapes and the loop

    def step(i: Array, out: Result) -> Result:
        # Slices clamp, so the last block overlaps the one before and rewrites the same values.
        part = function(operands, _slice(rows, i * size, size))
        return jax.tree.map(
            lambda o, p: lax.dynamic_update_slice_in_dim(o, p, i * size, 0), out, part
        )

    shapes = jax.eval_shape(function, operands, _slice(rows, 0, size))
    out = jax.tree.map(lambda s: jnp.zeros_like(s, shape=(n, *s.shape[1:])), shapes)
    return lax.fori_loop(0, (n + size - 1) // size, step, out)


def _sum_in_place(
    function: BlockFunction[Operands, Rows, Result], size: int, operands: Operands, rows: Rows
) -> Result:
    count, rest = divmod(count_rows(rows), size)
    function = jax.jit(function)

    def step(i: Array, carry: tuple[Result, Result]) -> tuple[Result, Result]:
        total, rounding_error = carry
        part = add(function(operands, _slice(rows, i * size, size)), rounding_error)
        return add(total, part), jax.tree.map(lambda a, b: two_sum(a, b).error, total, part)

    zero = zeros_like_result(function, operands, _slice(rows, 0, size))
    tail = function(operands, _tail(rows, count * size)) if rest else zero
    return add(*lax.fori_loop(0, count, step, (tail, zero)))


def _map_by_scan(
    function: BlockFunction[Operands, Rows, Result], size: int, operands: Operands, rows: Rows
) -> Result:
    count, rest = divmod(count_rows(rows), size)
    of_block = _of_numbered_block(function, operands, rows, size)
    blocks = lax.map(of_block, _numbered_blocks(rows, count, size))
    body = jax.tree.map(lambda a: lax.collapse(a, 0, 2), blocks)
    if not rest:
        return body
    tail = jax.checkpoint(function)(operands, _tail(rows, count * size))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), body, tail)


def _sum_by_scan(
    function: BlockFunction[Operands, Rows, Result], size: int, operands: Operands, rows: Rows
) -> Result:
    count, rest = divmod(count_rows(rows), size)
    of_block = _of_numbered_block(function, operands, rows, size)
    if rest:
        start = jax.checkpoint(function)(operands, _tail(rows, count * size))
    else:
        start = zeros_like_result(function, operands, _slice(rows, 0, size))

    def step(total: Result, block: tuple[Array, Rows]) -> tuple[Result, None]:
        return add(total, of_block(block)), None

    return lax.scan(step, start, _numbered_blocks(rows, count, size))[0]


def _numbered_blocks(rows: Rows, count: int, size: int) -> tuple[Array, Rows]:
    stacked = jax.tree.map(lambda a: a[: count * size].reshape(count, size, *a.shape[1:]), rows)
    return jnp.arange(count, dtype=jnp.int32), stacked


def _of_numbered_block(
    function: BlockFunction[Operands, Rows, Result], operands: Operands, rows: Rows, size: int
) -> Callable[[tuple[Array, Rows]], Result]:
    """``function`` of a block that keeps no residual but the rows.

    The block's values are sliced in place, and only its derivative comes from the stack. So the
    stack, which would be a copy of the rows, is never read, and the compiler drops it.
    """

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_block(operands: Operands, fixed: Rows, number: Array, stacked: Rows) -> Result:
        return function(
            operands, jax.tree.map(_valued_as, _slice(fixed, number * size, size), stacked)
        )

    fixed = lax.stop_gradient(rows)
    return lambda block: of_block(operands, fixed, *block)


@jax.custom_jvp
def _valued_as(value: Array, same: Array) -> Array:
    """``value``, with the derivative of ``same``, which equals it."""
    return value


_valued_as.defjvp(lambda primals, tangents: (_valued_as(*primals), tangents[1]))
