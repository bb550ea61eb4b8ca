"""Distances keep their digits, however many classes there are and however they lie."""

import jax
import numpy as np
import pytest
from scipy import special
from support import IRIS, SPECIES, blobs, check_derivatives, class_parameters, close, log_posterior

from mvjax import discriminant
from mvjax import estimators as E

LDA, QDA = E.LinearDiscriminantAnalysis, E.QuadraticDiscriminantAnalysis
SCALE_FREE = {"quadratic": QDA, "linear": LDA, "naive_bayes": E.GaussianNB}

pytestmark = pytest.mark.usefixtures("_each_form")


def many_classes(layout, k=40, d=32, n=1000):
    """Float32 means and rows, a whitener, and exact squared distances."""
    rng = np.random.default_rng(0)
    means = rng.standard_normal((k, d)) * {"near": 1, "far": 170, "very far": 1e5}.get(layout, 1)
    if layout == "one far":
        means[0] += 1e6
    if layout in ("far pairs", "far clusters"):
        clusters = k // 2 if layout == "far pairs" else 2
        means = means / 4 + 1e3 * rng.standard_normal((clusters, d))[np.arange(k) % clusters]
    means = means.astype(np.float32)
    rows = (means[rng.integers(k, size=n)] + rng.standard_normal((n, d))).astype(np.float32)
    rows[0], mixing = means[3], np.eye(d) + rng.standard_normal((d, d)) / (3 * np.sqrt(d))
    model = discriminant.from_parameters(means, (mixing @ mixing.T).astype(np.float32))
    offsets = rows[:, None].astype(float) - means
    return model, rows, np.square(offsets @ np.asarray(model.whiteners[0], float).T).sum(2)


@pytest.mark.rounding
@pytest.mark.parametrize(
    "layout", ["near", "far", "very far", "one far", "far pairs", "far clusters"]
)
def test_many_classes_keep_their_digits_however_they_lie(layout):
    model, rows, expected = many_classes(layout)
    np.testing.assert_allclose(discriminant.mahalanobis_sq(model, rows), expected, 1e-4, 1e-8)
    label, distance = discriminant.nearest(model, rows)
    np.testing.assert_array_equal(label, expected.argmin(1))
    np.testing.assert_allclose(distance, expected.min(1), 1e-4, 1e-8)
    np.testing.assert_array_equal(discriminant.predict(model, rows), expected.argmin(1))
    close(discriminant.predict_proba(model, rows), special.softmax(-expected / 2, axis=1), 1e-4)


def test_a_large_naive_bayes_batch_fails_rows_that_are_not_finite():
    model, rows, _ = many_classes("near")
    rows[1, 0], rows[2, 5] = np.nan, np.inf
    naive = discriminant.from_parameters(model.means, np.ones((40, 32), np.float32))
    assert np.flatnonzero(np.asarray(discriminant.predict(naive, rows)) < 0).tolist() == [1, 2]


def test_nearest_skips_absent_classes_and_fails_rows_that_are_not_finite():
    model, rows, expected = many_classes("near")
    model = model.replace(priors=model.priors.at[3].set(0))
    rows[1, 0], rows[2, 5] = np.nan, np.inf
    label, distance = map(np.asarray, discriminant.nearest(model, rows))
    expected[:, 3] = np.inf
    np.testing.assert_array_equal(label, np.where(np.isfinite(rows).all(1), expected.argmin(1), -1))
    assert np.isnan(distance[1:3]).all()


@pytest.mark.parametrize("apart", [1, 1e4])
def test_derivatives_of_the_least_distance(apart):
    rng = np.random.default_rng(0)
    means, noise = apart * rng.standard_normal((40, 32)), rng.standard_normal((1000, 32))

    def function(shift, scales):
        model = discriminant.from_parameters(means, jax.numpy.diag(scales))
        return discriminant.nearest(model, means[np.arange(1000) % 40] + shift).distance_sq

    check_derivatives(function, noise, np.ones(32), tol=1e-6 if apart == 1 else 1e-4)


def test_wrappers_give_the_least_distance():
    rows, labels = blobs()
    for wrapper in E.LinearDiscriminantAnalysis(), E.GaussianNB():
        distances = discriminant.mahalanobis_sq(wrapper.fit(rows, labels).model_, rows)
        close(wrapper.mahalanobis(rows), distances.min(1))


@pytest.mark.rounding
@pytest.mark.parametrize("kind", SCALE_FREE)
def test_close_classes_beside_a_distant_one(kind):
    """Expanding the squares about a common centre would leave the close pair no digits."""
    X, y = blobs(50_000, dtype=np.float32)
    X[y == 2] += 1e5
    result = discriminant.predict_proba(discriminant.fit(X, y, 3, kind=kind), X)
    close(result, np.exp(log_posterior(X, *class_parameters(X.astype(float), y, kind))), 2e-5)


@pytest.mark.rounding
@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_a_far_class_costs_the_others_no_digits_whatever_its_label(order):
    X = (IRIS + 1e6 * (SPECIES == 0)[:, None]).astype(np.float32)
    y = np.array(order)[SPECIES]
    expected = np.exp(
        log_posterior(X.astype(float), *class_parameters(X.astype(float), y, "linear"))
    )
    model = discriminant.from_parameters(
        *(a.astype(np.float32) for a in linear_parameters(X.astype(float), y))
    )
    close(discriminant.predict_proba(model, X), expected, 1e-4)


def linear_parameters(X, y):
    means, covariances, priors = class_parameters(X, y, "linear")
    return means, covariances[0], priors
