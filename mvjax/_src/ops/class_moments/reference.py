"""What the class-moments pass takes, and what it computes."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.records import Struct, static
from mvjax._src.linalg.arithmetic import Compensated, einsum, safe_divide, two_sum
from mvjax._src.ops.class_sums import class_sums
from mvjax._src.ops.class_sums.reference import Sums, SumsAbout
from mvjax._src.ops.runtime.batch import Batch


class MomentsOf(Struct):
    """Which moments to take. The last three settings are those of :class:`SumsAbout`."""

    n_classes: int = static()
    diagonal: bool = static(default=False)
    pooled: bool = static(default=False)
    n_targets: int = static(default=0)

    def about(self, centres: Float[Array, "k d"]) -> SumsAbout:
        """The same products, of rows measured from ``centres``."""
        return SumsAbout(
            centres=centres, diagonal=self.diagonal, pooled=self.pooled, n_targets=self.n_targets
        )


class ClassMoments(NamedTuple):
    """For each class, Σ [w ≠ 0], Σ w, the mean, and the products about it; zeros if it is empty."""

    count: Float[Array, " k"]  # type: ignore[assignment]
    weight: Float[Array, " k"]
    mean: Compensated
    scatter: Float[Array, "#k d d"] | Float[Array, "#k d"]


def moments_from_sums(about: SumsAbout, sums: Sums) -> ClassMoments:
    """The moments of the rows that have these sums."""
    shift, second = safe_divide(sums.first, sums.weight), sums.second
    second = second if about.diagonal or about.n_targets else second / 2 + second.mT / 2
    excess = scatter_of_steps(
        sums.weight, shift, diagonal=about.diagonal, pooled=about.pooled, n_targets=about.n_targets
    )
    mean = two_sum(jnp.where(sums.weight[:, None] == 0, 0, about.centres), shift)
    return ClassMoments(sums.count, sums.weight, mean, second - excess)


def scatter_of_steps(
    weight: Array, step: Array, *, diagonal: bool, pooled: bool, n_targets: int = 0
) -> Array:
    """``weight · step stepᵀ`` for each class, in the form of a scatter."""
    weighted = weight[..., None] * step
    product = outer(weighted, step, diagonal=diagonal, pooled=pooled, n_targets=n_targets)
    return product if diagonal or n_targets else product / 2 + product.mT / 2


def outer(weighted: Array, step: Array, *, diagonal: bool, pooled: bool, n_targets: int) -> Array:
    """``weighted stepᵀ`` for each class, in the form of a scatter."""
    if diagonal:
        return (weighted * step).sum(-2, keepdims=True) if pooled else weighted * step
    if n_targets:  # of one class
        cross = weighted[..., :-n_targets, None] * step[..., None, :]
        return jnp.concatenate([cross, (weighted * step)[..., None, :]], -2)
    if pooled:
        return einsum("...kd,...ke->...de", weighted, step)[..., None, :, :]
    return weighted[..., :, None] * step[..., None, :]


def run(wanted: MomentsOf, batch: Batch) -> ClassMoments:
    """The moments of all rows, in two passes."""
    d = sum(a.shape[1] for a in (batch.X, batch.targets) if a is not None)
    origin = jnp.zeros((wanted.n_classes, d), working_dtype(batch.X, batch.targets))
    sums = class_sums.reference(wanted.about(origin), batch)
    about = wanted.about(safe_divide(sums.first, sums.weight))
    return moments_from_sums(about, class_sums.reference(about, batch))
