"""From class moments to the covariances that a model uses: pooled, shrunk and padded."""

import functools
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from mvjax._src.core import checks, faults, validators
from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.checks import PerClass
from mvjax._src.core.faults import Checks
from mvjax._src.core.records import Struct, is_concrete
from mvjax._src.core.status import Status
from mvjax._src.core.transforms import is_traced
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import (
    congruence,
    diagonal,
    diagonal_congruence,
    from_diagonal,
    safe_divide,
)
from mvjax._src.moments.algebra import total
from mvjax._src.moments.record import Moments, degrees_of_freedom
from mvjax._src.solvers.centroids import centroids_of
from mvjax._src.solvers.products import Products
from mvjax._src.solvers.targets import (
    SPHERICAL,
    Target,
    is_scaled_target,
    target_checks,
    target_matrix,
    target_variances,
)


class Regularisation(Struct):
    """The options of :func:`mvjax.discriminant.fit` that shape covariances, in their order.

    Attributes:
        scale: A factor on each covariance before it is shrunk, for scikit-learn's ``reg_param``.
        extents: For a mixture, a robust range of each column. ``smoothing`` is then a
            share of the variance within components, or of this extent's square if that is less.
    """

    ddof: ArrayLike = 0
    pooling: PerClass = 0.0
    shrinkage: PerClass | str | None = None
    target: Target = SPHERICAL
    scale: ArrayLike | None = None
    ridge: PerClass | None = 0.0
    smoothing: ArrayLike | None = None
    extents: Float[Array, " d"] | None = None

    @classmethod
    def given(cls, **options: object) -> "Regularisation":
        """Options as a user gave them, lists and strings included, in a form that ``jit`` takes."""
        if "shrinkage" in options and options["shrinkage"] is None:
            raise ValueError("shrinkage must be a number, one for each class, or a name; got None.")
        return cls(**{name: as_jit_argument(value) for name, value in options.items()})

    def check_shared(self) -> None:
        """Refuse a ridge or a shrinkage for each class, where there is one covariance."""
        for name in "shrinkage", "ridge":
            if not isinstance(value := getattr(self, name), str) and np.ndim(value):
                raise ValueError(f"{name} must be one number; got shape {np.shape(value)}.")

    def without_plain_zeros(self) -> "Regularisation":
        """The same options, with nothing to trace for one that is known to add no variance."""
        names = "shrinkage", "ridge", "smoothing"
        return self.replace(**{name: None for name in names if _is_zero(getattr(self, name))})

    @property
    def may_add_variance(self) -> bool:
        """Whether an option that makes singular covariances definite is not a plain zero."""
        return not all(map(_is_zero, (self.shrinkage, self.ridge, self.smoothing)))

    @property
    def may_be_zero(self) -> bool:
        """Whether each of those options is zero, or is traced and so may turn out to be."""
        padding = self.shrinkage, self.ridge, self.smoothing
        return all(is_traced(value) or _is_zero(value) for value in padding)

    @property
    def suits_low_rank(self) -> bool:
        """Whether the covariances of wide rows can be definite, and a diagonal plus low rank."""
        return self.may_add_variance and isinstance(self.target, str)


def _is_zero(value: object) -> bool:
    if is_concrete(value):
        return np.array_equal(jax.device_get(value), 0)
    return value is None or (isinstance(value, numbers.Real) and value == 0)


