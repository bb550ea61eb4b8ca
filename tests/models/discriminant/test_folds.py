"""Cross-validation and leave-one-out results, against refitting."""

import numpy as np
import pytest
from support import (
    IRIS,
    SPECIES,
    WEIGHTS,
    blobs,
    check_derivatives,
    class_parameters,
    close,
    log_posterior,
    repeated,
)

import mvjax as mv
from mvjax import discriminant
from mvjax._src.ops.held_out_scores import HeldOutScores

X, y = blobs()
y[:20] = 0  # uneven classes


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
@pytest.mark.parametrize("target", ["scaled", "spherical"])
def test_cross_validation_on_shared_axes_equals_refitting(units, target):
    X, y = blobs(600)
    w, folds = np.resize(WEIGHTS, 600), np.arange(600).reshape(3, 200)
    grid = {"pooling": [0.0, 0.6], "shrinkage": [[0.0], [1e-9], [0.5]], "ridge": [[0], [0], [2.0]]}
    result = discriminant.cross_validate(X * units, y, 3, folds, weights=w, target=target, **grid)
    for f, i, j in np.ndindex(3, 3, 2):
        held = np.isin(np.arange(600), folds[f])
        options = {name: np.broadcast_to(a, (3, 2))[i, j] for name, a in grid.items()}
        training = repeated(w[~held], (X * units)[~held], y[~held])
        means, S, priors = class_parameters(*training, target=target, **options)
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


def test_shared_axes_serve_the_scaled_target_in_any_units(monkeypatch):
    def nothing(model, fold):
        return HeldOutScores(*[np.nan * model.priors[0]] * 2)

    monkeypatch.setattr("mvjax._src.models.discriminant.folds._tally_model", nothing)
    (X, y), folds, shrinkages = blobs(606), np.arange(606).reshape(3, 202), [0.1, 0.5, 0.9]
    X[y == 0, 2] = 0.0
    rows = np.insert(X * [1e-6, 1.0, 1e6, 1.0], 2, 7.0, axis=1)
    result = discriminant.cross_validate(rows, y, 3, folds, shrinkage=shrinkages)
    for loss, share in zip(result.log_loss[0], shrinkages, strict=True):
        expected = log_posterior(X[:202], *class_parameters(X[202:], y[202:], shrinkage=share))
        close(loss, -expected[np.arange(202), y[:202]].mean())


def test_cross_validation_on_shared_axes_has_derivatives():
    X, y = blobs(150, d=2)
    folds = np.arange(150).reshape(3, 50)
    check_derivatives(
        lambda s: discriminant.cross_validate(X, y, 3, folds, shrinkage=s).log_loss, [0.1, 0.2, 0.5]
    )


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


def test_leaving_out_a_weightless_row_of_an_empty_class_changes_nothing():
    options = {"kind": "linear", "weights": 1.0 * (SPECIES > 0), "ddof": 1}
    model = discriminant.fit(IRIS, SPECIES, 3, **options)
    close(
        discriminant.leave_one_out(IRIS, SPECIES, 3, **options)[:50],
        discriminant.predict_log_proba(model, IRIS)[:50],
    )


@pytest.mark.parametrize("last", [0, 150, -2])
def test_folds_that_overlap_or_stray_are_refused(last):
    folds = np.arange(150).reshape(-1, 5).T.copy()
    folds[-1, -1] = last
    with pytest.raises(ValueError, match="out of range, or appears twice"):
        mv.check(discriminant.cross_validate(IRIS, SPECIES, 3, folds))
