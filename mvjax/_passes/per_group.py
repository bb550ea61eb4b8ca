"""Scoring each row by its own member of a stack of models."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree, Real

from mvjax._core import checks
from mvjax._core.checks import Rows
from mvjax._core.compiled import compiled
from mvjax._core.feature_names import agreed, columns_in, columns_of
from mvjax._core.records import Record, Struct
from mvjax._rows.config import CPU
from mvjax._rows.groups import tile_by_label
from mvjax._rows.shards import on_shards

Model = TypeVar("Model")
Result = TypeVar("Result")

_BLOCK_ENTRIES = 2**21


def per_group(
    score: Callable[[Model, Array], Result], models: Model, X: Rows, groups: Real[ArrayLike, " n"]
) -> Result:
    """Score each row by the model of its own group.

    Rows of one group are scored together, so memory grows with the rows plus the models, and never
    with their product.

    Args:
        score: A function of one model and some rows, such as :func:`mvjax.gaussian.logpdf`, that
            returns arrays with an entry for each row. Each new function object is compiled anew.
        models: A stack of models, as ``jax.vmap`` of a ``from_moments`` gives. It may also be
            a tuple or dict of stacks and arrays, for a ``score`` that needs more of each group.
        X: n × d rows, in any order.
        groups: Each row's position in the stack, from 0.

    Returns:
        What ``score`` returns, in the order of the rows. A row whose group is not in the stack, or
        whose model has a fault, gets NaN, or −1 for a label.

    >>> normals = jax.vmap(mv.gaussian.from_moments)(mv.moments.by_group(X, y, 3))
    >>> mv.per_group(mv.gaussian.logpdf, normals, X, y).shape
    (150,)
    """
    parts = jax.tree.leaves(models, is_leaf=lambda part: isinstance(part, Record))
    lengths = {p.fault.shape[:-1] if isinstance(p, Record) else np.shape(p)[:1] for p in parts}
    if [len(length) for length in lengths] != [1]:
        raise ValueError(
            "models must be a stack with one leading axis, as jax.vmap gives; "
            f"got leading axes {sorted(lengths)}."
        )
    agreed([columns_in(models, "models"), columns_of(X, "X")])
    return _per_group(score, _Stack(models=models), X, groups)


class _Stack(Struct):
    models: PyTree  # in a record, a tuple of them is not mistaken for an array


@compiled("score")
def _per_group(score: Callable[..., Result], stack: _Stack, X: Rows, groups: ArrayLike) -> Result:
    X = checks.real("X", X)
    if X.ndim != 2:
        raise ValueError(f"X must be rows × features; got shape {X.shape}.")
    groups = checks.per_row("groups", groups, X)
    if not len(X):
        return score(jax.tree.map(lambda a: a[0], stack.models), X)
    return on_shards(functools.partial(_on_one_device, score), stack.models, (X, groups))


def _on_one_device(
    score: Callable[[Model, Array], Result], models: Model, rows: tuple[Array, Array]
) -> Result:
    (X, groups), k = rows, len(jax.tree.leaves(models)[0])
    labels = jnp.clip(groups.astype(jnp.int32), 0, k - 1)
    deal = functools.partial(tile_by_label, k=k, d=X.shape[1])
    tiles = lax.platform_dependent(
        labels,
        cpu=functools.partial(deal, config=CPU),
        default=functools.partial(deal, config=CPU._replace(ranking="sorting")),
    )
    n_tiles, size = tiles.members.shape

    # Equal blocks of tiles, so that ``score`` is traced once. The last is filled with repeats.
    n_blocks = min(-(-n_tiles * size * X.shape[1] // _BLOCK_ENTRIES), n_tiles)
    numbers = jnp.arange(-(-n_tiles // n_blocks) * n_blocks).reshape(n_blocks, -1)
    numbers = jnp.minimum(numbers, n_tiles - 1)
    own_models = jax.tree.map(lambda a: a[tiles.labels[numbers]], models)
    own_rows = X[tiles.padded_with_leaders()[numbers]]
    results = lax.map(lambda block: jax.vmap(score)(*block), (own_models, own_rows))

    def in_order(result: Array) -> Array:
        if result.shape[:3] != own_rows.shape[:3]:
            raise ValueError(
                f"score must give an entry for each row; got shape {result.shape[2:]}."
            )
        known = lax.expand_dims(labels.astype(groups.dtype) == groups, range(1, result.ndim - 2))
        unknown = {"i": -1, "u": 0, "b": False}.get(result.dtype.kind, jnp.nan)
        return jnp.where(known, lax.collapse(result, 0, 3)[tiles.places], unknown)

    return jax.tree.map(in_order, results)
