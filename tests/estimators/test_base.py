"""What every wrapper shares: precision, padding, and errors that lose nothing."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import IRIS, SPECIES, WEIGHTS, blobs, close

import mvjax as mv
from mvjax import discriminant
from mvjax import estimators as E

LDA, QDA = E.LinearDiscriminantAnalysis, E.QuadraticDiscriminantAnalysis


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_timestamps_with_x64_off(dtype):
    t = (1.7e9 + np.arange(150)).astype(dtype)[:, None]
    with jax.enable_x64(False):
        close(E.EmpiricalCovariance().fit(t).covariance_, [[np.arange(150).var()]], 1e-14)
        close(E.LinearRegression().fit(t, np.arange(150)).predict(t), np.arange(150), 1e-14)


def test_a_thousand_batch_sizes_compile_a_few_times():
    X, y = blobs(1000, 7)
    wrapper, compilations = LDA().fit(X, y), []

    def listen(event, duration, **_):
        compilations.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for n in range(1, 1001):
            wrapper.predict(X[:n])
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert 1 <= sum(compilations) <= 6


@pytest.mark.parametrize(
    "wrapper", [LDA, QDA, E.GaussianNB, E.NearestCentroid, E.BernoulliNB, E.Ridge]
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(wrapper):
    fitted = wrapper().fit(IRIS, SPECIES)
    before, state = fitted.predict(IRIS), dict(vars(fitted))
    for args, message in [
        ((IRIS[:0], SPECIES[:0]), "0 sample"),
        ((np.where(IRIS == 5.9, np.nan, IRIS), SPECIES), "NaN"),
        ((np.where(IRIS == 5.9, np.inf, IRIS), SPECIES), "infinity"),
        ((np.ma.masked_equal(IRIS, 5.9), SPECIES), "NaN"),
        ((IRIS, np.where(WEIGHTS == 0, np.nan, SPECIES)), "NaN"),
        ((IRIS, SPECIES[1:]), "inconsistent numbers"),
        ((sparse.csr_array(IRIS), SPECIES), "[Ss]parse"),
        ((IRIS[:, :2].astype(complex), SPECIES), "Complex"),
    ]:
        for method in fitted.fit, fitted.partial_fit:
            with pytest.raises((ValueError, TypeError), match=message):
                method(*args)
    with pytest.raises(ValueError, match="weight is negative"):
        fitted.partial_fit(IRIS, SPECIES, sample_weight=WEIGHTS - 1)
    assert all(vars(fitted)[name] is value for name, value in state.items())
    np.testing.assert_array_equal(fitted.predict(IRIS), before)


def test_twenty_thousand_features():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((100, 20_000)), np.arange(100) % 2
    centred = X - X.mean(0)
    close(
        E.Ridge().fit(X, y).coef_,
        centred.T @ np.linalg.solve(centred @ centred.T + np.eye(100), y - 0.5),
    )
    assert E.GaussianNB().fit(X, y).score(X, y) == 1


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: E.GaussianDiscriminantCV(ridge=[0, 1, 2]).fit(IRIS, SPECIES), "one ridge"),
        (
            lambda: E.GaussianDiscriminantCV(scoring="neg_log_loss").fit(IRIS[:101], SPECIES[:101]),
            "log loss is infinite",
        ),
        (lambda: E.GaussianDiscriminant("nearest_mean", ridge=-1).fit(IRIS, SPECIES), "ridge"),
        (lambda: E.LinearRegression().fit(IRIS, SPECIES).interval(IRIS, level=95), "level"),
        (lambda: LDA(missing="marginalize").fit(IRIS, SPECIES).transform([[np.nan] * 4]), "NaN"),
        (lambda: LDA().fit(IRIS, SPECIES).coef_.fill(0), "read-only"),
        (lambda: discriminant.fit(IRIS, SPECIES.astype(str), 3), "number the labels"),
        (lambda: discriminant.fit(IRIS, pd.Series(["a", "b"] * 75), 2), "number the labels"),
        (lambda: jax.jit(mv.check)(discriminant.fit(IRIS, SPECIES, 3)), "check it outside"),
        (lambda: discriminant.predict(LDA(), IRIS), "pass its model_"),
    ],
)
def test_ordinary_mistakes_name_their_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("estimator", [E.LedoitWolf, E.OAS])
def test_weights_that_sum_to_one_draw_a_warning_from_shrinkage(estimator):
    with pytest.warns(UserWarning, match="counts copies"):
        estimator().fit(IRIS, sample_weight=np.full(150, 1 / 150))
