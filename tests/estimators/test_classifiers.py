"""The classifiers' wrappers, on awkward data and labels."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import discriminant_analysis
from sklearn.datasets import load_digits
from support import IRIS, SPECIES, blobs, class_parameters, close, log_posterior

import mvjax as mv
from mvjax import estimators as E
from mvjax.estimators import GaussianDiscriminant

X, Y = IRIS, SPECIES
TARGET = np.eye(4) + 0.5
LDA, QDA = E.LinearDiscriminantAnalysis, E.QuadraticDiscriminantAnalysis
SCALE_FREE = {"quadratic": QDA, "linear": LDA, "naive_bayes": E.GaussianNB}
IRIS32 = IRIS.astype(np.float32)


def test_partial_fit_takes_new_classes(tmp_path):
    names = np.array(["m", "a", "z"])[Y]
    streamed = GaussianDiscriminant(shrinkage="oas", target=TARGET)
    assert set(streamed.partial_fit(X[:50], names[:50]).predict(X)) == {"m"}
    mv.save(tmp_path / "first.npz", streamed)
    streamed = mv.load(tmp_path / "first.npz").partial_fit(X[50:], names[50:])
    assert streamed.classes_.tolist() == ["a", "m", "z"]
    S = class_parameters(X, Y)[1][[1, 0, 2]]
    error = ((S**2).sum((1, 2)) + np.einsum("kdd->k", S) ** 2) / 51
    share = (error / ((S - TARGET) ** 2).sum((1, 2)))[:, None, None]
    close(streamed.covariances_, (1 - share) * S + share * TARGET)
    with pytest.raises(ValueError, match="mixes types"):
        streamed.partial_fit(X, Y)


def test_digits():
    X, y = load_digits(return_X_y=True)
    expected = discriminant_analysis.LinearDiscriminantAnalysis().fit(X, y)
    X = X.astype(np.float32)
    linear = LDA().fit(X, y)
    np.testing.assert_array_equal(linear.predict(X), expected.predict(X))
    close(linear.explained_variance_ratio_, expected.explained_variance_ratio_, 1e-5)
    with pytest.raises(ValueError, match="singular in class 0"):
        QDA().fit(X, y)
    assert QDA(shrinkage=0.1).fit(X, y).score(X, y) > 0.99


def test_priors_move_only_the_intercepts():
    even, skewed = LDA().fit(IRIS, SPECIES), LDA(priors=[0.8, 0.1, 0.1]).fit(IRIS, SPECIES)
    close(skewed.coef_, even.coef_)
    close(skewed.intercept_ - even.intercept_, np.log([2.4, 0.3, 0.3]))


def test_the_variance_floor_is_per_column():
    X = np.c_[IRIS, 1e6 * np.random.default_rng(0).standard_normal(150)]
    assert E.GaussianNB().fit(X, SPECIES).score(X, SPECIES) >= 0.95


@pytest.mark.rounding
def test_a_column_that_is_constant_in_one_class_at_an_offset():
    X = IRIS32 + np.float32(1e4)
    X[SPECIES == 0, 3] = X[0, 3]
    assert E.GaussianNB().fit(X, SPECIES).score(X, SPECIES) >= 0.95


@pytest.mark.parametrize("wrapper", SCALE_FREE.values())
def test_uneven_chunks_with_a_late_class(wrapper):
    X, streamed = IRIS + 1e3, wrapper()
    for part in np.split(np.arange(150), [1, 3, 70, 149]):
        streamed.partial_fit(X[part], SPECIES[part], classes=[0, 1, 2])
    close(streamed.predict_log_proba(X), wrapper().fit(X, SPECIES).predict_log_proba(X))


@pytest.mark.parametrize("kind", SCALE_FREE)
def test_points_far_from_every_class(kind):
    far = (IRIS + 1000 * IRIS.std(0) * blobs()[0]).astype(np.float32)
    result = SCALE_FREE[kind]().fit(IRIS32, SPECIES).predict_log_proba(far)
    close(result, log_posterior(far, *class_parameters(IRIS, SPECIES, kind)), 1e-5)


def test_bernoulli_without_smoothing():
    X = np.eye(2)
    np.testing.assert_array_equal(E.BernoulliNB(alpha=0).fit(X, [0, 1]).predict_proba(X), X)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([7, 7 + 2**32, 7 + 2**33])[SPECIES],
        np.array(["a", "b", "c"])[SPECIES],
        SPECIES > 0,
        pd.Series(np.array(["z", "y", "x"])[SPECIES], dtype="category"),
    ],
)
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_labels_come_back_as_given(labels, place):
    with jax.enable_x64(False):
        result = LDA().fit(IRIS32, labels).predict(place(IRIS32))
    assert result.dtype == np.asarray(labels).dtype
    assert np.mean(np.asarray(result) == np.asarray(labels)) >= 0.98


def test_one_class():
    with pytest.raises(ValueError, match="two classes"):
        LDA().fit(IRIS, np.zeros(150))
