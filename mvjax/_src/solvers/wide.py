"""Fewer rows than features: a change of basis, after which the problem is small and full.

One QR factorisation gives an orthonormal basis of the rows' span. In that basis each covariance is
definite, so it is factored with no search for its rank. Off it there is only the floor.
"""

import copy
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core import checks, faults, options
from mvjax._src.core.branching import refine_if
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.records import Struct, to_device
from mvjax._src.core.status import Fault, Status
from mvjax._src.io.staging import HostBatch
from mvjax._src.linalg import lapack, mixing, rank
from mvjax._src.linalg.arithmetic import Compensated, diagonal, from_diagonal, gram, safe_sqrt
from mvjax._src.linalg.cholesky import whitener_of
from mvjax._src.linalg.low_rank import LowRank
from mvjax._src.moments.record import Moments, totals_of
from mvjax._src.moments.rows import summarise
from mvjax._src.moments.selection import pool
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.centroids import centroids_of
from mvjax._src.solvers.factoring import conditioning_of, varying_columns
from mvjax._src.solvers.problem import Estimate, Factors, Problem
from mvjax._src.solvers.regularisation import Regularisation, blend_of


class WideScatter(Struct):
    """Class k's scatter is Σ w·uuᵀ over its rows u of ``centred``, plus diag(extra[k]).

    Attributes:
        moments: The diagonal moments of the classes.
        centred: Each row less its class's mean. One of no weight may be scaled down.
    """

    moments: Moments
    centred: Float[Array, "n d"]
    labels: Int[Array, " n"]
    weights: Float[Array, " n"]
    extra: Float[Array, "#k d"] | None = None

    @classmethod
    def behind(cls, covariances: LowRank, moments: Moments, rows: HostBatch) -> "WideScatter":
        """The scatters from which ``covariances`` were fitted, given their diagonal ``moments``."""
        dtype = covariances.rows.dtype
        weights = np.ones(len(rows.X)) if rows.weights is None else jax.device_get(rows.weights)
        return cls(
            moments=moments,
            centred=covariances.rows,
            labels=to_device(np.asarray(jax.device_get(rows.labels), np.int32)),
            weights=to_device(np.asarray(weights, dtype)),
        )

    def members(self) -> Float[Array, "#k n"]:
        """The weight of each row in each scatter."""
        k, weights = len(self.moments.scatter), self.weights[None]
        if k == 1:
            return weights
        return weights * jax.nn.one_hot(self.labels, k, dtype=weights.dtype, axis=0)

    def without_rows(self) -> "WideScatter":
        """The same scatters, in arrays that depend on nothing else."""
        with jax.enable_x64(True):
            rows, members = jax.device_get((self.centred, self.members()))
        centred, shares = mixing.mixed(rows, members)
        if mixing.are_same(centred, rows) and mixing.are_same(shares, members):
            return self
        return self.replace(
            centred=to_device(centred),
            labels=to_device(shares.argmax(0).astype(np.int32)),
            weights=to_device(shares.max(0)),
        )

    def __getstate__(self) -> dict[str, object]:
        return jax.device_get(vars(self.without_rows()))

    def __deepcopy__(self, _: object) -> "WideScatter":
        return jax.tree.map(copy.copy, self)

    def summed(self) -> "WideScatter":
        """The same, with the classes' scatters summed."""
        extra = None if self.extra is None else self.extra.sum(0, keepdims=True)
        return self.replace(moments=pool(self.moments), extra=extra)


def is_wide(rows: Batch | HostBatch) -> bool:
    """Whether a low-rank form costs less than a full one, or is the only one that fits.

    Soft labels have none: each row would enter it once for every class.
    """
    if rows.is_soft:
        return False
    n, d = rows.X.shape
    return (2 * n <= d and d >= 64) or (n < d and d * d > options.current().max_entries)


