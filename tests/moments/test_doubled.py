"""Nearly collinear rows that are read only once give what a fit to all of them gives."""

import functools
import warnings

import jax
import numpy as np
import pytest
from support import IRIS, SPECIES, class_parameters, close, log_posterior

import mvjax as mv
from mvjax import Status, discriminant, estimators, gaussian, moments, regression, stream

pytestmark = [pytest.mark.rounding, pytest.mark.usefixtures("_each_form", "_single")]

Y = np.arange(2000) % 2


@pytest.fixture
def _single():
    with jax.enable_x64(False):
        yield


def near_twins(seed=0):
    z, noise = np.random.default_rng(seed).standard_normal((2, len(Y)))
    return np.c_[z, z + 1e-4 * noise * (1 + 9 * Y)].astype(np.float32)


def posteriors(X):
    apart = np.c_[X[:, 0], 1e4 * (X[:, 1].astype(float) - X[:, 0])]
    return np.exp(log_posterior(apart, *class_parameters(apart, Y)))


def batches(size, *arrays):
    return [tuple(a[i : i + size] for a in arrays) for i in range(0, len(arrays[0]), size)]


@pytest.mark.parametrize("size", [3, 500])
def test_a_stream_resolves_near_twins(size, tmp_path):
    X = near_twins()
    summary = stream.reduce(moments.by_class, batches(size, X, Y), n_classes=2)
    mv.save(tmp_path / "moments.npz", summary)
    for fit in discriminant.from_moments, jax.jit(discriminant.from_moments):
        model = fit(mv.load(tmp_path / "moments.npz"))
        assert model.means.dtype == np.float32
        close(discriminant.predict_proba(model, X), posteriors(X), 1e-2)


def test_partial_fit_resolves_near_twins():
    X = near_twins()
    target = (1e4 * (X[:, 1].astype(float) - X[:, 0])).astype(np.float32)
    classifier, normal = estimators.GaussianDiscriminant(), estimators.EmpiricalCovariance()
    line = estimators.LinearRegression()
    for rows, labels, values in batches(500, X, Y, target):
        classifier.partial_fit(rows, labels)
        normal.partial_fit(rows)
        line.partial_fit(rows, values)
    close(classifier.predict_proba(X), posteriors(X), 1e-2)
    u = X - X.mean(0, dtype=float)
    close(normal.mahalanobis(X), len(X) * np.square(np.linalg.qr(u)[0]).sum(1), 1e-2)
    close(line.coef_, [-1e4, 1e4], 1e-3)


def test_a_derivative_of_doubled_moments_is_that_of_the_rows():
    X = near_twins()
    summary = stream.reduce(moments.by_class, (X, Y), n_classes=2)

    def log_det(fit, pooling):
        return fit(pooling=pooling).structure.log_det[0]

    found = jax.grad(log_det, 1)(functools.partial(discriminant.from_moments, summary), 0.5)
    own = np.array([np.cov(X[c == Y].T.astype(float), ddof=0) for c in range(2)])
    change = own.mean(0) - own[0]
    close(found, np.trace(np.linalg.solve(own[0] + change / 2, change)), 1e-3)


def test_moments_from_one_pass_say_that_they_cannot_tell():
    for seed in range(5):
        hot = np.eye(3, dtype=np.float32)[np.arange(len(Y)) % 3]
        for X in near_twins(seed), np.c_[hot, near_twins(seed)]:
            model = discriminant.from_moments(moments.by_class(X, Y, 2))
            assert model.status in (Status.ILL_CONDITIONED, Status.ZERO_VARIANCE)
            normal = gaussian.from_moments(moments.compute(X), allow_singular=True)
            with pytest.raises(ValueError, match="from the rows"):
                mv.check(normal)


def statuses(make, seeds):
    """Those of a quadratic classifier and of a singular normal, from one pass, for each seed."""

    @jax.jit
    def fit(X):
        normal = gaussian.from_moments(moments.compute(X), allow_singular=True)
        return discriminant.from_moments(moments.by_class(X, Y, 2)).status, normal.status

    return np.array([fit(make(seed).astype(np.float32)) for seed in range(seeds)]).T


def test_one_pass_seldom_takes_near_twins_for_twins():
    classifier, normal = (statuses(near_twins, 600) == Status.OK).mean(1)
    assert classifier < 0.005
    assert normal < 0.03


def test_one_pass_accepts_repeated_values():
    def make(seed):
        rng = np.random.default_rng(seed)
        counts = rng.poisson(3 + Y[:, None], (len(Y), 3))
        hot = np.eye(4)[rng.choice(4, len(Y), p=[0.1, 0.2, 0.3, 0.4])]
        return np.c_[counts, counts.sum(1)] if seed % 2 else (hot - hot.mean(0)) / hot.std(0)

    classifier, normal = (statuses(make, 100) != Status.OK).sum(1)
    assert classifier <= 2
    assert normal == 0


def test_a_normal_about_the_origin_keeps_the_variance_beside_a_large_mean():
    X = (1000 + np.random.default_rng(0).standard_normal((200, 2))).astype(np.float32)
    expected = len(X) * np.square(np.linalg.qr(X.astype(float))[0]).sum(1)
    for size in 2, 100:
        normal = estimators.EmpiricalCovariance(assume_centered=True)
        for (rows,) in batches(size, X):
            normal.partial_fit(rows)
        close(normal.mahalanobis(X), expected, 1e-2)
    close(normal.fit(X).mahalanobis(X), expected, 1e-2)


HOT = np.eye(3)[np.arange(150) % 3]
REDUNDANT = {
    "one-hot": np.c_[IRIS[:, :2], HOT],
    "twin": np.c_[IRIS, IRIS[:, 0]],
    "sum": np.c_[IRIS, IRIS[:, 0] + IRIS[:, 1]],
    "shares": np.c_[IRIS[:, 0], IRIS / IRIS.sum(1, keepdims=True)],
}


@pytest.mark.parametrize("rows", REDUNDANT.values(), ids=REDUNDANT)
def test_redundant_columns_still_fit(rows):
    X, lean = rows.astype(np.float32), rows[:, :4]
    expected = np.exp(log_posterior(lean, *class_parameters(lean, SPECIES)))
    streamed = stream.reduce(moments.by_class, batches(40, X, SPECIES), n_classes=3)
    for summary in streamed, moments.by_class(X, SPECIES, 3):
        close(discriminant.predict_proba(discriminant.from_moments(summary), X), expected, 1e-3)
        normal = gaussian.from_moments(moments.total(summary), allow_singular=True)
        assert (normal.status, normal.rank) == (Status.OK, 4)
    target = SPECIES.astype(np.float32)
    joint = stream.reduce(regression.joint_moments, batches(40, X, target))
    assert regression.from_moments(joint, n_targets=1).status == Status.OK


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_partial_fit_takes_a_one_hot_block_without_a_warning(dtype):
    X = REDUNDANT["one-hot"].astype(dtype)
    for wrapper, classes in (
        (estimators.LinearDiscriminantAnalysis(), {"classes": [0, 1, 2]}),
        (estimators.LinearRegression(), {}),
        (estimators.EmpiricalCovariance(), {}),
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for start in range(2):
                wrapper.partial_fit(X[start::2], SPECIES[start::2], **classes)
        assert wrapper.model_.rank == 4


def test_ordinary_rows_are_not_doubled_for_long():
    X = IRIS.astype(np.float32)
    for size in 2, 50:
        summary = stream.reduce(moments.compute, batches(size, X))
        assert jax.tree.structure(summary) == jax.tree.structure(moments.compute(X))
