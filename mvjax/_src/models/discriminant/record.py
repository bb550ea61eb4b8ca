"""The record of a fitted classifier."""

import copy
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from mvjax._src.core.records import Record, internal, static
from mvjax._src.linalg.low_rank import without_rows
from mvjax._src.linalg.structures import Covariances, Diagonal, Full
from mvjax._src.models.discriminant.kinds import Kind, moments_needed
from mvjax._src.models.gaussian.singular_derivatives import public_whiteners
from mvjax._src.models.gaussian.support import noise_after

_BEHIND_SLOPES = {"means", "centre", "structure"}


class Discriminant(Record):
    """One normal for each class, factored once.

    Attributes:
        means: The class means. A class with no rows sits at ``centre``.
        covariances: Matrices, or variances for the diagonal kinds. The class axis is 1 if shared.
        whiteners: Lower triangles W, or inverse deviations, such that W(x − m) has unit variance.
            There is a row of zeros for each direction that is left out.
        rank: How many directions have variance within the classes.
        priors: The class probabilities.
        centre: The mean of all rows.
        slopes: S⁻¹(mₖ − centre) if the covariance is shared, and otherwise None.
    """

    kind: Kind = static()
    means: Float[Array, "k d"]
    priors: Float[Array, " k"]
    centre: Float[Array, " d"]
    slopes: Float[Array, "k d"] | None
    # How mvjax holds the covariances, and the directions that it leaves out of them.
    # With no null space, it leaves out whole columns, if anything.
    structure: Covariances = internal()
    null_space: Float[Array, "d d"] | None = internal()
    # The variance that rounding may hide in each column.
    noise: Float[Array, " d"] = internal()
    # 0 where a covariance is known not to be the plain one of its class's rows; or else 1.
    is_plain: Int[Array, " k"] = internal()

    @property
    def covariances(self) -> Float[Array, "#k d d"] | Float[Array, "#k d"]:
        return self.structure.as_arrays()

    @property
    def whiteners(self) -> Float[Array, "#k d d"] | Float[Array, "#k d"]:
        return public_whiteners(self.structure)

    @property
    def rank(self) -> Int[Array, ""]:
        return self.structure.rank.max(-1)

    def __getstate__(self) -> dict[str, object]:
        return jax.device_get(vars(without_rows(self)))

    def __deepcopy__(self, _: object) -> Self:
        return jax.tree.map(copy.copy, self)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. ``slopes`` follow the others, unless they are given.

        ``covariances`` come only with their ``whiteners``.
        """
        if given := changes.keys() & {"covariances", "whiteners"}:
            if len(given) < 2:
                raise ValueError("covariances and whiteners must agree: use from_parameters.")
            pair = changes.pop("covariances"), changes.pop("whiteners")
            kind, means = (changes.get(name, getattr(self, name)) for name in ("kind", "means"))
            changes |= fields_for(kind, means, *pair)
        model = super().replace(**changes)
        if model.slopes is None or "slopes" in changes or not changes.keys() & _BEHIND_SLOPES:
            return model
        operands = model.structure, model.means, model.centre
        leaves = [model.means, model.centre, *jax.tree.leaves(model.structure)]
        if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves):
            return model  # a tree of placeholders, such as vmap's in_axes
        *batch, d = model.structure.variances.shape
        centre = (*batch[:-1], d)
        if model.centre.shape != centre or model.means.shape != (*model.priors.shape, d):
            raise ValueError(
                f"means and centre must have shapes {(*model.priors.shape, d)} and {centre}; "
                f"got {model.means.shape} and {model.centre.shape}."
            )
        slopes = _slopes
        for _ in batch[:-1]:
            slopes = jax.vmap(slopes)
        return model.replace(slopes=slopes(*operands))


def fields_for(kind: Kind, means: Array, covariances: Array, whiteners: Array) -> dict[str, Any]:
    """The internal fields of a classifier, or of a stack of them, that is known by these arrays."""
    structure: Covariances
    if moments_needed(kind).diagonal:
        structure = Diagonal(values=covariances, scales=whiteners)
    else:
        structure = Full.from_whiteners(covariances, whiteners)
    return {"structure": structure, "null_space": None, "noise": noise_after(1, means, structure)}


def _slopes(structure: Covariances, means: Array, centre: Array) -> Float[Array, "k d"]:
    return structure.first().solve(means - centre[None])
