"""Many matrices of a few features each, written out entry by entry.

LAPACK spends longer calling than computing on these. Written as scalar arithmetic, a batch runs
down the vector lanes, and XLA fuses a whole chain of steps into one loop that stores no matrix.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from mvjax._src.core.transforms import vmap_where

Result = TypeVar("Result")

MAX_FEATURES = 8
MANY = 1024  # fewer problems would not repay the longer compilation


def unrolled_if_many_problems(
    general: Callable[..., Result],
    entrywise: Callable[..., Result],
    count: int = 1,
    many: int = MANY,
) -> Callable[..., Result]:
    """``general``, which gives way to ``entrywise`` once ``vmap`` makes ``count`` problems many."""
    function = jax.custom_batching.custom_vmap(entrywise if count >= many else general)

    @function.def_vmap
    def _(size: int, batched: Sequence[PyTree], *args: PyTree) -> tuple[Result, PyTree]:
        one, other = (vmap_where(f, batched, size) for f in (general, entrywise))
        problems = 1 if jax.export.is_symbolic_dim(size) else count * size
        result = unrolled_if_many_problems(one, other, problems, many)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return function


def total(terms: Iterable[Array]) -> Array:
    """The sum of one or more arrays."""
    return functools.reduce(operator.add, terms)


def inverse_cholesky(covariance: Array) -> Array:
    """The inverse of each matrix's lower Cholesky factor."""
    d = covariance.shape[-1]
    low: dict[tuple[int, int], Array] = {}
    inverse: dict[tuple[int, int], Array] = {}
    for i in range(d):
        for j in range(i + 1):
            rest = covariance[..., i, j] - sum(low[i, m] * low[j, m] for m in range(j))
            if j < i:
                low[i, j] = rest * inverse[j, j]
            else:
                inverse[i, i] = 1 / jnp.sqrt(rest)
        for j in range(i):
            inverse[i, j] = -inverse[i, i] * sum(low[i, m] * inverse[m, j] for m in range(j, i))
    zero = jnp.zeros_like(inverse[0, 0])
    # Joined with no reshape in between, so that XLA can see through to the entry that is read.
    cells = [[inverse.get((i, j), zero)[..., None, None] for j in range(d)] for i in range(d)]
    return jnp.concatenate([jnp.concatenate(row, -1) for row in cells], -2)


def is_definite(whitener: Array, noise: Array) -> Array:
    """Whether noise makes up less than the whole variance of every whitened coordinate."""
    shares = (
        total(whitener[..., i, j] ** 2 * noise[..., j] for j in range(i + 1))
        for i in range(noise.shape[-1])
    )
    return functools.reduce(operator.and_, (share < 1 for share in shares))


def is_symmetric(a: Array, slack: float) -> Array:
    """Whether mirrored entries agree to ``slack``, in units of their columns' deviations."""
    agreements = (
        (a[i, j] - a[j, i]) ** 2 <= slack**2 * jnp.abs(a[i, i] * a[j, j])
        for i in range(len(a))
        for j in range(i + 1)
    )
    return functools.reduce(operator.and_, agreements)


def product(u: Array, matrix: Array) -> Array:
    """``u @ matrix``."""
    return total(u[:, j, None] * matrix[j, None] for j in range(len(matrix)))


def argmax_and_max(scores: Array) -> tuple[Array, Array]:
    """The first largest column of each row, and its value, which is NaN if any is."""
    column, top = jnp.zeros_like(scores[:, 0], jnp.int32), scores[:, 0]
    for j in range(1, scores.shape[1]):
        column, top = jnp.where(scores[:, j] > top, j, column), jnp.maximum(top, scores[:, j])
    return column, top


def squared_norms(u: Array, whitener: Array) -> Array:
    """‖Wu‖² for each row u, given a lower-triangular W."""
    rows = range(len(whitener))
    return total(total(whitener[i, j] * u[:, j] for j in range(i + 1)) ** 2 for i in rows)
