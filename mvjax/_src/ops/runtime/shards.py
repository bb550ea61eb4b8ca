"""Rows divided among devices: each works on its own, and only summaries cross between them."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxtyping import PyTree

Operands = TypeVar("Operands")
Rows = TypeVar("Rows")
Result = TypeVar("Result")


def _row_axes(rows: PyTree) -> tuple[AbstractMesh | None, tuple[str, ...]]:
    """The mesh under ``rows``, and those of its axes to split them over."""
    for leaf in jax.tree.leaves(rows):
        sharding = jax.typeof(leaf).sharding
        mesh, stated = sharding.mesh, sharding.spec[0]
        if stated:
            return mesh, (stated,) if isinstance(stated, str) else tuple(stated)
        # Under automatic axes, tracing sees the mesh but not the layout, and XLA alone would gather
        # the rows to slice blocks from them. Split over as many axes as divide the rows.
        types = zip(mesh.axis_names, mesh.axis_types, strict=True)
        axes = tuple(name for name, kind in types if kind == AxisType.Auto and mesh.shape[name] > 1)
        while axes and leaf.shape[0] % math.prod(mesh.shape[name] for name in axes):
            axes = axes[:-1]
        if axes:
            return mesh, axes
    return None, ()


def on_shards(
    function: Callable[[Operands, Rows], Result],
    operands: Operands,
    rows: Rows,
    merge: Callable[[Result, Result], Result] | None = None,
) -> Result:
    """``function(operands, rows)`` on each device's rows.

    The results are per row and stay where they are, unless ``merge`` is given to combine them.
    """
    mesh, axes = _row_axes(rows)
    if mesh is None:
        return function(operands, rows)

    def local(operands: Operands, rows: Rows) -> Result:
        result = function(operands, rows)
        return result if merge is None else merge_stack(merge, lax.all_gather(result, axes))

    split, whole = PartitionSpec(axes), PartitionSpec()
    if set(axes) <= set(mesh.explicit_axes):
        operands = jax.sharding.reshard(operands, NamedSharding(mesh, whole))
        rows = jax.sharding.reshard(rows, NamedSharding(mesh, split))
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(whole, split),
        out_specs=split if merge is None else whole,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(operands, rows)


def on_every_device(arrays: Operands) -> Operands:
    """``arrays``, whole on each device of their mesh, for work that picks rows from anywhere."""

    def whole(array: jax.Array) -> jax.Array:
        sharding = jax.typeof(array).sharding
        if not any(sharding.spec):
            return array
        return jax.sharding.reshard(array, NamedSharding(sharding.mesh, PartitionSpec()))

    return jax.tree.map(whole, arrays)


def merge_stack(merge: Callable[[Result, Result], Result], stack: Result) -> Result:
    """Merge along the leading axis of a pytree."""
    head, rest = jax.tree.map(lambda a: a[0], stack), jax.tree.map(lambda a: a[1:], stack)
    return lax.scan(lambda total, part: (merge(total, part), None), head, rest)[0]
