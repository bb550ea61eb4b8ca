"""Factored covariances, a type for each structure.

Each holds a stack: one covariance for each class, or a stack of one that all classes share.
The methods from ``whiten`` to ``precision`` act on a single covariance, which ``first`` or
``map_classes`` takes from the stack. ``log_det`` and ``rank`` have an entry for each.
"""

import math
from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from mvjax._src.core import checks
from mvjax._src.core.records import Struct
from mvjax._src.core.transforms import with_tangent_of
from mvjax._src.linalg import tiny
from mvjax._src.linalg.arithmetic import diagonal, from_diagonal, matmul, safe_sqrt

Each = TypeVar("Each")
Result = TypeVar("Result")
Rows = Float[Array, "n d"]


class Covariances(Struct):
    """What every structure can do. Directions with no variance are left out of all of it."""

    def __len__(self) -> int:
        return len(self.variances)

    @property
    def variances(self) -> Float[Array, "#k d"]:
        """The diagonal of each covariance."""
        raise NotImplementedError

    @property
    def log_det(self) -> Float[Array, "#k"]:
        """log|Σ|: if Σ is singular, the log of the product of its eigenvalues that are not 0."""
        raise NotImplementedError

    @property
    def rank(self) -> Int[Array, "#k"]:
        """How many directions have variance."""
        raise NotImplementedError

    def as_arrays(self) -> Array:
        """The covariances as users see them: matrices, or variances if they are diagonal."""
        raise NotImplementedError

    def whitener_arrays(self) -> Array:
        """The whiteners as users see them: lower triangles, or inverse deviations."""
        raise NotImplementedError

    def whiten(self, u: Rows) -> Float[Array, "n e"]:
        """Centred rows, in coordinates whose squared length is uᵀΣ⁻¹u."""
        raise NotImplementedError

    def solve(self, u: Rows) -> Rows:
        """Σ⁻¹u for each row u."""
        raise NotImplementedError

    def times(self, u: Rows) -> Rows:
        """Σu for each row u."""
        raise NotImplementedError

    def conditional_scales(self) -> Float[Array, " d"]:
        """√Σ⁻¹ⱼⱼ: one over each feature's deviation given the others, and 0 if it is left out."""
        raise NotImplementedError

    def precision(self) -> Float[Array, "d d"]:
        """Σ⁻¹, as a matrix."""
        checks.size_limit(
            "The precision", self.variances.shape * 2, self.variances.dtype, "Use fewer features"
        )
        return self.solve(from_diagonal(jnp.ones_like(self.variances)))

    @property
    def log_normaliser(self) -> Float[Array, "#k"]:
        """−½ log|2πΣ|: the log-density at the mean."""
        log_det = self.log_det
        return -(log_det + math.log(2 * math.pi) * self.rank.astype(log_det.dtype)) / 2

    def origin_among(self, means: Float[Array, "k d"]) -> Float[Array, " d"]:
        """A constant point from which to measure rows that lie near some of ``means``.

        No mean is smaller than this one, so subtracting it costs no row a digit.
        """
        return lax.stop_gradient(jnp.clip(0, means.min(0), means.max(0)))

    def central_mean(self, means: Float[Array, "k d"]) -> Float[Array, " d"]:
        """The mean nearest that origin. Steps from a mean avoid directions of little variance."""
        steps = lax.stop_gradient(means) - self.origin_among(means)[None]
        return lax.stop_gradient(means)[jnp.abs(steps).sum(1).argmin()]

    def first(self) -> Self:
        """The first covariance of the stack: the shared one, if the classes share."""
        return self.of_class(0)

    def of_class(self, k: int | Array) -> Self:
        """The covariance at place ``k`` in the stack."""
        return jax.tree.map(lambda a: a[k], self)

    def map_classes(
        self, function: Callable[[Self, Each], Result], each: Each, at_once: int = 1
    ) -> Result:
        """``function(covariance, each[k])`` for every covariance, ``at_once`` of them a step."""
        return map_in_groups(function, (self, each), at_once)


def moving_null(rows: Rows, covariance: Covariances) -> Rows:
    """Null directions of one covariance, with the derivative that keeps them null as it changes."""
    rows = lax.stop_gradient(rows)
    return with_tangent_of(rows, rows - covariance.solve(covariance.times(rows)))


