"""Standard errors, tests and intervals, against statsmodels."""

import math

import numpy as np
import pytest
import statsmodels.api as sm
from support import (
    IRIS,
    WEIGHTS,
    blobs,
    close,
    repeated,
)

import mvjax as mv
from mvjax import regression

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
