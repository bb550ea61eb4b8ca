"""`vmap` over an axis that is sharded on an explicit mesh.

JAX cannot batch loops, branches and gathers over such an axis. But the problems of a batch are
independent, so each device can batch its own, inside `shard_map`.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from mvjax._src.core.transforms import is_traced, vmap_where, with_jvp

Result = TypeVar("Result")


def call_batching_on_shards(
    function: Callable[..., Result], *args: object, **kwargs: object
) -> Result:
    """``function(*args, **kwargs)``, in a form that ``vmap`` can take over a sharded axis."""
    if not is_traced((args, kwargs)):
        return function(*args, **kwargs)
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
    shardings = [jax.typeof(leaf).sharding for leaf in traced.values()]
    # Under vmap, an argument shows its mesh, but not the axis that is being mapped.
    if not any(s.mesh.explicit_axes and s.mesh.size > 1 for s in shardings) or any(
        any(s.spec) for s in shardings
    ):
        return function(*args, **kwargs)

    def of_traced(values: dict[int, Array]) -> Result:
        args, kwargs = jax.tree.unflatten(tree, [values.get(i, a) for i, a in enumerate(leaves)])
        return function(*args, **kwargs)

    return with_jvp(_with_batching_rule(of_traced), lambda _, values: of_traced(values))(traced)


def _with_batching_rule(function: Callable[[PyTree], Result]) -> Callable[[PyTree], Result]:
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, batched: Sequence[PyTree], values: PyTree) -> tuple[Result, PyTree]:
        mapped = (jax.typeof(values[i]).sharding for i in values if batched[0][i])
        sharding = next((s for s in mapped if s.spec[0]), None)
        if sharding is None:
            result = vmap_where(function, batched, size)(values)
        else:
            mesh, split = sharding.mesh, PartitionSpec(sharding.spec[0])
            specs = {i: split if batched[0][i] else PartitionSpec() for i in values}
            values = {
                i: jax.sharding.reshard(values[i], NamedSharding(mesh, specs[i])) for i in values
            }
            own = jax.vmap(function, ({i: 0 if batched[0][i] else None for i in values},))
            result = jax.shard_map(
                own, mesh=mesh, in_specs=(specs,), out_specs=split, check_vma=False
            )(values)
        return result, jax.tree.map(lambda _: True, result)

    return wrapped
