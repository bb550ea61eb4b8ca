"""Standard errors, tests and intervals, against statsmodels."""

import math

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from support import IRIS, WEIGHTS, blobs, close, repeated

import mvjax as mv
from mvjax import estimators, regression

X, y = blobs()[0], IRIS[:, 0] + blobs()[0] @ [1, -2, 0.5, 0]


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


@pytest.mark.parametrize("d", [2, 128])
def test_inference_with_every_column_twice(d):
    Z, y = blobs(300, d)
    model = regression.fit(np.c_[Z, Z], y.astype(float))
    basis = np.linalg.qr(np.c_[np.ones(300), Z])[0]
    close(regression.leverage(model, np.c_[Z, Z]), np.square(basis).sum(1))
    assert f"Redundant columns: {d}." in str(regression.summary(model))


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("route", ["rows", "moments"])
@pytest.mark.parametrize(
    ("extra", "lost"),
    [
        (np.c_[X[:, 0]], [1, 5]),
        (np.c_[1000 * X[:, 0] + 5000], [0, 1, 5]),
        (np.c_[X[:, 1] + X[:, 2] / 20], [2, 3, 5]),
        (np.c_[np.zeros(150)], [5]),
        (np.c_[np.full(150, 0.1)], [0, 5]),
        (np.eye(3)[np.arange(150) % 3], [0, 5, 6, 7]),
    ],
    ids=["twin", "affine", "sum", "zeros", "constant", "one-hot"],
)
def test_terms_that_cannot_be_told_apart_have_no_tests(extra, lost, route, dtype):
    rows, target = np.c_[X, extra].astype(dtype), y.astype(dtype)
    if route == "rows":
        model = regression.fit(rows, target)
    else:
        model = regression.from_moments(regression.joint_moments(rows, target))
    summary, expected = regression.summary(model), sm.OLS(y, np.c_[np.ones(150), X, extra]).fit()
    mv.check(summary)
    for values in summary.stderr, summary.t, summary.p:
        assert np.isnan(values).nonzero()[0].tolist() == lost
    kept = np.delete(np.arange(len(summary.t)), lost)
    close(np.array(summary.t)[kept], expected.tvalues[kept], 1e-4)

    points = np.r_[rows, rows[:1] + np.eye(rows.shape[1])[-1:] * (0.3 * extra.std() + 0.01)]
    bounds = regression.interval(model, points.astype(dtype))
    close(bounds.upper[:150], expected.get_prediction().conf_int()[:, 1], 1e-4)
    assert np.isnan(bounds.upper[150])


@pytest.mark.usefixtures("_each_form")
@pytest.mark.parametrize(("scale", "noise"), [(1e-18, 1), (1e-18, 0.02), (1e-19, 1), (1e-12, 1)])
def test_a_tiny_target_keeps_its_t_values(scale, noise):
    rows, target = np.float32(X), noise * IRIS[:, 0] + X @ [1, -2, 0.5, 0]
    expected = sm.OLS(target, sm.add_constant(X)).fit()
    target = np.float32(scale * target)
    for summary in (
        regression.summary(regression.fit(rows, target)),
        estimators.LinearRegression().fit(rows, target).summary(),
    ):
        np.testing.assert_allclose(summary.t, expected.tvalues, rtol=1e-3, atol=1e-3)
        close(summary.coef, scale * expected.params, 1e-5)
    traced = regression.summary(jax.jit(regression.fit)(rows, target))
    if traced.status == 0 or (scale, noise) == (1e-18, 1):
        np.testing.assert_allclose(traced.t, expected.tvalues, rtol=1e-2, atol=1e-3)


def test_a_target_whose_squares_cannot_be_held_has_slopes_but_no_tests():
    model = regression.fit(np.float32(X), np.float32(1e-30 * y))
    close(model.coef, 1e-30 * sm.OLS(y, sm.add_constant(X)).fit().params[1:], 1e-5)
    assert regression.summary(model).status != 0


@pytest.mark.rounding
@pytest.mark.parametrize("noise", [0.01, 0.3, 3.0])
def test_windows_have_the_right_errors_or_a_status(noise):
    t = np.arange(1000.0)
    data = np.float32(np.c_[t, t / 2 + noise * np.random.default_rng(0).standard_normal(1000)])
    fits = jax.vmap(regression.from_moments)(mv.moments.rolling(data, 500))
    summaries = jax.vmap(regression.summary)(fits)
    mv.check(fits)
    windows = [np.float64(data[i : i + 500]) for i in range(501)]
    expected = np.array([sm.OLS(w[:, 1], sm.add_constant(w[:, 0])).fit().bse for w in windows])
    sound, errors = np.array(summaries.status) == 0, np.array(summaries.stderr)
    assert sound.all() or noise < 1
    np.testing.assert_allclose(errors[sound], expected[sound], rtol=0.01)
    assert np.isnan(errors[~sound]).all()
    assert (summaries.status[~sound] == mv.Status.SMALL_RESIDUALS).all()


@pytest.mark.rounding
def test_rows_resolve_small_residuals_beside_a_redundant_column():
    target = np.float32(X @ [1, -2, 0.5, 0] + 1e-3 * IRIS[:, 0])
    summary = regression.summary(regression.fit(np.float32(np.c_[X, X[:, 0]]), target))
    close(summary.sigma, np.sqrt(sm.OLS(np.float64(target), sm.add_constant(X)).fit().scale), 1e-3)
