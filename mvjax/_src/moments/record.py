"""The record of moments, what can be read from it, and how two of them merge."""

import functools
from typing import NamedTuple, Self, TypedDict

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax._src.core import checks, faults
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import cast_floats, working_dtype
from mvjax._src.core.records import Record, static
from mvjax._src.core.status import Fault
from mvjax._src.core.transforms import with_jvp, with_tangent_of
from mvjax._src.linalg.arithmetic import (
    Compensated,
    diagonal,
    from_diagonal,
    safe_divide,
    safe_sqrt,
    two_sum,
)
from mvjax._src.moments.float_range import Spread, of_merged
from mvjax._src.ops.class_moments import scatter_of_steps
from mvjax._src.ops.class_moments.empty import cross_products, split_first_sum, with_first_sum
from mvjax._src.ops.class_sums import Sums, squares_in


class Moments(Record):
    """The moments of a set of rows, or of each class along a leading axis.

    Attributes:
        count: How many rows have a weight other than zero.
        weight: The sum of the weights.
        mean: The weighted mean; zero if there is no weight.
        scatter: Σ w (x − mean)(x − mean)ᵀ.
        diagonal: Whether ``scatter`` holds its diagonal alone.
        pooled: Whether ``scatter`` is summed over the classes, leaving a class axis of 1.
        n_targets: How many of the last columns are targets whose products with each other are left
            out, as :func:`mvjax.regression.joint_moments` can leave them. ``scatter`` then has a
            row for each other column, and a last row that holds its diagonal.
    """

    count: Float[Array, "*k"]
    weight: Float[Array, "*k"]
    mean: Float[Array, "*k d"]
    scatter: Float[Array, "*k d d"] | Float[Array, "*k d"]
    # The rounding error of each of the four, which lets float32 count past 2²⁴. See Totals.
    _lost: tuple[Array, ...]
    # The error in each column's sum of squares that rows since subtracted have left behind.
    _residue: Float[Array, "*k d"]
    diagonal: bool = static()
    pooled: bool = static()
    n_targets: int = static(default=0)
    # Whether the rows were summed in float64, so that `_lost` holds true digits. See doubled.py.
    _is_doubled: bool = static(default=False)

    def covariance(self, ddof: ArrayLike = 0) -> Float[Array, "..."]:
        """The scatter over ``weight − ddof``, or NaN where that is not positive."""
        check_all_pairs(self)
        freedom = degrees_of_freedom(self, ddof)
        freedom = freedom.sum(-1, keepdims=True) if self.pooled else freedom
        freedom = freedom.reshape(freedom.shape + (1,) * (self.scatter.ndim - freedom.ndim))
        covariance = jnp.where(freedom > 0, safe_divide(self.scatter, freedom), jnp.nan)
        return faults.nan_if_faulty(self.fault, covariance)

    def correlation(self) -> Float[Array, "*k d d"]:
        """Pearson's correlations; NaN for a constant column."""
        if self.diagonal:
            raise ValueError("Diagonal moments hold no correlations: use diagonal=False.")
        check_all_pairs(self)
        scale = safe_divide(1.0, safe_sqrt(diagonal(self.scatter)))
        across, down = scale[..., None, :], scale[..., None]
        values = jnp.clip(self.scatter * across * down, -1, 1)
        values = jnp.where(from_diagonal(scale) != 0, 1, values)
        values = jnp.where((across == 0) | (down == 0), jnp.nan, values)
        return faults.nan_if_faulty(self.fault, values)

    def variance(self, ddof: ArrayLike = 0) -> Float[Array, "*k d"]:
        """The diagonal of :meth:`covariance`."""
        return diagonal_of(self).covariance(ddof)

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed."""
        if changes.keys() & {"weight", "mean", "scatter"}:  # their low parts no longer match
            changes = {"_is_doubled": False} | changes
        return super().replace(**changes)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together, as :func:`merge` gives them."""
        return merge(self, other)


class Totals(NamedTuple):
    """The four arrays of :class:`Moments`, each in doubled precision."""

    count: Compensated  # type: ignore[assignment]
    weight: Compensated
    mean: Compensated
    scatter: Compensated


def totals_of(moments: Moments) -> Totals:
    """The moments' arrays, each with its rounding error."""
    values = moments.count, moments.weight, moments.mean, moments.scatter
    return Totals(*map(Compensated, values, moments._lost))


class ScatterSettings(TypedDict):
    """The settings that say which products a scatter holds."""

    diagonal: bool
    pooled: bool
    n_targets: int


def scatter_settings(moments: Moments) -> ScatterSettings:
    """The moments' settings, as keywords."""
    return ScatterSettings(
        diagonal=moments.diagonal, pooled=moments.pooled, n_targets=moments.n_targets
    )


