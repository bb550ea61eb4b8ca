"""Multiply centred rows by a matrix: projections, predictions and linear scores."""

import functools
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._core.dtypes import promote
from mvjax._core.records import Struct, static
from mvjax._linalg import tiny
from mvjax._linalg.arithmetic import matmul
from mvjax._passes.dispatch import Pass
from mvjax._passes.outputs import Output, from_scores
from mvjax._rows.blocks import map_blocks
from mvjax._rows.config import SMALL, XlaConfig


class Affine(Struct):
    """The map (x − centre) @ matrix + offsets. Centring first costs a far origin no accuracy.

    Attributes:
        output: The values, the squared length of each row of them, or an output of them as scores.
        skip_missing: Whether a NaN in a row counts as the centre's value.
    """

    centre: Float[Array, " d"]
    matrix: Float[Array, "d r"]
    offsets: Float[Array, " r"] | None = None
    output: Output | Literal["values", "squared_norms"] = static(default="values")
    skip_missing: bool = static(default=False)


def reference(affine: Affine, X: Float[Array, "n d"]) -> Array:
    """The ``affine.output`` of every row."""
    return _finish(affine, matmul(_centred(affine, X), affine.matrix), SMALL)


def run_xla(affine: Affine, X: Array, config: XlaConfig) -> Array:
    """Map ``X`` a block at a time."""
    size = config.block_rows(max(affine.matrix.shape))
    return map_blocks(functools.partial(map_block, config=config), affine, X, size)


def map_block(affine: Affine, x: Array, config: XlaConfig) -> Array:
    """Map one block."""
    affine, x = promote(affine, x)
    is_tiny = max(affine.matrix.shape) <= tiny.MAX_FEATURES
    product = tiny.product if is_tiny else config.scoring_product
    return _finish(affine, product(_centred(affine, x), affine.matrix), config)


def _centred(affine: Affine, x: Array) -> Array:
    u = x - affine.centre[None]
    return jnp.where(jnp.isnan(x), 0, u) if affine.skip_missing else u


def _finish(affine: Affine, values: Array, config: XlaConfig) -> Array:
    if affine.offsets is not None:
        values += affine.offsets[None]
    if affine.output == "values":
        return values
    if affine.output == "squared_norms":
        return jnp.square(values).sum(1)
    return from_scores(values, affine.output, config)


affine = Pass("affine", reference, run_xla)
