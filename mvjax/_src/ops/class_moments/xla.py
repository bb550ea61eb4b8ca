"""Class moments in XLA: choose centres, and take class sums about them.

Sums about a fixed centre simply add up across blocks, and lose no digits while that centre is
within a few deviations of the mean. A centre starts at one of its class's own rows, and each pass
of sums moves it to the mean. Of many rows, a sample is enough for the first move. The sums then
show whether it was near enough, and in the rare case that it was not, the pass runs again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core import options
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.linalg.arithmetic import safe_divide
from mvjax._src.ops.class_moments.reference import ClassMoments, MomentsOf, moments_from_sums
from mvjax._src.ops.class_sums import class_sums, xla
from mvjax._src.ops.class_sums.reference import Sums, SumsAbout, squares_in
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import map_columns, zeros_like_result
from mvjax._src.ops.runtime.config import SMALL, XlaConfig, are_few
from mvjax._src.ops.runtime.label_sums import one_of_label, sum_by_label

_MAX_PASSES = 4


class CentredSums(NamedTuple):
    """Centres, and the sums about them."""

    centres: Float[Array, "k d"]
    sums: Sums

    def means(self) -> Float[Array, "k d"]:
        """Each class's mean, or its centre if it has no rows."""
        return self.centres + safe_divide(self.sums.first, self.sums.weight)


def run(wanted: MomentsOf, batch: Batch, config: XlaConfig) -> ClassMoments:
    """The class sums are dispatched on their own, so one trace serves every ``config``."""
    return _moments(wanted, batch)


@jax.jit
def _moments(wanted: MomentsOf, batch: Batch) -> ClassMoments:
    centres, sums = _sums_about_means(wanted, batch)
    return moments_from_sums(wanted.about(centres), sums)


def _sums_about_means(wanted: MomentsOf, batch: Batch) -> CentredSums:
    """The class sums of ``batch``, about centres near enough to the means to cost no digits."""
    n_classes, n_targets = wanted.n_classes, wanted.n_targets

    def sums_about(centres: Array, batch: Batch) -> CentredSums:
        return CentredSums(centres, class_sums(wanted.about(centres), batch))

    stride = -(-len(batch.X) // (128 if n_targets else max(1024, 16 * n_classes)))
    widest = batch.targets if n_targets and batch.targets is not None else batch.X
    if stride == 1 or (are_few(batch.X) and are_few(widest)) or not options.current().refine:
        return sums_about(_means(batch, n_classes, n_targets, sampled=False), batch)

    one_pass = jax.jit(sums_about)  # one trace serves the shapes and the loop

    def is_unsettled(state: tuple[Int[Array, ""], CentredSums]) -> Array:
        passes, so_far = state
        off_centre = _is_off_centre(so_far, is_diagonal=wanted.diagonal, pooled=wanted.pooled)
        return (passes == 0) | ((passes < _MAX_PASSES) & off_centre)

    def recentre(state: tuple[Int[Array, ""], CentredSums]) -> tuple[Array, CentredSums]:
        passes, so_far = state
        return passes + 1, one_pass(so_far.means(), batch)

    sample = jax.tree.map(lambda a: lax.slice_in_dim(a, 0, None, stride), batch)
    centres = _means(sample, n_classes, n_targets, sampled=True)
    start = zeros_like_result(one_pass, centres, batch)._replace(centres=centres)
    return lax.while_loop(is_unsettled, recentre, (jnp.int32(0), start))[1]


def _means(batch: Batch, k: int, n_targets: int, *, sampled: bool) -> Float[Array, "k d"]:
    """Each class's mean. One that a sample misses gets the mean of all."""
    if n_targets:  # in strips, since JAX 0.10 sums 80,000 columns at once a hundred times as slowly

        def of_strip(weights: Array | None, columns: Array) -> Array:
            return _class_means(Batch(columns, weights=weights), 1).means()

        dtype = working_dtype(batch.X, batch.targets)
        parts = (a.astype(dtype) for a in (batch.X, batch.targets) if a is not None)
        return jnp.hstack([map_columns(of_strip, batch.weights, a, 4096) for a in parts])
    found = _class_means(batch, k)
    means, weight = found.means(), found.sums.weight
    if not sampled:
        return means
    overall = jnp.nansum(safe_divide(weight, weight.sum())[:, None] * means, 0)
    return jnp.where(weight[:, None] > 0, means, overall[None])


def _class_means(batch: Batch, k: int) -> CentredSums:
    """Sums about a row of each class, from which a constant column's mean comes out exact."""
    dtype, number = working_dtype(batch.X, batch.targets), _one_member(batch, k)
    members = jax.tree.map(lambda a: a.at[number].get(mode="promise_in_bounds"), batch)
    centres = jnp.concatenate(xla.columns(members, dtype), 1)
    about = SumsAbout(centres=centres, diagonal=True, pooled=True)
    return CentredSums(centres, xla.run(about, batch, SMALL))


def _one_member(batch: Batch, k: int) -> Int[Array, " k"]:
    """The number of a row of each class. Not one of next to no weight: it may lie anywhere."""
    dtype = working_dtype(batch.X)
    if batch.is_soft:
        return batch.class_weights(k, dtype).argmax(0)
    if batch.weights is None and k == 1:
        return jnp.zeros(1, jnp.int32)
    labels, w = batch.label_indices(k), batch.weights_or_ones(dtype)
    matters = w > 0
    if batch.weights is not None:
        matters &= 2 * len(w) * w >= sum_by_label(w, labels, k, SMALL)[labels]
    return one_of_label(labels, matters, k)


def _is_off_centre(found: CentredSums, *, is_diagonal: bool, pooled: bool) -> Bool[Array, ""]:
    """Whether some centre is over two deviations from its mean, and could be moved closer."""
    centres, sums = found
    shift = safe_divide(sums.first, sums.weight)
    excess = jnp.where(centres + shift == centres, 0, shift * sums.first)
    squares = sums.second if is_diagonal else squares_in(sums.second)
    return ((excess.sum(0, keepdims=True) if pooled else excess) > 0.8 * squares).any()