@functools.partial(jax.jit, static_argnames=("n_classes", "pooled"))
def wide_scatter(rows: Batch, n_classes: int, pooled: bool) -> WideScatter:
    """The class scatters of ``rows``, or their sum if ``pooled``."""
    n, dtype = len(rows.X), working_dtype(rows.X)
    r = n + min(n_classes, n) - 1  # the rows, and the steps between their means
    shape = (1 if pooled else n_classes, r, r)
    checks.size_limit("The rows' Gram matrices", shape, dtype, "Use fewer rows")
    moments = summarise(rows, n_classes, diagonal=True, pooled=pooled)
    labels, mean = rows.label_indices(n_classes), totals_of(moments).mean
    centred = rows.zero_unweighted_extremes().X.astype(dtype) - mean.value[labels]
    centred -= lax.stop_gradient(mean.error)[labels]
    weights = rows.weights_or_ones(dtype)
    if rows.weights is not None:
        # A row of no weight stays, for the derivative in that weight. If it is far out, its weight
        # takes over its size, so that its products with the others do not overflow.
        sizes = jnp.abs(lax.stop_gradient(centred)).max(1)
        limit = jnp.where(weights != 0, sizes, 0).max(initial=float(jnp.finfo(dtype).tiny) ** 0.5)
        excess = jnp.where(sizes > limit, sizes / limit, 1)
        centred, weights = (
            centred / excess[:, None],
            lax.optimization_barrier(weights * excess) * excess,
        )
    return WideScatter(moments=moments, centred=centred, labels=labels, weights=weights)


@jax.jit
def full_moments(wide: WideScatter) -> Moments:
    """The moments with their d × d scatters."""
    members, rows = wide.members(), wide.centred
    shape = (len(members), rows.shape[1], rows.shape[1])
    checks.size_limit("The scatter", shape, rows.dtype, "Use fewer features")
    weighted = jnp.sqrt(members)[..., None] * rows[None]
    totals = totals_of(wide.moments)._replace(scatter=Compensated.exactly(gram(weighted.mT)))
    lost = tuple(total.error for total in totals)
    return wide.moments.replace(scatter=totals.scatter.value, _lost=lost, diagonal=False)


def estimate_in_span(wide: WideScatter, options: Regularisation, pooled: bool) -> Estimate:
    """The covariances as a floor plus low rank."""
    wide = wide.summed() if pooled else wide
    problem, unfactored, fault = _change_basis(wide, options.without_plain_zeros())
    return Estimate(problem, *whitened(unfactored, fault))


@jax.jit
def in_span(rows: Array, shares: Array, levels: Array, scales: Array, means: Array) -> LowRank:
    """Low-rank covariances, not yet whitened, whose basis also spans the steps between means."""
    spanning = jnp.concatenate([rows, means[1:] - means[:1]])[None] * scales[:, None]
    spanning = jnp.pad(spanning, ((0, 0), (0, -spanning.shape[1] % 8), (0, 0)))  # for vector lanes
    checks.size_limit("The rows' bases", spanning.shape, rows.dtype, "Use a spherical target")
    coordinates, basis = lapack.lq(spanning)
    return LowRank(
        rows=rows,
        shares=shares,
        levels=levels,
        scales=scales,
        basis=basis,
        coordinates=coordinates[:, : len(rows)],
        inner=None,  # type: ignore[arg-type]
        log_dets=None,  # type: ignore[arg-type]
    )


