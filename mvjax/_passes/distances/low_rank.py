"""Distances under low-rank covariances that share a basis, with nothing of size k × n × d.

Each row is measured from its nearest mean, and split once: into coordinates in the basis, where
each class has a small whitener, and a part off the span, where there is only the floor. The means
differ only within the span, so that part serves every class.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._core.transforms import differentiate_as
from mvjax._linalg.arithmetic import central_point, diagonal, einsum, matmul
from mvjax._linalg.low_rank import LowRank


class _Found(NamedTuple):
    """The squared distances, and the arguments at which their derivative is to be taken."""

    squared: Float[Array, "n k"]
    at: tuple[Array, Array, LowRank]


class _Slopes(NamedTuple):
    """With v = Σ⁻¹(x − m) in scaled units: v's products with the scaled rows, and with itself."""

    on_rows: Float[Array, "k n m"]
    squared: Float[Array, "k n"]


def squared_distances(x: Array, means: Array, stack: LowRank) -> Float[Array, "n k"]:
    """(x − mₖ)ᵀΣₖ⁻¹(x − mₖ) for each row of one block, and each class."""
    return differentiate_as(_find, _closed_form)(x, means, stack).squared


def excess_distances(x: Array, means: Array, shared: LowRank) -> Float[Array, "n k"]:
    """The squared distances under one covariance, less a term that the classes share."""
    whitened, _, off = _split(x, means, shared)
    return (jnp.square(whitened).sum(2) + off / shared.levels[:, None]).T


def _split(x: Array, means: Array, stack: LowRank) -> tuple[Array, Array, Array]:
    """Each x − mₖ: whitened in the span; and its square off it, as a common and an own term."""
    one, (k, r) = stack.first(), (len(means), stack.basis.shape[1])
    scales = one.scales[None]
    central = jnp.abs((means - central_point(means)[None]) * scales).sum(1).argmin()
    steps = (means - means[central][None]) * scales
    inside, outside = one.split(steps)
    # Any mean would do but for rounding, so the choice itself needs no care.
    halfway = (steps * scales * (means + means[central][None])).sum(1) / 2
    nearest = (matmul(x, (steps * scales).T) - halfway[None]).argmax(1)
    y = (x - means[nearest]) * scales
    coordinates, across = jnp.split(matmul(y, jnp.concatenate([one.basis, outside]).T), [r], 1)

    centred = coordinates[None] + (inside[nearest][None] - inside[:, None])
    whitened = matmul(centred, stack.inner.mT)
    common = jnp.square(y - matmul(coordinates, one.basis)).sum(1)
    # Unless the means were changed after the fit, these terms are only rounding.
    gram, own = (
        matmul(outside, outside.T),
        jnp.arange(k, dtype=nearest.dtype)[None] == nearest[:, None],
    )
    between = diagonal(gram)[None] + diagonal(gram)[:, None] - 2 * gram
    off = 2 * (jnp.where(own, across, 0).sum(1, keepdims=True) - across) + between[nearest]
    return whitened, common, off.T


def _find(x: Array, means: Array, stack: LowRank) -> _Found:
    whitened, common, off = _split(x, means, stack)
    squared = jnp.square(whitened).sum(2) + jnp.abs(common[None] + off) / stack.levels[:, None]
    return _Found(squared.T, (x, means, stack))


def _closed_form(found: _Found, x: Array, means: Array, stack: LowRank) -> _Found:
    """A distance is the least of ‖x − m − Aᵀα‖² / level + Σ α² / share, so α may be held fixed."""
    at = found.at[2]
    slopes = differentiate_as(_slopes_in_basis, lambda _, *args: _slopes(*args))(*found.at)
    centre, scales = central_point(found.at[1])[None], stack.scales
    y, spanning = (x - centre) * scales, jnp.concatenate([stack.rows, means - centre]) * scales
    own = jnp.broadcast_to(
        jnp.eye(len(means), dtype=x.dtype)[:, None], (*slopes.squared.shape, len(means))
    )
    amounts = jnp.concatenate([at.shares[:, None] * slopes.on_rows, own], 2)
    crossed = matmul(amounts, matmul(spanning, spanning.T)) - 2 * matmul(y, spanning.T)[None]
    residuals = jnp.square(y).sum(1)[None] + (amounts * crossed).sum(2)
    squared = residuals / at.levels[:, None] - stack.levels[:, None] * slopes.squared
    squared -= (stack.shares[:, None] * jnp.square(slopes.on_rows)).sum(2)
    return _Found(squared.T, (x, means, stack))


def _slopes_in_basis(x: Array, means: Array, stack: LowRank) -> _Slopes:
    whitened, common, off = _split(x, means, stack)
    solved = matmul(whitened, stack.inner)
    squared = jnp.square(solved).sum(2) + (common[None] + off) / jnp.square(stack.levels)[:, None]
    return _Slopes(einsum("knr,mr->knm", solved, stack.coordinates[0]), squared)


def _slopes(x: Array, means: Array, stack: LowRank) -> _Slopes:
    """The same a class at a time. Only second derivatives need it."""

    def of_class(one: LowRank, mean: Array) -> _Slopes:
        v = one.solve(x - mean[None])
        return _Slopes(matmul(v, one.rows.T), matmul(jnp.square(v), one.floors / one.levels))

    each = stack.of_class(jnp.arange(len(means))).replace(
        scales=stack.scales, basis=stack.basis, coordinates=stack.coordinates
    )
    return each.map_classes(of_class, means)
