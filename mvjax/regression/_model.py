"""The record, and prediction."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from mvjax import _checks, _status
from mvjax._checks import Points, Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels.blocks import map_points
from mvjax._kernels.distances import map_affine
from mvjax._record import Record, static
from mvjax._status import Fault, Status
from mvjax.moments import Moments

Targets = Real[ArrayLike, "n *t"]


class Regression(Record):
    """A fitted linear model. The target axis is absent if ``y`` had none.

    Attributes:
        coef: The slopes. Redundant columns share theirs, and constant columns get zero.
        intercept: The prediction at the origin.
        centre: The mean row, about which predictions are made so that offsets cost no digits.
        level: The prediction at ``centre``.
        whitener: W, with WᵀW the inverse covariance of the rows; None after a dual fit.
        rank: How many columns are neither constant nor redundant.
        condition: An estimate of the equilibrated normal equations' condition number.
        count: How many rows had a weight other than zero.
        weight: The sum of the weights.
        residual_ss: The weighted sum of squared residuals.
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
    ridge: Float[Array, ""]
    has_intercept: bool = static()


@compiled()
def predict(model: Regression, X: Points) -> Float[Array, "*n_and_t"]:
    """``X @ coef + intercept``."""
    d = model.centre.shape[-1]
    X = _checks.points(X, model, d)
    coef, level = model.coef.reshape(d, -1), _status.spoil(model.fault, model.level.ravel())
    values = map_points(lambda X: map_affine(X, model.centre, coef, level), X)
    return values if model.coef.ndim == 2 else values[..., 0]


def checked(X: Rows, y: Targets, weights: Weights) -> tuple[Array, Array, Array | None]:
    """Rows, targets as columns, and weights."""
    X, y = _checks.rows(X), _checks.real("y", y)
    if y.ndim not in (1, 2) or len(y) != len(X) or y.size == 0:
        raise ValueError(f"y must have shape ({len(X)},) or ({len(X)}, targets); got {y.shape}.")
    return X, y.reshape(len(X), -1), _checks.weights(weights, X)


def fault_of(moments: Moments, ridge: Array) -> Fault:
    """What can be wrong with a problem before it is solved."""
    empty = _status.flag(moments.weight <= 0, Status.TOO_FEW_ROWS)
    return _status.first(moments.fault, empty, _status.of_options(penalties=[ridge]))


@compiled("vector")
def finished(model: Regression, *, vector: bool) -> Regression:
    """Make a faulty model's coefficients NaN, and drop the target axis if ``y`` was a vector."""
    names = "coef", "intercept", "level", "residual_ss", "total_ss"
    fields = {name: _status.spoil(model.fault, getattr(model, name)) for name in names}
    return model.replace(
        **{name: jnp.squeeze(a, -1) if vector else a for name, a in fields.items()}
    )
