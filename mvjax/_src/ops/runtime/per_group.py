"""Scoring each row by its own member of a stack of models.

Rows are dealt into tiles that share a model. A GPU need not sort them if the models are small: it
looks up each row's model inside the kernel that scores the row.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree, Real

from mvjax._src.core import checks
from mvjax._src.core.branching import worst_case
from mvjax._src.core.checks import Rows
from mvjax._src.core.compiled import compiled
from mvjax._src.core.feature_names import agreed, columns_in, columns_of
from mvjax._src.core.options import target_chip
from mvjax._src.core.records import Record, Struct
from mvjax._src.core.transforms import is_traced, with_jvp
from mvjax._src.linalg.structures import Full
from mvjax._src.ops.runtime.blocks import map_blocks
from mvjax._src.ops.runtime.config import CPU, GPU, are_few
from mvjax._src.ops.runtime.shards import on_shards
from mvjax._src.ops.runtime.tiling import tile_by_label

Model = TypeVar("Model")
Result = TypeVar("Result")

_BLOCK_ENTRIES = 2**21
_SMALL_MODEL = 512  # entries that a GPU reads from its cache in about the time that tiling takes
_NEVER_FUSED = {"cond", "while", "scan", "sort", "top_k", "ffi_call", "pure_callback"} | {
    primitive.name for name, primitive in vars(lax.linalg).items() if name.endswith("_p")
}


def per_group(
    score: Callable[[Model, Array], Result], models: Model, X: Rows, groups: Real[ArrayLike, " n"]
) -> Result:
    """Score each row by the model of its own group.

    Memory grows with the rows plus the models, and never with their product.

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
    (X, groups), sound = rows, _are_sound(models)
    labels = jnp.clip(groups.astype(jnp.int32), 0, len(sound) - 1)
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

    return jax.tree.map(masked, _visit(functools.partial(_of_own_rows, score), models, X, labels))


def _are_sound(models: PyTree) -> Array:
    sound = jnp.ones(len(jax.tree.leaves(models)[0]), bool)
    for record in filter(_is_record, jax.tree.leaves(models, is_leaf=_is_record)):
        sound &= record.status == 0
    return sound


def _of_own_rows(score: Callable[[Model, Array], Result], model: Model, X: Array) -> Result:
    result = score(model, X)
    for shape in map(jnp.shape, jax.tree.leaves(result)):
        if shape[:1] != X.shape[:1]:
            raise ValueError(f"score must give an entry for each row; got shape {shape}.")
    return result


