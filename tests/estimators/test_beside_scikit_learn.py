"""Every argument, method and fitted attribute, beside the scikit-learn class of the same name."""

import inspect
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import covariance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators
from support import IRIS, SPECIES, WEIGHTS, close

from mvjax import estimators as E

THEIRS = {name: cls for name, cls in all_estimators() if name in E.__all__}
LDA, QDA = "LinearDiscriminantAnalysis", "QuadraticDiscriminantAnalysis"
UNEVEN = np.where(np.arange(150) < 15, 1, SPECIES)
TWO = np.array(["no", "yes"])[SPECIES // 2]
TARGETS = np.c_[SPECIES, WEIGHTS]
METHODS = [
    "predict",
    "predict_proba",
    "predict_log_proba",
    "predict_joint_log_proba",
    "decision_function",
    "transform",
    "mahalanobis",
]
SIGNLESS = {"transform", "scalings_", "rotations_"}
# docs/migration.md gives the reason for each.
DIFFERENT = {"n_iter_", "solver_"}
FROM_THE_SOLVER = {
    "coef_",
    "intercept_",
    "scalings_",
    "transform",
    "explained_variance_ratio_",
    "decision_function",
}

CASES = [
    (LDA, {"store_covariance": True}, UNEVEN),
    (LDA, {}, TWO),
    (LDA, {"n_components": 1}, UNEVEN),
    (LDA, {"solver": "eigen", "shrinkage": 0.3}, UNEVEN),
    (LDA, {"solver": "lsqr", "shrinkage": "auto"}, UNEVEN),
    (LDA, {"solver": "lsqr", "covariance_estimator": covariance.OAS()}, UNEVEN),
    (QDA, {"store_covariance": True, "priors": [0.2, 0.3, 0.5], "reg_param": 0.1}, UNEVEN),
    (QDA, {}, TWO),
    (QDA, {"solver": "eigen", "shrinkage": "auto"}, UNEVEN),
    ("GaussianNB", {"var_smoothing": 0.0, "priors": [0.2, 0.3, 0.5]}, UNEVEN),
    ("GaussianNB", {}, UNEVEN),
    ("GaussianNB", {"var_smoothing": 0.1}, UNEVEN),
    ("NearestCentroid", {}, UNEVEN),
    ("NearestCentroid", {"shrink_threshold": 2.0, "priors": "empirical"}, UNEVEN),
    ("NearestCentroid", {"priors": [0.1, 0.9]}, TWO),
    ("BernoulliNB", {"binarize": 3.0, "alpha": 0.5, "fit_prior": False}, UNEVEN),
    ("BernoulliNB", {"binarize": 2.0, "class_prior": [0.1, 0.9]}, TWO),
    ("CategoricalNB", {"min_categories": [9, 2, 2, 4], "alpha": 0.1}, UNEVEN),
    ("LinearRegression", {}, SPECIES),
    ("LinearRegression", {}, TARGETS[:, :1]),
    ("LinearRegression", {"fit_intercept": False, "n_jobs": 2}, TARGETS),
    ("Ridge", {"alpha": 3.0}, SPECIES),
    ("Ridge", {"alpha": np.array([0.1, 30.0]), "solver": "svd"}, TARGETS),
    ("RidgeCV", {"alphas": [0.01, 1, 100], "alpha_per_target": True}, TARGETS),
    ("RidgeCV", {"cv": 3}, WEIGHTS),
    ("EmpiricalCovariance", {}, None),
    ("LedoitWolf", {"assume_centered": True}, None),
    ("OAS", {}, None),
]


@pytest.mark.parametrize("name", THEIRS)
def test_arguments_and_methods(name):
    def arguments(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    theirs, ours = THEIRS[name], getattr(E, name)
    # An explicit 1e-9 means what it means in scikit-learn, so the default has to be another value.
    expected = [(n, k, None if n == "var_smoothing" else v) for n, k, v in arguments(theirs)]
    assert arguments(ours)[: len(expected)] == expected
    assert {method for method in dir(theirs) if not method.startswith("_")} <= set(dir(ours))


@pytest.mark.parametrize(("name", "arguments", "y"), CASES)
def test_results(name, arguments, y):
    X = pd.DataFrame(np.round(IRIS) if name == "CategoricalNB" else IRIS, columns=list("abcd"))
    theirs, ours = (cls(**arguments).fit(X, y) for cls in (THEIRS[name], getattr(E, name)))
    other_solver = name == LDA and "solver" in arguments
    attributes = [a for a in vars(theirs) if a.endswith("_") and not a.startswith("_")]
    for item in attributes + [method for method in METHODS if hasattr(theirs, method)]:
        assert hasattr(ours, item)
        if item in DIFFERENT or (other_solver and item in FROM_THE_SOLVER):
            continue
        actual, expected = (
            getattr(e, item)(X) if item in METHODS else getattr(e, item) for e in (ours, theirs)
        )
        pairs = (
            zip(actual, expected, strict=True)
            if isinstance(expected, list)
            else [(actual, expected)]
        )
        for a, b in pairs:
            if np.asarray(b).dtype.kind != "f":
                np.testing.assert_array_equal(a, b)
            elif item == "epsilon_":
                close(a, np.full(4, b))
            elif item == "predict_log_proba":  # scikit-learn takes the log of a rounded probability
                close(np.exp(a), np.exp(b))
            else:
                a, b = (np.abs(a), np.abs(b)) if item in SIGNLESS else (a, b)
                close(a, b, 1e-9)
    close(ours.score(X, y), theirs.score(X, y))


def test_error_norm():
    theirs, ours = covariance.OAS().fit(IRIS), E.OAS(store_precision=False).fit(IRIS)
    for options in {}, {"norm": "spectral", "squared": False}, {"scaling": False}:
        close(ours.error_norm(np.eye(4), **options), theirs.error_norm(np.eye(4), **options))
    assert ours.precision_ is None
    close(ours.get_precision(), theirs.precision_)


@pytest.mark.parametrize(
    "wrapper",
    [
        E.NearestCentroid("manhattan"),
        E.LinearRegression(positive=True),
        E.LinearRegression(tol=0.1),
        E.Ridge(positive=True),
        E.Ridge(solver="magic"),
        E.RidgeCV(store_cv_results=True),
        E.LinearDiscriminantAnalysis(n_components=3),
        E.LinearDiscriminantAnalysis(shrinkage=0.1, covariance_estimator=covariance.OAS()),
        E.GaussianDiscriminant("naive_bayes", shrinkage="auto"),
        E.GaussianNB(missing="drop"),
    ],
    ids=repr,
)
def test_an_argument_that_cannot_be_honoured_raises(wrapper):
    with pytest.raises(ValueError, match=r"not supported|must be"):
        wrapper.fit(IRIS, SPECIES)


def test_cross_validated_wrapper_equals_a_grid_search():
    grid = {"pooling": [0.0, 0.5], "shrinkage": [0.0, 0.2, 0.9]}
    pipeline = make_pipeline(StandardScaler(with_std=False), E.GaussianDiscriminant())
    named = {f"gaussiandiscriminant__{name}": values for name, values in grid.items()}
    search = GridSearchCV(pipeline, named, cv=4, scoring="neg_log_loss").fit(IRIS, SPECIES)
    ours = E.GaussianDiscriminantCV(
        poolings=grid["pooling"], shrinkages=grid["shrinkage"], cv=4, scoring="neg_log_loss"
    )
    close(ours.fit(IRIS, SPECIES).cv_scores_.mean(0).ravel(), search.cv_results_["mean_test_score"])
    close(ours.predict_proba(IRIS), search.predict_proba(IRIS))


def test_pickle_keeps_float64_with_x64_off():
    with jax.enable_x64(False):
        fitted = E.QuadraticDiscriminantAnalysis().fit(IRIS, SPECIES)
        restored = pickle.loads(pickle.dumps(fitted))
        np.testing.assert_array_equal(restored.predict_proba(IRIS), fitted.predict_proba(IRIS))


def test_device_arrays_stay_on_the_device():
    X = jnp.asarray(IRIS)
    fitted = E.LinearDiscriminantAnalysis().fit(X, jnp.asarray(SPECIES + 5))
    with jax.transfer_guard("disallow"):
        labels, probabilities = fitted.predict(X), fitted.predict_proba(X)
    assert isinstance(labels, jax.Array)
    assert isinstance(probabilities, jax.Array)
    np.testing.assert_array_equal(labels, fitted.predict(IRIS))
    with pytest.raises(ValueError, match="NaN in row 3, column 1"):
        fitted.predict(X.at[3, 1].set(jnp.nan))


def test_importing_mvjax_imports_no_extra_and_changes_no_setting():
    script = (
        "import sys, jax; before = dict(jax.config.values); import mvjax;"
        "print(before.items() <= jax.config.values.items(),"
        " {'sklearn', 'matplotlib', 'jax.experimental.pallas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True set()\n"


def test_leaving_rows_out_names_an_alpha_of_zero():
    with pytest.raises(ValueError, match=r"alphas\[1\] == 0.0, must be > 0.0"):
        E.RidgeCV([1.0, 0.0], alpha_per_target=True).fit(IRIS[:, :2], IRIS[:, 2:])
