"""Exact leave-one-out posteriors, by rank-one updates of one fit."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax._src.core import checks
from mvjax._src.core.checks import Labels, PerClass, Rows, Weights
from mvjax._src.core.compiled import staged
from mvjax._src.linalg import rank
from mvjax._src.models.discriminant.fitting import of_estimate
from mvjax._src.models.discriminant.kinds import task_of
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.discriminant.scores import classes_of
from mvjax._src.moments.record import Moments, degrees_of_freedom
from mvjax._src.ops.left_out_posteriors import FittedClasses, left_out_posteriors
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.centroids import centroids_of
from mvjax._src.solvers.estimator import estimate
from mvjax._src.solvers.regularisation import Regularisation


@staged("n_classes", "kind")
def leave_one_out(
    X: Rows,
    y: Labels,
    n_classes: int,
    *,
    kind: Literal["quadratic", "linear"] = "quadratic",
    weights: Weights = None,
    priors: PerClass | None = None,
    ddof: ArrayLike = 0,
) -> Float[Array, "n k"]:
    """Each row's log posteriors under the model fitted to the others, for one fit and one scoring.

    Args:
        X, n_classes, ddof: As in :func:`fit`.
        y: Each row's class, from 0. Soft labels are not taken.
        kind: ``"quadratic"`` or ``"linear"``.
        weights: Copies of each row. One copy is left out, or all of a weight under 1.
        priors: As in :func:`fit`. They stay at the full data's.

    Returns:
        n × k log posteriors; NaN for a row without which the covariance is singular.

    >>> int((mv.discriminant.leave_one_out(X, y, 3).argmax(1) != y).sum())
    4
    """
    checks.choice("kind", kind, ("quadratic", "linear"))
    rows = Batch.checked(X, y, weights)
    if rows.is_soft:
        raise ValueError(
            f"leave_one_out needs y to hold one value a row; got shape {jnp.shape(y)}. "
            "For soft labels, use cross_validate."
        )
    found = estimate(task_of(kind, n_classes), Regularisation(ddof=ddof), rows)
    return _score_left_out(of_estimate(found, kind, priors), found.problem.moments, rows, ddof)


@jax.jit
def _score_left_out(model: Discriminant, moments: Moments, rows: Batch, ddof: ArrayLike) -> Array:
    (ddof,) = checks.scalars(moments.mean, ddof=ddof)
    columns = centroids_of(moments.weight, model.means).class_columns(model.structure.variances)
    one_pass, two_passes = (
        rank.noise_share(
            model.structure.whitener_arrays(), rank.rounding_noise(*columns, passes)
        ).max(1)
        for passes in (1, 2)
    )
    classes = classes_of(model, "log_proba")
    fit = FittedClasses(
        classes=classes.replace(offsets=classes.offsets + model.structure.log_normaliser),
        weight=moments.weight,
        freedom=degrees_of_freedom(moments, ddof),
        ddof=ddof,
        # The fit took a second pass if the first left more noise than is tolerable.
        uncertainty=jnp.clip(
            jnp.sqrt(two_passes) / 8, jnp.minimum(one_pass, rank.tolerable_share(ddof))
        ),
    )
    return left_out_posteriors(fit, rows)
