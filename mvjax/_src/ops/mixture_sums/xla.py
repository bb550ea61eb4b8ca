"""One step of EM in one visit: score a block, and sum it by its posteriors."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.core.dtypes import promote
from mvjax._src.ops.class_moments import cpu as native_moments
from mvjax._src.ops.class_sums import MomentsOf, Sums, SumsAbout, class_sums, scatter_of_steps
from mvjax._src.ops.class_sums.xla import config_for, sum_soft_block
from mvjax._src.ops.distances import Classes, distances, xla
from mvjax._src.ops.distances import cpu as native_distances
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import sum_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.cpu_kernels import native_form
from mvjax._src.ops.runtime.dispatch import Pass

_NATIVE_BLOCK_ENTRIES = 2**18


class Components(NamedTuple):
    """Classes whose scores are log p(x, k), and the sums to take of the rows."""

    classes: Classes
    about: SumsAbout


class MixtureSums(NamedTuple):
    """The class sums, with each row's posteriors as its memberships; and Σ w·log p(x)."""

    sums: Sums
    log_likelihood: Float[Array, ""]


def reference(components: Components, batch: Batch) -> MixtureSums:
    """The sums over all rows."""
    batch = batch.zero_unweighted_extremes()
    memberships, log_likelihood = _posteriors(
        distances.reference(components.classes, batch.X), batch
    )
    sums = class_sums.reference(components.about, batch._replace(labels=memberships))
    return MixtureSums(sums, log_likelihood)


def run_xla(components: Components, batch: Batch, config: XlaConfig) -> MixtureSums:
    """Sum ``batch`` a block at a time. Memberships exist for one block only."""
    config = config_for(components.about, config)
    size = xla.block_rows(components.classes.means, components.classes.covariances, config)
    return sum_blocks(functools.partial(_sum_block, config=config), components, batch, size)


def _sum_block(components: Components, batch: Batch, config: XlaConfig) -> MixtureSums:
    components, x = promote(components, batch.zero_unweighted_extremes().X)
    classes = components.classes
    exact = config._replace(products="float32")  # these scores are part of a fit
    scores = (
        classes.offsets[None]
        - xla.squared_distances(x, classes.means, classes.covariances, exact) / 2
    )
    memberships, log_likelihood = _posteriors(config.barrier(scores), batch)
    soft = batch._replace(X=x, labels=config.barrier(memberships))
    return MixtureSums(sum_soft_block(components.about, soft, config), log_likelihood)


def _posteriors(scores: Float[Array, "n k"], batch: Batch) -> tuple[Array, Array]:
    top = lax.stop_gradient(scores.max(1, keepdims=True))
    relative = jnp.exp(scores - top)
    total = relative.sum(1, keepdims=True)
    log_density = (top + jnp.log(total))[:, 0]
    return relative / total, (batch.weights_or_ones(scores.dtype) * log_density).sum()


def run_native(components: Components, batch: Batch, config: str) -> MixtureSums:
    """The kernels of distances and of class moments, on a block at a time."""
    size = max(_NATIVE_BLOCK_ENTRIES // len(components.about.centres), 4096)
    of_block = functools.partial(_sum_block_natively, config=config)
    return sum_blocks(of_block, components, batch, size)


def _sum_block_natively(components: Components, batch: Batch, config: str) -> MixtureSums:
    (classes, about), x = promote(components, batch.zero_unweighted_extremes().X)
    memberships, log_likelihood = _posteriors(native_distances.run(classes, x, config), batch)
    soft = batch._replace(X=x, labels=memberships)
    count, weight, mean, scatter = native_moments.run(_moments_of(about), soft, config)
    shift = (mean.value - about.centres) + mean.error
    second = scatter + scatter_of_steps(weight, shift, diagonal=about.diagonal, pooled=about.pooled)
    return MixtureSums(Sums(count, weight, weight[:, None] * shift, second), log_likelihood)


def _moments_of(about: SumsAbout) -> MomentsOf:
    return MomentsOf(n_classes=len(about.centres), diagonal=about.diagonal, pooled=about.pooled)


def _is_served_natively(components: Components, batch: Batch) -> bool:
    classes, about = components
    if about.frame is not None or not native_distances.supports(classes, batch.X):
        return False
    return native_moments.serves_soft_labels(_moments_of(about))


_NEEDS = f"full or diagonal covariances, no second pass, and {native_moments.SOFT_LIMIT}"
_NATIVE = native_form(run_native, _is_served_natively, _NEEDS)

mixture_sums = Pass("mixture_sums", reference, run_xla, kernels=(_NATIVE,), sums=True)
