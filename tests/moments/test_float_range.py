"""Integers and weights at the edge of float32's range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import IRIS, SPECIES, WEIGHTS, class_parameters, close, log_posterior

import mvjax as mv
from mvjax import Status, stream
from mvjax.estimators import EmpiricalCovariance, GaussianDiscriminant, LinearRegression


def test_timestamps_that_float32_cannot_tell_apart():
    def rows(step, dtype=np.int32):
        return np.c_[np.arange(61), 1_700_000_001 + step * np.arange(61)].astype(dtype)

    with jax.enable_x64(False):
        for X in rows(1), rows(1, np.int64), jnp.asarray(rows(1)):
            for moments in mv.moments.compute(X), stream.reduce(mv.moments.compute, X):
                with pytest.raises(ValueError, match=r"timestamps.*column 1"):
                    mv.check(moments)
        assert mv.moments.compute(rows(0)).variance()[1] == 0
        close(mv.moments.compute(rows(86_400)).variance(), rows(86_400).var(0), 1e-4)


def test_extreme_weights():
    X, ones = IRIS.astype(np.float32), np.ones(150, np.float32)
    small, large, *fair = (
        mv.moments.compute(X, weights=ones * size) for size in (1e-36, 1e35, 1e-22, 1e28)
    )
    assert small.status == small.merge(small).status == Status.SMALL_WEIGHTS
    assert large.status == small.merge(large).status == Status.LARGE_WEIGHTS
    for moments in *fair, small.merge(fair[1]):
        close(moments.covariance(), np.cov(IRIS.T, ddof=0), 1e-5)


SECONDS = np.c_[np.arange(150) % 7, 1.7e9 + np.arange(150) / 2]
FITS = {
    "compute": mv.moments.compute,
    "groups": lambda X: mv.moments.by_group(X, np.arange(150) % 2, 2),
    "normal": lambda X: mv.gaussian.fit(X, allow_singular=True),
    "classifier": lambda X: mv.discriminant.fit(X, np.arange(150) % 2, 2, kind="linear"),
    "regression": lambda X: mv.regression.fit(X, IRIS[:, 0]),
}


@pytest.mark.usefixtures("_each_form")
@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_rounding_that_the_values_show_is_reported_in_any_type(fit):
    with jax.enable_x64(False):
        for X in SECONDS, SECONDS.astype(np.float32), IRIS[:, :2] / [1, 10] + [0, 1e6]:
            with pytest.raises(ValueError, match=r"timestamps.*column 1"):
                mv.check(jax.jit(fit)(X))
        shares = (IRIS / IRIS.sum(1, keepdims=True)).astype(np.float32)
        for column in np.full(150, 1.7e9), 1e4 + IRIS[:, 1], shares.sum(1), 1.7e9 * IRIS[:, 1]:
            assert not fit(np.c_[SECONDS[:, 0], column]).status.any()


def test_a_merge_judges_the_rounding_of_all_its_rows():
    X = SECONDS.astype(np.float32)
    early, late, whole = map(mv.moments.compute, (X[:75], X[-10:], X))
    assert early.status == late.status == Status.OK
    assert early.merge(late).status == whole.merge(whole).status == Status.LARGE_INTEGERS
    later = X + np.float32([0, 1e6])
    close(whole.merge(mv.moments.compute(later)).variance(), np.r_[X, later].var(0, float), 1e-5)


@pytest.mark.rounding
@pytest.mark.usefixtures("_each_form")
@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes"])
def test_columns_in_tiny_units(kind):
    expected = np.exp(log_posterior(IRIS, *class_parameters(IRIS, SPECIES, kind)))
    for unit in 1e-16, 1e-17, 1e-19, 1e-22, 1e-27:
        X = (IRIS * [1, 1, unit, unit]).astype(np.float32)
        model = mv.discriminant.fit(X, SPECIES, 3, kind=kind)
        assert model.status == (Status.OK if unit >= 1e-17 else Status.UNDERFLOW)
        if not model.status:
            close(mv.discriminant.predict_proba(model, X), expected, 1e-2)
    dead = np.c_[IRIS[:, :3], 2e-33 * IRIS[:, 3]].astype(np.float32)
    assert mv.discriminant.fit(dead, SPECIES, 3, kind=kind).rank == 3
    assert mv.discriminant.fit(dead, SPECIES, 3, kind=kind).status == Status.OK
    assert mv.discriminant.fit(X, SPECIES, 3, kind=kind, ridge=0.1).status == Status.OK


@pytest.mark.usefixtures("_each_form")
def test_squares_that_underflow_are_reported():
    X, w = IRIS.astype(np.float32), np.full(150, 1e-15, np.float32)
    tiny, centred = X * np.float32(1e-22), (X - X.mean(0)) * np.float32(1e-25)
    for moments in (
        mv.moments.compute(X * np.float32(1e-12), weights=w),
        mv.moments.compute(centred),
        mv.moments.compute(X * np.float32(1e-33)),
        mv.moments.compute(tiny[:1]).merge(mv.moments.compute(tiny[60:61])),
        mv.moments.by_group(tiny, SPECIES, 3),
        mv.moments.rolling(tiny, 50),
    ):
        assert (moments.status == Status.UNDERFLOW).all()
    assert mv.moments.compute(tiny).merge(mv.moments.compute(X)).status == Status.OK
    assert mv.moments.compute(np.full_like(X, 1e-23)).status == Status.OK


@pytest.mark.parametrize("unit", [1e-17, 1e-19, 1e-26])
def test_wrappers_fit_tiny_units(unit):
    X = (IRIS * [1, 1, unit, unit]).astype(np.float32)
    expected = np.exp(log_posterior(IRIS, *class_parameters(IRIS, SPECIES)))
    whole, in_parts = GaussianDiscriminant().fit(X, SPECIES), GaussianDiscriminant()
    for start in range(2):
        in_parts.partial_fit(X[start::2], SPECIES[start::2])
    for wrapper in whole, in_parts:
        close(wrapper.predict_proba(X), expected, 1e-2)


def test_wrappers_fit_tiny_rows_with_tiny_weights():
    X, w = (IRIS * 1e-12).astype(np.float32), np.full(150, 1e-15)
    found = EmpiricalCovariance().fit(X, sample_weight=w).covariance_
    close(found, np.cov(IRIS.T, ddof=0) * 1e-24, 1e-5)


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_an_eager_call_reports_rounding_that_leaves_no_trace(fit):
    with jax.enable_x64(False):
        for column in 1.7e9 + IRIS[:, 1], 48.8566 + 1e-7 * IRIS[:, 1]:
            with pytest.raises(ValueError, match=r"timestamps.*column 1"):
                mv.check(fit(np.c_[SECONDS[:, 0], column]))


@pytest.mark.parametrize("summarise", [mv.moments.by_class, mv.moments.by_group])
def test_an_eager_call_reports_rounding_within_classes(summarise):
    labels = np.arange(150) // 50
    X = np.c_[SECONDS[:, 0], 1.7e9 + np.arange(150) / 5 + 1e6 * labels]
    with jax.enable_x64(False):
        assert mv.moments.compute(X).status == Status.OK
        with pytest.raises(ValueError, match=r"timestamps.*column 1"):
            mv.check(summarise(X, labels, 3))


def test_a_stream_reports_rounding_that_leaves_no_trace():
    steps = np.arange(150)
    with jax.enable_x64(False):
        for column in 1.7e9 + steps / 4, 5 * 10**12 + steps, 1_700_000_000 + steps // 50:
            X = np.c_[steps % 7, column]
            for source in X, np.split(X, 3), np.split(X, 150):
                with pytest.raises(ValueError, match=r"timestamps.*column 1"):
                    mv.check(stream.reduce(mv.moments.compute, source))
        # No batch shows its own variation, but what lies between them outweighs it.
        X = np.c_[steps % 7, 1.7e9 + steps % 50 / 4 + steps // 50 * 1e6]
        close(stream.reduce(mv.moments.compute, np.split(X, 3)).variance(), X.var(0), 1e-4)
        X = np.c_[steps % 7, np.full(150, 1.7e9 + 0.1)]
        assert stream.reduce(mv.moments.compute, np.split(X, 3)).variance()[1] == 0


@pytest.mark.usefixtures("_each_form")
def test_functions_fit_tiny_rows_with_tiny_weights():
    X, w = (IRIS * 1e-12).astype(np.float32), (WEIGHTS * 1e-15).astype(np.float32)
    expected = np.cov(IRIS.T, aweights=WEIGHTS, ddof=0)
    close(1e24 * mv.covariance(X, weights=w), expected, 1e-5)
    close(mv.correlation(X, weights=w), mv.correlation(IRIS, weights=WEIGHTS), 1e-5)
    close(1e24 * jax.jit(mv.gaussian.fit)(X, weights=w).covariance, expected, 1e-5)
    unbiased = np.cov(IRIS.T, aweights=WEIGHTS, ddof=0) / (1 - 64 / WEIGHTS.sum())
    close(mv.gaussian.fit(IRIS, weights=WEIGHTS / 64, ddof=1).covariance, unbiased)
    for fit, score in (
        (mv.discriminant.fit, mv.discriminant.predict_proba),
        (mv.fisher.fit, lambda model, X: abs(mv.fisher.transform(model, X))),
    ):
        expected = score(fit(IRIS, SPECIES, 3, weights=WEIGHTS), IRIS)
        close(score(fit(X, SPECIES, 3, weights=w), X), expected, 1e-4)


def test_a_tiny_target_and_tiny_rows_change_no_answer():
    X, y = IRIS[:, :3].astype(np.float32), IRIS[:, 3].astype(np.float32)
    expected = LinearRegression().fit(X, y).coef_
    close(1e18 * LinearRegression().fit(X, y * np.float32(1e-18)).coef_, expected, 1e-4)
    close(1e-16 * mv.regression.fit(X * np.float32(1e-16), y).coef, expected, 1e-4)


def test_a_merge_that_overflows_has_a_status():
    near, far = (mv.moments.compute(np.full((150, 4), a, np.float32)) for a in (0, 1e20))
    assert (near.status, far.status, near.merge(far).status) == (0, 0, mv.Status.OVERFLOW)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("first", [0, 1])
def test_a_column_that_indicates_the_class_does_not_underflow(first, dtype):
    y = (np.arange(100) + first) % 2
    X = np.c_[y, np.random.default_rng(0).standard_normal(100)].astype(dtype)
    assert mv.moments.by_class(X, y, 2).status == Status.OK
    assert mv.discriminant.fit(X, y, 2).status == Status.ZERO_VARIANCE
    assert mv.estimators.GaussianNB().fit(X, y).score(X, y) == 1
    assert mv.estimators.GaussianMixture(2, random_state=0).fit(X[:, :1]).converged_
