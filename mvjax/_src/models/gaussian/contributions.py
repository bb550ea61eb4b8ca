"""Which features make a point an outlier."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core import checks
from mvjax._src.core.checks import Points
from mvjax._src.core.compiled import staged
from mvjax._src.models.gaussian.leave_feature_out import fall_in_distance, normals_of
from mvjax._src.models.gaussian.record import Gaussian
from mvjax._src.models.gaussian.support import Support, may_be_singular


@staged()
def contributions(g: Gaussian, X: Points) -> Float[Array, "*n d"]:
    """How far the squared Mahalanobis distance falls when each feature alone is left out.

    That is (Σ⁻¹u)ⱼ²/Σ⁻¹ⱼⱼ, with u = x − μ: the squared standardised residual of feature j given
    the others. For normal rows each is χ² with one degree of freedom. They sum to the distance only
    if the features are uncorrelated.

    Args:
        g: The normal.
        X: Points of d features, with any leading axes.

    Returns:
        An array of the shape of ``X``; NaN throughout for a point that is not finite. A constant
        column has 0, as has one that the others determine, as far as the fit resolves that. A point
        off a singular normal's subspace has ∞ in each constant column that it breaks, and NaN
        elsewhere.

    >>> g, point = mv.gaussian.fit(X), X[0].at[2].add(2)
    >>> int(mv.gaussian.contributions(g, point).argmax())
    2
    """
    return _contributions(g, X, may_be_singular(g.structure, g.noise))


@functools.partial(jax.jit, static_argnames="singular")
def _contributions(g: Gaussian, X: Points, singular: bool) -> Array:
    X, support = checks.points(X, g, g.mean.shape[-1]), None
    if singular and g.noise is not None:
        support = Support(g.mean[None], g.structure, g.null_space, g.noise)
    normals = normals_of(g.mean[None], g.structure, jnp.ones(1, bool), g.fault)
    return fall_in_distance(normals, support, X, 0)
