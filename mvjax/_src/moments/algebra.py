"""New moments from old ones, without reading a row."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from mvjax._src.core import checks, faults, status, validators
from mvjax._src.core.compiled import compiled
from mvjax._src.core.transforms import with_jvp
from mvjax._src.linalg.arithmetic import Compensated, safe_divide, two_sum
from mvjax._src.moments.record import (
    Moments,
    Totals,
    check_form,
    from_totals,
    scatter_settings,
    sums_about,
    totals_of,
    with_tangents_of_sums,
)
from mvjax._src.ops.class_moments import scatter_of_steps
from mvjax._src.ops.class_moments.empty import split_first_sum, with_first_sum_times
from mvjax._src.ops.class_sums import Sums


@compiled()
def scale(moments: Moments, factor: ArrayLike) -> Moments:
    """The moments with every row's weight times ``factor``. Under 1, that forgets old rows.

    Args:
        moments: Moments of any form.
        factor: A number that is not negative or, unless they are pooled, one for each class.

    Returns:
        Moments with the same means and ``count``; but a factor of zero leaves no rows.

    >>> mv.moments.scale(mv.moments.compute(X), 0.5).weight.tolist()
    75.0
    """
    if moments.fault.ndim > 1:
        return jax.vmap(scale, (0, None))(moments, factor)
    if moments.weight.ndim and not moments.pooled and jnp.ndim(factor):
        factors = checks.per_class("factor", factor, len(moments.weight), moments.mean.dtype)
    else:
        (factors,) = checks.scalars(moments.mean, factor=factor)

    def times(by: jax.Array, total: Compensated) -> Compensated:
        by = lax.expand_dims(by, range(by.ndim, total.value.ndim))
        return Compensated(by * total.value, lax.stop_gradient(by) * total.error)

    old, kept = totals_of(moments), (factors != 0).astype(factors.dtype)
    totals = Totals(
        count=times(kept, old.count),
        weight=times(factors, old.weight),
        # The mean stays even at a factor of zero, since the derivative in the factor needs it.
        mean=with_first_sum_times(factors, old.mean),
        scatter=times(factors, old.scatter),
    )
    finite = jnp.isfinite(totals.weight.value).all() & jnp.isfinite(totals.scatter.value).all()
    overflow = faults.flag(~finite, status.Status.OVERFLOW)
    fault = faults.first(moments.fault, validators.of_weights(factors), overflow)
    residue = lax.stop_gradient(times(factors, Compensated.exactly(moments._residue)).value)
    return from_totals(totals, fault, residue, **scatter_settings(moments))


@compiled()
def total(moments: Moments) -> Moments:
    """The moments of all rows, from those of their classes.

    Args:
        moments: The result of :func:`by_class`.

    Returns:
        Moments with no class axis, whose scatter is that within classes plus that between them.

    >>> mv.moments.total(mv.moments.by_class(X, y, 3)).scatter.shape
    (4, 4)
    """
    check_form(moments, classes=True, full=False)
    return with_jvp(_total, _total_with_first_sums)(moments)


def _total(moments: Moments) -> Moments:
    weight = moments.weight.sum()
    start = moments.mean[moments.weight.argmax()]
    offsets = moments.mean - start[None] + totals_of(moments).mean.error
    shift = safe_divide((moments.weight[:, None] * offsets).sum(0), weight)
    steps = offsets - shift[None]
    (between,) = scatter_of_steps(moments.weight, steps, diagonal=moments.diagonal, pooled=True)
    totals = Totals(
        count=Compensated.exactly(moments.count.sum()),
        weight=Compensated.exactly(weight),
        mean=two_sum(start, shift),
        scatter=Compensated.exactly(moments.scatter.sum(0) + between),
    )
    residue = moments._residue.max(0)
    return from_totals(totals, moments.fault, residue, diagonal=moments.diagonal, pooled=False)


def _total_with_first_sums(found: Moments, moments: Moments) -> Moments:
    centre, _ = split_first_sum(totals_of(found).mean)
    pooled = moments.replace(scatter=moments.scatter.sum(0, keepdims=True), pooled=True)
    first, (scatter,) = sums_about(Compensated(centre.value[None], centre.error[None]), pooled)
    sums = Sums(found.count, moments.weight.sum(), first.sum(0), scatter)
    return with_tangents_of_sums(found, sums, mergeable=True)


@jax.jit
def about_origin(moments: Moments) -> Moments:
    """The moments that the rows would have if their mean were known to be zero."""
    form = scatter_settings(moments)
    scatter = moments.scatter + scatter_of_steps(moments.weight, moments.mean, **form)
    totals = totals_of(moments)._replace(
        mean=Compensated.exactly(jnp.zeros_like(moments.mean)), scatter=Compensated.exactly(scatter)
    )
    return from_totals(totals, moments.fault, moments._residue, **form)
