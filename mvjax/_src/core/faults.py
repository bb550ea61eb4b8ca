"""Conditions on values, and their reduction to a model's one fault."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from mvjax._src.core.status import Fault, Status


class Check(NamedTuple):
    """A condition that sets a status wherever it holds, laid out by class and column.

    Checks cost next to nothing until :func:`first` reduces them, all at once.
    """

    failed: Bool[Array, "#k #d"]
    status: Status
    names_class: bool = False
    names_column: bool = False


Checks: TypeAlias = Check | Fault | Sequence["Checks"]


def unless(fault: Fault, status: Status, dropped: Array | bool) -> Fault:
    """``fault``, or none where it is ``status`` and ``dropped`` holds."""
    dropped = jnp.asarray((fault[..., 0] == int(status)) & dropped)
    none = np.broadcast_to(np.array([0, -1, -1], fault.dtype), fault.shape)
    return lax.select(lax.broadcast_in_dim(dropped, fault.shape, range(dropped.ndim)), none, fault)


def flag(failed: ArrayLike, status: Status) -> Check:
    """``status`` if any of ``failed`` holds."""
    return Check(lax.broadcast(anywhere(jnp.asarray(failed)), (1, 1)), status)


def anywhere(holds: Bool[Array, "..."]) -> Bool[Array, ""]:
    """``holds.any()``. A CPU compiles that as three programs, but a search as one."""
    if isinstance(holds.size, int) and 32 < holds.size <= 4096:
        return lax.argmax(jnp.append(False, holds), 0, jnp.int32) > 0
    return holds.any()


def flag_column(failed: Bool[Array, "*k d"], status: Status, *, by_class: bool = False) -> Check:
    """``status``, naming a column in which ``failed`` holds; and the class too if ``by_class``."""
    failed = failed.reshape(-1, failed.shape[-1])
    return Check(failed, status, by_class and len(failed) > 1, True)


def flag_class(failed: Bool[Array, "#k *d"], status: Status) -> Check:
    """``status``, naming the first class for which ``failed`` holds, if there are several."""
    return Check(failed.reshape(len(failed), -1), status, len(failed) > 1)


def first(*checks: Checks) -> Fault:
    """The first of some checks and earlier faults to have failed. List causes before effects."""
    faults: list[Fault] = []
    flat = jax.tree.leaves(checks, is_leaf=lambda node: isinstance(node, Check))
    for are_checks, group in itertools.groupby(flat, lambda item: isinstance(item, Check)):
        run = list(group)
        faults += [_reduce(run)] if are_checks else run
    return functools.reduce(_either, faults) if faults else jnp.array([0, -1, -1], jnp.int32)


def _reduce(checks: list[Check]) -> Fault:
    shape = np.broadcast_shapes(*(check.failed.shape for check in checks))
    # Each cell gets the number of the first check that fails in it, so one minimum finds the cause.
    numbers = jnp.full(shape, len(checks), jnp.int32)
    for number, check in reversed(list(enumerate(checks))):
        failed = lax.broadcast_in_dim(check.failed, shape, (0, 1))
        numbers = lax.select(failed, lax.full_like(numbers, number), numbers)
    cells = lax.iota(jnp.int32, numbers.size).reshape(shape)
    number, cell = lax.reduce(
        (numbers, cells), (np.int32(len(checks)), np.int32(0)), _least, (0, 1)
    )
    codes, *names = np.array([*(check[1:] for check in checks), (0, 0, 0)], np.int32).T

    def culprit(named: np.ndarray, place: Callable[[Array, np.int32], Array]) -> Array | np.int32:
        if not named.any():
            return np.int32(-1)
        found = place(cell, np.int32(shape[1]))
        return lax.select_n(number, *(found if name else np.int32(-1) for name in named))

    code = lax.select_n(number, *codes)
    return jnp.stack([code, culprit(names[0], lax.div), culprit(names[1], lax.rem)])


def _least(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    takes_a = (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return lax.select(takes_a, a[0], b[0]), lax.select(takes_a, a[1], b[1])


@jax.jit
def _either(a: Fault, b: Fault) -> Fault:
    # Part by part, so that code which reads only the status never works out the culprit.
    ours, theirs = (
        lax.split(fault, (1, 1, 1), fault.ndim - 1) for fault in jnp.broadcast_arrays(a, b)
    )
    has_failed = ours[0] != 0
    return jnp.concatenate(
        [lax.select(has_failed, *pair) for pair in zip(ours, theirs, strict=True)], -1
    )


def first_index(failed: Bool[Array, " m"]) -> Int[Array, ""]:
    """Where ``failed`` first holds, or −1."""
    return jnp.where(failed.any(), failed.argmax(), -1)


def nan_if_faulty(fault: Fault, values: Array) -> Array:
    """``values``, or NaN after a fault. It multiplies, so that gradients become NaN too."""
    sound = fault[..., 0] == 0
    sound = sound.reshape(sound.shape + (1,) * (values.ndim - sound.ndim))
    return values * jnp.where(sound, 1, jnp.nan).astype(values.dtype)
