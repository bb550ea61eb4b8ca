"""What the marginals pass takes, and what it computes."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.records import Struct, static
from mvjax._src.linalg.arithmetic import from_diagonal, matmul
from mvjax._src.linalg.structures import Full
from mvjax._src.ops.distances.reference import Classes
from mvjax._src.ops.runtime.outputs import from_scores


class Marginals(Struct):
    """Classes to score as the distances pass does, over each row's observed features alone.

    Attributes:
        normalised: Whether to add −½ log|2πΣ| of those features, which differs from row to row.
        null_space: The directions in which singular covariances have no variance, as rows. A gap
            is filled so as to keep the row near zero along them: from its twin, for example.
        with_ranks: Whether to return a pair: the output, and the rank of each row's features.
    """

    classes: Classes
    null_space: Float[Array, "d d"] | None = None
    normalised: bool = static()
    with_ranks: bool = static(default=False)


# Any: an output, or a pair of that and the ranks.
def run(marginals: Marginals, X: Float[Array, "n d"]) -> Any:
    """The output of every row's scores, for covariances of full rank."""
    classes, covariances = marginals.classes, marginals.classes.covariances
    is_full = isinstance(covariances, Full)
    matrices = covariances.matrices if is_full else from_diagonal(covariances.variances)  # type: ignore[attr-defined]

    def score(x: Array, mean: Array, covariance: Array) -> Array:
        seen = ~jnp.isnan(x)
        u, unit = jnp.where(seen, x - mean, 0), jnp.eye(len(x), dtype=x.dtype) / (2 * jnp.pi)
        covariance = jnp.where(seen[:, None] & seen[None], covariance, unit)
        log_det = jnp.linalg.slogdet(2 * jnp.pi * covariance)[1] if marginals.normalised else 0
        return -(matmul(u, jnp.linalg.solve(covariance, u)) + log_det) / 2

    matrices = jnp.broadcast_to(matrices, (len(classes.means), *matrices.shape[1:]))
    scores = jax.vmap(jax.vmap(score, (None, 0, 0)), (0, None, None))(X, classes.means, matrices)
    result = from_scores(classes.offsets[None] + scores, classes.output)
    return (result, (~jnp.isnan(X)).sum(1, dtype=jnp.int32)) if marginals.with_ranks else result
