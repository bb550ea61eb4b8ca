"""Points made from a normal: random draws, and the outline of a region."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from mvjax._src.core import checks, faults
from mvjax._src.core.compiled import compiled
from mvjax._src.core.transforms import with_tangent_of
from mvjax._src.linalg.arithmetic import from_diagonal, matmul
from mvjax._src.linalg.cholesky import invert
from mvjax._src.linalg.low_rank import LowRank
from mvjax._src.models.gaussian.record import Gaussian
from mvjax._src.ops.affine import Affine, affine


@compiled("n")
def sample(key: PRNGKeyArray, g: Gaussian, n: int) -> Float[Array, "n d"]:
    """Random draws μ + Lz, with LLᵀ = Σ; differentiable in μ and Σ.

    Args:
        key: A JAX random key.
        g: The normal.
        n: How many rows to draw.

    Returns:
        n × d rows.

    >>> mv.gaussian.sample(jax.random.key(0), mv.gaussian.fit(X), 10).shape
    (10, 4)
    """
    checks.not_a_stack(g)
    checks.whole_number("n", n, 0)
    checks.size_limit("The sample", (n, len(g.mean)), g.mean.dtype, "Draw a batch at a time")
    if isinstance(g.structure, LowRank):
        return faults.nan_if_faulty(g.fault, g.mean[None] + g.structure.first().draw(key, n))
    z = jax.random.normal(key, (n, len(g.mean)), g.mean.dtype)
    return _unwhiten(g, z)


@compiled("n_points")
def ellipse(g: Gaussian, level: ArrayLike = 0.95, *, n_points: int = 128) -> Float[Array, "n 2"]:
    """The outline of the smallest region that holds a share of a two-feature normal's mass.

    Args:
        g: A normal of two features.
        level: The share, between 0 and 1.
        n_points: How many points to give. The last repeats the first.

    Returns:
        n_points × 2 coordinates.

    >>> mv.gaussian.ellipse(mv.gaussian.marginal(mv.gaussian.fit(X), [0, 1])).shape
    (128, 2)
    """
    if g.mean.shape != (2,):
        raise ValueError(
            f"An ellipse needs two features; got a mean of shape {g.mean.shape}. "
            "Choose them with marginal or project."
        )
    checks.whole_number("n_points", n_points, 0)
    checks.size_limit("The outline", (n_points, 2), g.mean.dtype, "Use fewer points")
    (level,) = checks.scalars(g.mean, level=level)
    angle = jnp.linspace(0, 2 * math.pi, n_points, dtype=g.mean.dtype)
    circle = jnp.sqrt(-2 * jnp.log1p(-level)) * jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1)
    return _unwhiten(g, circle)


def root_of(g: Gaussian) -> Float[Array, "d d"]:
    """R with RᵀR = Σ, which undoes the whitener. It has a row of zeros for each null direction."""
    null_space, whitener = g.null_space, g.structure.whitener_arrays()[0]
    if isinstance(g.structure, LowRank):
        null_space = from_diagonal((g.structure.scales[0] == 0).astype(g.mean.dtype))
    plain = matmul(whitener, g.covariance)
    if null_space is None:
        return plain
    # The stored covariance may lack digits that a refined whitener has.
    # Elimination picks its pivots by size, so the columns' units are taken out first.
    variances = jax.lax.stop_gradient(g.structure.variances)
    units = jnp.sqrt(jnp.where(variances > 0, variances, 1))
    root = invert(((whitener + null_space) * units).T) * units
    root = jnp.where((whitener != 0).any(1, keepdims=True), root, 0)
    if g.noise is None:
        return root
    # Only the derivative of WΣ follows a subspace that turns.
    return with_tangent_of(root, jnp.where(g.rank < len(root), plain, root))


def _unwhiten(g: Gaussian, z: Array) -> Array:
    """The points that :func:`whiten` takes to ``z``. They are zero along every null direction."""
    root = faults.nan_if_faulty(g.fault, root_of(g))
    return affine(Affine(centre=jnp.zeros_like(g.mean), matrix=root, offsets=g.mean), z)
