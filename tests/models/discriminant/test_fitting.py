import numpy as np
import pytest
from scipy import special
from sklearn.covariance import ledoit_wolf
from support import (
    IRIS,
    SPECIES,
    WEIGHTS,
    blobs,
    check_derivatives,
    class_parameters,
    close,
    log_joint,
    log_posterior,
)

import mvjax as mv
from mvjax import discriminant
from mvjax import estimators as E
from mvjax import gaussian as G

X, y = blobs()
y[:20] = 0  # uneven classes
LDA, QDA = E.LinearDiscriminantAnalysis, E.QuadraticDiscriminantAnalysis
SCALE_FREE = {"quadratic": QDA, "linear": LDA, "naive_bayes": E.GaussianNB}


def textbook_scores(kind):
    means, S, priors = class_parameters(X, y, kind)
    precision = np.linalg.inv(S[0])
    offsets = X[:, None] - means
    match kind:
        case "quadratic" | "naive_bayes":
            return log_joint(X, means, S, priors)
        case "linear":
            return X @ precision @ means.T - (means @ precision * means).sum(1) / 2 + np.log(priors)
        case "diagonal_linear" | "spherical":
            return -(offsets**2 * np.diag(precision)).sum(2) / 2 + np.log(priors)
        case "nearest_mean":
            return -(offsets**2).sum(2)
    return X @ means.T


@pytest.mark.parametrize("kind", discriminant.KINDS)
def test_each_kind_is_its_formula(kind):
    model, expected = discriminant.fit(X, y, 3, kind=kind), textbook_scores(kind)
    close(discriminant.scores(model, X), expected)
    close(discriminant.predict_log_proba(model, X), special.log_softmax(expected, axis=1))
    np.testing.assert_array_equal(discriminant.predict(model, X), expected.argmax(1))
    W, w, w0 = map(np.asarray, discriminant.coefficients(model))
    close(np.einsum("nd,kde,ne->nk", X, W, X) + X @ w.T + w0, expected)


def test_parameter_counts():
    models = [discriminant.fit(X, y, 3, kind=kind) for kind in discriminant.KINDS]
    assert [discriminant.n_parameters(m) for m in models] == [44, 24, 26, 18, 15, 12, 12]
    spreads = [discriminant.n_parameters(m, means=False, priors=False) for m in models]
    assert spreads == [30, 10, 12, 4, 1, 0, 0]


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes"])
def test_regularisation_in_order_and_by_class(kind):
    options = {"pooling": [0.1, 0.5, 0.9], "shrinkage": [0.3, 0.0, 0.2], "ridge": 0.05, "ddof": 1}
    model = discriminant.fit(X, y, 3, kind=kind, **options)
    close(
        discriminant.predict_log_proba(model, X),
        log_posterior(X, *class_parameters(X, y, kind, **options)),
    )


def test_automatic_shrinkage_is_ledoit_wolf():
    model = discriminant.fit(X, y, 3, shrinkage="auto", target="spherical")
    close(model.covariances, [ledoit_wolf(X[y == c])[0] for c in range(3)])
    residuals = X - class_parameters(X, y)[0][y]
    close(
        discriminant.fit(X, y, 3, kind="linear", shrinkage="auto", target="spherical").covariances[
            0
        ],
        ledoit_wolf(residuals)[0],
    )


def test_known_parameters_give_the_bayes_classifier():
    means, S, priors = class_parameters(X, y)
    variances = np.diagonal(S, 0, 1, 2)
    for kind, given, full in [
        ("quadratic", S, S),
        ("linear", S[0], [S[0]] * 3),
        ("naive_bayes", variances, S * np.eye(4)),
        ("spherical", 2.0, [2 * np.eye(4)] * 3),
    ]:
        model = discriminant.from_parameters(means, given, priors)
        assert model.kind == kind
        close(discriminant.predict_log_proba(model, X), log_posterior(X, means, full, priors))
    assert int(discriminant.from_parameters(means, -S, priors).status) != 0


