"""The sums of products that a fit is made from: of the rows as given, or in a better basis."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.transforms import varying_like
from mvjax._src.linalg.arithmetic import along, matmul
from mvjax._src.moments.record import Moments, totals_of
from mvjax._src.ops.class_moments import scatter_of_steps
from mvjax._src.ops.class_sums import Frame, Sums, squares_in


class Basis(NamedTuple):
    """Lower triangles that roughly whiten rows, and their inverses."""

    forward: Float[Array, "#k d d"]
    inverse: Float[Array, "#k d d"]


class Targets(NamedTuple):
    """The products of a regression's residuals, under the slopes ``coef``; None stands for zeros.

    Attributes:
        cross: Their products with the rows.
        squares: Their sums of squares.
        row_shift, shift: The means of the centred rows and of the residuals: rounding errors.
    """

    coef: Float[Array, "d t"] | None
    cross: Float[Array, "d t"]
    squares: Float[Array, " t"]
    row_shift: Float[Array, " d"]
    shift: Float[Array, " t"]


class Products(NamedTuple):
    """Scatters of the rows x, or of basis @ x, in which small directions keep their digits.

    Attributes:
        common: If each class has its own basis, the one in which their scatters are pooled.
    """

    scatter: Float[Array, "#k d d"]
    targets: Targets | None = None
    basis: Basis | None = None
    common: Basis | None = None

    @classmethod
    def of_moments(cls, moments: Moments, n_targets: int) -> "Products":
        """The products in class moments, whose last ``n_targets`` columns are targets."""
        return cls._split(moments.scatter, totals_of(moments).mean.error, n_targets, None)

    @classmethod
    def _split(cls, scatter: Array, shift: Array, n_targets: int, coef: Array | None) -> "Products":
        if not n_targets:
            return cls(scatter)
        d = scatter.shape[-1] - n_targets
        squares = squares_in(scatter[0])[d:]
        targets = Targets(coef, scatter[0, :d, d:], squares, shift[0, :d], shift[0, d:])
        return cls(scatter[:, :d, :d], targets)

    @property
    def frame(self) -> Frame | None:
        """The coordinates in which a pass over the rows gives these products."""
        coef = None if self.targets is None else self.targets.coef
        return None if self.basis is None else Frame(bases=self.basis.forward, coef=coef)

    def from_sums(self, sums: Sums, shift: Float[Array, "k e"] | None) -> "Products":
        """The products in ``sums``, which were taken in this frame, ``shift`` from their means."""
        second, d = sums.second, self.scatter.shape[-1]
        if shift is None:
            shift = jnp.zeros_like(sums.first)
        else:
            assert self.basis is not None
            if self.targets is not None and self.targets.coef is not None:
                of_rows, of_targets = shift[:, :d], shift[:, d:]
                shift = jnp.hstack([of_rows, of_targets - matmul(of_rows, self.targets.coef)])
            turned = (self.basis.forward * shift[:, None, :d]).sum(2)
            steps, pooled = jnp.concatenate([turned, shift[:, d:]], 1), len(second) == 1
            lean = (second.shape[-1] - d) * (second.shape[-2] < second.shape[-1])
            second -= scatter_of_steps(
                sums.weight, steps, diagonal=False, pooled=pooled, n_targets=lean
            )
        new = self._split(second, shift, second.shape[-1] - d, self.targets and self.targets.coef)
        return self._replace(scatter=new.scatter, targets=new.targets)

    def in_identity_frame(self) -> "Products":
        """The same products, with the arrays that they would have after a second pass."""
        eye = jnp.eye(self.scatter.shape[-1], dtype=self.scatter.dtype)[None]
        eye = varying_like(eye, self.scatter)
        each = jnp.broadcast_to(eye, self.scatter.shape)
        targets = self.targets and self.targets._replace(coef=jnp.zeros_like(self.targets.cross))
        return Products(
            self.scatter, targets, Basis(each, each), Basis(eye, eye) if len(each) > 1 else None
        )

    def coordinates(self, directions: Array) -> Array:
        """Each row of ``directions``, as a combination of the rows of the basis."""
        return directions if self.basis is None else matmul(directions, self.basis.inverse)

    def along(self, directions: Float[Array, "#k d d"]) -> Float[Array, "#k d d"]:
        """Each scatter of directions @ x."""
        return along(self.coordinates(directions), self.scatter)

    def pooled_along(self, directions: Float[Array, "#k d d"]) -> Float[Array, "#k d d"]:
        """The sum of the classes' scatters of directions @ x."""
        if self.common is None:
            return self.along(directions).sum(0, keepdims=True)
        pooled = self.along(self.common.forward).sum(0, keepdims=True)
        return along(matmul(directions, self.common.inverse), pooled)

    def in_given_units(self) -> Float[Array, "#k d d"]:
        """The scatters of the rows as they were given."""
        return self.scatter if self.basis is None else along(self.basis.inverse, self.scatter)
