"""Choosing the centres that class sums are taken about.

Sums about a fixed centre simply add up across blocks, and lose no digits while that centre is
within a few deviations of the mean. A sample of the rows supplies it. The sums then show whether
it was near enough, and in the rare case that it was not, the pass runs again from a better one.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mvjax._core.dtypes import working_dtype
from mvjax._core.transforms import differentiate_as
from mvjax._linalg.arithmetic import diagonal, safe_divide
from mvjax._passes.class_sums import class_sums, xla
from mvjax._passes.class_sums.definition import Frame, Sums, SumsAbout
from mvjax._rows.batch import Batch
from mvjax._rows.blocks import zeros_like_result
from mvjax._rows.config import SMALL
from mvjax._rows.groups import last_of_label, sum_by_label

_MAX_PASSES = 4


class CentredSums(NamedTuple):
    """Centres near the class means, and the sums about them."""

    centres: Float[Array, "k d"]
    sums: Sums


def sums_about_means(
    batch: Batch, frame: Frame | None, n_classes: int, *, diagonal: bool, pooled: bool
) -> CentredSums:
    """The class sums of ``batch``, about centres near enough to the means to cost no digits."""
    stride = -(-len(batch.X) // max(1024, 16 * n_classes))

    def sums_about(centres: Array, frame: Frame | None, batch: Batch) -> CentredSums:
        about = SumsAbout(centres=centres, frame=frame, diagonal=diagonal, pooled=pooled)
        return CentredSums(centres, class_sums(about, batch))

    def sample_means(frame: Frame | None, batch: Batch) -> Array:
        sample = jax.tree.map(lambda a: lax.slice_in_dim(a, 0, None, stride), batch)
        means = _soft_class_means if batch.is_soft else _class_means
        return means(*lax.stop_gradient((sample, frame)), n_classes)

    def until_centred(frame: Frame | None, batch: Batch) -> CentredSums:
        one_pass = jax.jit(sums_about)  # one trace serves the shapes and the loop

        def is_unsettled(state: tuple[Int[Array, ""], CentredSums]) -> Array:
            passes, so_far = state
            off_centre = _is_off_centre(so_far, is_diagonal=diagonal, pooled=pooled)
            return (passes == 0) | ((passes < _MAX_PASSES) & off_centre)

        def recentre(state: tuple[Int[Array, ""], CentredSums]) -> tuple[Array, CentredSums]:
            passes, (centres, sums) = state
            return passes + 1, one_pass(
                centres + safe_divide(sums.first, sums.weight), frame, batch
            )

        centres = sample_means(frame, batch)
        start = zeros_like_result(one_pass, centres, frame, batch)._replace(centres=centres)
        return lax.while_loop(is_unsettled, recentre, (jnp.int32(0), start))[1]

    if stride == 1:
        return sums_about(sample_means(frame, batch), frame, batch)
    # The moments do not depend on the centres, so derivatives may hold them fixed.
    return differentiate_as(until_centred, lambda found, *args: sums_about(found.centres, *args))(
        frame, batch
    )


def _class_means(sample: Batch, frame: Frame | None, k: int) -> Float[Array, "k d"]:
    """The class means of a sample, and the overall mean for a class that it misses."""
    labels = sample.label_indices(k)
    parts = xla.columns(sample, labels, frame, SMALL)
    w = sample.weights_or_ones(parts[0].dtype)
    by_class = functools.partial(sum_by_label, labels=labels, k=k, config=SMALL)
    weight = by_class(w)
    # A row of next to no weight may lie any distance from the mean.
    matters = (w > 0) & (sample.weights is None or 2 * len(w) * w >= weight[labels])
    member = last_of_label(labels, matters, k)

    def means_of(x: Array) -> Array:
        # About one of its own rows, a constant column's mean is exact, and so its variance zero.
        residuals = w[:, None] * xla.less_own_centre(x, x[member], labels)
        means = x[member] + safe_divide(by_class(residuals), weight)
        overall = (safe_divide(weight, weight.sum())[:, None] * means).sum(0)
        return jnp.where(weight[:, None] > 0, means, overall[None])

    return jnp.concatenate([means_of(part) for part in parts], 1)


def _soft_class_means(sample: Batch, frame: Frame | None, k: int) -> Float[Array, "k d"]:
    """:func:`_class_means` of a sample with soft labels."""

    def means_from(means: Array) -> Array:
        about = SumsAbout(centres=means, frame=frame, diagonal=True)
        sums = xla.sum_soft_block(about, sample, SMALL)
        means += safe_divide(sums.first, sums.weight)
        overall = (safe_divide(sums.weight, sums.weight.sum())[:, None] * means).sum(0)
        return jnp.where(sums.weight[:, None] > 0, means, overall[None])

    d = sample.X.shape[1] + (0 if sample.targets is None else sample.targets.shape[1])
    dtype = working_dtype(sample.X, sample.targets, frame)
    return means_from(means_from(jnp.zeros((k, d), dtype)))


def _is_off_centre(found: CentredSums, *, is_diagonal: bool, pooled: bool) -> Bool[Array, ""]:
    """Whether some centre is over two deviations from its mean, and could be moved closer."""
    centres, sums = found
    shift = safe_divide(sums.first, sums.weight)
    excess = jnp.where(centres + shift == centres, 0, shift * sums.first)
    squares = sums.second if is_diagonal else diagonal(sums.second)
    return ((excess.sum(0, keepdims=True) if pooled else excess) > 0.8 * squares).any()
