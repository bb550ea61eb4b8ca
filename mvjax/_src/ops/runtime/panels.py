"""Products over one block's rows, summed in short panels so that they do not drift."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Shaped

from mvjax._src.linalg.arithmetic import einsum, matmul
from mvjax._src.ops.runtime.config import XlaConfig

PANEL = 256
"""About the most terms added one after another. Longer sums of repeated values drift: one-hot
columns lose some 13 eps in panels of this size, and over 600 eps in one sum of 8,000 rows."""


def panel_rows(d: int, config: XlaConfig) -> int:
    """Rows to a product with d × d results. Under d, the results would outweigh the rows."""
    narrow = d <= 32 and config.steps == "in turn"
    return max(PANEL if narrow else config.panel_rows, 1 << (d - 1).bit_length())


def panel_products(
    a: Shaped[Array, "p n d"], b: Shaped[Array, "p n e"], config: XlaConfig
) -> Shaped[Array, "p d e"]:
    """``aᵀb`` for each panel."""
    if b.shape[2] == 1:  # a batched matrix-vector product is slower than this
        return (a * b).sum(1)[:, :, None]
    return config.barrier(einsum("pnd,pne->pde", *config.barrier((a, b))))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def outer_sum(
    a: Shaped[Array, "n d"], b: Shaped[Array, "n e"], config: XlaConfig
) -> Shaped[Array, "d e"]:
    """``aᵀb``, as a batch of short products: one long one would drift, and idle most of a GPU."""
    size = panel_rows(min(a.shape[1], b.shape[1]), config)
    if len(a) <= size:
        return einsum("nd,ne->de", a, b)
    if config.steps == "at once":  # padding fuses, and leaves one shape of product to tune
        a, b = (jnp.pad(x, ((0, -len(x) % size), (0, 0))) for x in (a, b))
    body = len(a) // size * size
    left, right = (x[:body].reshape(-1, size, x.shape[1]) for x in (a, b))
    total = panel_products(left, right, config).sum(0)
    return total if body == len(a) else total + outer_sum(a[body:], b[body:], config)


@functools.partial(outer_sum.defjvp, symbolic_zeros=True)
def _(
    config: XlaConfig, primals: tuple[Array, Array], tangents: tuple[Array | SymbolicZero, ...]
) -> tuple[Array, Array]:
    # Whole products transpose into whole products. Panels would each get a copy of the cotangent,
    # which is slower, and can crash XLA's CPU library in JAX 0.10.
    (a, b), (da, db) = primals, tangents
    terms = [
        einsum("nd,ne->de", left, right)
        for left, right in ((da, b), (a, db))
        if not isinstance(left, SymbolicZero) and not isinstance(right, SymbolicZero)
    ]
    return outer_sum(a, b, config), functools.reduce(jnp.add, terms)


def outer_sum_of_transposed(
    transposed: Shaped[Array, "d n"], b: Shaped[Array, "n e"], config: XlaConfig
) -> Shaped[Array, "d e"]:
    """:func:`outer_sum`, where ``a`` serves many products and so was transposed once for all."""
    size = panel_rows(min(len(transposed), b.shape[1]), config)
    if config.steps == "at once" or len(b) > 8 * size:
        return outer_sum(transposed.T, b, config)
    # On a CPU, JAX 0.10 runs a few plain products twice as fast as a batch of them.
    panels = [slice(start, start + size) for start in range(0, len(b), size)]
    return functools.reduce(jnp.add, (matmul(transposed[:, rows], b[rows]) for rows in panels))


def moving_product(
    u: Shaped[Array, "n d"], change: Shaped[Array, "d e"], config: XlaConfig
) -> Shaped[Array, "n e"]:
    """``u @ change`` for a derivative rule, in a form that reverse mode sums in short panels.

    Transposed, a plain product would be one long sum, which drifts and runs on one core.
    """
    n, (d, e) = u.shape[0], change.shape
    size = panel_rows(min(d, e), config)
    if not isinstance(n, int) or n <= size or n % size:
        return config.scoring_product(u, change)
    if e == 1:
        return (u * change.T).sum(1, keepdims=True)
    copies = config.barrier(jnp.broadcast_to(change, (n // size, d, e)))
    return config.scoring_product(u.reshape(-1, size, d), copies).reshape(n, e)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def rows_times(
    u: Shaped[Array, "n d"], matrix: Shaped[Array, "d e"], config: XlaConfig
) -> Shaped[Array, "n e"]:
    """``u @ matrix`` for rows being scored, with a quick gradient in ``matrix``."""
    return config.scoring_product(u, matrix)


@functools.partial(rows_times.defjvp, symbolic_zeros=True)
def _(
    config: XlaConfig, primals: tuple[Array, Array], tangents: tuple[Array | SymbolicZero, ...]
) -> tuple[Array, Array]:
    (u, matrix), (du, dmatrix), terms = primals, tangents, []
    if not isinstance(du, SymbolicZero):
        terms.append(config.scoring_product(du, matrix))
    if not isinstance(dmatrix, SymbolicZero):
        terms.append(moving_product(u, dmatrix, config))
    return rows_times(u, matrix, config), functools.reduce(jnp.add, terms)


def strips(d: int) -> list[slice]:
    """Column ranges for a product with a triangular factor or result. Four save 3/8 of the work."""
    width = d if d < 256 else -(-d // 64) * 16
    return [slice(start, min(start + width, d)) for start in range(0, d, width)]
