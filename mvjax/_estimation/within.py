"""Within-class covariances, factored on the columns that matter.

Classifiers and Fisher's projection share one rule. A column that is redundant within the classes
is dropped, provided that the class means agree with that; if they do not, the classes are
separated with no variance at all, and no normal model describes them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._core import status
from mvjax._core.status import Fault, Status
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import diagonal, einsum, matmul, safe_divide, safe_sqrt
from mvjax._linalg.cholesky import solve, whitener_of
from mvjax._linalg.structures import Diagonal, Full


class Layout(NamedTuple):
    """Where the classes lie. One with no rows has no share, and sits at the centre."""

    shares: Float[Array, " k"]
    means: Float[Array, "k d"]
    centre: Float[Array, " d"]

    @property
    def offsets(self) -> Float[Array, "k d"]:
        """The means, less the centre."""
        return self.means - self.centre[None]


def locate(weight: Float[Array, " k"], means: Float[Array, "k d"]) -> Layout:
    """The classes' shares of the weight, their means, and the mean of those."""
    shares = safe_divide(weight, weight.sum())
    start = means[weight.argmax()]  # offsets from it are exact in a constant column
    centre = start + matmul(shares, means - start[None])
    return Layout(shares, jnp.where(weight[:, None] > 0, means, centre[None]), centre)


def factor_diagonal(variances: Float[Array, "#k d"], layout: Layout) -> tuple[Diagonal, Fault]:
    """Independent features, with those that are constant in every class left out."""
    layout, shared = lax.stop_gradient(layout), len(variances) == 1
    pooled = variances[0] if shared else matmul(layout.shares, variances)
    noise = rank.rounding_noise(pooled, jnp.abs(layout.means).max(0))
    varies = pooled > noise
    scales = jnp.where(varies[None], safe_divide(1.0, safe_sqrt(variances)), 0)
    separation = matmul(layout.shares, jnp.square(layout.offsets * lax.rsqrt(noise)[None]))
    fault = status.flag_column(~varies & ~(separation <= 1), Status.ZERO_VARIANCE)
    if not shared:
        flat = varies[None] & (variances <= rank.rounding_noise(variances, layout.means))
        fault = status.first(fault, _singular_class(flat.any(1), flat))
    return Diagonal(values=variances, scales=scales), fault


def factor_full(matrices: Float[Array, "#k d d"], layout: Layout) -> tuple[Full, Fault]:
    """Whiteners, with zeros for the columns that are dropped."""
    layout, shared = lax.stop_gradient(layout), len(matrices) == 1
    pooled = matrices[0] if shared else einsum("k,kde->de", layout.shares, matrices)
    noise = rank.rounding_noise(diagonal(pooled), jnp.abs(layout.means).max(0))
    kept, probe = rank.independent_columns(pooled, noise)
    whiteners = whitener_of(matrices, kept)
    common = whiteners[0] if shared else whitener_of(pooled, kept)
    explained = matmul(pooled, solve(common, layout.offsets.T))
    unexplained = matmul(probe, layout.offsets.T - explained).T
    separates = ~kept & ~(matmul(layout.shares, jnp.square(unexplained)) <= 1)
    fault = status.flag_column(separates, Status.ZERO_VARIANCE)
    if not shared:
        noise = rank.rounding_noise(diagonal(matrices), layout.means)
        singular = ~(rank.noise_share(whiteners, noise) < 1).all(1)
        flat = kept[None] & (diagonal(matrices) <= noise)
        fault = status.first(fault, _singular_class(singular, flat))
    return Full(matrices=matrices, whiteners=whiteners), fault


def _singular_class(singular: Bool[Array, " k"], flat: Bool[Array, "k d"]) -> Fault:
    """The fault of the first singular class, naming a column in which it is flat, if any."""
    label = status.first_index(singular)
    column = status.first_index(flat[label])
    return status.flag(singular, Status.SINGULAR_CLASS, label=label, column=column)