def test_mahalanobis_distances():
    means, S, _ = class_parameters(X, y)
    offsets = X[:, None] - means
    expected = np.einsum("nkd,kde,nke->nk", offsets, np.linalg.inv(S), offsets)
    close(discriminant.mahalanobis_sq(discriminant.fit(X, y, 3), X), expected)


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes"])
def test_large_odd_float32_batches(kind):
    rows, labels = blobs(20_011, 40, 5, dtype=np.float32)
    result = discriminant.predict_log_proba(discriminant.fit(rows, labels, 5, kind=kind), rows)
    assert result.dtype == np.float32
    close(result, log_posterior(rows, *class_parameters(rows.astype(float), labels, kind)), 1e-5)


@pytest.mark.parametrize("kind", ["quadratic", "linear", "inner_product"])
def test_a_class_with_no_rows_is_never_predicted(kind):
    model = discriminant.fit(X, np.where(y == 1, 0, y), 3, kind=kind)
    assert int(model.status) == 0
    assert model.priors[1] == 0
    log_proba = np.asarray(discriminant.predict_log_proba(model, X))
    assert (log_proba[:, 1] == -np.inf).all()
    assert np.isfinite(log_proba[:, [0, 2]]).all()


@pytest.mark.parametrize("kind", discriminant.KINDS)
def test_rows_that_cannot_be_scored(kind):
    rows = X.copy()
    rows[0, 1], rows[1, 2], rows[2, 0] = np.nan, np.inf, -np.inf
    model = discriminant.fit(X, y, 3, kind=kind)
    assert (np.asarray(discriminant.predict(model, rows)) < 0).nonzero()[0].tolist() == [0, 1, 2]
    assert np.isnan(discriminant.scores(model, rows)[:3]).all()
    assert np.isnan(discriminant.predict_log_proba(model, rows)[:3]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": y + 1}, "label is out of range"),
        ({"y": y - 1}, "label is out of range"),
        ({"X": np.where(np.arange(4) == 2, np.nan, X)}, r"NaN.*column 2"),
        ({"weights": WEIGHTS - 1}, "weight is negative"),
        ({"weights": 0 * WEIGHTS}, "too few rows"),
        ({"priors": [0.5, 0.6, -0.1]}, "priors"),
        ({"shrinkage": 1.5}, r"\[0, 1\]"),
        ({"ridge": -1.0}, "non-negative"),
    ],
)
def test_bad_values_set_the_status_and_score_nan(change, message):
    usual = {
        "X": X,
        "y": y,
        "weights": WEIGHTS,
        "priors": [0.2, 0.3, 0.5],
        "shrinkage": 0.0,
        "ridge": 0.0,
    }
    model = discriminant.fit(n_classes=3, **usual | change)
    with pytest.raises(ValueError, match=message):
        mv.check(model)
    assert np.isnan(discriminant.predict_log_proba(model, X)).all()
    assert (discriminant.predict(model, X) == -1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "cubic"}, "kind must be one of"),
        ({"y": y[1:]}, "one value a row"),
        ({"X": X[:, 0]}, "rows × features"),
        ({"X": X[:0]}, "no rows"),
        ({"n_classes": 1}, "at least 2"),
        ({"pooling": [0.1, 0.2]}, "each of 3 classes"),
        ({"kind": "nearest_mean", "priors": [0.2, 0.3, 0.5]}, "equal priors"),
    ],
)
def test_bad_shapes_and_options_raise(change, message):
    with pytest.raises(ValueError, match=message):
        discriminant.fit(**{"X": X, "y": y, "n_classes": 3} | change)


@pytest.mark.parametrize("kind", ["quadratic", "linear"])
def test_rows_wide_enough_to_be_taken_in_strips(kind):
    X, y = blobs(1500, d=270, k=2)
    means, S, priors = class_parameters(X, y, kind)
    model = discriminant.fit(X, y, 2, kind=kind)
    close(model.covariances[0], S[0])
    close(discriminant.predict_log_proba(model, X), log_posterior(X, means, S, priors))


@pytest.mark.parametrize("k", [5, 12, 40])
def test_labels_take_the_first_of_a_tie_and_fail_a_row_that_is_not_finite(k):
    rng = np.random.default_rng(0)
    means, rows = rng.standard_normal((k, 4)), rng.standard_normal((500, 4))
    means[-1] = means[1]
    expected = np.square(rows[:, None] - means).sum(2).argmin(1)
    rows[:2, 0], expected[:2] = (np.nan, np.inf), -1
    model = discriminant.from_parameters(means, np.tile(np.eye(4), (k, 1, 1)))
    np.testing.assert_array_equal(discriminant.predict(model, rows), expected)


