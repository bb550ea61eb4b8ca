"""Stacks of moments, as ``vmap(compute)`` would give them: each member has its own fault."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mvjax._src.core import checks, faults, validators
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.status import Fault, Status
from mvjax._src.linalg.arithmetic import Compensated
from mvjax._src.moments import float_range
from mvjax._src.moments.record import (
    Moments,
    Totals,
    from_totals,
)
from mvjax._src.ops.class_sums import squares_in
from mvjax._src.ops.window_moments import WindowMoments


def nan_unless_valid(weights: Array) -> Array:
    """A bad weight becomes NaN, which then marks the weight of every member that holds it."""
    return jnp.where((weights >= 0) & (weights < jnp.inf), weights, jnp.nan)


def check_stack_size(X: Array, n_members: int, diagonal: bool, remedy: str) -> None:
    shape = (n_members, *X.shape[1:] * (1 if diagonal else 2))
    checks.size_limit("The stack of scatters", shape, working_dtype(X), remedy)


def checked_stack(
    parts: WindowMoments, count: Array, given: jnp.dtype, *causes: Fault, fades: bool = True
) -> Moments:
    """The stack, with each member's fault. ``given`` is the type that the rows came in."""

    def fault_of(weight: Array, count: Array, mean: Compensated, squares: Array) -> Fault:
        return faults.first(
            causes,
            faults.flag(jnp.isnan(weight), Status.BAD_WEIGHT),
            float_range.of_large_weights(weight),
            validators.of_sums(mean.value, squares),
            faults.flag_column(
                float_range.may_lose_integers(given, weight, mean.value, squares),
                Status.LARGE_INTEGERS,
            ),
            faults.flag(float_range.are_small(weight, count), Status.SMALL_WEIGHTS),
            float_range.of_columns(
                float_range.Spread.of(count, weight, mean, squares), fades=fades
            ),
        )

    weight, mean, scatter = parts
    count, squares = (
        count.astype(weight.dtype),
        scatter if scatter.ndim == 2 else squares_in(scatter),
    )
    return as_stack(parts, count, jax.vmap(fault_of)(weight, count, mean, squares))


def as_stack(parts: WindowMoments, count: Array, fault: Fault) -> Moments:
    weight, mean, scatter = parts
    exactly = Compensated.exactly
    totals = Totals(exactly(count.astype(weight.dtype)), exactly(weight), mean, exactly(scatter))
    return from_totals(totals, fault, diagonal=scatter.ndim == mean.value.ndim, pooled=False)
