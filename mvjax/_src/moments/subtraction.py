"""Taking rows out of moments, and telling whether what is left can be trusted."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._src.core import faults
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import cast_floats, epsilon, working_dtype
from mvjax._src.core.status import Status
from mvjax._src.core.transforms import with_jvp
from mvjax._src.linalg import lapack, rank
from mvjax._src.linalg.arithmetic import Compensated, from_diagonal, safe_divide, safe_sqrt
from mvjax._src.moments.record import (
    Moments,
    Totals,
    check_alike,
    combined_about,
    diagonal_of,
    from_totals,
    scatter_settings,
    totals_of,
    with_class_axis,
    without_class_axis,
)
from mvjax._src.ops.class_moments import scatter_of_steps

_MARGIN = 32
"""How many times its rounding noise a difference must be, for its sign and size to be believed."""


@compiled()
def subtract(a: Moments, b: Moments) -> Moments:
    """The moments of the rows of ``a`` without those of ``b``: the inverse of :func:`merge`.

    What is left keeps the rounding error of ``a``. If that hides a weight or a variance, the
    status is ``CANCELLED``. If ``b`` cannot have been part of ``a``, it is ``NOT_A_SUBSET``.

    A column is ``CANCELLED`` once it keeps under about 10⁻⁴ of its scatter in float32, or 10⁻¹³ in
    float64, in one call or over many. Removing a huge outlier does that, and so does removing every
    row in which a column varies. Moments cannot show every ``b`` that was never part of ``a``.

    Args:
        a: The moments of all the rows.
        b: The moments of some of them, of the same shape and form.

    Returns:
        The moments of the other rows. A class that loses all its rows is empty.

    >>> whole, first = mv.moments.by_class(X, y, 3), mv.moments.by_class(X[:60], y[:60], 3)
    >>> mv.moments.subtract(whole, first).weight.tolist()
    [0.0, 40.0, 50.0]
    """
    check_alike(a, b, "subtract")
    if a.fault.ndim > 1:
        return jax.vmap(subtract)(a, b)
    if a.weight.ndim == 0:
        return without_class_axis(subtract(with_class_axis(a), with_class_axis(b)))

    a, b = cast_floats((a, b), working_dtype(a.mean, b.mean))
    return with_jvp(_subtract, functools.partial(combined_about, sign=-1))(a, b)


def _subtract(a: Moments, b: Moments) -> Moments:
    form = scatter_settings(a)
    whole, part = totals_of(a), totals_of(b)
    count, weight = whole.count.minus(part.count), whole.weight.minus(part.weight)
    weight_noise = _MARGIN * epsilon(a.weight) * a.weight
    emptied = (count.value <= 0) & (jnp.abs(weight.value) <= _MARGIN * weight_noise)
    # Taking away part of each row's weight removes no row.
    count = _where(count.value > 0, count, whole.count)
    count, weight = _zero_where(emptied, count), _zero_where(emptied, weight)

    step = (whole.mean.value - part.mean.value) + (whole.mean.error - part.mean.error)
    ratio = safe_divide(b.weight, weight.value)
    shift = ratio[:, None] * step
    between = Compensated.exactly(scatter_of_steps(a.weight * ratio, step, **form))
    totals = Totals(
        count=count,
        weight=weight,
        mean=_zero_where(emptied, whole.mean.plus(Compensated.exactly(shift))),
        scatter=whole.scatter.minus(part.scatter).minus(between),
    )
    rest = from_totals(totals, faults.first(a.fault, b.fault), a._residue, **form)

    squares = diagonal_of(rest).scatter
    residue = _scatter_noise(*lax.stop_gradient((a, b, shift, squares)))
    noise = _MARGIN * residue
    has_no_scatter = _per_scatter(count.value <= 1, a.pooled) & (squares <= noise).all(1)
    # Equal weights cancel only if the means are equal too.
    storing = a.weight[:, None] * jnp.square(4 * epsilon(step) * a.mean)
    moved = b.weight[:, None] * jnp.square(step) > noise + storing
    lost = (squares < noise) & ~has_no_scatter[:, None]
    # One row has no variance to judge the error by, so its own values must stand above it.
    mean_noise = _MARGIN * safe_divide(a.weight, weight.value)[:, None] * _mean_noise(a)
    lost_row = (count.value == 1)[:, None] & (jnp.abs(rest.mean) < mean_noise)
    fault = faults.first(
        rest.fault,
        faults.flag_class(weight.value < -weight_noise, Status.NOT_A_SUBSET),
        faults.flag_class(emptied & moved.any(1), Status.NOT_A_SUBSET),
        faults.flag_class(~emptied & (weight.value <= weight_noise), Status.CANCELLED),
        faults.flag_class(_per_scatter(emptied, a.pooled) & ~has_no_scatter, Status.NOT_A_SUBSET),
        faults.flag_class(rank.is_indefinite(*_square_part(rest, noise)), Status.NOT_A_SUBSET),
        faults.flag_column(lost, Status.CANCELLED, by_class=True),
        faults.flag_class(lost_row.any(1) & has_no_scatter, Status.CANCELLED),
        faults.flag_class(_hides_a_direction(rest, residue) & ~has_no_scatter, Status.CANCELLED),
    )
    totals = totals._replace(scatter=_zero_where(has_no_scatter, totals.scatter))
    residue = jnp.where(has_no_scatter[:, None], jnp.zeros_like(a._residue), residue)
    return from_totals(totals, fault, residue, **form)


def _scatter_noise(
    whole: Moments, part: Moments, shift: Float[Array, "k d"], left: Float[Array, "#k d"]
) -> Float[Array, "#k d"]:
    """The rounding error of the squares that are ``left``.

    It comes from the whole's scatter and mean, or from earlier subtractions, each of which also
    rounds what it takes away.
    """
    squares = diagonal_of(whole).scatter
    from_mean = 2 * whole.weight[:, None] * jnp.abs(shift) * _mean_noise(whole)
    from_mean = from_mean.sum(0, keepdims=True) if whole.pooled else from_mean
    earlier = jnp.maximum(whole._residue, part._residue)
    earlier = earlier.max(0, keepdims=True) if whole.pooled else earlier
    earlier += epsilon(squares) * jnp.abs(squares - left)
    return jnp.maximum(rank.resolution(squares) * squares + from_mean, earlier)


def _mean_noise(whole: Moments) -> Float[Array, "k d"]:
    """The rounding error of the means, which are held in doubled precision."""
    weight = whole.weight.sum(keepdims=True) if whole.pooled else whole.weight
    deviation = safe_sqrt(safe_divide(diagonal_of(whole).scatter, weight))
    return epsilon(deviation) * (4 * deviation + jnp.abs(whole.mean) / _MARGIN)


def _hides_a_direction(rest: Moments, noise: Float[Array, "#k d"]) -> Bool[Array, "#k"]:
    """Whether ``noise`` exceeds the variance in some direction, and a later fit would not know.

    A fit allows for the noise of one pass over the rows that are left, with some room to spare.
    """
    squares = diagonal_of(rest).scatter
    is_unexpected = (noise > 16 * rank.resolution(squares) * squares).any(1)
    if rest.diagonal:
        return jnp.zeros_like(is_unexpected)
    scatter, noise = _square_part(rest, noise)
    beyond_noise = scatter - from_diagonal(jnp.where(noise > 0, noise, -1))
    return is_unexpected & ~jnp.isfinite(lapack.inverse_cholesky(beyond_noise)).all((1, 2))


def _square_part(rest: Moments, noise: Float[Array, "#k d"]) -> tuple[Array, Array]:
    """The scatter and the noise of the columns whose products are all held."""
    d = noise.shape[1] - rest.n_targets
    return rest.scatter[:, :d, :d] if rest.n_targets else rest.scatter, noise[:, :d]


def _per_scatter(holds: Bool[Array, " k"], pooled: bool) -> Bool[Array, "#k"]:
    """Whether something holds for every class that adds to each scatter."""
    return holds.all(keepdims=True) if pooled else holds


def _where(condition: Bool[Array, " k"], this: Compensated, that: Compensated) -> Compensated:
    condition = lax.expand_dims(condition, range(1, this.value.ndim))
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), this, that)


def _zero_where(condition: Bool[Array, " k"], total: Compensated) -> Compensated:
    return _where(condition, Compensated.exactly(jnp.zeros_like(total.value)), total)
