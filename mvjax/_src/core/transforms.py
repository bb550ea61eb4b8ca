"""Custom rules for `grad` and `vmap`."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from mvjax._src.core import options

Result = TypeVar("Result")


def with_jvp(
    compute: Callable[..., Result], linearise: Callable[..., Result]
) -> Callable[..., Result]:
    """``compute(*args)``, with the derivative in ``args`` of ``linearise(result, *args)``.

    ``compute`` is never differentiated, so it may branch, loop and guard its digits as it likes.
    The value of ``linearise`` is never used: it need only have the right first derivative when it
    is shown the result. That result has derivatives itself, so higher ones are right too. Neither
    function may close over a traced value.
    """

    def call(*args: PyTree) -> Result:
        if not is_traced(args):
            return compute(*args)
        pair = map(with_present_options, (compute, linearise))
        return _with_rule(*pair)(*_in_jax(args))

    return call


def with_present_options(function: Callable[..., Result]) -> Callable[..., Result]:
    """``function``, under the options and the ``enable_x64`` of now, whenever it is called.

    JAX calls a rule when it transforms or lowers a program, which may be after a ``with`` block
    inside that program has ended.
    """
    chosen, has_x64 = options.current(), jax.enable_x64.value

    def call(*args: PyTree) -> Result:
        with options.restored(chosen), jax.enable_x64(has_x64):
            return function(*args)

    return call


_identity = jax.jit(lambda array: array, inline=True)


def _in_jax(args: PyTree) -> PyTree:
    """``args``, with no NumPy array inside a tracer of ``vmap``: custom rules fail on one."""
    return jax.tree.map(lambda a: _identity(a) if isinstance(a, _vmap_tracer()) else a, args)


@functools.cache
def _vmap_tracer() -> type:
    """The type of what ``vmap`` passes to a function, which JAX does not export."""
    seen: list[type] = []
    jax.eval_shape(jax.vmap(lambda a: seen.append(type(a))), jax.ShapeDtypeStruct((1,), bool))
    return seen[0]


def _with_rule(
    compute: Callable[..., Result], linearise: Callable[..., Result]
) -> Callable[..., Result]:
    function = jax.custom_jvp(compute)

    def rule(primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[Result, Result]:
        result = function(*primals)
        leaves, tree = jax.tree.flatten(primals)
        moving = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents))
            if not isinstance(tangent, SymbolicZero)
        }

        def moved(values: dict[int, Array]) -> Result:
            args = jax.tree.unflatten(tree, [values.get(i, leaf) for i, leaf in enumerate(leaves)])
            return linearise(result, *args)

        return result, jax.jvp(moved, ({i: leaves[i] for i in moving},), (moving,))[1]

    function.defjvp(rule, symbolic_zeros=True)  # type: ignore[arg-type]
    return function


@jax.custom_jvp
def with_tangent_of(value: Array, same: Array) -> Array:
    """``value``, with the derivative of ``same``, which equals it but need not be computed."""
    return value


with_tangent_of.defjvp(lambda primals, tangents: (with_tangent_of(*primals), tangents[1]))


@jax.custom_jvp
def no_derivative_where(undefined: Array, values: Array) -> Array:
    """``values``, with a derivative of NaN in those that are ``undefined``.

    Multiplying the tangent by NaN would also spoil the directions that leave those alone.
    """
    return values


@no_derivative_where.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    undefined = primals[0]
    # This is JAX's way to give a linear map its own transpose, under every transformation.
    return no_derivative_where(*primals), lax.custom_linear_solve(
        lambda same: same,
        tangents[1],
        lambda _, tangent: jnp.where(undefined & (tangent != 0), jnp.nan, tangent),
        lambda _, cotangent: jnp.where(undefined, jnp.nan, cotangent),
    )


def is_traced(tree: PyTree) -> bool:
    """Whether any array in ``tree`` is being traced, by ``jit`` or another transformation."""
    types = set(map(type, jax.tree.leaves(tree)))  # every eager call asks, and leaves are many
    return any(issubclass(each, jax.core.Tracer) for each in types)


def with_vmap(single: Callable[..., Result], plain: Callable[..., Result]) -> Callable[..., Result]:
    """``single(*args)``, which ``vmap`` replaces by a batch of ``plain(*args)``."""
    function = jax.custom_batching.custom_vmap(single)

    @function.def_vmap
    @with_present_options
    def _(size: int, batched: Sequence[PyTree], *args: PyTree) -> tuple[Result, PyTree]:
        result = vmap_where(plain, batched, size)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return function


def vmap_where(
    function: Callable[..., Result], batched: Sequence[PyTree], size: int
) -> Callable[..., Result]:
    """``function`` over the leading axis of those arrays for which ``batched`` holds True."""
    axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
    return jax.vmap(function, axes, axis_size=size)


def varying_like(result: Result, inputs: PyTree) -> Result:
    """``result``, typed as differing between devices wherever any of ``inputs`` does.

    Inside ``shard_map``, a loop's state must have that type before the first step, as after it. And
    JAX cannot infer it for the result of a kernel.
    """

    def axes_of(tree: PyTree) -> set[str]:
        return {
            axis for a in jax.tree.leaves(tree) for axis in jax.typeof(a).manual_axis_type.varying
        }

    if not (axes := axes_of(inputs)):
        return result
    return jax.tree.map(
        lambda a: lax.pcast(a, tuple(sorted(axes - axes_of(a))), to="varying"), result
    )
