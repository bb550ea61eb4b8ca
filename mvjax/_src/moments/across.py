"""Moments merged over a mapped axis."""

import functools
from collections.abc import Hashable

import jax
from jax import lax

from mvjax._src.core import checks
from mvjax._src.core.compiled import compiled
from mvjax._src.core.transforms import varying_like, with_jvp
from mvjax._src.moments.record import Moments, merge, sums_about, totals_of, with_tangents_of_sums
from mvjax._src.ops.class_moments.empty import split_first_sum
from mvjax._src.ops.class_sums import Sums
from mvjax._src.ops.runtime.shards import merge_stack, on_every_device


def merge_across(moments: Moments, axis_name: Hashable) -> Moments:
    """The exact merge over a mapped axis, where batch norm would use ``lax.pmean``.

    An average of the members' variances would leave out the spread of their means. Each device
    gathers the moments of all members, and merges them in order.

    Args:
        moments: This member's moments, of any form. They may have no rows, or none of some class.
        axis_name: The name of an axis of ``vmap``, ``shard_map`` or ``pmap``, or a tuple of names.

    Returns:
        The moments of all members' rows, with the first fault of any. They are the same in every
        member, so they suit ``out_axes=None`` and ``out_specs=P()``.

    >>> def whole(rows):
    ...     return mv.moments.merge_across(mv.moments.compute(rows), "part")
    >>> jax.vmap(whole, out_axes=None, axis_name="part")(X.reshape(3, 50, 4)).weight.tolist()
    150.0
    """
    checks.record("moments", moments, Moments)
    for name in reversed(axis_name if isinstance(axis_name, tuple) else (axis_name,)):
        index = lax.axis_index(name)
        # Where JAX does not track what varies, an invariant gather has the wrong transpose.
        to = "invarying" if jax.typeof(index).manual_axis_type.varying else "varying"
        stack = lax.all_gather(varying_like(moments, (moments, index)), name, to=to)
        moments = _merge_members(on_every_device(stack))
    return moments


@compiled()
def _merge_members(stack: Moments) -> Moments:
    # The rule is outside the scan, which would drop that of `merge` at second order.
    return with_jvp(functools.partial(merge_stack, merge), _summed_about)(stack)


def _summed_about(found: Moments, stack: Moments) -> Moments:
    """``found``, with the derivatives of the members' sums about its mean."""
    centre, _ = split_first_sum(totals_of(found).mean)
    each = stack.weight, *jax.vmap(sums_about, (None, 0))(centre, stack)
    return with_tangents_of_sums(
        found, Sums(found.count, *(a.sum(0) for a in each)), mergeable=True
    )