def _visit(
    score: Callable[[Model, Array], Result], models: Model, X: Array, labels: Array
) -> Result:
    if jax.export.is_symbolic_dim(X.shape[0]):  # tiles need the number of rows
        return _row_by_row(score, models, X, labels, max(_BLOCK_ENTRIES // _entries(models), 1))
    tiled = functools.partial(_in_tiles, score, block_entries=_BLOCK_ENTRIES)
    if target_chip() == "cpu" or are_few(X):
        return tiled(models, X, labels)
    on_gpu = functools.partial(_on_gpu, score)
    return lax.platform_dependent(models, X, labels, cuda=on_gpu, rocm=on_gpu, default=tiled)


def _on_gpu(
    score: Callable[[Model, Array], Result], models: Model, X: Array, labels: Array
) -> Result:
    """Row by row where that fuses. Derivatives take tiles, or each row would add atomically."""
    d = X.shape[1]
    copies = 1 + _entries(models) // d**2  # of a row in temporaries: about one for each matrix
    tiled = functools.partial(_in_tiles, score, block_entries=GPU.block_entries // (4 * copies))

    def of_full_rank(model: Model, X: Array) -> Result:
        # A branch for singular models would make each row store its copy, to hand it in.
        return score(jax.tree.map(_with_full_rank, model, is_leaf=_is_full), X)

    width = _fused_width(of_full_rank, models, X)
    if width is None or width > _SMALL_MODEL:
        return tiled(models, X, labels)
    size = GPU.block_rows(2 * width)
    fused = functools.partial(_row_by_row, of_full_rank, size=size, unrolled=GPU.unrolled_blocks)

    def either(models: Model, X: Array, labels: Array) -> Result:
        if not (fulls := list(filter(_is_full, jax.tree.leaves(models, is_leaf=_is_full)))):
            return fused(models, X, labels)
        sound = _are_sound(models)
        lacking = [(f.ranks < f.whiteners.shape[-1]).reshape(len(sound), -1) for f in fulls]
        is_singular = (jnp.hstack(lacking).any(1) & sound).any()
        return lax.cond(worst_case(is_singular), tiled, fused, models, X, labels)

    return with_jvp(either, lambda _, *args: tiled(*args))(models, X, labels)


def _with_full_rank(part: PyTree) -> PyTree:
    if not _is_full(part):
        return part
    return part.replace(ranks=np.full(part.ranks.shape, part.whiteners.shape[-1], part.ranks.dtype))


def _fused_width(score: Callable[[Model, Array], Result], models: Model, X: Array) -> int | None:
    """The entries in the largest array that scoring one row uses, or None if tiles must serve.

    They must if ``score`` closes over a traced value, which a derivative rule cannot see.
    """
    program = jax.make_jaxpr(functools.partial(_each_by_its_own, score))(
        *jax.tree.map(lambda a: jax.ShapeDtypeStruct((1, *a.shape[1:]), a.dtype), (models, X))
    )
    steps = list(_equations(program.jaxpr))
    if is_traced(program.consts) or not all(map(_fuses, steps)):
        return None
    return max([8 * X.shape[1], *(_largest([*step.invars, *step.outvars]) for step in steps)])


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of a program, with calls and choices of platform opened up."""
    for step in jaxpr.eqns:
        called = list(jaxprs_in_params(step.params))
        is_kept = step.primitive.name in _NEVER_FUSED and not step.params.get("branches_platforms")
        if is_kept or not called:
            yield step
        else:
            yield from itertools.chain.from_iterable(map(_equations, called))


def _fuses(step: JaxprEqn) -> bool:
    """Whether XLA can do this without storing a copy of the model for each row."""
    if step.primitive.name == "dot_general":  # a matrix times a vector becomes a reduction
        return _largest(step.outvars) < max(_largest(step.invars), 2)
    return step.primitive.name not in _NEVER_FUSED


def _largest(variables: Sequence[Var | Literal]) -> int:
    return max((getattr(variable.aval, "size", 0) for variable in variables), default=0)


def _in_tiles(
    score: Callable[[Model, Array], Result],
    models: Model,
    X: Array,
    labels: Array,
    block_entries: int,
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
    n_blocks = min(-(-n_tiles * size * X.shape[1] // block_entries), n_tiles)
    numbers = jnp.arange(-(-n_tiles // n_blocks) * n_blocks).reshape(n_blocks, -1)
    numbers = jnp.minimum(numbers, n_tiles - 1)
    own_models = jax.tree.map(lambda a: a[tiles.labels[numbers]], models)
    own_rows = X[tiles.padded_with_leaders()[numbers]]
    results = lax.map(lambda block: jax.vmap(score)(*block), (own_models, own_rows))
    return jax.tree.map(lambda result: lax.collapse(result, 0, 3)[tiles.places], results)


def _row_by_row(
    score: Callable[[Model, Array], Result],
    models: Model,
    X: Array,
    labels: Array,
    size: int,
    unrolled: int = 1,
) -> Result:
    """Give each row a copy of its model, ``size`` rows at a time."""

    def of_block(models: Model, rows: tuple[Array, Array]) -> Result:
        X, labels = rows
        own = jax.tree.map(lambda a: jnp.take(a, labels, 0, mode="clip"), models)
        return _each_by_its_own(score, own, X)

    return map_blocks(of_block, models, (X, labels), size, unrolled)


def _each_by_its_own(score: Callable[[Model, Array], Result], models: Model, X: Array) -> Result:
    return jax.tree.map(lambda result: result[:, 0], jax.vmap(score)(models, X[:, None]))


def _entries(models: PyTree) -> int:
    return sum(a.size // len(a) for a in jax.tree.leaves(models))


def _is_record(part: object) -> bool:
    return isinstance(part, Record)


def _is_full(part: object) -> bool:
    return isinstance(part, Full)
