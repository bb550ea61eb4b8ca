"""Tally how well candidate classifiers predict labelled rows, for cross-validation."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.dtypes import promote
from mvjax._src.core.records import Struct
from mvjax._src.linalg.arithmetic import einsum
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import sum_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.dispatch import Pass
from mvjax._src.ops.runtime.outputs import from_scores


class Tally(NamedTuple):
    """The weight of the rows predicted correctly, and the weighted sum of −log P(y | x)."""

    correct: Float[Array, "*candidates"]
    log_loss: Float[Array, "*candidates"]


class CandidatesOnAxes(Struct):
    """Classifiers that have the same means, and precisions that are diagonal on the same axes.

    Rows are turned once for all of them, and then cost each O(d) a class in place of O(d²).
    """

    means: Float[Array, "k d"]
    axes: Float[Array, "k d d"]
    precisions: Float[Array, "candidates k d"]
    offsets: Float[Array, "candidates k"]


def tally(log_proba: Float[Array, "n k"], batch: Batch) -> Tally:
    """How well one classifier's log posteriors predict the labels of ``batch``."""
    if batch.is_soft:
        return _tally_soft(log_proba, batch)
    k, w = log_proba.shape[1], batch.weights_or_ones(log_proba.dtype)
    labels = batch.label_indices(k)
    own = jax.nn.one_hot(labels, k, dtype=bool) & (w > 0)[:, None]
    correct = jnp.where(from_scores(log_proba, "labels") == labels, w, 0)
    return Tally(correct.sum(), -(w * jnp.where(own, log_proba, 0).sum(1)).sum())


def _tally_soft(log_proba: Float[Array, "n k"], batch: Batch) -> Tally:
    k = log_proba.shape[1]
    w = batch.class_weights(k, log_proba.dtype)
    predicted = jax.nn.one_hot(from_scores(log_proba, "labels"), k, dtype=bool)
    log_proba = jnp.where((w != 0) | jnp.isfinite(log_proba), log_proba, 0)  # 0·log 0 is 0
    return Tally(jnp.where(predicted, w, 0).sum(), -(w * log_proba).sum())


def reference(candidates: CandidatesOnAxes, batch: Batch) -> Tally:
    """Each candidate's tally."""
    batch = batch.zero_unweighted_extremes()
    turned = einsum("knd,kde->kne", batch.X[None] - candidates.means[:, None], candidates.axes)
    return _tally_each(candidates, einsum("cke,kne->cnk", candidates.precisions, turned**2), batch)


def run_xla(candidates: CandidatesOnAxes, batch: Batch, config: XlaConfig) -> Tally:
    """Tally ``batch`` a block at a time."""
    count, k, d = candidates.precisions.shape
    size = config.block_rows(k * max(count, d))
    return sum_blocks(functools.partial(_tally_block, config=config), candidates, batch, size)


def _tally_block(candidates: CandidatesOnAxes, batch: Batch, config: XlaConfig) -> Tally:
    candidates, x = promote(candidates, batch.zero_unweighted_extremes().X)
    centred = config.barrier(x[None] - candidates.means[:, None])
    squares = config.barrier(jnp.square(config.scoring_product(centred, candidates.axes)))
    squared = config.scoring_product(candidates.precisions.swapaxes(0, 1), squares.mT)
    return _tally_each(candidates, squared.transpose(1, 2, 0), batch)


def _tally_each(
    candidates: CandidatesOnAxes, squared: Float[Array, "candidates n k"], batch: Batch
) -> Tally:
    log_proba = jax.nn.log_softmax(candidates.offsets[:, None] - squared / 2)
    return jax.vmap(tally, (0, None))(log_proba, batch)


tally_on_axes = Pass("tally_on_axes", reference, run_xla, sums=True)
