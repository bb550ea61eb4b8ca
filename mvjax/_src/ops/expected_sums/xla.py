"""The pass of expected sums in plain JAX, for every device."""

import functools

from mvjax._src.core.dtypes import promote
from mvjax._src.ops.expected_sums.reference import ExpectedSums
from mvjax._src.ops.fill_gaps import xla
from mvjax._src.ops.fill_gaps.reference import Normal
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.gaps import Gaps, visit_by_gap_count
from mvjax._src.ops.runtime.panels import outer_sum


def run(normal: Normal, batch: Batch, config: XlaConfig) -> ExpectedSums:
    sum_run = functools.partial(_sum_run, config=config)
    width = len(normal.mean)
    return visit_by_gap_count(sum_run, normal, batch, config, width=width, sums=True)


def _sum_run(normal: Normal, batch: Batch, gaps: Gaps, config: XlaConfig) -> ExpectedSums:
    normal, x = promote(normal, batch.zero_unweighted_extremes().X)
    w, given = batch.weights_or_ones(x.dtype), xla.condition(normal.precision, gaps)
    u = xla.complete(x, normal.mean, normal.precision, given, gaps)
    unseen = gaps.sum_of(w[None, None] * given.covariance)
    return ExpectedSums((w[:, None] * u).sum(0), outer_sum(w[:, None] * u, u, config) + unseen)
