"""Standard errors, tests and intervals, under independent normal errors.

Weights always enter the fit alike. They differ in what they say about the residual degrees of
freedom, which ``weighting`` states. ``"frequency"``: a weight counts copies of its row, so there
are Σw − p. ``"precision"``: a weight is an inverse error variance, as in R's ``lm``, so there are
(rows with a non-zero weight) − p.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from mvjax import _checks, _status
from mvjax._checks import Points, Weights
from mvjax._compiled import compiled
from mvjax._kernels.blocks import blocks, map_points, map_rows
from mvjax._kernels.distances import block_affine
from mvjax._kernels.products import matmul, sqrt
from mvjax._record import Record, static
from mvjax._status import Fault, Status
from mvjax.regression import _student
from mvjax.regression._model import Regression, predict


class Summary(Record):
    """A regression's table, which ``print`` lays out. The intercept, if any, comes first.

    Attributes:
        p: The two-sided p value of each coefficient's ``t``.
        sigma: The residual standard deviation.
        r2: The share of variance explained; about zero if there is no intercept.
        redundant: How many columns add nothing to the rank. Columns that depend on each other share
            their effect, so their tests, and intervals at rows that break the tie, mean nothing.
    """

    names: tuple[str, ...] = static()
    coef: Float[Array, "p *t"]
    stderr: Float[Array, "p *t"]
    t: Float[Array, "p *t"]
    p: Float[Array, "p *t"]
    sigma: Float[Array, "*t"]
    r2: Float[Array, "*t"]
    adjusted_r2: Float[Array, "*t"]
    df_residual: Float[Array, ""]
    redundant: Int[Array, ""]

    def __str__(self) -> str:
        if self.fault.ndim > 1:
            return repr(self)
        table = np.stack([self.coef, self.stderr, self.t, self.p], -1).reshape(
            len(self.names), -1, 4
        )
        totals = np.stack([self.sigma, self.r2, self.adjusted_r2], -1).reshape(-1, 3)
        width, lines = max(map(len, self.names)), []
        for target, (sigma, r2, adjusted) in enumerate(totals):
            lines += [f"Target {target}"] if len(totals) > 1 else []
            lines.append(f"{'':{width}} {'estimate':>12} {'std. error':>12} {'t':>9} {'p':>10}")
            for name, (coef, error, t, p) in zip(self.names, table[:, target], strict=True):
                lines.append(f"{name:{width}} {coef:12.5g} {error:12.5g} {t:9.4g} {p:10.3g}")
            freedom = np.asarray(self.df_residual)
            lines.append(f"Residual deviation {sigma:.4g} on {freedom:.10g} degrees of freedom")
            lines.append(f"R² {r2:.4f}, adjusted {adjusted:.4f}")
        if self.redundant:
            lines.append(
                f"Redundant columns: {self.redundant}. Terms that depend on each other share their "
                "effect, and their tests do not hold."
            )
        return "\n".join(lines)


class Interval(NamedTuple):
    """Predictions and their bounds."""

    fit: Float[Array, "*n_and_t"]
    lower: Float[Array, "*n_and_t"]
    upper: Float[Array, "*n_and_t"]


@compiled("weighting", "names")
def summary(
    model: Regression, *, weighting: str = "frequency", names: Sequence[str] | None = None
) -> Summary:
    """Coefficients with their standard errors and tests, and the fit as a whole.

    >>> print(mv.regression.summary(mv.regression.fit(X[:, :1], X[:, 1]), names=["length"]))
                  estimate   std. error         t          p
    intercept       3.4189      0.25356     13.48   1.55e-27
    length       -0.061885     0.042967     -1.44      0.152
    Residual deviation 0.4343 on 148 degrees of freedom
    R² 0.0138, adjusted 0.0072
    """
    variance, freedom, fault = _error_variance(model, weighting)
    d, whitener, coef = len(model.centre), _whitener(model), model.coef
    names = tuple(f"x{j}" for j in range(d)) if names is None else tuple(map(str, names))
    if len(names) != d:
        raise ValueError(f"names must have one entry for each of {d} features; got {len(names)}.")
    spread = jnp.square(whitener).sum(0)
    if model.has_intercept:
        at_origin = 1 + jnp.square(matmul(whitener, model.centre)).sum(keepdims=True)
        spread = jnp.concatenate([at_origin, spread])
        names, coef = ("intercept", *names), jnp.concatenate([model.intercept[None], coef])
    stderr = sqrt(jnp.outer(spread / model.weight, variance)).reshape(coef.shape)
    unexplained = model.residual_ss / model.total_ss
    return Summary(
        names=names,
        coef=coef,
        stderr=stderr,
        t=coef / stderr,
        p=_student.two_sided_p(coef / stderr, freedom),
        sigma=sqrt(variance),
        r2=1 - unexplained,
        adjusted_r2=1 - unexplained * (freedom + model.rank.astype(freedom.dtype)) / freedom,
        df_residual=freedom,
        redundant=d - model.rank,
        fault=fault,
    )


@compiled()
def leverage(model: Regression, X: Points, *, weights: Weights = None) -> Float[Array, "*n"]:
    """w·xᵀ(XᵀWX + ridge)⁻¹x for each row: on the training rows, the hat matrix's diagonal."""
    X = _checks.points(X, model, model.centre.shape[-1])
    # Redundant columns share their part of the whitener, which then is not triangular.
    params = model.centre, _whitener(model).T, jnp.zeros_like(model.centre)

    def block(params: Any, x: Array) -> Array:
        return jnp.square(block_affine(params, x)).sum(1)

    distance = map_points(lambda X: map_rows(block, params, X, blocks(X.shape[1])), X)
    values = (distance + float(model.has_intercept)) / model.weight.astype(distance.dtype)
    weights = _checks.weights(weights, X)
    return _status.spoil(
        model.fault, values if weights is None else values * weights.astype(values.dtype)
    )


