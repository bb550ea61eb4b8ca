"""Types and precisions. A GPU multiplies float32 as TF32 unless each product says otherwise."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mvjax import _options

matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)

_TRADES: dict[str, Any] = {
    "tf32": lax.Precision.HIGH,
    "bf16x6": lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
}


def scoring_product(a: Array, b: Array) -> Array:
    """``a @ b`` for rows being scored: the one place where users may trade accuracy for speed."""
    trade = _TRADES.get(_options.current().products)
    if trade is None or a.dtype != jnp.float32:
        return matmul(a, b)
    return lax.platform_dependent(
        a, b, cuda=functools.partial(jnp.matmul, precision=trade), default=matmul
    )


def unfused(arrays: Any) -> Any:
    """Keep a CPU from fusing across this point: a fused product can run at half speed."""
    return lax.platform_dependent(arrays, cpu=lax.optimization_barrier, default=lambda a: a)


def strips(d: int) -> list[slice]:
    """Column ranges for a product with a triangular factor or result. Four save 3/8 of the work."""
    width = d if d < 256 else -(-d // 64) * 16
    return [slice(start, min(start + width, d)) for start in range(0, d, width)]


def working_dtype(*arrays: Any) -> Any:
    """The widest float among ``arrays``, at least float32; JAX's default if none is a float."""
    sizes = [
        a.dtype.itemsize
        for a in arrays
        if jnp.issubdtype(a.dtype, jnp.floating) and not getattr(a, "weak_type", False)
    ]
    return jnp.dtype(f"float{8 * max(4, *sizes)}") if sizes else jnp.result_type(float)


def divide(a: Array | float, b: Array) -> Array:
    """``a / b``, and 0 with a finite gradient where ``b`` is 0. ``b`` matches leading axes."""
    b = b.reshape(b.shape + (1,) * (jnp.ndim(a) - b.ndim))
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def log(x: Array) -> Array:
    """``log x``, with a finite gradient where it is −∞."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def sqrt(x: Array) -> Array:
    """``√x``, and 0 with a finite gradient where ``x`` is 0 or has rounded below it."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def add_exactly(a: Array, b: Array) -> tuple[Array, Array]:
    """``a + b`` rounded, and what the rounding lost (Knuth's two-sum)."""
    total = a + b
    from_b = total - a
    return total, lax.stop_gradient((a - (total - from_b)) + (b - from_b))


def add_pairs(a: tuple[Array, Array], b: tuple[Array, Array | int]) -> tuple[Array, Array]:
    """The sum of two numbers in doubled precision, each held as a value and what it lost."""
    rounded, error = add_exactly(a[0], b[0])
    return add_exactly(rounded, error + a[1] + b[1])
