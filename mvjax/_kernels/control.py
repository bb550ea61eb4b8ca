"""Two tools that let a pass be fast without giving up ``grad`` or ``vmap``."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array


def differentiate_as(fast: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """``fast(*args)``, with the derivatives of ``plain(result, *args)``.

    The two must compute the same thing. ``plain`` is shown ``fast``'s result as a constant, in
    case it holds a choice that is costly to make again. Neither may close over a traced value.
    """
    function = jax.custom_jvp(fast)

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        result = function(*primals)
        leaves, tree = jax.tree.flatten(primals)
        moving = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents))
            if not isinstance(tangent, SymbolicZero)
        }

        def moved(values: dict[int, Array]) -> Any:
            args = jax.tree.unflatten(tree, [values.get(i, leaf) for i, leaf in enumerate(leaves)])
            return plain(lax.stop_gradient(result), *args)

        return result, jax.jvp(moved, ({i: leaves[i] for i in moving},), (moving,))[1]

    function.defjvp(rule, symbolic_zeros=True)
    return function


@jax.custom_batching.custom_vmap
def _worst(level: Array) -> Array:
    return level


@_worst.def_vmap
def _worst_of_batch(size: Any, batched: Any, level: Array) -> tuple[Array, bool]:
    return (_worst(level.max(0)) if batched[0] else level), False


def worst_case(level: Array) -> Array:
    """A boolean or integer ``level``, which ``vmap`` replaces by its maximum over the batch.

    A branch on a batched condition runs every arm. Where a higher level is a more careful way to
    the same answer, branching on this instead runs only the one that the batch needs.
    """
    return _worst(lax.stop_gradient(level))