@compiled("kind", "weighting")
def interval(
    model: Regression,
    X: Points,
    *,
    level: ArrayLike = 0.95,
    kind: str = "confidence",
    weights: Weights = None,
    weighting: str = "frequency",
) -> Interval:
    """Bounds on each row's expected value (``"confidence"``) or on a new one (``"prediction"``).

    ``weights`` are those of the new rows, whose errors have variance σ²/w.
    """
    _checks.choice("kind", kind, ("confidence", "prediction"))
    variance, freedom, _ = _error_variance(model, weighting)
    fit, spread = predict(model, X), leverage(model, X)
    weights = _checks.weights(weights, jnp.asarray(X))
    if kind == "prediction":
        spread += 1 if weights is None else 1 / weights.astype(spread.dtype)
    (level,) = _checks.scalars(freedom, level=level)
    reach = (_student.critical_value(level, freedom) * sqrt(variance)).astype(fit.dtype)
    half = jnp.outer(sqrt(spread), reach).reshape(fit.shape)
    return Interval(fit, fit - half, fit + half)


def _whitener(model: Regression) -> Array:
    if model.whitener is None:
        raise ValueError("Inference needs more rows than features, and one ridge for all targets.")
    return model.whitener


def _error_variance(model: Regression, weighting: str) -> tuple[Array, Array, Fault]:
    _checks.single(model)
    _checks.choice("weighting", weighting, ("frequency", "precision"))
    rows = model.weight if weighting == "frequency" else model.count
    freedom = rows - model.rank.astype(rows.dtype) - float(model.has_intercept)
    fault = _status.first(
        model.fault,
        _status.flag(model.ridge != 0, Status.PENALISED),
        _status.flag(freedom <= 0, Status.NO_FREEDOM),
    )
    return _status.spoil(fault, model.residual_ss / freedom), freedom, fault
