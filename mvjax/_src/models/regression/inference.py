"""Standard errors, tests and intervals, under independent normal errors.

Weights always enter the fit alike. They differ in what they say about the residual degrees of
freedom, which ``weighting`` states. ``"frequency"``: a weight counts copies of its row, so there
are Σw − p. ``"precision"``: a weight is an inverse error variance, as in R's ``lm``, so there are
(rows with a non-zero weight) − p.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from mvjax._src.core import checks, faults, options
from mvjax._src.core.branching import refine_if
from mvjax._src.core.checks import Points, Weights
from mvjax._src.core.compiled import compiled
from mvjax._src.core.records import Record, static
from mvjax._src.core.status import Fault, Status
from mvjax._src.linalg.arithmetic import matmul, safe_sqrt
from mvjax._src.models import tails
from mvjax._src.models.regression.model import Regression, predict
from mvjax._src.models.regression.redundancy import nan_off_the_rows, undetermined_terms
from mvjax._src.ops.affine import Affine, affine

Weighting = Literal["frequency", "precision"]


class Summary(Record):
    """A regression's table, which ``print`` lays out. The intercept, if any, comes first.

    Attributes:
        p: The two-sided p value of each coefficient's ``t``.
        sigma: The residual standard deviation.
        r2: The share of variance explained; about zero if there is no intercept.
        redundant: How many columns add nothing to the rank. Terms that cannot be told apart share
            their effect, and their errors and tests are NaN.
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
                f"Redundant columns: {self.redundant}. Terms that cannot be told apart share their "
                "effect, and have no tests."
            )
        return "\n".join(lines)


class Interval(NamedTuple):
    """Predictions and their bounds."""

    fit: Float[Array, "*n_and_t"]
    lower: Float[Array, "*n_and_t"]
    upper: Float[Array, "*n_and_t"]


@compiled("weighting", "names")
def summary(
    model: Regression, *, weighting: Weighting = "frequency", names: Sequence[str] | None = None
) -> Summary:
    """Coefficients with their standard errors and tests, and the fit as a whole.

    Args:
        model: A regression with no ridge, fitted to more rows than features.
        weighting: Whether weights count copies (``"frequency"``), or are inverse error variances
            (``"precision"``). This sets the residual degrees of freedom.
        names: A name for each feature.

    Returns:
        The table, which ``print`` lays out.

    >>> print(mv.regression.summary(mv.regression.fit(X[:, :1], X[:, 1]), names=["length"]))
                  estimate   std. error         t          p
    intercept       3.4189      0.25356     13.48   1.55e-27
    length       -0.061885     0.042967     -1.44      0.152
    Residual deviation 0.4343 on 148 degrees of freedom
    R² 0.0138, adjusted 0.0072
    """
    sigma, freedom, fault = _error_deviation(model, weighting)
    d, whitener, coef = len(model.centre), _whitener(model), model.coef
    names = tuple(f"x{j}" for j in range(d)) if names is None else tuple(map(str, names))
    if len(names) != d:
        raise ValueError(f"names must have one entry for each of {d} features; got {len(names)}.")
    variance_factor = jnp.square(whitener).sum(0)
    if model.has_intercept:
        at_origin = 1 + jnp.square(matmul(whitener, model.centre)).sum(keepdims=True)
        variance_factor = jnp.concatenate([at_origin, variance_factor])
        names, coef = ("intercept", *names), jnp.concatenate([model.intercept[None], coef])
    stderr = jnp.outer(safe_sqrt(variance_factor) / jnp.sqrt(model.weight), sigma)
    stderr = stderr.reshape(coef.shape)
    undetermined = jnp.expand_dims(undetermined_terms(model), range(1, coef.ndim))
    t = coef / jnp.where(undetermined, 1, stderr)
    stderr, t, p = (
        jnp.where(undetermined, jnp.nan, a) for a in (stderr, t, tails.two_sided_p(t, freedom))
    )
    unexplained = model.residual_ss / model.total_ss
    return Summary(
        names=names,
        coef=coef,
        stderr=stderr,
        t=t,
        p=p,
        sigma=sigma,
        r2=1 - unexplained,
        adjusted_r2=1 - unexplained * (freedom + model.rank.astype(freedom.dtype)) / freedom,
        df_residual=freedom,
        redundant=d - model.rank,
        fault=fault,
    )


