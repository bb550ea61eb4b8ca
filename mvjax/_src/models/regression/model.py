"""The record, and prediction."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from mvjax._src.core import checks, faults, validators
from mvjax._src.core.checks import Points, Rows, Weights
from mvjax._src.core.compiled import compiled
from mvjax._src.core.faulty_fields import nan_field_if_faulty
from mvjax._src.core.records import Record, internal, static
from mvjax._src.ops.affine import Affine, affine
from mvjax._src.ops.runtime.batch import Batch

Targets = Real[ArrayLike, "n *t"]


class Regression(Record):
    """A fitted linear model. The target axis is absent if ``y`` had none.

    Attributes:
        coef: The slopes. Redundant columns share theirs, and constant columns get zero.
        intercept: The prediction at the origin.
        centre: The mean row, about which predictions are made so that offsets cost no digits.
        level: The prediction at ``centre``.
        whitener: W, with WᵀW the inverse covariance of the rows; None after a dual fit,
            or with a ridge for each target.
        rank: How many directions have variance: the columns, less constant and redundant ones.
        condition: An estimate of the equilibrated normal equations' condition number.
        count: How many rows had a weight other than zero.
        weight: The sum of the weights.
        residual_ss: The weighted sum of squared residuals; NaN if rounding hides it, as it does in
            the moments of a fit that is nearly exact.
        total_ss: The same about the mean of ``y``, or about zero without an intercept.
    """

    coef: Float[Array, "d *t"]
    intercept: Float[Array, "*t"]
    centre: Float[Array, " d"]
    level: Float[Array, "*t"]
    whitener: Float[Array, "d d"] | None
    rank: Int[Array, ""]
    condition: Float[Array, ""]
    count: Float[Array, ""]
    weight: Float[Array, ""]
    residual_ss: Float[Array, "*t"]
    total_ss: Float[Array, "*t"]
    ridge: Float[Array, ""] | Float[Array, "*t"]
    has_intercept: bool = static()
    # For inference: the directions that the whitener leaves out, and the columns' variances.
    null_space: Float[Array, "d d"] | None = internal(default=None)
    variances: Float[Array, " d"] | None = internal(default=None)


@compiled()
def predict(model: Regression, X: Points) -> Float[Array, "*n_and_t"]:
    """``X @ coef + intercept``, computed about the mean row.

    Args:
        model: The regression.
        X: Points of d features, with any leading axes.

    Returns:
        A value for each point, or one for each target if ``y`` had columns.

    >>> mv.regression.predict(mv.regression.fit(X[:, :3], X[:, 3]), X[:, :3]).shape
    (150,)
    """
    d = model.centre.shape[-1]
    X = checks.points(X, model, d)
    coef, level = model.coef.reshape(d, -1), faults.nan_if_faulty(model.fault, model.level.ravel())
    values = affine.at_points(Affine(centre=model.centre, matrix=coef, offsets=level), X)
    return values if model.coef.ndim == 2 else values[..., 0]


def checked_batch(X: Rows, y: Targets, weights: Weights) -> Batch:
    """A user's rows, targets and weights, with the targets as columns."""
    X, y = checks.rows(X), checks.real("y", y)
    if y.ndim not in (1, 2) or len(y) != len(X) or y.size == 0:
        raise ValueError(f"y must have shape ({len(X)},) or ({len(X)}, targets); got {y.shape}.")
    return Batch(X, weights=checks.weights(weights, X), targets=y.reshape(len(X), -1))


def finished(model: Regression, factors: Array | None, *, vector: bool) -> Regression:
    """Make a faulty model's coefficients NaN, and drop the target axis if ``y`` was a vector."""
    if factors is not None:
        model = model.replace(
            fault=faults.first(validators.of_options(penalties=[factors]), model.fault)
        )
    names = "coef", "intercept", "level", "residual_ss", "total_ss"
    fields = {name: nan_field_if_faulty(model.fault, getattr(model, name)) for name in names}
    return model.replace(
        **{name: jnp.squeeze(a, -1) if vector else a for name, a in fields.items()}
    )
