"""What the pass of held-out scores takes, and what it computes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.records import Struct
from mvjax._src.linalg.arithmetic import einsum
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.outputs import from_scores


class HeldOutScores(NamedTuple):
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


def tally(log_proba: Float[Array, "n k"], batch: Batch) -> HeldOutScores:
    """How well one classifier's log posteriors predict the labels of ``batch``."""
    if batch.is_soft:
        return _tally_soft(log_proba, batch)
    k, w = log_proba.shape[1], batch.weights_or_ones(log_proba.dtype)
    labels = batch.label_indices(k)
    own = jax.nn.one_hot(labels, k, dtype=bool) & (w > 0)[:, None]
    correct = jnp.where(from_scores(log_proba, "labels") == labels, w, 0)
    return HeldOutScores(correct.sum(), -(w * jnp.where(own, log_proba, 0).sum(1)).sum())


def _tally_soft(log_proba: Float[Array, "n k"], batch: Batch) -> HeldOutScores:
    k = log_proba.shape[1]
    w = batch.class_weights(k, log_proba.dtype)
    predicted = jax.nn.one_hot(from_scores(log_proba, "labels"), k, dtype=bool)
    log_proba = jnp.where((w != 0) | jnp.isfinite(log_proba), log_proba, 0)  # 0·log 0 is 0
    return HeldOutScores(jnp.where(predicted, w, 0).sum(), -(w * log_proba).sum())


def run(candidates: CandidatesOnAxes, batch: Batch) -> HeldOutScores:
    """Each candidate's tally."""
    batch = batch.zero_unweighted_extremes()
    turned = einsum("knd,kde->kne", batch.X[None] - candidates.means[:, None], candidates.axes)
    return tally_each(candidates, einsum("cke,kne->cnk", candidates.precisions, turned**2), batch)


def tally_each(
    candidates: CandidatesOnAxes, squared: Float[Array, "candidates n k"], batch: Batch
) -> HeldOutScores:
    log_proba = jax.nn.log_softmax(candidates.offsets[:, None] - squared / 2)
    return jax.vmap(tally, (0, None))(log_proba, batch)
