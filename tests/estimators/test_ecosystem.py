"""Changing the import costs no accuracy, and breaks no meta-estimator, routing or subclass."""

from pathlib import Path

import jax
import numpy as np
import pytest
import sklearn
from sklearn import covariance, discriminant_analysis, linear_model, naive_bayes
from sklearn.datasets import load_digits
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import metadata_routing
from support import IRIS, SPECIES, TESTS, WEIGHTS, close

import mvjax as mv
from mvjax import estimators as E

NOISY = np.c_[IRIS, 1e6 * np.random.default_rng(0).standard_normal(150)]


@pytest.mark.parametrize("options", [{}, {"var_smoothing": 1e-3}, {"var_smoothing": 0.1}])
def test_naive_bayes_on_digits(options):
    X, y = (a[:1795] for a in load_digits(return_X_y=True))  # equal folds compile once
    ours, theirs = (cross_val_score(m.GaussianNB(**options), X, y) for m in (E, naive_bayes))
    np.testing.assert_array_equal(ours, theirs)


def test_only_the_default_smoothing_is_limited_by_column():
    assert E.GaussianNB().fit(NOISY, SPECIES).score(NOISY, SPECIES) >= 0.95
    ours, theirs = (m.GaussianNB(var_smoothing=1e-9).fit(NOISY, SPECIES) for m in (E, naive_bayes))
    close(ours.predict_proba(NOISY), theirs.predict_proba(NOISY))
    close(ours.epsilon_, np.full(5, theirs.epsilon_))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_released_naive_bayes_keeps_its_smoothing():
    X = np.round(10 * IRIS)  # the rows that it was fitted to
    loaded = mv.load(TESTS / "format-1" / "GaussianNB.npz")
    close(loaded.epsilon_ / X.var(0) / loaded.var_smoothing, np.ones(4))
    loaded.partial_fit(X, loaded.classes_[SPECIES])
    close(loaded.epsilon_ / X.var(0) / loaded.var_smoothing, np.ones(4))


def bagged(estimator, X):
    return BaggingClassifier(estimator, 4, random_state=0).fit(X, SPECIES).predict_proba(X)


def test_bagging_with_a_category_that_a_sample_lacks():
    X = np.round(IRIS).astype(int)
    X[[0, 1, 2, 3], [0, 1, 2, 3]] = 9
    close(bagged(E.CategoricalNB(), X), bagged(naive_bayes.CategoricalNB(), X))


class Diagonal:
    """A covariance estimator that cannot be cloned, and whose fit returns nothing."""

    def fit(self, X):
        self.covariance_ = np.diag(X.var(0))


def test_covariance_estimators():
    ours, theirs = E.LinearDiscriminantAnalysis, discriminant_analysis.LinearDiscriminantAnalysis
    expected = bagged(theirs("lsqr", covariance_estimator=covariance.OAS()), IRIS)
    for estimator in covariance.OAS(), E.OAS():
        close(bagged(ours("lsqr", covariance_estimator=estimator), IRIS), expected)
    a, b = (c("lsqr", covariance_estimator=Diagonal()).fit(IRIS, SPECIES) for c in (ours, theirs))
    close(a.predict_proba(IRIS), b.predict_proba(IRIS))
    with pytest.raises(ValueError, match="not whole"):
        a.fit(IRIS, SPECIES, np.full(150, 1.5))


@pytest.mark.parametrize("grouped", [False, True])
def test_ridge_cv_routes_weights_and_groups(grouped):
    metadata = {"sample_weight": WEIGHTS + 1.0}
    if grouped:
        metadata["groups"] = np.arange(150) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        ours, theirs = (
            make_pipeline(
                m.RidgeCV(cv=GroupKFold(3) if grouped else 3).set_fit_request(sample_weight=True)
            ).fit(IRIS[:, :3], IRIS[:, 3], **metadata)[0]
            for m in (E, linear_model)
        )
    assert ours.alpha_ == theirs.alpha_
    close(ours.best_score_, theirs.best_score_)
    close(ours.coef_, theirs.coef_)


