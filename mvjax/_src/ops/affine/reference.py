"""What the affine pass takes, and what it computes."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.records import Struct, static
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.ops.runtime.config import SMALL, XlaConfig
from mvjax._src.ops.runtime.outputs import Output, from_scores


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


def run(affine: Affine, X: Float[Array, "n d"]) -> Array:
    """The ``affine.output`` of every row."""
    return finish(affine, matmul(centred(affine, X), affine.matrix), SMALL)


def centred(affine: Affine, x: Array) -> Array:
    """The rows less the centre."""
    u = x - affine.centre[None]
    return jnp.where(jnp.isnan(x), 0, u) if affine.skip_missing else u


def finish(affine: Affine, values: Array, config: XlaConfig) -> Array:
    """The ``affine.output``, given the centred rows times the matrix."""
    if affine.offsets is not None:
        values += affine.offsets[None]
    if affine.output == "values":
        return values
    if affine.output == "squared_norms":
        return jnp.square(values).sum(1)
    return from_scores(values, affine.output, config)
