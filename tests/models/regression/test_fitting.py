import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures
from support import IRIS, WEIGHTS, blobs, check_derivatives, close, repeated

import mvjax as mv
from mvjax import estimators as E
from mvjax import regression
from mvjax.estimators import LinearRegression

X, y = blobs()[0], IRIS[:, 0] + blobs()[0] @ [1, -2, 0.5, 0]
WIDE = np.random.default_rng(0).standard_normal((12, 32))


def exact(X, y):
    """The intercept and slopes, to 80 digits."""
    with mpmath.workdps(80):
        A = mpmath.matrix(np.c_[np.ones(len(X)), X].tolist())
        return np.array(mpmath.lu_solve(A.T * A, A.T * mpmath.matrix(y.tolist())).tolist(), float)[
            :, 0
        ]


def digits(intercept, coef, expected):
    return -np.log10(np.abs(np.r_[float(intercept), coef] / expected - 1).max() + 1e-16)


@pytest.mark.parametrize(
    ("solver", "intercept"), [("normal", True), ("normal", False), ("qr", True)]
)
def test_weighted_ridge_of_several_targets(solver, intercept):
    expected = Ridge(3.0, fit_intercept=intercept).fit(X, IRIS, WEIGHTS)
    model = regression.fit(X, IRIS, weights=WEIGHTS, ridge=3.0, intercept=intercept, solver=solver)
    close(model.coef, expected.coef_.T)
    close(regression.predict(model, X), expected.predict(X))
    close(model.residual_ss, WEIGHTS @ (IRIS - expected.predict(X)) ** 2)


@pytest.mark.quick
def test_from_moments_equals_fit():
    model = regression.from_moments(mv.moments.compute(np.c_[X, y]))
    assert digits(model.intercept, model.coef, exact(X, y)) > 12


@pytest.mark.parametrize("ridge", [0.5, 0.0])
def test_dual_equals_primal(ridge):
    """With no ridge, both take the least norm in equilibrated columns."""
    rows, target, weights = WIDE[:, 1:] * np.logspace(-1, 1, 31), WIDE[:, 0], WEIGHTS[:12]
    dual = regression.fit(rows, target, weights=weights, ridge=ridge)
    rows3, target3 = repeated(3 * weights, rows, target)
    assert len(rows3) > 31
    primal = regression.fit(rows3, target3, ridge=3 * ridge)
    scale = 1 if ridge else rows3.std(0)
    centred = (rows3 - rows3.mean(0)) / scale
    gram = centred.T @ centred + 3 * ridge * np.eye(31)
    expected = np.linalg.pinv(gram, 1e-10) @ centred.T @ target3 / scale
    close(dual.coef, expected, 1e-9)
    close(primal.coef, expected, 1e-9)


def test_dual_with_duplicated_rows_averages_their_targets():
    rows, target = WIDE[np.arange(12) % 11, 1:], WIDE[:, 0]
    model = regression.fit(rows, target, weights=np.ones(12), ridge=0.0)
    middle = target[[0, 11]].mean()
    close(regression.predict(model, rows), np.r_[middle, target[1:11], middle])
    assert model.rank == 10


@pytest.mark.rounding
def test_refinement_restores_digits_that_moments_alone_lose():
    x = np.arange(150.0) / 7
    rows = x[:, None] ** np.arange(1, 6)
    target = 1 + rows.sum(1)
    model = regression.fit(rows, target)
    assert digits(model.intercept, model.coef, exact(rows, target)) > 9


@pytest.mark.rounding
def test_past_the_normal_equations_moments_say_so_and_rows_serve():
    x = np.linspace(-9, -3, 150)
    rows, target = x[:, None] ** np.arange(1, 11), np.sin(x) + IRIS[:, 0] / 100
    model = regression.from_moments(regression.joint_moments(rows, target))
    with pytest.raises(ValueError, match="Fit from the rows"):
        mv.check(model)
    assert np.isnan(model.coef).all()
    expected, wrapper = exact(rows, target), LinearRegression().fit(rows, target)
    for solver in "normal", "qr":
        model = regression.fit(rows, target, solver=solver)
        assert digits(model.intercept, model.coef, expected) > 6
    assert digits(wrapper.intercept_, wrapper.coef_, expected) > 6
    streamed = LinearRegression().partial_fit(rows, target)
    with pytest.raises(ValueError, match="ill-conditioned"):
        streamed.predict(rows)


@pytest.mark.parametrize(
    ("rows", "target"), [(X * [1e4, 1, 1, 1e-3], y), (WIDE[:, 1:], WIDE[:, 0])]
)
def test_ridge_path_equals_refitting(rows, target):
    ridges, weights = [0.01, 1.0, 100.0], WEIGHTS[: len(rows)]
    path = regression.ridge_path(rows, target, ridges, weights=weights)
    for ridge, coef, error in zip(ridges, path.coef, path.loo_error, strict=True):
        close(coef, Ridge(ridge, solver="svd").fit(rows, target, weights).coef_, 1e-9)
        errors = [
            Ridge(ridge, solver="svd")
            .fit(rows, target, weights - (np.arange(len(rows)) == i))
            .predict(rows[[i]])[0]
            - target[i]
            for i in weights.nonzero()[0]
        ]
        close(error, np.average(np.square(errors), weights=weights[weights > 0]), 1e-9)


