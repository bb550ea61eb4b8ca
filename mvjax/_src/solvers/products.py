"""The sums of products that a fit is made from: of the rows as given, or in a better basis."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.transforms import varying_like
from mvjax._src.linalg.arithmetic import congruence, matmul
from mvjax._src.ops.class_sums import Preconditioner


class Basis(NamedTuple):
    """Preconditioners: lower triangles that nearly whiten rows, and their inverses."""

    forward: Float[Array, "#k d d"]
    inverse: Float[Array, "#k d d"]


class Products(NamedTuple):
    """Scatters of the rows x, or of basis @ x, in which small directions keep their digits.

    Attributes:
        common: If each class has its own basis, the one in which their scatters are pooled.
    """

    scatter: Float[Array, "#k d d"]
    basis: Basis | None = None
    common: Basis | None = None

    @property
    def preconditioner(self) -> Preconditioner | None:
        """The coordinates in which a pass over the rows gives these products."""
        return None if self.basis is None else Preconditioner(bases=self.basis.forward)

    def with_identity_basis(self) -> "Products":
        """The same products, with the arrays that they would have after a second pass."""
        eye = jnp.eye(self.scatter.shape[-1], dtype=self.scatter.dtype)[None]
        eye = varying_like(eye, self.scatter)
        each = jnp.broadcast_to(eye, self.scatter.shape)
        return Products(self.scatter, Basis(each, each), Basis(eye, eye) if len(each) > 1 else None)

    def coordinates(self, directions: Array) -> Array:
        """Each row of ``directions``, as a combination of the rows of the basis."""
        return directions if self.basis is None else matmul(directions, self.basis.inverse)

    def projected(self, directions: Float[Array, "#k d d"]) -> Float[Array, "#k d d"]:
        """Each scatter of directions @ x."""
        return congruence(self.coordinates(directions), self.scatter)

    def pooled_projected(self, directions: Float[Array, "#k d d"]) -> Float[Array, "#k d d"]:
        """The sum of the classes' scatters of directions @ x."""
        if self.common is None:
            return self.projected(directions).sum(0, keepdims=True)
        pooled = self.projected(self.common.forward).sum(0, keepdims=True)
        return congruence(matmul(directions, self.common.inverse), pooled)

    def in_given_units(self) -> Float[Array, "#k d d"]:
        """The scatters of the rows as they were given."""
        return self.scatter if self.basis is None else congruence(self.basis.inverse, self.scatter)
