"""A fit has no derivative in the weights of a class that has none.

Such a class appears at once with a mean, which depends on the ratios of the weights that rise. So
the change in the fit is not linear in them, and with given priors it is a jump.
"""

import jax
import jax.numpy as jnp

from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.transforms import is_traced, no_derivative_where, with_tangent_of
from mvjax._src.moments.record import Moments
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.intensity import Scatters
from mvjax._src.solvers.problem import Task
from mvjax._src.solvers.sources import Rereadable, RowsByPosterior


def undefined_in_absent_classes(
    task: Task, rows: Rereadable | None, scatters: Scatters | None
) -> tuple[Rereadable | None, Scatters | None]:
    """The same rows and scatters, with a derivative of NaN in those weights."""
    # A mixture's empty components stay empty, whatever moves.
    if task.n_classes == 1 or task.given or isinstance(rows, RowsByPosterior):
        return rows, scatters
    if isinstance(rows, Batch) and is_traced((rows.weights, rows.is_soft and rows.labels)):
        rows = _of_rows(rows, task.n_classes)
    if isinstance(scatters, Moments) and is_traced(scatters.weight):
        scatters = _of_moments(scatters)
    return rows, scatters


def _of_rows(rows: Batch, n_classes: int) -> Batch:
    labels, weights = rows.labels, rows.weights
    assert labels is not None
    if rows.is_soft:
        is_absent = ~rows.class_weights(n_classes, working_dtype(rows.X)).any(0)[None]
        counts = rows.weights_or_ones(bool)[:, None]
        enters = (is_absent & (labels != 0)).any(1)
        labels = no_derivative_where(is_absent & counts, labels)
    else:
        indices = rows.label_indices(n_classes)
        enters = ~jnp.zeros(n_classes, bool).at[indices].max(rows.has_weight())[indices]
    weights = None if weights is None else no_derivative_where(enters, weights)
    return rows._replace(labels=labels, weights=weights)


@jax.jit
def _of_moments(moments: Moments) -> Moments:
    weight = no_derivative_where(moments.weight == 0, moments.weight)
    # Covariances never read an absent class's weight, so the scatters carry its NaN to them.
    scatter = with_tangent_of(moments.scatter, moments.scatter + 0 * weight.sum())
    return moments.replace(weight=weight, scatter=scatter, _is_doubled=moments._is_doubled)
