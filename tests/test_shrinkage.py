"""Shrinkage intensities and targets, against scikit-learn."""

import numpy as np
import pytest
from sklearn import covariance as reference
from sklearn import covariance as sk
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from support import (
    IRIS,
    SPECIES,
    WEIGHTS,
    blobs,
    class_parameters,
    close,
    repeated,
)

import mvjax as mv
from mvjax import moments as M
from mvjax import regression

X, Y = IRIS, SPECIES
TARGET = np.eye(4) + 0.5
IRIS32 = IRIS.astype(np.float32)


def of(weights, rows=X, **form):
    return M.by_class(rows, Y, 3, weights=weights.astype(rows.dtype), **form)


@pytest.mark.parametrize("target", ["spherical", "diagonal"])
def test_named_intensities_match_scikit_learn(target):
    def expected(estimate, rows):
        s = rows.std(0) if target == "diagonal" else np.ones(rows.shape[1])
        return estimate(rows / s)[0] * np.outer(s, s)

    m = of(np.ones(150))
    model = mv.discriminant.from_moments(m, shrinkage="oas", target=target)
    close(model.covariances, [expected(sk.oas, X[k == Y]) for k in range(3)])
    model = mv.discriminant.from_moments(m, kind="linear", shrinkage="oas", target=target)
    close(model.covariances[0], expected(sk.oas, X - np.asarray(m.mean)[Y]))
    close(mv.shrinkage.ledoit_wolf(X, target=target).covariance, expected(sk.ledoit_wolf, X))
    wide, _ = blobs(12, 64)
    g = mv.gaussian.fit(wide, shrinkage="oas", target=target)
    assert type(g.structure).__name__ == "LowRank"
    close(g.covariance, expected(sk.oas, wide))


def test_a_matrix_target():
    S = class_parameters(X, Y)[1]
    close(mv.shrinkage.shrink(S, 0.2, target=TARGET), 0.8 * S + 0.2 * TARGET)
    m, variances = of(np.ones(150)), np.einsum("kdd->kd", S)
    model = mv.discriminant.from_moments(m, kind="naive_bayes", shrinkage="oas", target=TARGET)
    share = (2 * (variances**2).sum(1) / 51 / ((variances - 1.5) ** 2).sum(1))[:, None]
    close(model.covariances, (1 - share) * variances + share * 1.5)
    # A column that is redundant in the rows and in the target calls for the second pass.
    extend = np.c_[np.eye(4), [1, 0.3, 0, 0]]
    rows, target = X @ extend, extend.T @ TARGET @ extend
    g = mv.gaussian.fit(rows, shrinkage=0.2, target=target, allow_singular=True)
    assert (g.status, g.rank) == (0, 4)
    expected = np.linalg.pinv(0.8 * np.cov(rows.T, ddof=0) + 0.2 * target, 1e-10)
    close(g.whitener.T @ g.whitener, expected)
    assert np.isnan(mv.shrinkage.shrink(S, 0.2, target=np.triu(TARGET))).all()


def test_shrink_says_which_call_estimates_an_intensity():
    with pytest.raises(ValueError, match="oas_from_moments"):
        mv.shrinkage.shrink(np.eye(2), "oas")


@pytest.mark.parametrize("name", ["ledoit_wolf", "oas"])
def test_shrinkage_matches_scikit_learn(name):
    covariance, intensity = getattr(reference, name)(*repeated(WEIGHTS, IRIS))
    estimate = getattr(mv.shrinkage, name)(IRIS, weights=WEIGHTS)
    close(estimate.covariance, covariance)
    close(estimate.shrinkage, intensity)


@pytest.mark.parametrize(
    "estimate",
    [
        lambda X, w: mv.shrinkage.ledoit_wolf(X, weights=w).covariance,
        lambda X, w: regression.ridge_path(X[:, :3], X[:, 3], [1.0], weights=w).loo_error,
    ],
)
def test_a_zero_weight_removes_a_fill_value(estimate):
    X, w = IRIS32.copy(), np.ones(150, np.float32)
    X[0], w[0] = 1e20, 0
    close(estimate(X, w), estimate(IRIS32, w), 1e-5)


def test_the_spherical_target_drowns_small_columns_and_the_diagonal_one_does_not():
    def accuracies(**options):
        kinds = "quadratic", "linear"
        each = (mv.estimators.GaussianDiscriminant(kind, **options) for kind in kinds)
        return [
            round(cross_val_score(model, *load_wine(return_X_y=True)).mean(), 2) for model in each
        ]

    assert accuracies() == [0.96, 0.97]
    assert accuracies(shrinkage="auto") == [0.50, 0.80]
    assert accuracies(shrinkage="auto", target="diagonal") == [0.97, 0.97]
