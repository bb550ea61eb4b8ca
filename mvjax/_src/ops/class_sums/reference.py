"""What the class-sums pass takes, and what it computes."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.records import Struct, static
from mvjax._src.io.staging import HostBatch
from mvjax._src.linalg.arithmetic import diagonal, einsum, matmul
from mvjax._src.ops.runtime.batch import Batch


class Preconditioner(Struct):
    """New coordinates for the products, in which a second pass resolves what the first could not.

    With u a row less its class's centre, the row becomes basis @ u, and its centred targets v
    become the residuals v − u @ coef. A leading axis of 1 means that the classes share.
    """

    bases: Float[Array, "#k d d"]
    coef: Float[Array, "d t"] | None = None


class SumsAbout(Struct):
    """Which sums to take. The columns are the features, followed by any targets.

    Attributes:
        centres: The point that each class's rows are measured from.
        diagonal: Whether to sum squares alone, and no cross products.
        pooled: Whether to add the classes' products together.
        n_targets: How many targets there are, if their products with each other are left out. The
            products then have a row for each feature, and a last one of every column's squares.
    """

    centres: Float[Array, "k d"]
    preconditioner: Preconditioner | None = None
    diagonal: bool = static(default=False)
    pooled: bool = static(default=False)
    n_targets: int = static(default=0)


class Sums(NamedTuple):
    """For each class, Σ [w ≠ 0], Σ w, Σ w·u and Σ w·uuᵀ.

    Here w is a row's weight in the class, and u is the row less the class's centre. A
    preconditioner changes only the products.
    """

    count: Float[Array, " k"]  # type: ignore[assignment]
    weight: Float[Array, " k"]
    first: Float[Array, "k d"]
    second: Float[Array, "#k d d"] | Float[Array, "#k d"]


def squares_in(products: Float[Array, "*k rows d"]) -> Float[Array, "*k d"]:
    """Each column's product with itself, whether or not those of pairs of targets are left out."""
    return diagonal(products) if products.shape[-2] == products.shape[-1] else products[..., -1, :]


def targets_kept_apart(batch: Batch | HostBatch) -> int:
    """The ``n_targets`` for a regression: 0 if they are so few that one product in all is best."""
    t = 0 if batch.targets is None else batch.targets.shape[1]
    return t if t > 16 else 0


def run(about: SumsAbout, batch: Batch) -> Sums:
    """The sums over all rows."""
    batch, k = batch.zero_unweighted_extremes(), len(about.centres)
    x = batch.X if batch.targets is None else jnp.concatenate([batch.X, batch.targets], 1)
    u = z = x[None] - about.centres[:, None]
    if (preconditioner := about.preconditioner) is not None:
        features, targets = jnp.split(u, [batch.X.shape[1]], 2)
        if preconditioner.coef is not None:
            targets -= einsum("knd,dt->knt", features, preconditioner.coef)
        z = jnp.concatenate([matmul(features, preconditioner.bases.mT), targets], 2)
    w = batch.class_weights(k, u.dtype)
    second = einsum("nk,knd,kne->kde", w, z, z)
    second = second.sum(0, keepdims=True) if about.pooled else second
    second = diagonal(second) if about.diagonal else second
    if about.n_targets:
        second = jnp.concatenate([second[:, : -about.n_targets], diagonal(second)[:, None]], 1)
    return Sums((w != 0).sum(0, dtype=u.dtype), w.sum(0), einsum("nk,knd->kd", w, u), second)
