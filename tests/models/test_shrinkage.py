"""Shrinkage intensities and targets, against scikit-learn."""

import numpy as np
import pytest
from sklearn import covariance as reference
from sklearn import covariance as sk
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from support import IRIS, SPECIES, WEIGHTS, blobs, class_parameters, close, repeated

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


@pytest.mark.parametrize("shape", [(150, 4), (24, 70)], ids=["tall", "wide"])
@pytest.mark.parametrize("shrinkage", [0.3, "auto", "oas"])
def test_the_scaled_target_is_scikit_learns_in_standardised_columns(shape, shrinkage):
    def shrunk(rows):
        if isinstance(shrinkage, str):
            return {"auto": sk.ledoit_wolf, "oas": sk.oas}[shrinkage](rows)[0]
        return sk.shrunk_covariance(np.cov(rows.T, ddof=0), shrinkage)

    rows, y = blobs(*shape)
    rows *= np.geomspace(1e-4, 1e4, shape[1])
    residuals = rows - class_parameters(rows, y)[0][y]
    s = residuals.std(0)
    padded = np.c_[rows, np.full(len(rows), 0.1)]  # a constant column takes no part
    for kind, groups in ("quadratic", [y == k for k in range(3)]), ("linear", [y >= 0]):
        models = [mv.discriminant.fit(padded, y, 3, kind=kind, shrinkage=shrinkage)]
        if shape == (24, 70):
            assert len(models[0].structure.basis) == 1
        if shrinkage != "auto":
            moments = M.by_class(padded, y, 3)
            models += [mv.discriminant.from_moments(moments, kind=kind, shrinkage=shrinkage)]
        for model in models:
            assert (model.status, model.rank) == (0, shape[1])
            found = np.asarray(model.covariances)[:, :-1, :-1] / np.outer(s, s)
            close(found, [shrunk(residuals[group] / s) for group in groups])


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes"])
def test_the_scaled_target_serves_a_column_that_varies_only_between_classes(kind):
    def posteriors(unit):
        rows = np.c_[X, unit * (Y == 1)]
        model = mv.discriminant.fit(rows, Y, 3, kind=kind, shrinkage=0.1)
        return mv.discriminant.predict_proba(model, rows)

    assert (posteriors(1.0).argmax(1) == Y).all()
    close(posteriors(1e-6), posteriors(1.0))


def test_fishers_shrunk_projection_is_free_of_units():
    def eigenvalues(rows):
        return mv.fisher.fit(rows, Y, 3, shrinkage=0.3).eigenvalues

    means, S, _ = class_parameters(X, Y, "linear", shrinkage=0.3)
    expected = np.sort(np.linalg.eigvals(np.linalg.solve(S[0], np.cov(means.T, ddof=0))).real)
    close(eigenvalues(X * [1e3, 1, 1e-3, 1]), expected[:1:-1])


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


def test_only_the_spherical_target_drowns_small_columns():
    def accuracies(**options):
        kinds = "quadratic", "linear"
        each = (mv.estimators.GaussianDiscriminant(kind, **options) for kind in kinds)
        return [
            round(cross_val_score(model, *load_wine(return_X_y=True)).mean(), 2) for model in each
        ]

    assert accuracies() == [0.96, 0.97]
    assert min(accuracies(shrinkage="auto") + accuracies(shrinkage=0.1)) >= 0.97
    assert accuracies(shrinkage="auto", target="spherical") == [0.50, 0.80]
    assert accuracies(shrinkage="auto", target="diagonal") == [0.97, 0.97]
