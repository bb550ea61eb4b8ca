"""Derivatives on every route, in every argument, inside its domain and at its bounds.

Each must match float64's finite differences, or be NaN; and inside the domain it may not be NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import blobs

from mvjax import discriminant, fisher, gaussian, moments, regression

INSIDE = {"weight": 0.7, "part": 0.9, "pooling": 0.3, "shrinkage": 0.2, "ridge": 0.1, "prior": 0.5}
BOUNDS = [("weight", 0), ("part", 0), ("pooling", 0), ("pooling", 1), ("shrinkage", 0)]
BOUNDS += [("shrinkage", 1), ("ridge", 0), ("prior", 0)]
SHAPES = {"rows": (48, 4), "merged": (48, 4), "wide": (24, 96)}
DUAL_AT_ZERO = "wrong, and not NaN: in a ridge of 0, and to second order in a weight of 0"


def loss_of(model, route, seed=0):
    """A smooth number from a fit. "weight" is that of one row, and "part" that of a whole third."""
    X, y = blobs(*SHAPES[route], seed=seed)
    queries, probe = X[:3] / 2 + X[3:6] / 2, np.random.default_rng(seed).random(3)
    thirds = np.split(np.arange(len(X)), 3)

    def fit(module, summarise, arrays, weights, *sizes, **options):
        if route != "merged":
            return module.fit(*arrays, *sizes, weights=weights, **options)
        a, b, c = (summarise(*(x[i] for x in arrays), *sizes, weights=weights[i]) for i in thirds)
        return module.from_moments(a.merge(b).merge(c), **options)

    def loss(at):
        weights = jnp.ones(len(X)).at[thirds[1]].set(at["part"]).at[0].set(at["weight"])
        options = {"shrinkage": at["shrinkage"], "ridge": at["ridge"]}
        if model == "normal":
            normal = fit(gaussian, moments.compute, (X,), weights, **options)
            return gaussian.logpdf(normal, queries) @ probe
        if model == "ridge":
            line = fit(
                regression, regression.joint_moments, (X, 1.0 * y), weights, ridge=at["ridge"]
            )
            return regression.predict(line, queries) @ probe
        if model == "fisher":
            return (
                fit(fisher, moments.by_class, (X, y), weights, 3, **options).eigenvalues @ probe[:2]
            )
        options |= {"kind": model, "pooling": at["pooling"], "priors": [at["prior"], 0.3, 0.4]}
        classifier = fit(discriminant, moments.by_class, (X, y), weights, 3, **options)
        return discriminant.predict_log_proba(classifier, queries)[:, 1] @ probe

    return loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "route"),
    [
        *((model, route) for model in ("quadratic", "normal") for route in SHAPES),
        *[("ridge", "rows"), ("ridge", "merged")],
        pytest.param("ridge", "wide", marks=pytest.mark.xfail(strict=True, reason=DUAL_AT_ZERO)),
        *[("linear", "wide"), ("naive_bayes", "merged"), ("fisher", "rows")],
    ],
)
def test_first_and_second_derivatives_are_right_or_nan(model, route):
    loss = loss_of(model, route)

    @jax.jit
    def along(at, step):
        def with_slope(at):
            return jax.jvp(loss, (at,), (step,))

        (value, slope), (_, curvature) = jax.jvp(with_slope, (at,), (step,))
        return jnp.array([value, slope, curvature])

    wrong = {}
    for name, start in [*INSIDE.items(), *BOUNDS]:
        step, h = {key: float(key == name) for key in INSIDE}, -1e-5 if start == 1 else 1e-5
        here, near, far = (
            np.asarray(along(INSIDE | {name: start + i * h}, step)) for i in range(3)
        )
        found, expected = here[1:], ((4 * near - 3 * here - far) / (2 * h))[:2]
        is_right = np.abs(found - expected) <= 1e-3 * (np.abs(expected) + np.abs(here[:2]))
        if not (is_right | (np.isnan(found) & (start != INSIDE[name]))).all():
            wrong[name, start] = found, expected
    assert wrong == {}
