"""What the departures pass takes, and what it computes."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.records import Struct, static
from mvjax._src.linalg.arithmetic import matmul


class Redundancy(Struct):
    """The null directions among columns that vary. A row u may have ‖Nu‖² ≤ base + tilt·‖Wu‖².

    Attributes:
        null: N, with each row in units of its own noise.
        whitener: W, whose rows are zero wherever those of N are not.
    """

    null: Float[Array, "d d"]
    whitener: Float[Array, "d d"]
    base: Float[Array, ""]
    tilt: Float[Array, ""]


class Subspace(Struct):
    """Where normals have their mass. A row is measured as a multiple of the most that it may stray.

    Attributes:
        origin: A point on the subspace.
        scales: For a constant column, one over how far it may stray; and 0 for the others.
        has_gaps: Whether a NaN stands for whichever value fits the row best.
    """

    origin: Float[Array, " d"]
    scales: Float[Array, " d"]
    redundancy: Redundancy | None = None
    has_gaps: bool = static(default=False)


def run(subspace: Subspace, X: Float[Array, "n d"]) -> Float[Array, " n"]:
    """Each complete row's departure, which is above 1 if rounding does not explain it."""
    u, redundancy = X - subspace.origin[None], subspace.redundancy
    departure = jnp.abs(u * subspace.scales[None]).max(1)
    if redundancy is None:
        return departure
    off, along = (jnp.square(matmul(u, a.T)).sum(1) for a in (redundancy.null, redundancy.whitener))
    return departure + off / (redundancy.base + redundancy.tilt * along)
