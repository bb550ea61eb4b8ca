"""Distances under low-rank covariances that share a basis, with nothing of size k × n × d.

Each row is measured from its nearest mean, and split once: into coordinates in the basis, where
each class has a small whitener, and a part off the span, where there is only the floor. The means
differ only within the span, so that part serves every class.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mvjax._src.core.transforms import with_jvp
from mvjax._src.linalg.arithmetic import diagonal, gram, matmul
from mvjax._src.linalg.low_rank import LowRank


class _Distances(NamedTuple):
    """The squared distances, and the arguments at which their derivative is to be taken."""

    squared: Float[Array, "n k"]
    at: tuple[Array, Array, LowRank]


class _Solves(NamedTuple):
    """With v = Σ⁻¹(x − m) in scaled units: v's products with the scaled rows, and with itself."""

    on_rows: Float[Array, "k n m"]
    squared: Float[Array, "k n"]


def squared_distances(x: Array, means: Array, stack: LowRank) -> Float[Array, "n k"]:
    """(x − mₖ)ᵀΣₖ⁻¹(x − mₖ) for each row of one block, and each class."""
    return with_jvp(_find, _closed_form)(x, means, stack).squared


def _about_nearest(x: Array, means: Array, stack: LowRank) -> tuple[Array, Array, Array]:
    """Scaled steps: to the rows from their nearest means, and to the means from a central one.

    Any means would do but for rounding, so a rough choice serves. The last result marks them.
    """
    fixed, scales, origin = lax.stop_gradient(means), stack.scales, stack.origin_among(means)[None]
    slopes = (fixed - origin) * jnp.square(lax.stop_gradient(scales))
    closeness = (
        matmul(lax.stop_gradient(x), slopes.T) - (slopes * (fixed + origin)).sum(1)[None] / 2
    )
    nearest = jax.nn.one_hot(closeness.argmax(1), len(means), dtype=x.dtype)
    y = x + matmul(-nearest, means)  # so that reverse mode negates nothing of the size of x
    return y * scales, (means - origin) * scales, nearest


def _split(x: Array, means: Array, stack: LowRank) -> tuple[Array, Array, Array]:
    """Each x − mₖ: whitened in the span; and its square off it, as a common and an own term."""
    y, steps, nearest = _about_nearest(x, means, stack)
    (inside, outside), basis = stack.first().split(steps), stack.basis[0]
    coordinates, across = jnp.split(matmul(y, jnp.concatenate([basis, outside]).T), [len(basis)], 1)
    centred = coordinates[None] + (matmul(nearest, inside)[None] - inside[:, None])
    common = jnp.square(y - matmul(coordinates, basis)).sum(1)
    # Unless the means were changed after the fit, what follows is only rounding.
    products = gram(outside)
    between = diagonal(products)[None] + diagonal(products)[:, None] - 2 * products
    off = 2 * ((nearest * across).sum(1, keepdims=True) - across) + matmul(nearest, between)
    return matmul(centred, stack.inner.mT), common, off.T


def _find(x: Array, means: Array, stack: LowRank) -> _Distances:
    whitened, common, off = _split(x, means, stack)
    # The abs keeps the sum from fusing with the product before it. XLA would do that in only some
    # of a softmax's three copies of the scores, and the best would then differ from the maximum.
    squared = jnp.square(whitened).sum(2) + jnp.abs((common[None] + off) / stack.levels[:, None])
    return _Distances(squared.T, (x, means, stack))


def _closed_form(found: _Distances, x: Array, means: Array, stack: LowRank) -> _Distances:
    """A distance is the least of ‖x − m − Aᵀα‖² / level + Σ α² / share, so α may be held fixed."""
    at = found.at[2]
    slopes = with_jvp(_solves_in_basis, lambda _, *args: _solves(*args))(*found.at)
    y, steps, nearest = _about_nearest(x, means, stack)
    spanning = jnp.concatenate([stack.rows * stack.scales, steps])
    to_mean = jnp.eye(len(means), dtype=x.dtype)[:, None] - nearest[None]
    amounts = jnp.concatenate([at.shares[:, None] * slopes.on_rows, to_mean], 2)
    weighted = amounts / at.levels[:, None, None]
    squared = jnp.square(y).sum(1)[None] / at.levels[:, None]
    squared += (weighted * (matmul(amounts, gram(spanning)) - 2 * matmul(y, spanning.T)[None])).sum(
        2
    )
    squared -= stack.levels[:, None] * slopes.squared
    squared -= (stack.shares[:, None] * jnp.square(slopes.on_rows)).sum(2)
    return _Distances(squared.T, (x, means, stack))


def _solves_in_basis(x: Array, means: Array, stack: LowRank) -> _Solves:
    whitened, common, off = _split(x, means, stack)
    squared = jnp.square(matmul(whitened, stack.inner)).sum(2)
    squared += (common[None] + off) / jnp.square(stack.levels)[:, None]
    return _Solves(matmul(whitened, matmul(stack.inner, stack.coordinates.mT)), squared)


def _solves(x: Array, means: Array, stack: LowRank) -> _Solves:
    """The same a class at a time. Only second derivatives need it."""

    def of_class(one: LowRank, mean: Array) -> _Solves:
        v = one.solve(x - mean[None])
        return _Solves(matmul(v, one.rows.T), matmul(jnp.square(v), one.floors / one.levels))

    # A covariance for each mean, even if they share one, and still with the one basis.
    each = stack.of_class(jnp.arange(len(means))).replace(
        scales=stack.scales, basis=stack.basis, coordinates=stack.coordinates
    )
    return each.map_classes(of_class, means)