def map_in_groups(function: Callable[..., Result], stacks: PyTree, at_once: int) -> Result:
    """``function`` of each entry of some stacks, ``at_once`` entries a step."""
    if at_once >= len(jax.tree.leaves(stacks)[0]):
        return jax.vmap(function)(*stacks)
    step = jax.checkpoint(lambda entries: function(*entries), prevent_cse=False)
    return lax.map(step, stacks, batch_size=at_once if at_once > 1 else None)


class Full(Covariances):
    """Any covariance, with its lower-triangular whitener W, for which W Σ Wᵀ = I."""

    matrices: Float[Array, "#k d d"]
    whiteners: Float[Array, "#k d d"]
    log_dets: Float[Array, "#k"]
    ranks: Int[Array, "#k"]

    @classmethod
    def from_whiteners(cls, matrices: Array, whiteners: Array) -> Self:
        """For whiteners that leave out whole columns, if anything, so that their diagonals tell."""
        return cls(
            matrices=matrices,
            whiteners=whiteners,
            log_dets=_sum_over_diagonal(_log_variance, whiteners),
            ranks=_sum_over_diagonal(lambda scale: (scale != 0).astype(jnp.int32), whiteners),
        )

    @property
    def variances(self) -> Float[Array, "#k d"]:
        return diagonal(self.matrices)

    @property
    def log_det(self) -> Float[Array, "#k"]:
        return self.log_dets

    @property
    def rank(self) -> Int[Array, "#k"]:
        return self.ranks

    def as_arrays(self) -> Array:
        return self.matrices

    def whitener_arrays(self) -> Array:
        return self.whiteners

    def whiten(self, u: Rows) -> Rows:
        return matmul(u, self.whiteners.T)

    def solve(self, u: Rows) -> Rows:
        return matmul(self.whiten(u), self.whiteners)

    def times(self, u: Rows) -> Rows:
        return matmul(u, self.matrices)

    def conditional_scales(self) -> Float[Array, " d"]:
        largest = lax.stop_gradient(jnp.abs(self.whiteners).max(0))  # its square may overflow
        relative = self.whiteners / jnp.where(largest == 0, 1, largest)[None]
        return largest * safe_sqrt(jnp.square(relative).sum(0))

    def precision(self) -> Float[Array, "d d"]:
        return matmul(self.whiteners.T, self.whiteners)


class Diagonal(Covariances):
    """Independent features: their variances, and the inverse deviations that whiten them."""

    values: Float[Array, "#k d"]
    scales: Float[Array, "#k d"]

    @property
    def variances(self) -> Float[Array, "#k d"]:
        return self.values

    @property
    def log_det(self) -> Float[Array, "#k"]:
        return _log_variance(self.scales).sum(-1)

    @property
    def rank(self) -> Int[Array, "#k"]:
        return (self.scales != 0).sum(-1, dtype=jnp.int32)

    def as_arrays(self) -> Array:
        return self.values

    def whitener_arrays(self) -> Array:
        return self.scales

    def whiten(self, u: Rows) -> Rows:
        return u * self.scales[None]

    def solve(self, u: Rows) -> Rows:
        return self.whiten(self.whiten(u))

    def times(self, u: Rows) -> Rows:
        return u * self.values[None]

    def conditional_scales(self) -> Float[Array, " d"]:
        return self.scales

    def log_normaliser_by_column(self) -> Float[Array, "#k d"]:
        """Each feature's term of :attr:`log_normaliser`."""
        terms = -(_log_variance(self.scales) + math.log(2 * math.pi)) / 2
        return jnp.where(self.scales != 0, terms, 0)


def _sum_over_diagonal(term: Callable[[Array], Array], whiteners: Array) -> Array:
    d = whiteners.shape[-1]
    if d <= tiny.MAX_FEATURES and whiteners.shape[:-2] == (1,):  # entry by entry, to fuse
        return tiny.total(term(whiteners[0][j, j]) for j in range(d))[None]
    terms = term(diagonal(whiteners))
    return terms.sum(-1, dtype=terms.dtype)


def _log_variance(scale: Array) -> Array:
    """The log of the variance that an inverse deviation stands for, and 0 if it is left out."""
    return -2 * jnp.log(jnp.where(scale != 0, scale, 1))
