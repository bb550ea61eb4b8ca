"""What the leave-one-out pass takes, and what it computes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.records import Struct
from mvjax._src.linalg.arithmetic import safe_divide
from mvjax._src.ops.distances import distances
from mvjax._src.ops.distances.reference import Classes
from mvjax._src.ops.runtime.batch import Batch, is_safe_to_square


class FittedClasses(Struct):
    """Classes, with what is needed to take a row out of their fit.

    Attributes:
        weight: Each class's weight.
        freedom: Each class's divisor: its weight less ``ddof``.
        uncertainty: The share of each covariance that may be rounding, in its worst direction.
    """

    classes: Classes
    weight: Float[Array, " k"]
    freedom: Float[Array, " k"]
    ddof: Float[Array, ""]
    uncertainty: Float[Array, "#k"]


def run(fit: FittedClasses, batch: Batch) -> Float[Array, "n k"]:
    as_distances = fit.classes.replace(offsets=0 * fit.weight, output="distances")
    between = distances.reference(as_distances, fit.classes.means)
    squared = distances.reference(as_distances, batch.zero_unweighted_extremes().X)
    return without_each_row(fit, batch, squared, between)


def without_each_row(
    fit: FittedClasses,
    batch: Batch,
    squared: Float[Array, "n k"],
    between: Float[Array, "k k"] | None,
) -> Float[Array, "n k"]:
    """Log posteriors, from the full fit's squared distances: to the rows, and between the means.

    Removing weight a moves the mean, so that x − m grows by ``stretch``, and takes
    a·stretch·(x − m)(x − m)ᵀ from the scatter, which leaves it a share ``remaining`` along x − m.
    """
    k, shared = len(fit.weight), fit.classes.share_a_covariance
    labels = batch.label_indices(k)
    own = jax.nn.one_hot(labels, k, dtype=bool)
    to_own = jnp.where(own, squared, 0).sum(1, keepdims=True)

    removed = jnp.minimum(batch.weights_or_ones(squared.dtype), 1)[:, None]
    weight = fit.weight[labels][:, None]
    emptied = weight <= removed
    # Each ratio is written as 1 ± a small term, or its derivative would cancel digits.
    stretch = jnp.where(emptied, 0, 1 + safe_divide(removed, weight - removed))
    freedom = fit.freedom.sum() if shared else fit.freedom[labels][:, None]
    regained = jnp.where(emptied & (removed > 0), fit.ddof, 0)
    lost = removed - regained
    freedom_ratio = jnp.where(freedom > jnp.maximum(lost, 0), 1 - safe_divide(lost, freedom), 0)
    downdate = safe_divide(removed * stretch, freedom)
    remaining = 1 - downdate * to_own

    uncertainty = fit.uncertainty[0] if shared else fit.uncertainty[labels][:, None]
    usable = (remaining > uncertainty) & (freedom_ratio > 0) | (not shared) & emptied
    if batch.weights is not None:
        usable &= ((batch.weights != 0)[:, None] | is_safe_to_square(batch.X)).all(1, keepdims=True)
    remaining, freedom_ratio = (jnp.where(a > 0, a, 1) for a in (remaining, freedom_ratio))

    to_own_after = freedom_ratio * stretch**2 * to_own / remaining
    if shared and between is not None:
        inner = (squared + to_own - between[labels]) / 2
        to_others = freedom_ratio * (squared + downdate * inner**2 / remaining)
    else:
        rank = fit.classes.covariances.rank.max().astype(squared.dtype)
        to_own_after += jnp.log(remaining) - rank * jnp.log(freedom_ratio)
        to_others = squared
    scores = fit.classes.offsets[None] - jnp.where(own, to_own_after, to_others) / 2
    scores = jnp.where(own & emptied, -jnp.inf, scores)
    return jnp.where(usable, jax.nn.log_softmax(scores, axis=1), jnp.nan)
