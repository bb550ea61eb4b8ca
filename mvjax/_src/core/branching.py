"""Branches to a more accurate way to the same answer: eagerly, under `jit` and under `vmap`."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from mvjax._src.core.buffers import on_host
from mvjax._src.core.records import is_concrete

R = TypeVar("R")


def refine_if(needed: jax.Array, refine: Callable[..., R], result: R, *args: object) -> R:
    """``refine(result, *args)`` if ``needed``, and otherwise ``result``.

    Outside ``jit`` the branch is taken in Python, so data that never needs ``refine`` never waits
    for it to compile. Under ``vmap``, the whole batch is refined if any member needs it.
    """
    needed = needed if is_concrete(needed) else worst_case(needed)
    if is_concrete(needed):
        return refine(result, *args) if on_host(needed) else result
    return _traced_branch(refine, needed, result, *args)


@functools.partial(jax.jit, static_argnums=0)
def _traced_branch(refine: Callable[..., R], needed: jax.Array, result: R, *args: object) -> R:
    # The checkpoint leaves reverse mode no residuals to fill with zeros when the arm is skipped.
    return lax.cond(needed, jax.checkpoint(refine), lambda same, *_: same, result, *args)


@jax.custom_batching.custom_vmap
def _batch_maximum(level: Array) -> Array:
    return level


@_batch_maximum.def_vmap
def _(size: int, batched: Sequence[bool], level: Array) -> tuple[Array, bool]:
    if batched[0]:  # the `initial` of jnp.max would cost a GPU a kernel of its own
        level = _batch_maximum(lax.reduce(level, np.zeros((), level.dtype), lax.max, (0,)))
    return level, False


def worst_case(level: Array) -> Array:
    """A boolean or integer ``level``, which ``vmap`` replaces by its maximum over the batch.

    A branch on a batched condition runs every arm. Where a higher level is a more accurate way to
    the same answer, branching on this instead runs only the one that the batch needs.
    """
    return _batch_maximum(lax.stop_gradient(level))