@jax.jit
def _change_basis(wide: WideScatter, options: Regularisation) -> tuple[Problem, LowRank, Fault]:
    moments, n = wide.moments, len(wide.labels)
    blend, causes = blend_of(moments, options)
    centroids = centroids_of(moments.weight, moments.mean, moments.scatter)
    shares = blend.mix(wide.members())
    floors = blend.added if wide.extra is None else blend.variances(wide.extra)
    count = max(len(shares), len(floors))
    shares = jnp.broadcast_to(shares, (count, n))

    variances = lax.stop_gradient(blend.variances(moments.scatter))
    varies, separated = varying_columns(variances, centroids)
    padded = floors > rank.rounding_noise(*centroids.class_columns(variances), passes=2)
    singular = Status.ZERO_VARIANCE if len(centroids.means) > 1 else Status.SINGULAR
    unpadded = (varies[None] & ~padded).any(1)
    too_low = faults.flag_class(unpadded, Status.SINGULAR_CLASS if count > 1 else singular)

    positive = jnp.where(floors > 0, floors, 1)
    if floors.shape[1] == 1:
        levels, scales = positive[:, 0], lax.optimization_barrier(varies[None].astype(floors.dtype))
    elif blend.units is not None and wide.extra is None:  # in proportion, so one basis serves
        units = jnp.where(blend.units > 0, blend.units, 1)[None]
        levels = (positive / units)[:, blend.units.argmax()]
        scales = jnp.where(varies[None], lax.rsqrt(units), 0)
    else:
        levels, scales = (
            jnp.ones_like(floors[:, 0]),
            jnp.where(varies[None], lax.rsqrt(positive), 0),
        )
    # Of more classes than rows, only those that have rows matter.
    means = centroids.means[wide.labels] if len(centroids.means) > n else centroids.means
    unfactored = in_span(wide.centred, shares, jnp.broadcast_to(levels, count), scales, means)
    fault = faults.first(moments.fault, causes, separated, too_low)
    return Problem(moments, centroids, blend), unfactored, fault


def whitened(unfactored: LowRank, fault: Fault) -> tuple[Factors, Bool[Array, ""]]:
    """The covariances, whitened in their basis; and whether Cholesky lost too many digits."""
    fixed, refine = lax.stop_gradient(unfactored), options.current().refine
    roots, first, ill_conditioned = _by_cholesky(fixed.coordinates, fixed.shares, fixed.levels)
    found = refine_if(ill_conditioned, _by_qr, first, roots, fixed.levels) if refine else first
    return _as_factors(unfactored, found, fault, refine), ill_conditioned


class _Inner(NamedTuple):
    """Each covariance's whitener in the basis, and whether rounding outweighs a variance."""

    whiteners: Float[Array, "#k r r"]
    lost: Bool[Array, "#k"]


@jax.jit
def _by_cholesky(coordinates: Array, shares: Array, levels: Array) -> tuple[Array, _Inner, Array]:
    roots, r = safe_sqrt(shares)[..., None] * coordinates, coordinates.shape[2]
    matrices = gram(roots.mT) + from_diagonal(jnp.repeat(levels[:, None], r, 1))
    variances, whiteners = diagonal(matrices), whitener_of(matrices, jnp.ones(r, bool))
    conditioning = conditioning_of(whiteners, rank.Columns(variances, jnp.zeros_like(variances)))
    ill_conditioned = faults.anywhere(conditioning.improvable & jnp.isfinite(variances))
    return roots, _Inner(whiteners, conditioning.unresolved.any(1)), ill_conditioned


@jax.jit
def _by_qr(_: _Inner, roots: Float[Array, "#k n r"], levels: Array) -> _Inner:
    """The same from the rows stacked on the floor's root, so that nothing is squared."""
    floors = from_diagonal(jnp.repeat(jnp.sqrt(levels)[:, None], roots.shape[2], 1))
    stacked = jnp.concatenate([roots, floors], 1)  # QR keeps small rows' digits if they come last
    lower, _basis = lapack.lq(stacked.mT)
    lower *= jnp.sign(diagonal(lower))[:, None]
    whiteners = lapack.invert_triangle(lower)
    variances = jnp.square(stacked).sum(1)
    noise = rank.rounding_noise(variances, jnp.zeros_like(variances), passes=2)
    return _Inner(whiteners, ~(rank.noise_share(whiteners, noise) < 1).all(1))


@functools.partial(jax.jit, static_argnames="refine")
def _as_factors(unfactored: LowRank, inner: _Inner, fault: Fault, refine: bool) -> Factors:
    singular = Status.SINGULAR_CLASS if len(inner.lost) > 1 else Status.SINGULAR
    lost = faults.flag_class(inner.lost, singular if refine else Status.UNRESOLVED)
    structure = unfactored.replace(inner=inner.whiteners).with_log_dets()
    return Factors(structure, faults.first(fault, lost))
