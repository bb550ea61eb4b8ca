"""The affine pass on a CPU's vector units."""

import jax.numpy as jnp
from jaxtyping import Array

from mvjax._src.core.dtypes import cast_floats, working_dtype
from mvjax._src.native.calls import Model
from mvjax._src.ops.affine.reference import Affine
from mvjax._src.ops.runtime import cpu_kernels

_MOST_COLUMNS = 2048  # past this, a tile's values outgrow the cache


def run(affine: Affine, X: Array, config: str) -> Array:
    """Map a tile of rows at a time."""
    affine = cast_floats(affine, working_dtype(affine, X))
    offsets = jnp.zeros_like(affine.matrix[0]) if affine.offsets is None else affine.offsets
    model = Model(centre=affine.centre, slopes=affine.matrix.T, intercepts=offsets)
    return cpu_kernels.score(config, X, model, affine.output, skip_missing=affine.skip_missing)


def supports(affine: Affine, X: Array) -> bool:
    """Whether the kernel serves this map and these rows."""
    is_narrow = 0 < affine.matrix.shape[1] <= _MOST_COLUMNS
    return is_narrow and cpu_kernels.can_read(X) and cpu_kernels.can_give(affine.output)


KERNEL = cpu_kernels.cpu_kernel(
    run,
    supports,
    f"at most {_MOST_COLUMNS:,} columns of results, and {cpu_kernels.MAX_TOP_K} ranks",
)
