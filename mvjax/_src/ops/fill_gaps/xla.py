"""A normal's missing entries given the observed ones, in plain JAX.

With precision P and a row's gaps M, the gaps given the rest have covariance (P_MM)⁻¹ and mean
−(P_MM)⁻¹(Pu)_M, where u is the centred row with zeros in its gaps. So only an |M| × |M| matrix is
factored.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.core.dtypes import epsilon, promote
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.ops.fill_gaps.reference import Normal
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.gaps import Gaps, visit_by_gap_count


class Conditional(NamedTuple):
    """For each row, the covariance (P_MM)⁻¹ of its gaps, and log|P_MM / 2π|."""

    covariance: Float[Array, "slots slots n"]
    log_det: Float[Array, " n"]


def condition(precision: Float[Array, "d d"], gaps: Gaps) -> Conditional:
    """Invert each row's block of the precision, by sweeping on each slot in turn."""
    slots, used = len(gaps.column), gaps.column < len(precision)
    unused = jnp.eye(slots, dtype=bool)[..., None] & ~used[None]
    block = jnp.where(unused, 1, gaps.block_of(precision))

    def sweep(a: Array, j: Array) -> tuple[Array, Array]:
        here = (jnp.arange(slots, dtype=j.dtype) == j)[:, None]
        # Gaps in columns that all but repeat each other can cancel a pivot's every digit.
        pivot = jnp.where(a[j, j] > 32 * epsilon(a) * block[j, j], a[j, j], jnp.nan)
        line, rest = jnp.where(here, -1, a[j]), jnp.where(here[:, None] | here[None], 0, a)
        return rest - line[:, None] * (line / pivot[None])[None], pivot

    swept, pivots = lax.scan(sweep, block, jnp.arange(slots, dtype=jnp.int32))
    return Conditional(-swept, jnp.where(used, jnp.log(pivots / (2 * jnp.pi)), 0).sum(0))


def complete(x: Array, mean: Array, precision: Array, given: Conditional, gaps: Gaps) -> Array:
    """Centred rows, with each gap at its conditional mean."""
    u = jnp.where(gaps.mask, 0, x - mean[None])
    fill = -(given.covariance * gaps.to_slots(matmul(u, precision))[None]).sum(1)
    return jnp.where(gaps.mask, gaps.to_columns(fill), u)


def run(normal: Normal, X: Array, config: XlaConfig) -> Float[Array, "n d"]:
    """Fill each gap with its conditional mean."""
    return visit_by_gap_count(
        _fill_run, normal, Batch(X), config, width=len(normal.mean), sums=False
    )


def _fill_run(normal: Normal, batch: Batch, gaps: Gaps) -> Float[Array, "n d"]:
    normal, x = promote(normal, batch.X)
    given = condition(normal.precision, gaps)
    u = complete(x, normal.mean, normal.precision, given, gaps)
    return jnp.where(gaps.mask, u + normal.mean[None], x)
