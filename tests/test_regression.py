import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures
from support import IRIS, WEIGHTS, blobs, close, repeated

import mvjax as mv
from mvjax import regression
from mvjax._estimation import tails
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


def test_refinement_restores_digits_that_moments_alone_lose():
    x = np.arange(150.0) / 7
    rows = x[:, None] ** np.arange(1, 6)
    target = 1 + rows.sum(1)
    model = regression.fit(rows, target)
    assert digits(model.intercept, model.coef, exact(rows, target)) > 9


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


@pytest.mark.parametrize("intercept", [True, False])
def test_inference_matches_statsmodels(intercept):
    precisions, design = 0.1 + WEIGHTS / 7, sm.add_constant(X) if intercept else X
    expected = sm.WLS(y, design, precisions).fit()
    model = regression.fit(X, y, weights=precisions, intercept=intercept)
    summary = regression.summary(model, weighting="precision")
    close(summary.stderr, expected.bse)
    close(summary.t, expected.tvalues)
    close(np.log(summary.p), np.log(expected.pvalues))
    close(np.array([summary.r2, summary.adjusted_r2]), [expected.rsquared, expected.rsquared_adj])
    close(summary.sigma, math.sqrt(expected.scale))
    scaled = design * np.sqrt(precisions)[:, None]
    close(
        regression.leverage(model, X, weights=precisions), np.diag(scaled @ np.linalg.pinv(scaled))
    )
    bounds = expected.get_prediction(design, weights=precisions)
    for kind in "confidence", "prediction":
        result = regression.interval(
            model, X, level=0.9, kind=kind, weights=precisions, weighting="precision"
        )
        close(
            np.c_[result.lower, result.upper], bounds.conf_int(obs=kind == "prediction", alpha=0.1)
        )


def test_frequency_weights_count_as_rows():
    rows, target = repeated(WEIGHTS, X, y)
    summary = regression.summary(regression.fit(X, y, weights=WEIGHTS, intercept=True))
    close(summary.stderr, sm.OLS(target, sm.add_constant(rows)).fit().bse)
    assert f"on {len(rows) - 5} degrees of freedom" in str(summary)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ridge": 1.0, "weights": WEIGHTS}, "ridge"),
        ({"ridge": 0.0, "weights": WEIGHTS / 1e3}, "precision"),
    ],
)
def test_inference_that_does_not_hold_is_refused(options, message):
    summary = regression.summary(regression.fit(X, y, **options))
    assert np.isnan(summary.stderr).all()
    with pytest.raises(ValueError, match=message):
        mv.check(summary)


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-11), (np.float32, 2e-5)])
def test_students_t(dtype, tol):
    t, levels = np.array([0, 1e-3, 0.5, 2, 8], dtype), np.array([0.01, 0.5, 0.95, 0.999], dtype)
    p, critical = (
        jax.jit(tails.two_sided_p),
        jax.jit(jax.vmap(tails.critical_value, (0, None))),
    )
    for freedom in np.array([1, 2.5, 30, 1e7], dtype):
        exact_t = stats.t(float(freedom))
        np.testing.assert_allclose(p(t, freedom), 2 * exact_t.sf(t.astype(float)), rtol=tol)
        np.testing.assert_allclose(
            critical(levels, freedom), exact_t.isf((1 - levels.astype(float)) / 2), rtol=tol
        )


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
    exact_inverse = jnp.linalg.pinv
    monkeypatch.setattr(jnp.linalg, "pinv", lambda a, rtol: exact_inverse(a, rtol=0.5))
    jax.clear_caches()
    model = regression.fit(rows, target)
    jax.clear_caches()
    assert model.status == mv.Status.ILL_CONDITIONED
    assert np.isnan(model.coef).all()


def test_moments_of_a_small_direction_that_the_target_follows_have_a_status():
    rows = np.c_[X[:, 0], X[:, 0] + 1e-4 * X[:, 1]].astype(np.float32)
    summary = regression.joint_moments(rows, X[:, 1].astype(np.float32))
    assert regression.from_moments(summary).status == mv.Status.ILL_CONDITIONED