def test_metadata_needs_routing():
    with pytest.raises(ValueError, match="enable_metadata_routing=True"):
        E.RidgeCV(cv=GroupKFold(3)).fit(IRIS, SPECIES, groups=SPECIES)


@pytest.mark.parametrize("name", ["Ridge", "RidgeCV"])
def test_a_column_of_targets(name):
    ours, theirs = (getattr(m, name)().fit(IRIS[:, :3], IRIS[:, 3:]) for m in (E, linear_model))
    assert ours.intercept_.shape == theirs.intercept_.shape == (1,)
    assert ours.coef_.shape == theirs.coef_.shape
    close(ours.intercept_, theirs.intercept_)


def test_a_subclass_keeps_what_it_sets_before_fitting():
    class Centred(E.LinearDiscriminantAnalysis):
        def fit(self, X, y):
            self.mean_ = X.mean(0)
            return super().fit(X - self.mean_, y)

    fitted = Centred().fit(IRIS + 1, SPECIES).fit(IRIS, SPECIES)
    close(fitted.mean_, IRIS.mean(0))
    close(fitted.moments_.weight, np.full(3, 50.0))


def test_errors_have_both_libraries_types():
    with pytest.raises(np.linalg.LinAlgError, match="class 2 is not full rank") as caught:
        E.QuadraticDiscriminantAnalysis().fit(IRIS, np.where(np.arange(150) > 101, 1, SPECIES))
    assert isinstance(caught.value, ValueError)
    with pytest.raises(NotImplementedError) as caught:
        E.OAS().error_norm(np.eye(4), norm="nuclear")
    assert isinstance(caught.value, ValueError)


def test_wrappers_reach_the_estimator_only_through_a_model():
    for path in Path(E.__file__).parent.glob("*.py"):
        text = path.read_text(encoding="utf-8")
        assert "solvers.estimator" not in text, path
        assert "solvers import" not in text, path


def test_priors_may_be_a_series():
    priors = [0.2, 0.3, 0.5]
    series = pytest.importorskip("pandas").Series(priors)
    close(E.LinearDiscriminantAnalysis(priors=series).fit(IRIS, SPECIES).priors_, priors)


@pytest.mark.parametrize("dtype", [">f8", bool])
def test_the_dual_problem_takes_rows_of_any_type(dtype):
    rows, y = np.random.default_rng(0).integers(0, 2, (5, 9)), np.arange(5.0)
    close(E.Ridge().fit(rows.astype(dtype), y).coef_, linear_model.Ridge().fit(rows, y).coef_)


@pytest.mark.skipif(
    not hasattr(metadata_routing, "AutoRequestMixin"), reason="needs scikit-learn 1.10 or later"
)
def test_weights_are_routed_unless_they_are_declined(tmp_path):
    with sklearn.config_context(enable_metadata_routing=True):
        ours, theirs = (
            make_pipeline(ridge).fit(IRIS, SPECIES, sample_weight=WEIGHTS)[-1]
            for ridge in (E.Ridge(), linear_model.Ridge())
        )
        mv.save(tmp_path / "ridge.npz", E.Ridge().set_fit_request(sample_weight=False))
        assert (
            not mv.load(tmp_path / "ridge.npz")
            .get_metadata_routing()
            .consumes("fit", ["sample_weight"])
        )
    close(ours.coef_, theirs.coef_)


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("wrapper", [E.LinearDiscriminantAnalysis, E.GaussianImputer])
def test_a_jax_array_is_transformed_into_a_data_frame(wrapper, library):
    fitted, rows = wrapper().fit(IRIS, SPECIES), jax.numpy.asarray(IRIS)
    expected = fitted.transform(rows)
    assert isinstance(expected, jax.Array)
    with sklearn.config_context(transform_output=library):
        close(fitted.transform(rows).to_numpy(), expected)
    close(fitted.set_output(transform=library).transform(rows).to_numpy(), expected)
