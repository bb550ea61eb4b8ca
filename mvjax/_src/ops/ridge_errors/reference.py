"""What the pass of ridge errors takes, and what it computes."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.records import Struct, static
from mvjax._src.linalg.arithmetic import einsum, matmul
from mvjax._src.ops.runtime.batch import Batch


class RidgeFits(Struct):
    """Ridge solutions, whose slopes are basisᵀ diag(gains) coef for each row of ``gains``.

    Attributes:
        centre, level: The mean row and the mean targets, or zeros without an intercept.
        weight: The sum of the weights behind the fit, if each row is to be left out of it. The
            penalised covariances then have the inverses basisᵀ diag(gains) basis.
        least: With ``weight``, the least 1 − leverage that each solution resolves. If a row has
            less, that solution's errors are NaN.
        in_basis: If False, there is one solution, and ``coef`` holds its slopes as they are.
    """

    basis: Float[Array, "e d"]
    gains: Float[Array, "r e"]
    coef: Float[Array, "e t"]
    centre: Float[Array, " d"]
    level: Float[Array, " t"]
    weight: Float[Array, ""] | None = None
    least: Float[Array, " r"] | None = None
    has_intercept: bool = static(default=True)
    in_basis: bool = static(default=True)

    def slopes(self) -> Float[Array, "r d t"]:
        """The slopes of each solution."""
        if not self.in_basis:
            return self.coef[None]
        return einsum("ed,ret->rdt", self.basis, self.gains[..., None] * self.coef[None])


def run(fits: RidgeFits, batch: Batch) -> Float[Array, "r t"]:
    """Σ w·error² for each fit and target. Left out, an error is a residual over 1 − leverage."""
    u, targets, weights, lost = prepared(fits, batch)
    errors = (targets - fits.level[None])[None] - einsum("nd,rdt->rnt", u, fits.slopes())
    return (weights[..., None] * jnp.square(errors)).sum(1) + lost


def prepared(
    fits: RidgeFits, batch: Batch
) -> tuple[Array, Array, Float[Array, "r n"], Float[Array, "r 1"] | float]:
    """The centred rows, the targets, each squared residual's weight, and NaN for a lost fit."""
    batch, dtype = batch.zero_unweighted_extremes(), fits.coef.dtype
    assert batch.targets is not None
    u, w = batch.X.astype(dtype) - fits.centre[None], batch.weights_or_ones(dtype)[None]
    if fits.weight is None:
        return u, batch.targets.astype(dtype), jnp.repeat(w, len(fits.gains), 0), 0.0
    squared = matmul(fits.gains, jnp.square(matmul(u, fits.basis.T)).T)
    kept = 1 - jnp.where(w < 1, w, 1) * (squared + float(fits.has_intercept)) / fits.weight
    resolved = kept > (0 if fits.least is None else fits.least[:, None])
    lost = jnp.where(resolved.all(1, keepdims=True), 0, jnp.nan).astype(dtype)
    return u, batch.targets.astype(dtype), w / jnp.square(jnp.where(resolved, kept, 1)), lost
