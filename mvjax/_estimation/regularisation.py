"""From class moments to the covariances that a model uses: pooled, shrunk and padded."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax._core import checks, status
from mvjax._core.checks import PerClass
from mvjax._core.compiled import as_jit_argument
from mvjax._core.records import Struct, static
from mvjax._core.status import Fault, Status
from mvjax._estimation.targets import Target, target_fault, target_matrix, target_variances
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import diagonal, from_diagonal, safe_divide
from mvjax.moments import Moments, degrees_of_freedom, diagonal_of, total

_SPHERICAL = as_jit_argument("spherical")


class Regularisation(Struct):
    """The options of :func:`mvjax.discriminant.fit` that shape covariances, in their order.

    Attributes:
        scale: A factor on each covariance before the ridge, for scikit-learn's ``reg_param``.
        smooths_within: Whether ``smoothing`` is a share of the variance within classes, as a
            mixture needs: one far cluster would make the overall variance swamp the others.
    """

    ddof: ArrayLike = 0
    pooling: PerClass = 0.0
    shrinkage: PerClass | str = 0.0
    target: Target = _SPHERICAL
    scale: ArrayLike = 1.0
    ridge: PerClass = 0.0
    smoothing: ArrayLike | None = None
    smooths_within: bool = static(default=False)

    @classmethod
    def given(cls, **options: object) -> "Regularisation":
        """Options as a user gave them, lists and strings included, in a form that ``jit`` takes."""
        return cls(**{name: as_jit_argument(value) for name, value in options.items()})

    @property
    def may_add_variance(self) -> bool:
        """Whether an option that makes singular covariances definite is not a plain zero."""
        padding = self.shrinkage, self.ridge, self.smoothing
        return not all(
            value is None or (isinstance(value, int | float) and value == 0) for value in padding
        )

    @property
    def suits_low_rank(self) -> bool:
        """Whether the covariances of wide rows can be definite, and a diagonal plus low rank."""
        return self.may_add_variance and isinstance(self.target, str)


class Blend(NamedTuple):
    """Covariance k is own[k]·scatterₖ + pooled[k]·Σⱼ scatterⱼ + diag(added[k]) + toward[k]·target.

    A leading axis of 1 means that the classes share. ``own`` is None if they share their scatter.
    The last term is there only for a target that is a matrix.
    """

    own: Float[Array, " k"] | None
    pooled: Float[Array, "#k"]
    added: Float[Array, "#k d"]
    toward: Float[Array, "#k"] | None = None
    target: Float[Array, "d d"] | None = None

    @classmethod
    def as_given(cls, variances: Float[Array, "#k d"]) -> "Blend":
        """The blend that takes scatters with these diagonals for the covariances themselves."""
        ones, nothing = jnp.ones_like(variances[:, 0]), jnp.zeros_like(variances)
        return cls(None, ones, nothing) if len(variances) == 1 else cls(ones, 0 * ones, nothing)

    def variances(self, squares: Float[Array, "#k d"]) -> Float[Array, "#k d"]:
        """The covariances' diagonals, from those of the scatters."""
        return self._mix(squares) + self.added + self.target_variances()

    def covariances(self, scatters: Float[Array, "#k d d"]) -> Float[Array, "#k d d"]:
        """The covariances."""
        covariances = self._mix(scatters) + from_diagonal(self.added)
        if self.toward is None or self.target is None:
            return covariances
        return covariances + self.toward[:, None, None] * self.target[None]

    def added_along(self, directions: Float[Array, "#k d d"]) -> Float[Array, "#k d d"]:
        """What regularisation adds to the covariances of directions @ x."""
        added = rank.diagonal_along(directions, self.added)
        if self.toward is None or self.target is None:
            return added
        return added + self.toward[:, None, None] * rank.Scatter(self.target[None]).along(
            directions
        )

    def target_variances(self) -> Float[Array, "#k d"]:
        """What a target that is a matrix adds to the covariances' diagonals."""
        if self.toward is None or self.target is None:
            return jnp.zeros_like(self.added[:1])
        return self.toward[:, None] * diagonal(self.target)[None]

    def _mix(self, scatters: Array) -> Array:
        per_class = functools.partial(lax.expand_dims, dimensions=range(1, scatters.ndim))
        mixed = per_class(self.pooled) * scatters.sum(0, keepdims=True)
        return mixed if self.own is None else mixed + per_class(self.own) * scatters


def blend_of(moments: Moments, options: Regularisation, *, shared: bool) -> tuple[Blend, Fault]:
    """The blend that ``options`` ask for. If ``shared``, all start from the pooled scatter."""
    k, dtype = len(moments.weight), moments.mean.dtype
    (scale,) = checks.scalars(moments.mean, scale=options.scale)
    pooling, shrinkage, ridge = (
        checks.per_class(name, getattr(options, name), k, dtype)
        for name in ("pooling", "shrinkage", "ridge")
    )
    freedom, squares = degrees_of_freedom(moments, options.ddof), diagonal_of(moments).scatter
    too_few = status.flag(~(freedom.sum() > 0), Status.TOO_FEW_ROWS)

    own, pooled = None, safe_divide(1.0, freedom.sum(keepdims=True))
    variances = pooled[:, None] * squares.sum(0, keepdims=True)
    if not shared:
        share = jnp.where(moments.weight > 0, pooling, 1)  # a class with no rows takes the pool's
        own, pooled = safe_divide(1 - share, freedom), share * pooled
        variances = own[:, None] * squares + share[:, None] * variances
        label = status.first_index(freedom < 0)
        too_few = status.first(too_few, status.flag(freedom < 0, Status.TOO_FEW_ROWS, label=label))

    kept, toward = scale * (1 - shrinkage), scale * shrinkage
    added = ridge[:, None] * jnp.ones_like(variances)
    if (matrix := target_matrix(options.target, squares)) is None:
        added += toward[:, None] * target_variances(options.target, variances)
    penalties = [ridge]
    if options.smoothing is not None:
        (smoothing,) = checks.scalars(moments.mean, smoothing=options.smoothing)
        added += _floor(moments, smoothing, options.smooths_within)[None]
        penalties.append(smoothing)
    blend = Blend(None if own is None else kept * own, kept * pooled, added)
    if matrix is not None:
        blend = blend._replace(toward=toward, target=matrix / 2 + matrix.T / 2)
    bad_options = status.of_options(blends=[pooling, shrinkage], penalties=penalties)
    bad_target = target_fault(options.target, squares)
    return blend, status.first(moments.fault, bad_options, bad_target, too_few)


def _floor(moments: Moments, smoothing: Array, within: bool) -> Float[Array, " d"]:
    """A share of each varying column's variance, and at least enough to tell from noise."""
    each = diagonal_of(moments)
    overall = total(each)
    variance = safe_divide(overall.scatter, overall.weight)
    least = 4 * rank.rounding_noise(0 * variance, jnp.abs(moments.mean).max(0))
    floor = smoothing * variance
    if within:  # the second term serves a column that is constant within every class
        floor = smoothing * (safe_divide(each.scatter.sum(0), overall.weight) + floor)
    return jnp.where((smoothing > 0) & (variance > least) & (floor < least), least, floor)
