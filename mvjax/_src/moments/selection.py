"""Moments with other classes, or fewer columns."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from mvjax._src.core import checks, faults
from mvjax._src.core.compiled import compiled, staged
from mvjax._src.core.feature_names import picked
from mvjax._src.core.positions import check_positions, from_start
from mvjax._src.linalg.arithmetic import Compensated
from mvjax._src.moments.record import (
    Moments,
    check_all_pairs,
    check_form,
    from_totals,
    scatter_settings,
    totals_of,
)


@compiled("n_classes")
def resize(moments: Moments, n_classes: int) -> Moments:
    """Add empty classes after the last, so that moments with more classes can be merged in.

    Args:
        moments: The result of :func:`by_class`.
        n_classes: How many classes there are to be: no fewer than now.

    Returns:
        Moments of the same form, with ``n_classes`` classes.

    >>> mv.moments.resize(mv.moments.by_class(X, y, 3), 4).weight.tolist()
    [50.0, 50.0, 50.0, 0.0]
    """
    check_form(moments, classes=True, full=False)
    checks.whole_number("n_classes", n_classes, len(moments.weight))
    return renumber(moments, jnp.arange(len(moments.weight)), n_classes)


@functools.partial(jax.jit, static_argnames="n_classes")
def renumber(moments: Moments, labels: Int[ArrayLike, " k"], n_classes: int) -> Moments:
    """The moments with class k at ``labels[k]`` among ``n_classes``. The others are empty."""

    def place(array: Array) -> Array:
        shape = (n_classes, *array.shape[1:])
        checks.size_limit("The moments", shape, array.dtype, "Use fewer classes")
        return jnp.zeros_like(array, shape=shape).at[labels].set(array)

    return _map_classes(place, moments)


@staged()
def of_class(moments: Moments, k: int | Int[ArrayLike, ""]) -> Moments:
    """The moments of one class.

    Args:
        moments: The result of :func:`by_class`, not pooled.
        k: The class. It may be traced, and then sets the status if it is out of range.

    Returns:
        Moments with no class axis, as :func:`compute` gives for that class's rows.

    >>> mv.moments.of_class(mv.moments.by_class(X, y, 3), 1).scatter.shape
    (4, 4)
    """
    check_form(moments, classes=True, full=False)
    if moments.pooled:
        raise ValueError("Pooled moments hold no class's own scatter: use pooled=False.")
    check_positions("k", k, len(moments.weight), ndim=0)
    return _of_class(moments, k)


@jax.jit
def _of_class(moments: Moments, k: ArrayLike) -> Moments:
    label, outside = from_start(k, len(moments.weight))
    one = _map_classes(lambda array: array[label], moments)
    return one.replace(fault=faults.first(moments.fault, outside))


@staged(names=picked("columns"))
def select(moments: Moments, columns: Sequence[int] | Int[ArrayLike, " r"]) -> Moments:
    """The moments of some columns alone.

    Args:
        moments: Moments of any form.
        columns: Their positions. They may be traced, and then set the status if out of range.

    Returns:
        The moments of ``X[:, columns]``, in the same form.

    >>> mv.moments.select(mv.moments.by_class(X, y, 3), [2, 0]).scatter.shape
    (3, 2, 2)
    """
    check_all_pairs(moments)
    check_positions("columns", columns, moments.mean.shape[-1], ndim=1)  # type: ignore[arg-type]
    axes = 1 if moments.diagonal else 2
    shape = (*moments.scatter.shape[:-axes], *[np.size(columns)] * axes)
    checks.size_limit("The scatter", shape, moments.scatter.dtype, "Select fewer columns")
    checks.size_limit(
        "The means", (*moments.weight.shape, shape[-1]), moments.mean.dtype, "Select fewer"
    )
    return _select(moments, columns)  # type: ignore[arg-type]


@jax.jit
def _select(moments: Moments, columns: ArrayLike) -> Moments:
    if moments.fault.ndim > 1:
        return jax.vmap(_select, (0, None))(moments, columns)
    chosen, outside = from_start(columns, moments.mean.shape[-1])
    totals = totals_of(moments)
    mean, scatter = jax.tree.map(lambda a: a[..., chosen], (totals.mean, totals.scatter))
    if not moments.diagonal:
        scatter = jax.tree.map(lambda a: a[..., chosen, :], scatter)
    culprit = faults.first_index(chosen == moments.fault[2]).astype(jnp.int32)
    return from_totals(
        totals._replace(mean=mean, scatter=scatter),
        faults.first(moments.fault.at[2].set(culprit), outside),
        moments._residue[..., chosen],
        diagonal=moments.diagonal,
        pooled=moments.pooled,
    ).replace(_is_doubled=moments._is_doubled)


def pool(moments: Moments) -> Moments:
    """The same class moments, with their scatters summed."""
    if moments.pooled:
        return moments
    scatter = Compensated.exactly(moments.scatter.sum(0, keepdims=True))
    totals = totals_of(moments)._replace(scatter=scatter)
    summed = from_totals(totals, moments.fault, moments._residue, **scatter_settings(moments))
    return summed.replace(pooled=True)


def _map_classes(function: Callable[[Array], Array], moments: Moments) -> Moments:
    """Apply ``function`` to each array that has an entry for every class."""
    totals = totals_of(moments)
    if moments.pooled:
        mapped = jax.tree.map(function, totals._replace(scatter=None))  # type: ignore[arg-type]
        mapped = mapped._replace(scatter=totals.scatter)
    else:
        mapped = jax.tree.map(function, totals)
    residue = function(moments._residue)
    result = from_totals(mapped, moments.fault, residue, **scatter_settings(moments))
    return result.replace(_is_doubled=moments._is_doubled)