class Blend(NamedTuple):
    """Covariance k is own[k]·scatterₖ + pooled[k]·Σⱼ scatterⱼ + diag(added[k]) + toward[k]·target.

    An axis of length 1 is shared by the classes, or by the columns. ``pooled`` is None if there is
    only one scatter. The last term is there only for a target that is a matrix. If there are
    ``units``, every class's ``added`` is a multiple of them.
    """

    own: Float[Array, "#k"]
    pooled: Float[Array, " k"] | None
    added: Float[Array, "#k #d"]
    toward: Float[Array, "#k"] | None = None
    target: Float[Array, "d d"] | None = None
    units: Float[Array, " d"] | None = None

    @classmethod
    def as_given(cls, like: Array) -> "Blend":
        """The blend that takes scatters for the covariances themselves."""
        return cls(jnp.ones(1, like.dtype), None, jnp.zeros((1, 1), like.dtype))

    def variances(self, squares: Float[Array, "#k d"]) -> Float[Array, "#k d"]:
        """The covariances' diagonals, from those of the scatters."""
        return self.mix(squares) + self.added + self.target_variances()

    def covariances(self, scatters: Float[Array, "#k d d"]) -> Float[Array, "#k d d"]:
        """The covariances."""
        added = jnp.broadcast_to(self.added, (len(self.added), scatters.shape[-1]))
        covariances = self.mix(scatters) + from_diagonal(added)
        if self.toward is None or self.target is None:
            return covariances
        return covariances + self.toward[:, None, None] * self.target[None]

    def projected(self, directions: Float[Array, "#k d d"], products: Products) -> Array:
        """The covariances of directions @ x, with all the digits that ``products`` hold."""
        if products.basis is None:
            return congruence(directions, self.covariances(products.scatter))
        result = self.own[:, None, None] * products.projected(directions)
        if self.pooled is not None:
            result += self.pooled[:, None, None] * products.pooled_projected(directions)
        if self.toward is not None and self.target is not None:
            result += self.toward[:, None, None] * congruence(directions, self.target[None])
        return result + diagonal_congruence(directions, self.added)

    def target_variances(self) -> Float[Array, "#k #d"]:
        """What a target that is a matrix adds to the covariances' diagonals."""
        if self.toward is None or self.target is None:
            return jnp.zeros_like(self.added[:1, :1])
        return self.toward[:, None] * diagonal(self.target)[None]

    def is_plain(self) -> Bool[Array, "#k"]:
        """Whether each covariance is a multiple of its own scatter, and nothing else."""
        plain = (self.added == 0).all(1)
        for share in self.pooled, self.toward:
            plain = plain if share is None else plain & (share == 0)
        return plain

    def scaled(self, factor: Float[Array, "*k"]) -> "Blend":
        """The blend with the part that comes from the scatters times ``factor``."""
        pooled = None if self.pooled is None else factor * self.pooled
        return self._replace(own=factor * self.own, pooled=pooled)

    def mix(self, scatters: Array) -> Array:
        """The part of each covariance that comes from the scatters."""
        per_class = functools.partial(lax.expand_dims, dimensions=range(1, scatters.ndim))
        mixed = per_class(self.own) * scatters
        if self.pooled is None:
            return mixed
        return mixed + per_class(self.pooled) * scatters.sum(0, keepdims=True)