def from_totals(
    totals: Totals,
    fault: Fault,
    residue: Array | None = None,
    *,
    diagonal: bool,
    pooled: bool,
    n_targets: int = 0,
) -> Moments:
    """The inverse of :func:`totals_of`. By default, no rows have been subtracted."""
    return Moments(
        **{name: total.value for name, total in totals._asdict().items()},
        _lost=tuple(total.error for total in totals),
        _residue=jnp.zeros_like(totals.mean.value) if residue is None else residue,
        diagonal=diagonal,
        pooled=pooled,
        n_targets=n_targets,
        fault=fault,
    )


@compiled()
def merge(a: Moments, b: Moments) -> Moments:
    """The moments of two sets of rows together, by Chan's update in doubled precision.

    Args:
        a, b: Moments of the same shape and form.

    Returns:
        What one pass over both sets would give, with the first fault of either.

    >>> mv.moments.merge(mv.moments.compute(X), mv.moments.compute(X)).weight.tolist()
    300.0
    """
    check_alike(a, b, "merge")
    if a._is_doubled and b._is_doubled:
        return with_jvp(_merge_doubled, combined_about)(a, b)
    a, b = cast_floats((a, b), working_dtype(a.mean, b.mean))
    return with_jvp(_merge, combined_about)(a, b)


def _merge_doubled(a: Moments, b: Moments) -> Moments:
    fault = _merge(a, b).fault
    with jax.enable_x64(True):
        return as_doubled(_merge(widened(a), widened(b), checked=False)).replace(fault=fault)


def widened(moments: Moments) -> Moments:
    """The moments in float64, with their rounding errors added back. It needs x64."""
    totals = (two_sum(*cast_floats(total, jnp.float64)) for total in totals_of(moments))
    residue = moments._residue.astype(jnp.float64)
    return from_totals(Totals(*totals), moments.fault, residue, **scatter_settings(moments))


def as_doubled(moments: Moments) -> Moments:
    """The inverse of :func:`widened`: float64 moments as pairs of float32."""

    def split(total: Compensated) -> Compensated:
        high = lax.reduce_precision(
            total.value, 8, 23
        )  # a compiler may skip a cast and its inverse
        return cast_floats(Compensated(high, (total.value - high) + total.error), jnp.float32)

    totals, residue = Totals(*map(split, totals_of(moments))), moments._residue.astype(jnp.float32)
    doubled = from_totals(totals, moments.fault, residue, **scatter_settings(moments))
    return doubled.replace(_is_doubled=True)


@jax.jit
def merge_unchecked(a: Moments, b: Moments) -> Moments:
    """:func:`merge` inside a scan: with no new fault, and derivatives that need no custom rule."""
    form, sides, firsts = scatter_settings(a), [], []
    for side in a, b:
        mean, first = split_first_sum(totals_of(side).mean)
        totals = totals_of(side)._replace(mean=mean)
        sides.append(from_totals(totals, side.fault, side._residue, **form))
        firsts.append(first)
    both, first = _merge(sides[0], sides[1], checked=False), firsts[0] + firsts[1]
    shift, totals = safe_divide(first, both.weight), totals_of(both)
    scatter = both.scatter
    # A CPU would work these out again for every entry of the scatter.
    steps = lax.optimization_barrier([side.mean - both.mean - shift / 2 for side in sides])
    for own, step in zip(firsts, steps, strict=True):
        scatter += cross_products(own, step, **form)
    mean = with_first_sum(totals.mean._replace(value=both.mean + shift), both.weight, first)
    totals = totals._replace(mean=mean, scatter=totals.scatter._replace(value=scatter))
    return from_totals(totals, both.fault, both._residue, **form)


def _merge(a: Moments, b: Moments, *, checked: bool = True) -> Moments:
    form, left, right = scatter_settings(a), totals_of(a), totals_of(b)
    weight = left.weight.plus(right.weight)
    step = (right.mean.value - left.mean.value) + (right.mean.error - left.mean.error)
    # Step from the heavier side: the step is then short, and nothing if the other is empty.
    from_left = left.weight.value >= right.weight.value
    start = jax.tree.map(functools.partial(jnp.where, from_left[..., None]), left.mean, right.mean)
    share = safe_divide(jnp.where(from_left, right.weight.value, -left.weight.value), weight.value)
    reduced_weight = left.weight.value * safe_divide(right.weight.value, weight.value)
    added = right.scatter.value + scatter_of_steps(reduced_weight, step, **form)
    totals = Totals(
        count=left.count.plus(right.count),
        weight=weight,
        mean=start.plus(Compensated.exactly(share[..., None] * step)),
        scatter=left.scatter.plus(Compensated(added, right.scatter.error)),
    )
    residue = jnp.maximum(a._residue, b._residue)
    if not checked:
        return from_totals(totals, a.fault, residue, **form)
    steps = jnp.where(reduced_weight[..., None] > 0, step, 0)
    fault = _fault_of_merge(a.fault, b.fault, totals, steps, a.diagonal)
    return from_totals(totals, fault, residue, **form)


