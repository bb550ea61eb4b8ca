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
from mvjax._rows.blocks import map_blocks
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
    parts = jax.tree.leaves(models, is_leaf=_is_record)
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
    if X.shape[0] == 0:
        return score(jax.tree.map(lambda a: a[0], stack.models), X)
    return on_shards(functools.partial(_on_one_device, score), stack.models, (X, groups))


def _on_one_device(
    score: Callable[[Model, Array], Result], models: Model, rows: tuple[Array, Array]
) -> Result:
    (X, groups), k = rows, len(jax.tree.leaves(models)[0])
    labels, sound = jnp.clip(groups.astype(jnp.int32), 0, k - 1), jnp.ones(k, bool)
    for record in filter(_is_record, jax.tree.leaves(models, is_leaf=_is_record)):
        sound &= record.status == 0
    known = labels.astype(groups.dtype) == groups
    # A row of no group borrows a sound model, since a faulty one would put NaN in the gradient.
    labels = jnp.where(known, labels, lax.argmax(sound, 0, jnp.int32))

    def masked(result: Array) -> Array:
        is_known, is_sound = (
            lax.expand_dims(holds, range(1, result.ndim)) for holds in (known, sound[labels])
        )
        if (unknown := {"i": -1, "u": 0, "b": False}.get(result.dtype.kind)) is not None:
            return jnp.where(is_known & is_sound, result, unknown)
        factors = jnp.where(is_sound, 1, jnp.nan).astype(result.dtype)  # for derivatives too
        return jnp.where(is_known, result * factors, jnp.nan)

    visit = _row_by_row if jax.export.is_symbolic_dim(X.shape[0]) else _in_tiles
    return jax.tree.map(masked, visit(functools.partial(_of_own_rows, score), models, X, labels))


def _of_own_rows(score: Callable[[Model, Array], Result], model: Model, X: Array) -> Result:
    result = score(model, X)
    for shape in map(jnp.shape, jax.tree.leaves(result)):
        if shape[:1] != X.shape[:1]:
            raise ValueError(f"score must give an entry for each row; got shape {shape}.")
    return result


def _in_tiles(
    score: Callable[[Model, Array], Result], models: Model, X: Array, labels: Array
) -> Result:
    """Deal the rows into tiles that each hold one group, and score a block of tiles at a time."""
    deal = functools.partial(tile_by_label, k=len(jax.tree.leaves(models)[0]), d=X.shape[1])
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
    return jax.tree.map(lambda result: lax.collapse(result, 0, 3)[tiles.places], results)


def _row_by_row(
    score: Callable[[Model, Array], Result], models: Model, X: Array, labels: Array
) -> Result:
    """Give each row a copy of its model, a block at a time: tiles need the number of rows."""

    def of_block(models: Model, rows: tuple[Array, Array]) -> Result:
        X, labels = rows
        results = jax.vmap(score)(jax.tree.map(lambda a: a[labels], models), X[:, None])
        return jax.tree.map(lambda result: result[:, 0], results)

    entries = sum(a.size // len(a) for a in jax.tree.leaves(models))
    return map_blocks(of_block, models, (X, labels), max(_BLOCK_ENTRIES // entries, 1))


def _is_record(part: object) -> bool:
    return isinstance(part, Record)
