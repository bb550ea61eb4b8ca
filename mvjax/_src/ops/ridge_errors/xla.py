"""The pass of ridge errors in plain JAX, for every device."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.linalg.arithmetic import einsum, matmul
from mvjax._src.ops.ridge_errors.reference import RidgeFits, prepared
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import map_columns, sum_blocks
from mvjax._src.ops.runtime.config import SMALL, XlaConfig


def _of_block(fits: RidgeFits, batch: Batch, config: XlaConfig) -> Float[Array, "r t"]:
    def of_strip(rows: tuple[Array, ...], strip: tuple[Array, ...]) -> Array:
        (u, gains, weights), (targets, level, coef) = rows, strip
        each = config.barrier(gains.T[..., None] * coef[:, None])
        predictions = config.barrier(einsum("ne,ert->nrt", u, each))
        errors = (targets - level[None])[:, None] - predictions
        return (weights.T[..., None] * jnp.square(errors)).sum(0)

    u, targets, weights, lost = prepared(fits, batch)
    rows = matmul(u, fits.basis.T) if fits.in_basis else u, fits.gains, weights
    size = config.strip_columns(weights.size)
    return map_columns(of_strip, rows, (targets, fits.level, fits.coef), size) + lost


def run(fits: RidgeFits, batch: Batch, config: XlaConfig) -> Float[Array, "r t"]:
    (r, e), t = fits.gains.shape, len(fits.level)
    size = max(config.block_rows(max(e, r * t)), 512)
    return sum_blocks(functools.partial(_of_block, config=config), fits, batch, size)


def squared_residuals(
    basis: Float[Array, "e n"], gains: Float[Array, "r e"], growth: Float[Array, "r n"], coef: Array
) -> Float[Array, "r t"]:
    """The squared norms of growth ∘ basisᵀ diag(gains) coef, for fewer rows than features."""

    def of_strip(shared: tuple[Array, Array, Array], coef: Array) -> Array:
        basis, gains, growth = shared
        residuals = einsum("en,ret->rnt", basis, gains[..., None] * coef[None])
        return jnp.square(growth[..., None] * residuals).sum(1)

    return map_columns(of_strip, (basis, gains, growth), coef, SMALL.strip_columns(growth.size))
