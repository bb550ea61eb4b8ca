"""Decide among classes that share a covariance, by one product with their slopes.

Under a shared covariance, the quadratic term of a distance is the same for every class, and so
changes no label or posterior. What is left is linear in the row.
"""

import functools

from jaxtyping import Array, Float

from mvjax._core.records import Struct
from mvjax._passes import affine
from mvjax._passes.dispatch import Pass
from mvjax._passes.distances import Classes, distances, xla
from mvjax._rows.blocks import map_blocks_either
from mvjax._rows.config import XlaConfig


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


def reference(linear: LinearClasses, X: Float[Array, "n d"]) -> Array:
    """What the distances pass gives."""
    return distances.reference(linear.classes, X)


def run_xla(linear: LinearClasses, X: Array, config: XlaConfig) -> Array:
    """Use the slopes, unless some mean is so far away that their terms would cancel."""
    too_far = xla.too_far_to_expand(linear.squared_norms(), X.shape[1])
    return map_blocks_either(
        too_far,
        functools.partial(_by_distances, config=config),
        functools.partial(_by_slopes, config=config),
        (linear.classes, linear.as_affine()),
        X,
        config.block_rows(max(linear.slopes.shape)),
    )


def _by_distances(both: tuple[Classes, affine.Affine], x: Array, config: XlaConfig) -> Array:
    classes, _ = both
    return xla.score_by_subtraction(classes, x, config)


def _by_slopes(both: tuple[Classes, affine.Affine], x: Array, config: XlaConfig) -> Array:
    _, planes = both
    return affine.map_block(planes, x, config)


linear_decisions = Pass("linear_decisions", reference, run_xla)
