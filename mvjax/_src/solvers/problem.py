"""What the estimator is asked, what it makes of that, and what it gives back."""

import dataclasses
from typing import Literal, NamedTuple

import jax
from jaxtyping import Array, Bool, Float

from mvjax._src.core.status import Fault
from mvjax._src.linalg.structures import Covariances
from mvjax._src.moments.float_range import rescale_weights
from mvjax._src.moments.record import Moments
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.centroids import Centroids
from mvjax._src.solvers.products import Products
from mvjax._src.solvers.regularisation import Blend, Regularisation


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Task:
    """What a model needs estimated. The defaults are those of one normal.

    Attributes:
        covariance: Its structure. With ``"identity"``, only the means are estimated.
        pooled: Whether the classes share one scatter.
        centred: Whether rows are measured from their means, and not from the origin.
        orthogonal: Whether a row off a singular covariance's subspace is projected on it
            orthogonally, as by a pseudo-inverse. Otherwise the projection is free of units.
        given: Whether the classes' covariances were given, so that only their last digit is noise.
        may_be_singular: Whether wide rows must keep a full covariance if their floor may be zero.
            The estimator leaves out redundant directions either way: a model checks the rank.
    """

    n_classes: int = 1
    covariance: Literal["full", "diagonal", "spherical", "identity"] = "full"
    pooled: bool = True
    centred: bool = True
    orthogonal: bool = False
    given: bool = False
    may_be_singular: bool = False

    @property
    def diagonal(self) -> bool:
        """Whether variances are all that it needs of the scatters."""
        return self.covariance != "full"


def with_usable_weights(options: Regularisation, rows: Batch) -> tuple[Regularisation, Batch]:
    """The same covariances, from weights that are not so small as to underflow the scatters."""
    if rows.weights is None or isinstance(options.shrinkage, str):  # which counts rows by weight
        return options, rows
    weights, ddof = rescale_weights(rows.weights, options.ddof)
    return options.replace(ddof=ddof), rows._replace(weights=weights)


class Problem(NamedTuple):
    """The covariances to factor: a blend of scatters, about the classes' centroids.

    Attributes:
        moments: The diagonal moments of the classes.
    """

    moments: Moments
    centroids: Centroids
    blend: Blend


class Factors(NamedTuple):
    """Factored covariances, and what was found on the way.

    Attributes:
        null_space: For full covariances, the directions left out, as the rows that the whiteners
            leave at zero. They are orthonormal once the columns are standardised.
        products: For full covariances, the sums that they were factored from.
    """

    structure: Covariances
    fault: Fault
    null_space: Float[Array, "d d"] | None = None
    products: Products | None = None


class Estimate(NamedTuple):
    """The estimator's answer.

    Attributes:
        ill_conditioned: Whether one pass left so much noise that reading the rows again would help.
    """

    problem: Problem
    factors: Factors
    ill_conditioned: Bool[Array, "*k"]
