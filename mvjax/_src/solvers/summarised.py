"""A second pass with no rows, for a regression or a normal about the origin.

Adding w·mmᵀ to a scatter rounds the scatter away if the mean m is large. Moments hold the two
apart, so each can first be turned into the basis of a second pass, where they are of one size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.linalg.arithmetic import congruence, diagonal, matmul, safe_divide
from mvjax._src.moments.record import Moments, totals_of
from mvjax._src.ops.class_sums import Preconditioner, Sums, squares_in


class Summarised(NamedTuple):
    """Rows, and any targets, that are known only by their joint moments."""

    moments: Moments

    @property
    def variances(self) -> Float[Array, " d+t"]:
        """Those about the mean, which keep the noise of one pass in any basis."""
        return safe_divide(squares_in(self.moments.scatter), self.moments.weight)


@jax.jit
def sums_about_origin(rows: Summarised, preconditioner: Preconditioner) -> Sums:
    """The sums that a preconditioned pass would take, less the products of pairs of targets."""
    moments, (basis,), coef = rows.moments, preconditioner.bases, preconditioner.coef
    d, weight, parts = len(basis), moments.weight, totals_of(moments).mean
    mean = jnp.add(*(matmul(basis, part[:d]) for part in parts))
    own, cross = moments.scatter[:d, :d], moments.scatter[:d, d:]
    second = congruence(basis, own) + jnp.outer(weight * mean, mean)
    if coef is not None:
        bias = jnp.add(*(part[d:] - matmul(part[:d], coef) for part in parts))
        unexplained = cross - matmul(own, coef)
        squares = squares_in(moments.scatter)[d:] - (coef * (cross + unexplained)).sum(0)
        cross = matmul(basis, unexplained) + jnp.outer(weight * mean, bias)
        squares = jnp.concatenate([diagonal(second), squares + weight * bias * bias])
        second = jnp.concatenate([jnp.concatenate([second, cross], 1), squares[None]])
    return Sums(moments.count[None], weight[None], (weight * moments.mean)[None], second[None])
