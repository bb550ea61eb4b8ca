"""When the fused kernel stands in for the XLA path, and how it borrows that path's rules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mvjax import _options
from mvjax._kernels.control import differentiate_as
from mvjax._kernels.gpu import MIN_JAX
from mvjax._kernels.shards import on_shards


def on_hopper() -> bool:
    """Whether code is being traced for a chip with the kernel's instructions."""
    target = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    return any(chip in target.device_kind for chip in ("H100", "H200", "H800"))


def or_else(by_xla: Callable[..., Any], finish: Callable[..., Any], params: Any, X: Array) -> Any:
    """``finish`` of the fused distances if they are asked for and served, and else ``by_xla``."""
    _, means, whiteners = params
    if not (
        _options.current().fused
        and jax.__version_info__ >= MIN_JAX
        and X.dtype == means.dtype == jnp.float32
        and len(whiteners) == len(means)
        and not jax.export.is_symbolic_dim(X.shape[0])
        and on_hopper()
    ):
        return by_xla(params, X)

    from mvjax._kernels.gpu import mosaic

    if not mosaic.supports(len(X), X.shape[1], len(means)):
        return by_xla(params, X)

    def by_kernel(params: Any, X: Array) -> Any:
        return on_shards(lambda p, x: finish(p[0], mosaic.squared_distances(x, *p[1:])), params, X)

    @jax.custom_batching.custom_vmap
    def unbatched(params: Any, X: Array) -> Any:
        return lax.platform_dependent(params, X, cuda=by_kernel, default=by_xla)

    @unbatched.def_vmap
    def batch(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        result = jax.vmap(by_xla, axes, axis_size=size)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return differentiate_as(unbatched, lambda _, *args: by_xla(*args))(params, X)
