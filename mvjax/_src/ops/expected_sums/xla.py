"""The passes of imputation: sum what is observed, sum what is expected, and fill the gaps."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.dtypes import promote
from mvjax._src.core.records import Struct
from mvjax._src.linalg.arithmetic import einsum, matmul
from mvjax._src.ops.runtime import gaps as conditioning
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import sum_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.dispatch import Pass
from mvjax._src.ops.runtime.gaps import Gaps
from mvjax._src.ops.runtime.panels import outer_sum


class Normal(Struct):
    """The distribution that gaps are conditioned under."""

    mean: Float[Array, " d"]
    precision: Float[Array, "d d"]


class ObservedSums(NamedTuple):
    """Σ w over all rows; and Σ w, Σ w·u and Σ w·u² over each column's observed u = x − centre."""

    weight: Float[Array, ""]
    observed: Float[Array, " d"]
    first: Float[Array, " d"]
    second: Float[Array, " d"]


class ExpectedSums(NamedTuple):
    """The expectations of Σ w·u and Σ w·uuᵀ given the observed entries, with u = x − mean."""

    first: Float[Array, " d"]
    second: Float[Array, "d d"]


def _observed_reference(centre: Float[Array, " d"], batch: Batch) -> ObservedSums:
    centre, x = promote(centre, batch.zero_unweighted_extremes().X)
    missing = jnp.isnan(batch.X)
    w = batch.weights_or_ones(x.dtype)[:, None]
    seen, u = (jnp.where(missing, 0, a) for a in (w, x - centre[None]))
    return ObservedSums(w.sum(), seen.sum(0), (seen * u).sum(0), (seen * u * u).sum(0))


def _observed_xla(centre: Float[Array, " d"], batch: Batch, config: XlaConfig) -> ObservedSums:
    return sum_blocks(_observed_reference, centre, batch, config.block_rows(len(centre)))


def _expected_reference(normal: Normal, batch: Batch) -> ExpectedSums:
    X = jnp.where(jnp.isnan(batch.X), jnp.nan, batch.zero_unweighted_extremes().X)
    u, covariances = _condition_each(normal, X)
    w = batch.weights_or_ones(u.dtype)
    return ExpectedSums(
        matmul(w, u), einsum("n,nde->de", w, u[..., None] * u[:, None] + covariances)
    )


def _expected_xla(normal: Normal, batch: Batch, config: XlaConfig) -> ExpectedSums:
    sum_run = functools.partial(_sum_run, config=config)
    width = len(normal.mean)
    return conditioning.visit_by_gap_count(sum_run, normal, batch, config, width=width, sums=True)


def _sum_run(normal: Normal, batch: Batch, gaps: Gaps, config: XlaConfig) -> ExpectedSums:
    normal, x = promote(normal, batch.zero_unweighted_extremes().X)
    w, given = batch.weights_or_ones(x.dtype), conditioning.condition(normal.precision, gaps)
    u = conditioning.complete(x, normal.mean, normal.precision, given, gaps)
    unseen = gaps.sum_of(w[None, None] * given.covariance)
    return ExpectedSums((w[:, None] * u).sum(0), outer_sum(w[:, None] * u, u, config) + unseen)


def _fill_reference(normal: Normal, X: Float[Array, "n d"]) -> Float[Array, "n d"]:
    u, _ = _condition_each(normal, X)
    return jnp.where(jnp.isnan(X), u + normal.mean[None], X)


def _fill_xla(normal: Normal, X: Array, config: XlaConfig) -> Float[Array, "n d"]:
    return conditioning.visit_by_gap_count(
        _fill_run, normal, Batch(X), config, width=len(normal.mean), sums=False
    )


def _fill_run(normal: Normal, batch: Batch, gaps: Gaps) -> Float[Array, "n d"]:
    normal, x = promote(normal, batch.X)
    given = conditioning.condition(normal.precision, gaps)
    u = conditioning.complete(x, normal.mean, normal.precision, given, gaps)
    return jnp.where(gaps.mask, u + normal.mean[None], x)


def _condition_each(normal: Normal, X: Array) -> tuple[Array, Array]:
    return jax.vmap(conditioning.condition_plainly, (0, None, None))(
        X, normal.mean, normal.precision
    )


observed_sums = Pass("observed_sums", _observed_reference, _observed_xla, sums=True)
expected_sums = Pass("expected_sums", _expected_reference, _expected_xla, sums=True)
fill_gaps = Pass("fill_gaps", _fill_reference, _fill_xla)