def _fault_of_merge(a: Fault, b: Fault, totals: Totals, steps: Array, diagonal: bool) -> Fault:
    if a.ndim > 1:
        return jax.vmap(functools.partial(_fault_of_merge, diagonal=diagonal))(a, b, totals, steps)
    squares = totals.scatter.value if diagonal else squares_in(totals.scatter.value)
    spread = Spread.of(totals.count.value, totals.weight.value, totals.mean, squares)
    return of_merged(a, b, spread, jnp.atleast_2d(steps))


def combined_about(found: Moments, a: Moments, b: Moments, *, sign: int = 1) -> Moments:
    """``found``, which is a ± b, with the derivatives of their sums about its mean.

    Unlike Chan's update, those are right in the weights of a side that has none.
    """
    centre, _ = split_first_sum(totals_of(found).mean)
    each = ((side.weight, *sums_about(centre, side)) for side in (a, b))
    sums = (left + sign * right for left, right in zip(*each, strict=True))
    return with_tangents_of_sums(found, Sums(found.count, *sums), mergeable=True)


def with_tangents_of_sums(found: Moments, sums: Sums, *, mergeable: bool = False) -> Moments:
    """``found``, with the derivatives of ``sums``, which are those of its rows about its means.

    About the means the first sums are zero, so a mean's own change adds nothing to the scatter's.
    Moments that are ``mergeable`` also carry the first sums of their empty classes.
    """
    if mergeable:
        count, weight, mean, scatter = totals_of(found)
        totals = Totals(count, weight, with_first_sum(mean, found.weight, sums.first), scatter)
        found = found.replace(_lost=tuple(total.error for total in totals))
    return found.replace(
        weight=with_tangent_of(found.weight, sums.weight),
        mean=with_tangent_of(found.mean, found.mean + safe_divide(sums.first, found.weight)),
        scatter=with_tangent_of(found.scatter, sums.second),
        _is_doubled=found._is_doubled,
    )


def sums_about(centre: Compensated, moments: Moments) -> tuple[Array, Array]:
    """Σ w·u and Σ w·uuᵀ, where u is a row less ``centre``."""
    form, (mean, first) = scatter_settings(moments), split_first_sum(totals_of(moments).mean)
    step = (mean.value - centre.value) + (mean.error - centre.error)
    between = scatter_of_steps(moments.weight, step, **form) + cross_products(first, step, **form)
    return moments.weight[..., None] * step + first, moments.scatter + between


@jax.jit
def with_class_axis(moments: Moments) -> Moments:
    """The moments of all rows, as those of their one class."""
    return jax.tree.map(lambda a: a[None], moments).replace(fault=moments.fault)


def without_class_axis(moments: Moments) -> Moments:
    """The inverse of :func:`with_class_axis`."""
    return jax.tree.map(lambda a: a[0], moments).replace(fault=moments.fault)


def degrees_of_freedom(moments: Moments, ddof: ArrayLike) -> Float[Array, "*k"]:
    """Each class's divisor. One with no rows gives up no degree of freedom."""
    (ddof,) = checks.scalars(moments.weight, ddof=ddof)
    weight = totals_of(moments).weight
    return jnp.where(weight.value > 0, (weight.value - ddof) + weight.error, 0)


def diagonal_of(moments: Moments) -> Moments:
    """The same moments, with only the diagonal of their scatter."""
    if moments.diagonal:
        return moments
    totals = totals_of(moments)
    totals = totals._replace(scatter=jax.tree.map(squares_in, totals.scatter))
    return from_totals(
        totals, moments.fault, moments._residue, diagonal=True, pooled=moments.pooled
    )


def check_all_pairs(moments: Moments) -> None:
    """Refuse moments that leave out the products of their targets."""
    if moments.n_targets:
        raise ValueError(
            "These moments hold no products between targets, and so serve regression alone: "
            "compute them with between_targets=True."
        )


def check_form(moments: Moments, *, classes: bool, full: bool, regression: bool = False) -> None:
    """Refuse moments that lack a class axis or cross products, or have a class axis, in error."""
    checks.not_a_stack(moments)
    if moments.weight.ndim != classes:
        source = "moments.by_class" if classes else "moments.compute or moments.total"
        raise ValueError(f"Expected the result of {source}; got {moments}.")
    if full and moments.diagonal:
        raise ValueError("This model needs full moments: compute them with diagonal=False.")
    if full and not regression:
        check_all_pairs(moments)


def check_alike(a: Moments, b: Moments, verb: str) -> None:
    """Refuse two sets of moments that differ in shape or form."""
    if (a.scatter.shape, a.mean.shape, scatter_settings(a)) != (
        b.scatter.shape,
        b.mean.shape,
        scatter_settings(b),
    ):
        raise ValueError(f"Only moments of one shape and form {verb}; got {a} and {b}.")