def blend_of(moments: Moments, options: Regularisation) -> tuple[Blend, Checks]:
    """The blend that ``options`` ask for, given the diagonal moments of the classes."""
    k, dtype, squares = len(moments.weight), moments.mean.dtype, moments.scatter
    pooling = checks.per_class("pooling", options.pooling, k, dtype)
    ridge = checks.per_class("ridge", 0.0 if options.ridge is None else options.ridge, k, dtype)
    freedom = degrees_of_freedom(moments, options.ddof)
    in_all = freedom.sum(keepdims=True)
    too_few = [faults.flag(~(in_all > 0), Status.TOO_FEW_ROWS)]
    blend = Blend(safe_divide(1.0, in_all), None, ridge[:, None])
    if not moments.pooled:
        share = jnp.where(moments.weight > 0, pooling, 1)  # a class with no rows takes the pool's
        blend = blend._replace(own=safe_divide(1 - share, freedom), pooled=share * blend.own)
        too_few.append(faults.flag_class(freedom < 0, Status.TOO_FEW_ROWS))

    if options.scale is not None:
        blend = blend.scaled(*checks.scalars(moments.mean, scale=options.scale))
    blends, penalties, matrix = [pooling], [ridge], target_matrix(options.target, squares)
    if options.shrinkage is not None:
        assert not isinstance(options.shrinkage, str)
        blends.append(shrinkage := checks.per_class("shrinkage", options.shrinkage, k, dtype))
        if matrix is None:
            units = target_units(options.target, moments)
            variances = target_variances(options.target, blend.mix(squares), units)
            blend = blend._replace(added=blend.added + shrinkage[:, None] * variances)
            if options.ridge is None and options.smoothing is None:
                blend = blend._replace(units=units)
        else:
            blend = blend._replace(toward=shrinkage, target=matrix / 2 + matrix.T / 2)
        blend = blend.scaled(1 - shrinkage)
    if options.smoothing is not None:
        penalties += checks.scalars(moments.mean, smoothing=options.smoothing)
        if options.extents is None:
            floor = _floor(moments, penalties[-1])[None]
        else:
            floor = _floor_of_components(moments, penalties[-1], options.extents.astype(dtype))
        blend = blend._replace(added=blend.added + floor)
    bad_options = validators.of_options(blends=blends, penalties=penalties)
    return blend, [bad_options, target_checks(options.target, squares), *too_few]


def target_units(target: Target, moments: Moments) -> Float[Array, " d"] | None:
    """For the scaled target, each column's pooled variance, given diagonal class moments.

    A column that varies only between the classes has that variance instead, so that shrinking
    gives it some within them. A constant column has 0.
    """
    if not is_scaled_target(target):
        return None
    weight, means = jnp.atleast_1d(moments.weight), jnp.atleast_2d(moments.mean)
    return _pooled_variances(weight, means, jnp.atleast_2d(moments.scatter))


@jax.jit
def _pooled_variances(weight: Array, means: Array, squares: Array) -> Float[Array, " d"]:
    centroids = centroids_of(weight, means, squares)
    within = safe_divide(squares.sum(0), weight.sum())
    between = (centroids.shares[:, None] * jnp.square(centroids.offsets)).sum(0)
    between = jnp.where(rank.Columns(between, 2 * centroids.centre).varies, between, 0)
    return jnp.where(centroids.columns(within[None]).varies, within, between)


def _floor(moments: Moments, smoothing: Array) -> Float[Array, " d"]:
    """A share of each varying column's variance, and at least enough to tell from noise."""
    overall = total(moments)
    variance = safe_divide(overall.scatter, overall.weight)
    least = 4 * rank.rounding_noise(0 * variance, jnp.abs(moments.mean).max(0))
    floor = smoothing * variance
    return jnp.where((smoothing > 0) & (variance > least) & (floor < least), least, floor)


def _floor_of_components(
    moments: Moments, smoothing: Array, extents: Array
) -> Float[Array, "#k d"]:
    """A share of the variance within components, and for each at least its own noise."""
    overall = total(moments)
    variance, within = (
        safe_divide(a, overall.weight) for a in (overall.scatter, moments.scatter.sum(0))
    )
    # The second term serves a column that is constant within every component.
    floor = smoothing * jnp.fmin(within + smoothing * variance, jnp.square(extents))
    # Sums about the last step's means can leave such a column's variance a rounding error under 0.
    own = within[None] if moments.pooled else safe_divide(moments.scatter, moments.weight)
    least = -2 * lax.stop_gradient(jnp.minimum(own, 0))
    if not moments.pooled:  # one far component's noise must not become the variance of all
        sizes = centroids_of(moments.weight, moments.mean, moments.scatter).sizes
        least += 4 * (rank.rounding_noise(0 * own, sizes) + rank.last_digit_noise(own))
    lifts = (smoothing > 0) & rank.Columns(variance, 2 * overall.mean).varies
    return jnp.where(lifts[None], jnp.maximum(floor[None], least), floor[None])
