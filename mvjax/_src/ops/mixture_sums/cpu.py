"""A step of EM on a CPU's vector units."""

import functools

from mvjax._src.core.dtypes import promote
from mvjax._src.ops.class_moments import cpu as native_moments
from mvjax._src.ops.class_moments.reference import MomentsOf, scatter_of_steps
from mvjax._src.ops.class_sums.reference import Sums, SumsAbout
from mvjax._src.ops.distances import cpu as native_distances
from mvjax._src.ops.mixture_sums.reference import Components, MixtureSums, posteriors
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import sum_blocks
from mvjax._src.ops.runtime.cpu_kernels import cpu_kernel

_BLOCK_ENTRIES = 2**18


def run(components: Components, batch: Batch, config: str) -> MixtureSums:
    """The kernels of distances and of class moments, on a block at a time."""
    size = max(_BLOCK_ENTRIES // len(components.about.centres), 4096)
    of_block = functools.partial(_sum_block_natively, config=config)
    return sum_blocks(of_block, components, batch, size)


def _sum_block_natively(components: Components, batch: Batch, config: str) -> MixtureSums:
    (classes, about), x = promote(components, batch.zero_unweighted_extremes().X)
    memberships, log_likelihood = posteriors(native_distances.run(classes, x, config), batch)
    soft = batch._replace(X=x, labels=memberships)
    count, weight, mean, scatter = native_moments.run(_moments_of(about), soft, config)
    shift = (mean.value - about.centres) + mean.error
    second = scatter + scatter_of_steps(weight, shift, diagonal=about.diagonal, pooled=about.pooled)
    return MixtureSums(Sums(count, weight, weight[:, None] * shift, second), log_likelihood)


def _moments_of(about: SumsAbout) -> MomentsOf:
    return MomentsOf(n_classes=len(about.centres), diagonal=about.diagonal, pooled=about.pooled)


def supports(components: Components, batch: Batch) -> bool:
    classes, about = components
    if about.preconditioner is not None or not native_distances.supports(classes, batch.X):
        return False
    return native_moments.serves_soft_labels(_moments_of(about))


_NEEDS = f"full or diagonal covariances, no second pass, and {native_moments.SOFT_LIMIT}"
KERNEL = cpu_kernel(run, supports, _NEEDS)
