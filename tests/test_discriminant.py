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
    repeated,
)

import mvjax as mv
from mvjax import discriminant

X, y = blobs()
y[:20] = 0  # uneven classes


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
    model = discriminant.fit(X, y, 3, shrinkage="auto")
    close(model.covariances, [ledoit_wolf(X[y == c])[0] for c in range(3)])
    residuals = X - class_parameters(X, y)[0][y]
    close(
        discriminant.fit(X, y, 3, kind="linear", shrinkage="auto").covariances[0],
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


@pytest.mark.parametrize(
    ("kind", "ddof"), [("quadratic", 0), ("quadratic", 1), ("linear", 0), ("linear", 1)]
)
def test_leave_one_out_equals_refitting(kind, ddof):
    result = discriminant.leave_one_out(X, y, 3, kind=kind, weights=WEIGHTS, ddof=ddof)
    priors = np.bincount(y, WEIGHTS) / WEIGHTS.sum()
    for row in range(0, 150, 5):
        rest = np.maximum(WEIGHTS - (np.arange(150) == row), 0)
        means, S, _ = class_parameters(*repeated(rest, X, y), kind, ddof=ddof)
        close(result[row], log_posterior(X[row], means, S, priors))


def test_leaving_out_a_row_that_its_class_cannot_spare():
    weights = np.where((y == 2) & (np.cumsum(y == 2) > 5), 0.0, 1.0)  # five rows in four dimensions
    result = np.asarray(
        discriminant.leave_one_out(X, y, 3, kind="quadratic", weights=weights, ddof=0)
    )
    np.testing.assert_array_equal(np.isnan(result).all(1), (y == 2) & (weights > 0))


def test_cross_validation_equals_refitting():
    folds = np.r_[np.random.default_rng(0).permutation(150), -1, -1].reshape(38, 4).T
    poolings, shrinkages = np.array([[0.0], [0.6]]), np.array([0.0, 0.1, 0.5])
    result = discriminant.cross_validate(
        IRIS, SPECIES, 3, folds, pooling=poolings, shrinkage=shrinkages
    )
    for f, i, j in np.ndindex(4, 2, 3):
        held = np.isin(np.arange(150), folds[f])
        parameters = class_parameters(
            IRIS[~held], SPECIES[~held], pooling=poolings[i], shrinkage=shrinkages[j]
        )
        expected = log_posterior(IRIS[held], *parameters)
        close(result.accuracy[f, i, j], np.mean(expected.argmax(1) == SPECIES[held]))
        close(result.log_loss[f, i, j], -expected[np.arange(held.sum()), SPECIES[held]].mean())


@pytest.mark.parametrize("target", ["diagonal", np.eye(4) + 0.5], ids=["diagonal", "given"])
def test_cross_validation_shrinks_toward_a_target(target):
    (X, y), folds, shrinkages = blobs(600), np.arange(600).reshape(3, 200), [0.1, 0.5, 0.9]
    result = discriminant.cross_validate(X, y, 3, folds, shrinkage=shrinkages, target=target)
    means, S, priors = class_parameters(X[200:], y[200:])
    toward = S * np.eye(4) if isinstance(target, str) else target
    for loss, share in zip(result.log_loss[0], shrinkages, strict=True):
        expected = log_posterior(X[:200], means, (1 - share) * S + share * toward, priors)
        close(loss, -expected[np.arange(200), y[:200]].mean())


def test_the_searching_wrapper_scores_and_refits_with_its_target():
    options = {"poolings": [0.0], "shrinkages": [0.5], "target": "diagonal"}
    searches = [
        mv.estimators.GaussianDiscriminantCV(**options, scoring="neg_log_loss").fit(
            IRIS * units, SPECIES
        )
        for units in (1, np.array([1, 1e3, 1, 1e-3]))
    ]
    close(searches[0].cv_scores_, searches[1].cv_scores_)
    _, S, _ = class_parameters(IRIS, SPECIES)
    close(searches[0].model_.covariances, (S + S * np.eye(4)) / 2)


@pytest.mark.parametrize("units", [1.0, [1e-6, 1.0, 1e6, 1.0]], ids=["alike", "far apart"])
def test_cross_validation_on_shared_axes_equals_refitting(units):
    X, y = blobs(600)
    w, folds = np.resize(WEIGHTS, 600), np.arange(600).reshape(3, 200)
    grid = {"pooling": [0.0, 0.6], "shrinkage": [[0.0], [1e-9], [0.5]], "ridge": [[0], [0], [2.0]]}
    result = discriminant.cross_validate(X * units, y, 3, folds, weights=w, **grid)
    for f, i, j in np.ndindex(3, 3, 2):
        held = np.isin(np.arange(600), folds[f])
        options = {name: np.broadcast_to(a, (3, 2))[i, j] for name, a in grid.items()}
        training = repeated(w[~held], (X * units)[~held], y[~held])
        means, S, priors = class_parameters(*training, **options)
        scale = np.sqrt(S[0].diagonal())  # SciPy takes columns far apart for singular
        rows, labels = repeated(w[held], (X * units)[held] / scale, y[held])
        expected = log_posterior(rows, means / scale, S / np.outer(scale, scale), priors)
        close(result.accuracy[f, i, j], np.mean(expected.argmax(1) == labels))
        close(result.log_loss[f, i, j], -expected[np.arange(len(labels)), labels].mean())


def test_cross_validation_on_shared_axes_drops_a_constant_and_flags_a_flat_class():
    X, y = blobs(600)
    X[:, 1], X[y == 0, 2] = 7.0, 0.0
    w, folds = np.resize(WEIGHTS, 600), np.arange(600).reshape(3, 200)
    grid = {"pooling": [0.0, 0.6], "shrinkage": [[0.0], [0.0], [0.0]], "ridge": [[0], [0], [2.0]]}
    loss = discriminant.cross_validate(X, y, 3, folds, weights=w, **grid).log_loss
    assert np.isnan(loss[:, :2, 0]).all()
    assert np.isfinite(loss[:, 2]).all()
    training, (rows, labels) = (
        repeated(w[part], X[part][:, [0, 2, 3]], y[part]) for part in (slice(400), slice(400, None))
    )
    expected = log_posterior(rows, *class_parameters(*training, pooling=0.6))
    close(loss[2, 0, 1], -expected[np.arange(len(labels)), labels].mean())


def test_cross_validation_on_shared_axes_has_derivatives():
    X, y = blobs(150, d=2)
    folds = np.arange(150).reshape(3, 50)
    check_derivatives(
        lambda s: discriminant.cross_validate(X, y, 3, folds, shrinkage=s).log_loss, [0.1, 0.2, 0.5]
    )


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


def test_cross_validation_searches_over_smoothing():
    folds, smoothing = np.arange(150).reshape(-1, 5).T, np.array([0.0, 0.01, 0.5])
    result = discriminant.cross_validate(IRIS, SPECIES, 3, folds, smoothing=smoothing)
    for fold, losses in zip(folds, result.log_loss, strict=True):
        X, y = np.delete(IRIS, fold, 0), np.delete(SPECIES, fold)
        means, covariances, priors = class_parameters(X, y)
        for share, loss in zip(smoothing, losses, strict=True):
            logs = log_posterior(IRIS[fold], means, covariances + share * np.diag(X.var(0)), priors)
            close(loss, -logs[np.arange(30), SPECIES[fold]].mean())
    result = discriminant.cross_validate(IRIS, SPECIES, 3, folds, smoothing=-smoothing)
    assert result.status == mv.Status.BAD_PENALTY
