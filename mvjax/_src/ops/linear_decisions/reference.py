"""What the pass of linear decisions takes, and what it computes."""

from jaxtyping import Array, Float

from mvjax._src.core.records import Struct
from mvjax._src.ops import affine
from mvjax._src.ops.distances import distances
from mvjax._src.ops.distances.reference import Classes


class LinearClasses(Struct):
    """Classes with one covariance Σ, whose output is labels or posteriors.

    Attributes:
        centre: A point among the means.
        slopes: Σ⁻¹(mₖ − centre) for each class.
    """

    classes: Classes
    centre: Float[Array, " d"]
    slopes: Float[Array, "k d"]

    def squared_norms(self) -> Float[Array, " k"]:
        """Each mean's squared distance from the centre."""
        return (self.slopes * (self.classes.means - self.centre[None])).sum(1)

    def as_affine(self) -> affine.Affine:
        """The scores, less the term that all classes share."""
        offsets = self.classes.offsets - self.squared_norms() / 2
        return affine.Affine(
            centre=self.centre, matrix=self.slopes.T, offsets=offsets, output=self.classes.output
        )


def run(linear: LinearClasses, X: Float[Array, "n d"]) -> Array:
    """What the distances pass gives."""
    return distances.reference(linear.classes, X)
