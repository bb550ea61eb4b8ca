"""Derivatives on every route, in every argument, inside its domain and at its bounds.

Each must match float64's finite differences, or be NaN; and inside the domain it may not be NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import blobs, close

from mvjax import discriminant, fisher, gaussian, moments, regression

INSIDE = {"weight": 0.7, "part": 0.9, "pooling": 0.3, "shrinkage": 0.2, "ridge": 0.1, "prior": 0.5}
BOUNDS = [("weight", 0), ("part", 0), ("pooling", 0), ("pooling", 1), ("shrinkage", 0)]
BOUNDS += [("shrinkage", 1), ("ridge", 0), ("prior", 0)]
SHAPES = {"rows": (48, 4), "merged": (48, 4), "wide": (24, 96)}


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
        *((model, route) for model in ("quadratic", "normal", "ridge") for route in SHAPES),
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


def slopes_and_curvature(function):
    """Along a line from 0, in reverse and then forward mode; and by one-sided differences."""
    both, h = jax.jit(lambda t: jax.jvp(jax.value_and_grad(function), (t,), (1.0,))), 1e-5
    here, near, far = (np.array(both(t)[0]) for t in (0.0, h, 2 * h))
    return [here[1], *both(0.0)[1]], ((4 * near - 3 * here - far) / (2 * h))[[0, 0, 1]]


@pytest.mark.parametrize(
    "case", ["zeros", "own ridges", "no intercept", "one-hot", "no ridge", "low rank"]
)
def test_wide_regressions_have_first_and_second_derivatives_in_everything_at_once(case):
    rng = np.random.default_rng(0)
    (X, step), (Y, probe) = rng.standard_normal((2, 12, 20)), rng.standard_normal((2, 12, 2))
    weights, factors, rises = np.arange(12.0) % 4, np.arange(20.0) % 7, rng.random(20)
    ridge = {"own ridges": np.array([0.5, 9]), "no ridge": 0, "low rank": 0}.get(case, 0.5)
    if case == "one-hot":  # unpenalised, and redundant beside the intercept
        X[:, ::7], step[:, ::7], rises[::7] = np.eye(3)[np.arange(12) % 3], 0, 0
    if not np.any(ridge):
        weights += 1

    def loss(t):
        rows = X + t * step
        model = regression.fit(
            rows[:, :5] @ rows[:5] if case == "low rank" else rows,
            Y + t * probe,
            weights=weights + t * rises[:12],
            ridge=ridge * (1 + t) if np.any(ridge) else 0.0,
            penalty_factor=factors + t * rises,
            intercept=case != "no intercept",
        )
        squares = model.residual_ss.sum() + model.total_ss.sum() / 10
        return (regression.predict(model, step + 1) * probe).sum() + squares

    np.testing.assert_allclose(*slopes_and_curvature(loss), rtol=1e-5)


def test_wide_slopes_jump_as_a_ridge_or_with_none_a_weight_rises_from_zero():
    (X, y), weights = blobs(12, 20), np.arange(12.0) % 4

    def loss(at):
        return regression.fit(X, 1.0 * y, weights=at[1:], ridge=at[0]).coef.sum()

    at = np.r_[0, weights]
    for derivative in jax.jacfwd, jax.jacrev:
        assert (np.isnan(jax.jit(derivative(loss))(at)) == (at == 0)).all()


@pytest.mark.parametrize("route", ["rows", "soft", "moments", "wide"])
def test_only_the_weights_of_an_absent_class_have_no_derivative(route):
    X, y = blobs(*SHAPES["wide" if route == "wide" else "rows"])
    weights = np.where(y == 2, 0, np.arange(len(y)) % 4.0)

    def loss(weights):  # no row has the label 3
        options = {"kind": "linear", "ridge": 9.0}
        if route == "moments":
            summary = moments.by_class(X, y, 4, weights=weights)
            model = discriminant.from_moments(summary, **options)
        else:
            labels = np.eye(4)[y] if route == "soft" else y
            model = discriminant.fit(X, labels, 4, weights=weights, **options)
        return discriminant.predict_log_proba(model, X[:3])[:, 0].sum()

    step, loss = 1.0 * (y != 2), jax.jit(loss)
    expected = (loss(weights + 1e-7 * step) - loss(weights)) / 1e-7
    for derivative in jax.jacfwd, jax.jacrev:
        found = np.asarray(jax.jit(derivative(loss))(weights))
        assert (np.isnan(found) == (y == 2)).all()
        np.testing.assert_allclose(found[y != 2].sum(), expected, rtol=1e-4)


@pytest.mark.parametrize("shrinkage", [0.2, "oas"])
def test_a_far_row_of_no_weight_has_its_derivative_among_wide_rows(shrinkage):
    (X, y), weights = blobs(*SHAPES["wide"]), np.r_[0, np.ones(23)]

    @jax.jit
    @jax.grad
    def slopes(weights, X):
        model = discriminant.fit(X, y, 3, weights=weights, shrinkage=shrinkage)
        return discriminant.predict_log_proba(model, X[1:4] / 2 + X[4:7] / 2)[:, 1].sum()

    def at(distance, dtype):
        rows = np.r_[distance * X[:1], X[1:]]
        return slopes(weights.astype(dtype), rows.astype(dtype))

    for distance in 1e6, 1e12:  # far out, the derivative grows as the distance squared
        found, near = at(distance, "f"), at(1e5, "d")
        np.testing.assert_allclose(found[0], near[0] * (distance / 1e5) ** 2, rtol=2e-3)
        close(found[1:], near[1:], 1e-3)


@pytest.mark.parametrize("model", ["regression", "linear"])
def test_a_change_that_breaks_a_redundancy_counts_by_its_part_that_does_not(model):
    (X, y), rng = blobs(48, 3), np.random.default_rng(0)
    X, step = np.c_[X, 2 * X[:, 0] + X[:, 1]], rng.standard_normal((48, 4))
    within = X - np.array([X[y == k].mean(0) for k in y])
    units = (X if model == "regression" else within).std(0)

    @jax.jit
    def outputs(rows):
        if model == "regression":
            return regression.fit(rows, 1.0 * y).coef
        return discriminant.predict_log_proba(discriminant.fit(rows, y, 3, kind=model), X[:4])

    def nearest_of_rank_three(rows):
        left, values, right = np.linalg.svd((rows - rows.mean(0)) / units, False)
        return (left[:, :3] * values[:3]) @ right[:3] * units + rows.mean(0)

    ahead, behind = (outputs(nearest_of_rank_three(X + h * step)) for h in (1e-6, -1e-6))
    close(jax.jvp(outputs, (X,), (step,))[1], (ahead - behind) / 2e-6, 1e-5)


def test_a_wide_path_has_no_first_or_mixed_derivative_in_a_weight_of_zero():
    (X, y), weights = blobs(12, 20), np.arange(12.0) % 4

    def slope_in_the_ridge(weights):
        def error(ridge):
            return regression.ridge_path(X, 1.0 * y, ridge[None], weights=weights).loo_error[0]

        return jnp.array(jax.jvp(error, (jnp.array(2.0),), (jnp.array(1.0),)))

    for derivative in jax.jacfwd, jax.jacrev:
        found = jax.jit(derivative(slope_in_the_ridge))(weights)
        assert (np.isnan(found) == (weights == 0)).all()


@pytest.mark.parametrize("model", ["fisher", "linear", "quadratic"])
def test_what_redundant_columns_share_follows_the_redundancy(model):
    (X, y), rng = blobs(48, 3), np.random.default_rng(0)
    queries, probe = rng.standard_normal((2, 5, 5))  # off the rows' subspace

    def loss(t):
        rows = jnp.c_[X, (2 + t) * X[:, 0] + X[:, 1], np.ones(48)]
        weights = 1 + t * (np.arange(48.0) % 5)
        if model == "fisher":
            return (fisher.fit(rows, y, 3, weights=weights).directions * probe[:, :2]).sum()
        classifier = discriminant.fit(rows, y, 3, weights=weights, kind=model)
        return (discriminant.predict_log_proba(classifier, queries) * probe[:, :3]).sum()

    np.testing.assert_allclose(*slopes_and_curvature(loss), rtol=1e-5)


def with_two_moving_redundancies(X, t):
    return jnp.c_[X, (2 + t) * X[:, 0] + X[:, 1], np.ones(len(X)), 30 * X[:, 2] + (9 + t) * X[:, 0]]


@pytest.mark.parametrize("kind", ["linear", "quadratic"])
def test_densities_follow_a_redundancy(kind):
    (X, y), probe = blobs(48, 3), np.random.default_rng(0).random((5, 3))

    def loss(t):
        rows = with_two_moving_redundancies(X, t)
        model = discriminant.fit(rows, y, 3, weights=1 + t * (np.arange(48.0) % 5), kind=kind)
        values = discriminant.log_joint(model, rows[:5]) + discriminant.scores(model, rows[:5])
        own = gaussian.logpdf(discriminant.component(model, 1), rows[0])
        return (values * probe).sum() + own + discriminant.coefficients(model).constant[0]

    np.testing.assert_allclose(*slopes_and_curvature(loss), rtol=1e-5)


@pytest.mark.parametrize("score", [discriminant.predict_log_proba, discriminant.log_joint])
def test_gaps_in_redundant_columns_follow_the_redundancy(score):
    X, y = blobs(48, 3)

    def loss(t):
        rows = with_two_moving_redundancies(X, t)
        gappy = rows[:2].at[0, 0].set(jnp.nan).at[1, :2].set(jnp.nan)
        model = discriminant.fit(rows, y, 3, weights=1 + t * (np.arange(48.0) % 5))
        return score(model, gappy, missing="marginalize")[:, 2].sum()

    np.testing.assert_allclose(*slopes_and_curvature(loss), rtol=1e-4)


@pytest.mark.parametrize("units", [[1, 1, 1, 1], [1, 1, 1, 1e8], [1, 0.1, 1e8, 1]])
def test_a_singular_normals_density_follows_a_redundancy_in_any_units(units):
    X = blobs(48, 3)[0]

    def loss(t):
        rows = jnp.c_[X, (2 + t) * X[:, 0] + X[:, 1]] * np.array([units], float)
        return gaussian.logpdf(gaussian.fit(rows, allow_singular=True), rows).mean()

    np.testing.assert_allclose(*slopes_and_curvature(loss), rtol=1e-4)


def test_a_singular_normals_results_follow_a_redundancy_or_have_no_derivative():
    X, key = blobs(48, 3)[0], jax.random.key(0)

    @jax.jit
    def results(t):
        rows = with_two_moving_redundancies(X, t)
        normal = gaussian.fit(rows, allow_singular=True)
        line = gaussian.fit(jnp.c_[X[:, 0], (2 + t) * X[:, 0]], allow_singular=True)
        constant = gaussian.fit(rows[:, ::-1][:, 1:5], allow_singular=True)
        gappy = rows[:2].at[0, 2].set(jnp.nan).at[1, 0].set(jnp.nan)
        return {
            "density": gaussian.logpdf(normal, rows[:2]),
            "with gaps": gaussian.logpdf(normal, gappy, missing="marginalize"),
            "draws": gaussian.sample(key, line, 2),
            "beside a constant": gaussian.whiten(constant, rows[:2, ::-1][:, 1:5]),
            "whitened": gaussian.whiten(normal, rows[:2]),
        }

    _, slopes = jax.jvp(results, (0.0,), (1.0,))
    assert np.isnan(slopes.pop("whitened")).any()
    for name, slope in slopes.items():
        close(slope, (results(1e-6)[name] - results(-1e-6)[name]) / 2e-6, 1e-6)
