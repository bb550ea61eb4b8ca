"""The moments of each group of rows."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Real

from mvjax._src.core import checks, faults
from mvjax._src.core.checks import Rows, Weights
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.moments.record import (
    Moments,
    merge,
)
from mvjax._src.moments.stacks import check_stack_size, checked_stack, nan_unless_valid
from mvjax._src.ops.class_moments import MomentsOf
from mvjax._src.ops.group_moments import group_moments
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.shards import on_shards
from mvjax._src.ops.window_moments import WindowMoments


@compiled("n_groups", "diagonal")
def by_group(
    X: Rows,
    groups: Real[ArrayLike, " n"],
    n_groups: int,
    *,
    weights: Weights = None,
    diagonal: bool = False,
) -> Moments:
    """The moments of each group of rows, as separate problems with a status each.

    ``jax.vmap`` of any ``from_moments`` turns them into a model for each group, and
    :func:`mvjax.per_group` scores each row by its own. For one model of several classes, use
    :func:`by_class`.

    Args:
        X: n × d rows, in any order.
        groups: Each row's group, from 0. A row with weight that is in no group might belong to
            any, so it gives them all the status ``BAD_LABEL``.
        n_groups: How many groups there are, those with no rows included.
        weights: How many copies of each row there are; by default one.
        diagonal: Keep the variances alone, at O(d) a row.

    Returns:
        A stack of ``n_groups`` moments, each what :func:`compute` gives for its rows.

    >>> normals = jax.vmap(mv.gaussian.from_moments)(mv.moments.by_group(X, y, 3))
    >>> normals.status.tolist()
    [0, 0, 0]
    """
    checks.whole_number("n_groups", n_groups, 1)
    X = checks.rows(X)
    batch = Batch(X, checks.per_row("groups", groups, X), checks.weights(weights, X))
    check_stack_size(X, n_groups, diagonal, "Take fewer groups at a time, or diagonal=True")

    def of_shard(_: None, batch: Batch) -> Moments:
        counted = batch.has_weight().astype(jnp.int32)
        stray = faults.first(batch._replace(weights=counted).value_checks(n_groups))
        if batch.weights is not None:
            batch = batch._replace(
                weights=nan_unless_valid(batch.weights_or_ones(working_dtype(X)))
            )
        count, *parts = group_moments(MomentsOf(n_classes=n_groups, diagonal=diagonal), batch)
        return checked_stack(WindowMoments._make(parts), count, X.dtype, stray, fades=False)

    return on_shards(of_shard, None, batch, merge)
