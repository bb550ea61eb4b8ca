"""What the look-up pass takes, and what it computes."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.checks import Policy
from mvjax._src.core.records import Struct, static
from mvjax._src.ops.count_categories.reference import TableLayout
from mvjax._src.ops.runtime.config import SMALL, XlaConfig
from mvjax._src.ops.runtime.outputs import Output, from_scores


class Lookup(Struct):
    """Class k scores a row as offsets[k], plus the table's entries for the row's values.

    Attributes:
        unknown: Whether a number with no column fails its row, or is left out.
    """

    layout: TableLayout
    table: Float[Array, "k columns"]
    offsets: Float[Array, " k"]
    output: Output = static()
    unknown: Policy = static()


def run(lookup: Lookup, X: Array) -> Array:
    shares = lookup.layout.indicators(X)[:, None].astype(lookup.table.dtype)
    sums = (shares * jnp.where(shares > 0, lookup.table[None], 0)).sum(2)  # 0·log 0 is 0
    return finish(lookup, X, sums, SMALL)


def finish(lookup: Lookup, x: Array, sums: Float[Array, "n k"], config: XlaConfig) -> Array:
    left_out = lookup.layout.is_gap(x) | (~jnp.isnan(x) & (lookup.unknown == "marginalize"))
    usable = (lookup.layout.is_known(x) | left_out).all(1, keepdims=True)
    scores = jnp.where(usable, sums + lookup.offsets[None], jnp.nan)
    return from_scores(scores, lookup.output, config)
