"""The departures pass in plain JAX, for every device."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.core import options
from mvjax._src.core.branching import worst_case
from mvjax._src.core.dtypes import promote
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.linalg.structures import Full
from mvjax._src.ops.departures.reference import Subspace
from mvjax._src.ops.distances.reference import Classes
from mvjax._src.ops.marginals import reference, xla
from mvjax._src.ops.runtime.blocks import map_blocks
from mvjax._src.ops.runtime.config import XlaConfig


def run(subspace: Subspace, X: Array, config: XlaConfig) -> Float[Array, " n"]:
    """Constant columns cost O(d) a row. Only redundant ones cost a product."""
    size = config.block_rows(X.shape[1], at_once=4 * X.shape[1])
    departure = map_blocks(_in_constants, subspace.replace(redundancy=None), X, size)
    if subspace.redundancy is None:
        return departure

    def with_redundancy() -> Array:
        if subspace.has_gaps:
            return departure + _after_filling(subspace, X, config)
        return departure + map_blocks(_in_combinations, subspace, X, size)

    if not options.current().refine:
        return with_redundancy()
    is_redundant = worst_case((subspace.redundancy.null != 0).any())
    return lax.cond(is_redundant, with_redundancy, lambda: departure)


def _in_constants(subspace: Subspace, x: Array) -> Float[Array, " n"]:
    subspace, x = promote(subspace, x)
    steps = jnp.abs((x - subspace.origin[None]) * subspace.scales[None])
    return jnp.where(jnp.isnan(x), 0, steps).max(1)


def _in_combinations(subspace: Subspace, x: Array) -> Float[Array, " n"]:
    subspace, x = promote(subspace, x)
    redundancy = subspace.redundancy
    assert redundancy is not None
    both = redundancy.null + redundancy.whitener
    squares = jnp.square(matmul(x - subspace.origin[None], both.T))
    is_null = (redundancy.null != 0).any(1)[None]
    off, along = (jnp.where(part, squares, 0).sum(1) for part in (is_null, ~is_null))
    return off / (redundancy.base + redundancy.tilt * along)


def _after_filling(subspace: Subspace, X: Array, config: XlaConfig) -> Float[Array, " n"]:
    """Marginal distances give ‖Wu‖² + c·‖Nu‖² at its best filling. Two c tell the terms apart."""
    redundancy = subspace.redundancy
    assert redundancy is not None
    whiteners = jnp.stack([redundancy.whitener + c * redundancy.null for c in (1, 1 / 2)])
    normals = Classes(
        means=jnp.stack([subspace.origin] * 2),
        covariances=Full.from_whiteners(jnp.zeros_like(whiteners), whiteners),  # only W is read
        offsets=jnp.zeros_like(whiteners[:, 0, 0]),
        output="distances",
    )
    operands = reference.Marginals(classes=normals, normalised=False)
    tight, loose = xla.run(operands, X, config).T
    off = (tight - loose) * (4 / 3)
    return off / (redundancy.base + redundancy.tilt * jnp.maximum(tight - off, 0))