@compiled()
def leverage(model: Regression, X: Points, *, weights: Weights = None) -> Float[Array, "*n"]:
    """w·xᵀ(XᵀWX + ridge)⁻¹x: on the training rows, the diagonal of the hat matrix.

    Args:
        model: A regression fitted to more rows than features.
        X: Points of d features, with any leading axes.
        weights: Each point's w; by default 1.

    Returns:
        A value for each point; NaN for one that breaks a redundancy among the model's columns.

    >>> model = mv.regression.fit(X[:, :3], X[:, 3])
    >>> round(float(mv.regression.leverage(model, X[:, :3]).sum()), 3)
    4.0
    """
    X = checks.points(X, model, model.centre.shape[-1])
    # Redundant columns share their part of the whitener, which then is not triangular.
    whitening = Affine(centre=model.centre, matrix=_whitener(model).T, output="squared_norms")
    distance = affine.at_points(whitening, X)
    if options.current().refine:
        distance = refine_if(model.rank < len(model.centre), nan_off_the_rows, distance, model, X)
    else:
        distance = nan_off_the_rows(distance, model, X)
    values = (distance + float(model.has_intercept)) / model.weight.astype(distance.dtype)
    weights = checks.weights(weights, X)
    return faults.nan_if_faulty(
        model.fault, values if weights is None else values * weights.astype(values.dtype)
    )


@compiled("kind", "weighting")
def interval(
    model: Regression,
    X: Points,
    *,
    level: ArrayLike = 0.95,
    kind: Literal["confidence", "prediction"] = "confidence",
    weights: Weights = None,
    weighting: Weighting = "frequency",
) -> Interval:
    """Bounds on predictions, under independent normal errors.

    Args:
        model: A regression with no ridge, fitted to more rows than features.
        X: Points of d features, with any leading axes.
        level: The probability that the bounds hold. Outside (0, 1), they are NaN.
        kind: ``"confidence"`` bounds the expected value, and ``"prediction"`` a new observation.
        weights: Those of the new rows, whose errors have variance σ²/w.
        weighting: As in :func:`summary`.

    Returns:
        The predictions, and their lower and upper bounds. Those are NaN where :func:`leverage` is.

    >>> model = mv.regression.fit(X[:, :3], X[:, 3])
    >>> fit, lower, upper = mv.regression.interval(model, X[:, :3])
    >>> bool((lower < upper).all())
    True
    """
    checks.choice("kind", kind, ("confidence", "prediction"))
    sigma, freedom, _ = _error_deviation(model, weighting)
    fit, variance_factor = predict(model, X), leverage(model, X)
    weights = checks.weights(weights, jnp.asarray(X))
    if kind == "prediction":
        variance_factor += 1 if weights is None else 1 / weights.astype(fit.dtype)
    (level,) = checks.scalars(freedom, level=level)
    half_width = (tails.critical_value(level, freedom) * sigma).astype(fit.dtype)
    half = jnp.outer(safe_sqrt(variance_factor), half_width).reshape(fit.shape)
    return Interval(fit, fit - half, fit + half)


def _whitener(model: Regression) -> Array:
    if model.whitener is None:
        raise ValueError("Inference needs more rows than features, and one ridge for all targets.")
    return model.whitener


def _error_deviation(model: Regression, weighting: Weighting) -> tuple[Array, Array, Fault]:
    checks.not_a_stack(model)
    checks.choice("weighting", weighting, ("frequency", "precision"))
    rows = model.weight if weighting == "frequency" else model.count
    freedom = rows - model.rank.astype(rows.dtype) - float(model.has_intercept)
    fault = faults.first(
        model.fault,
        faults.flag(model.ridge != 0, Status.PENALISED),
        faults.flag(freedom <= 0, Status.NO_FREEDOM),
    )
    # Roots come first, since a tiny target's variance may underflow.
    sigma = faults.nan_if_faulty(fault, safe_sqrt(model.residual_ss) / jnp.sqrt(freedom))
    unresolved = faults.flag(jnp.isnan(model.residual_ss), Status.SMALL_RESIDUALS)
    return sigma, freedom, faults.first(fault, unresolved)