@pytest.mark.rounding
@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes"])
def test_derivatives_of_rows_that_fill_several_panels(kind):
    X, y = blobs(1024, d=12)

    def loss(X, weights):
        model = discriminant.fit(X, y, 3, kind=kind, weights=weights)
        return discriminant.predict_log_proba(model, X)[np.arange(1024), y].mean()

    check_derivatives(loss, X, 1.0 + np.arange(1024) % 3)


def clean_labels(kind, X=IRIS, y=SPECIES):
    return log_posterior(X, *class_parameters(X, y, kind)).argmax(1)


@pytest.mark.rounding
@pytest.mark.parametrize("kind", SCALE_FREE)
@pytest.mark.parametrize(
    ("scale", "offset"),
    [(0.01, 0), ([1e6, 1, 1e-6, 1], 0), ([1, 1e-6, 1, 1e6], 0), (1, [1e4, 0, 0, 1e4])],
)
def test_units_and_origins_in_float32(kind, scale, offset):
    X = (IRIS * scale + offset).astype(np.float32)
    model = discriminant.fit(X, SPECIES, 3, kind=kind)
    np.testing.assert_array_equal(discriminant.predict(model, X), clean_labels(kind))
    np.testing.assert_array_equal(SCALE_FREE[kind]().fit(X, SPECIES).predict(X), clean_labels(kind))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fault", ["line", "one row"])
@pytest.mark.rounding
def test_a_degenerate_class_is_named_and_can_be_mended(fault, dtype):
    X, y = IRIS.copy(), SPECIES.copy()
    if fault == "line":
        X[y == 2] = X[100] + np.linspace(0, 1, 50)[:, None] * [0.3, 0.1, 0.7, 0.2]
    else:
        y[101:] = 1
    X = X.astype(dtype)
    with pytest.raises(ValueError, match=r"class 2.*pooling, shrinkage"):
        mv.check(discriminant.fit(X, y, 3, pooling=0.0))
    with pytest.raises(ValueError, match=r"class c.*pooling, shrinkage"):
        QDA().fit(X, np.array(["a", "b", "c"])[y])
    assert int(discriminant.fit(X, y, 3, pooling=0.1).status) == 0


def test_classes_with_no_spread():
    X, y = np.array([[0.0], [0], [1], [1]]), np.array([0, 0, 1, 1])
    with pytest.raises(ValueError, match="zero variance"):
        mv.check(discriminant.fit(X, y, 2, kind="linear"))
    with pytest.warns(UserWarning, match="zero variance"):
        np.testing.assert_array_equal(LDA().fit(X, y).predict(X), y)
    with pytest.raises(ValueError, match="zero variance"):
        LDA(tol=0).fit(X, y)
    np.testing.assert_array_equal(E.GaussianNB().fit(X, y).predict(X), y)


def test_a_singular_pooled_covariance_is_named_before_a_class_of_one_row():
    X, y = np.random.default_rng(0).random((6, 8)), np.array([0, 1, 1, 2, 2, 2])
    assert mv.discriminant.fit(X, y, 3).status == mv.Status.ZERO_VARIANCE


@pytest.mark.parametrize("kind", mv.discriminant.KINDS[:5])
def test_log_joint_and_component(kind):
    model = mv.discriminant.fit(IRIS, SPECIES, 3, kind=kind)
    means, covariances, priors = class_parameters(IRIS, SPECIES, kind)
    expected = log_joint(IRIS, means, covariances, priors)
    close(mv.discriminant.log_joint(model, IRIS), expected)
    g = mv.discriminant.component(model, 2)
    close(g.covariance, covariances[2])
    close(G.logpdf(g, IRIS), expected[:, 2] - np.log(priors[2]))
    if kind in ("linear", "spherical"):
        gappy = np.where(np.arange(4) == 3, np.nan, IRIS)
        expected = log_joint(IRIS[:, :3], means[:, :3], covariances[:, :3, :3], priors)
        close(mv.discriminant.log_joint(model, gappy, missing="marginalize"), expected)


def test_kinds_with_no_density_are_refused():
    with pytest.raises(ValueError, match="no covariance"):
        mv.discriminant.log_joint(mv.discriminant.from_parameters(IRIS[:3]), IRIS)
