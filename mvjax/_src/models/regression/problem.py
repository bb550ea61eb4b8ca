"""What a least-squares solver is asked, and the sums of products that it works from."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.moments.record import Moments, totals_of
from mvjax._src.ops.class_moments import scatter_of_steps
from mvjax._src.ops.class_sums import Preconditioner, Sums, squares_in
from mvjax._src.solvers.centroids import Centroids
from mvjax._src.solvers.products import Products
from mvjax._src.solvers.regularisation import Blend


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LeastSquares:
    """The settings of a regression that shape its program.

    Attributes:
        n_targets: How many columns, after the features, are regressed on them.
        refinements: How often to read the rows again, however well conditioned they are.
    """

    n_targets: int
    intercept: bool
    refinements: int = 0


class Penalty(NamedTuple):
    """How the ridge varies: slope i of target j has factors[i]·(ridge + extra[j]).

    None stands for factors of one, or for no extra.
    """

    factors: Float[Array, " d"] | None = None
    extra: Float[Array, " t"] | None = None


class NormalEquations(NamedTuple):
    """The features' covariance to factor, with the ridges on its scale.

    Attributes:
        moments: The diagonal moments of the features and the targets, as one class.
    """

    moments: Moments
    centroids: Centroids
    blend: Blend
    penalty: Penalty


class Residuals(NamedTuple):
    """The products of the residuals under the slopes ``coef``; None stands for slopes of zero.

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


class JointProducts(NamedTuple):
    """The products of the rows with themselves, and those of the residuals, in one basis."""

    rows: Products
    residuals: Residuals

    @classmethod
    def of_moments(cls, moments: Moments, n_targets: int) -> "JointProducts":
        """The products in the moments of one class, whose last ``n_targets`` are targets."""
        d = moments.mean.shape[1] - n_targets
        residuals = _residuals(moments.scatter, totals_of(moments).mean.error, d, None)
        return cls(Products(moments.scatter[:, :d, :d]), residuals)

    @property
    def preconditioner(self) -> Preconditioner | None:
        """The coordinates in which a pass over the rows gives these products."""
        preconditioner = self.rows.preconditioner
        return None if preconditioner is None else preconditioner.replace(coef=self.residuals.coef)

    def from_sums(self, sums: Sums, shift: Float[Array, "1 d+t"] | None) -> "JointProducts":
        """The products in ``sums``, which were taken in this basis, ``shift`` from their means."""
        second, coef, (d, t) = sums.second, self.residuals.coef, self.residuals.cross.shape
        if shift is None:
            shift = jnp.zeros_like(sums.first)
        else:
            assert self.rows.basis is not None
            assert coef is not None
            of_rows, of_residuals = shift[:, :d], shift[:, d:] - matmul(shift[:, :d], coef)
            shift = jnp.hstack([of_rows, of_residuals])
            steps = jnp.hstack([(self.rows.basis.forward * of_rows[:, None]).sum(2), of_residuals])
            apart = t * (second.shape[-2] < second.shape[-1])
            second -= scatter_of_steps(
                sums.weight, steps, diagonal=False, pooled=True, n_targets=apart
            )
        return JointProducts(
            self.rows._replace(scatter=second[:, :d, :d]), _residuals(second, shift, d, coef)
        )

    def with_identity_basis(self) -> "JointProducts":
        """The same products, with the arrays that they would have after a second pass."""
        residuals = self.residuals._replace(coef=jnp.zeros_like(self.residuals.cross))
        return JointProducts(self.rows.with_identity_basis(), residuals)


def _residuals(scatter: Array, shift: Array, d: int, coef: Array | None) -> Residuals:
    squares = squares_in(scatter[0])[d:]
    return Residuals(coef, scatter[0, :d, d:], squares, shift[0, :d], shift[0, d:])
