"""The record of a normal distribution."""

import copy
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from mvjax._src.core import faults
from mvjax._src.core.records import Record, internal
from mvjax._src.core.status import Fault
from mvjax._src.linalg.low_rank import without_rows
from mvjax._src.linalg.structures import Covariances, Full
from mvjax._src.models.gaussian.singular_derivatives import public_whiteners
from mvjax._src.models.gaussian.support import noise_after


class Gaussian(Record):
    """A normal distribution, factored once.

    A singular one lives on the subspace that its covariance spans. Σ⁻¹ is then the pseudo-inverse,
    and |Σ| the product of the eigenvalues that are not zero, as in SciPy. A point that leaves the
    subspace by more than rounding is infinitely far.

    Attributes:
        mean: μ.
        covariance: Σ.
        whitener: A lower triangle W with WᵀW = Σ⁻¹: the inverse of Σ's Cholesky factor. If Σ is
            singular, there is a row of zeros for each direction with no variance.
        rank: How many directions have variance.
    """

    mean: Float[Array, " d"]
    # How mvjax holds the covariance, as a stack of one, and the directions left out of it.
    # With no null space, it leaves out whole columns, if anything.
    structure: Covariances = internal()
    null_space: Float[Array, "d d"] | None = internal()
    # The variance that rounding may hide in each column; None if a singular Σ would be a fault.
    noise: Float[Array, " d"] | None = internal()
    # 0 if Σ is known not to be the plain covariance of some rows, as after shrinkage; or else 1.
    is_plain: Int[Array, ""] = internal()

    @property
    def covariance(self) -> Float[Array, "d d"]:
        return self.structure.as_arrays()[..., 0, :, :]

    @property
    def whitener(self) -> Float[Array, "d d"]:
        is_definite = self.noise is None
        stack = (
            self.structure.whitener_arrays() if is_definite else public_whiteners(self.structure)
        )
        return stack[..., 0, :, :]

    @property
    def rank(self) -> Int[Array, ""]:
        return self.structure.rank[..., 0]

    def __getstate__(self) -> dict[str, object]:
        return jax.device_get(vars(without_rows(self)))

    def __deepcopy__(self, _: object) -> Self:
        return jax.tree.map(copy.copy, self)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. A ``covariance`` comes only with its ``whitener``."""
        if given := changes.keys() & {"covariance", "whitener"}:
            if len(given) < 2:
                raise ValueError("covariance and whitener must agree: use from_covariance.")
            pair = changes.pop("covariance"), changes.pop("whitener")
            fault, mean = (changes.get(name, getattr(self, name)) for name in ("fault", "mean"))
            changes |= fields_for(mean, *pair, fault)
        return super().replace(**changes)


def of_whitener(
    mean: Array, covariance: Array, whitener: Array, fault: Fault, is_plain: ArrayLike = 1
) -> Gaussian:
    """The normal with these arrays, which has full rank unless it has a fault."""
    structure = Full.from_whiteners(covariance[None], whitener[None])
    return Gaussian(
        mean=mean,
        structure=with_nan_if_faulty(structure, fault),
        null_space=None,
        noise=None,
        is_plain=jnp.asarray(is_plain, jnp.int32),
        fault=fault,
    )


def fields_for(mean: Array, covariance: Array, whitener: Array, fault: Fault) -> dict[str, Any]:
    """The internal fields of a normal, or of a stack of them, that is known by these arrays."""
    structure = Full.from_whiteners(covariance[..., None, :, :], whitener[..., None, :, :])
    noise = noise_after(1, mean[..., None, :], structure)
    return {"structure": with_nan_if_faulty(structure, fault), "null_space": None, "noise": noise}


def with_nan_if_faulty(structure: Covariances, fault: Fault) -> Covariances:
    """``structure``, with a determinant of NaN after a fault. That is what makes scores NaN."""
    # A sum, since a product would put NaN in the gradient of a stack that never uses this member.
    zeros = jnp.zeros_like(structure.log_det)
    return structure.replace(log_dets=structure.log_det + faults.nan_if_faulty(fault, zeros))