def test_feature_expansions():
    close(
        regression.polynomial_features(X, 3),
        PolynomialFeatures(3, include_bias=False).fit_transform(X),
    )
    x = X[:, 0]
    features = regression.basis_features(x, [jnp.sin, jnp.exp, jnp.cos, lambda x: x])
    model = regression.fit(
        features, 1 + 2 * np.sin(x) - np.exp(x) + 3 * x, weights=WEIGHTS, intercept=True
    )
    close(model.coef, [2, -1, 0, 3])


def test_a_dual_solution_that_misses_the_normal_equations_has_a_status(monkeypatch):
    """A library's solver may return anything for a problem that it cannot resolve."""
    rows, target = WIDE[np.arange(12) % 11, 1:], WIDE[:, 0]
    svd = jnp.linalg.svd

    def truncated(a, **options):
        left, values, right = svd(a, **options)
        return left, jnp.where(values > values[0] / 2, values, 0), right

    monkeypatch.setattr(jnp.linalg, "svd", truncated)
    jax.clear_caches()
    model = regression.fit(rows, target)
    jax.clear_caches()
    assert model.status == mv.Status.ILL_CONDITIONED
    assert np.isnan(model.coef).all()


def test_moments_of_a_small_direction_that_the_target_follows_have_a_status():
    rows = np.c_[X[:, 0], X[:, 0] + 1e-4 * X[:, 1]].astype(np.float32)
    summary = regression.joint_moments(rows, X[:, 1].astype(np.float32))
    assert regression.from_moments(summary).status == mv.Status.ILL_CONDITIONED


def test_regression_recovers_every_coefficient():
    x = np.linspace(200, 300, 150)
    for X, coef in [
        (blobs(d=3)[0] * [1e7, 1, 1], [2e-7, 3, -1]),
        (np.c_[x, x**2, x**3], [1, -0.02, 3e-5]),
    ]:
        y = 5 + X @ coef
        np.testing.assert_allclose(regression.fit(X, y).coef, coef, rtol=1e-9)
        np.testing.assert_allclose(E.LinearRegression().fit(X, y).coef_, coef, rtol=1e-9)


def test_gradient_through_weightless_rows_of_nan():
    def function(X):
        X = jnp.where((WEIGHTS == 0)[:, None], jnp.nan, 0) + X
        coef = regression.fit(X[:, 1:], X[:, 0], weights=WEIGHTS).coef
        return jnp.append(coef, mv.covariance(X, weights=WEIGHTS))

    check_derivatives(function, IRIS)


@pytest.mark.rounding
@pytest.mark.parametrize("offset", [0, 30, 1000, 10_000])
@pytest.mark.parametrize("extra", ["none", "twin", "ones"])
def test_moments_far_from_the_origin_regress_through_it(offset, extra):
    rng = np.random.default_rng(0)
    rows = np.float32(offset + rng.standard_normal((200, 2)))
    target = np.float32(rows @ [3, -1] + 0.1 * rng.standard_normal(200))
    rows = np.c_[rows, {"none": rows[:, :0], "twin": rows[:, 1], "ones": 1 + 0 * target}[extra]]
    expected, *_ = np.linalg.lstsq(np.float64(rows), np.float64(target), 1e-10)
    squares = np.square(target - rows @ expected).sum()
    summary = regression.joint_moments(rows, target)
    model = regression.from_moments(summary, intercept=False)
    close(model.coef[:2], expected[:2], 1e-3)
    close(model.residual_ss, squares, 1e-2)
    if (offset, extra) != (10_000, "twin"):  # whose rows are SWAMPED
        close(regression.fit(rows, target, intercept=False).residual_ss, squares, 1e-2)
    traced = jax.jit(lambda m: regression.from_moments(m, intercept=False))(summary)
    close(traced.coef[:2], expected[:2], 1e-3)


def test_a_direction_that_the_scatter_itself_hides_has_a_status_through_the_origin():
    rows = np.float32(10 + np.c_[X[:, 0], X[:, 0] + 1e-4 * X[:, 1]])
    summary = regression.joint_moments(rows, np.float32(20 + 2 * X[:, 0] + X[:, 1]))
    assert regression.from_moments(summary, intercept=False).status == mv.Status.ILL_CONDITIONED


def test_derivatives_of_moments_through_the_origin():
    def function(X, weights):
        summary = regression.joint_moments(X[:, 1:] + 50, X[:, :1] + 50, weights=weights)
        model = regression.from_moments(summary, intercept=False, ridge=0.1)
        return jnp.hstack([model.coef, model.residual_ss / 100, model.total_ss / 1e6])

    check_derivatives(function, X, WEIGHTS + 1)
