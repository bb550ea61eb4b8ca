"""What the class-sums pass takes, and what it computes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._core.records import Struct, static
from mvjax._linalg.arithmetic import diagonal, einsum, matmul
from mvjax._rows.batch import Batch


class Frame(Struct):
    """New coordinates, in which a second pass resolves what the first could not.

    With u a row less its class's origin, the row becomes basis @ u, and its targets y become the
    residuals y − level − u @ coef. A leading axis of 1 means that the classes share.
    """

    origins: Float[Array, "#k d"]
    bases: Float[Array, "#k d d"]
    coef: Float[Array, "d t"] | None = None
    level: Float[Array, " t"] | None = None


class SumsAbout(Struct):
    """Which sums to take. The columns are the features, followed by any targets.

    Attributes:
        centres: The point that each class's rows are measured from, in the frame if there is one.
        diagonal: Whether to sum squares alone, and no cross products.
        pooled: Whether to add the classes' products together.
    """

    centres: Float[Array, "k d"]
    frame: Frame | None = None
    diagonal: bool = static(default=False)
    pooled: bool = static(default=False)


class Sums(NamedTuple):
    """For each class, Σ [w ≠ 0], Σ w, Σ w·u and Σ w·uuᵀ.

    Here w is a row's weight in the class, and u is the row less the class's centre.
    """

    count: Float[Array, " k"]  # type: ignore[assignment]
    weight: Float[Array, " k"]
    first: Float[Array, "k d"]
    second: Float[Array, "#k d d"] | Float[Array, "#k d"]


def reference(about: SumsAbout, batch: Batch) -> Sums:
    """The sums over all rows."""
    batch, k = batch.zero_unweighted_extremes(), len(about.centres)
    x, y = jax.tree.map(lambda a: jnp.stack([a] * k), (batch.X, batch.targets))
    if (frame := about.frame) is not None:
        x -= frame.origins[:, None]
        if y is not None and frame.level is not None and frame.coef is not None:
            y = y - frame.level[None, None] - einsum("knd,dt->knt", x, frame.coef)
        x = matmul(x, frame.bases.mT)
    u = (x if y is None else jnp.concatenate([x, y], 2)) - about.centres[:, None]
    w = batch.class_weights(k, u.dtype)
    second = einsum("nk,knd,kne->kde", w, u, u)
    second = second.sum(0, keepdims=True) if about.pooled else second
    second = diagonal(second) if about.diagonal else second
    return Sums((w != 0).sum(0, dtype=u.dtype), w.sum(0), einsum("nk,knd->kd", w, u), second)
