"""Inputs on which other libraries fail or mislead, through the functions and the wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import discriminant_analysis
from sklearn.datasets import load_digits
from support import (
    IRIS,
    SPECIES,
    WEIGHTS,
    blobs,
    check_derivatives,
    class_parameters,
    close,
    log_posterior,
)

import mvjax as mv
from mvjax import discriminant, fisher, regression
from mvjax import estimators as E

LDA, QDA = E.LinearDiscriminantAnalysis, E.QuadraticDiscriminantAnalysis
SCALE_FREE = {"quadratic": QDA, "linear": LDA, "naive_bayes": E.GaussianNB}
IRIS32 = IRIS.astype(np.float32)


def clean_labels(kind, X=IRIS, y=SPECIES):
    return log_posterior(X, *class_parameters(X, y, kind)).argmax(1)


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


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_redundant_columns_change_nothing(dtype):
    hot = np.eye(3)[np.arange(150) % 3]
    lean = np.c_[IRIS, hot[:, :2]]
    full = np.c_[np.full(150, 0.1), IRIS[:, :1], IRIS, hot, IRIS @ [0.3, 1, -2, 0] + 100].astype(
        dtype
    )
    tol = 2e-4 if dtype == np.float32 else 1e-10
    for kind in "quadratic", "linear":
        expected = np.exp(log_posterior(lean, *class_parameters(lean, SPECIES, kind)))
        close(SCALE_FREE[kind]().fit(full, SPECIES).predict_proba(full), expected, tol)
    expected = (
        discriminant_analysis.LinearDiscriminantAnalysis()
        .fit(lean, SPECIES)
        .explained_variance_ratio_
    )
    close(fisher.fit(full, SPECIES, 3).explained_variance_ratio, expected, tol)
    design, target = np.c_[lean, np.ones(150)], WEIGHTS + SPECIES
    expected = design @ np.linalg.lstsq(design, target)[0]
    model = regression.fit(full, target.astype(dtype))
    close(regression.predict(model, full), expected, tol)
    close(E.LinearRegression().fit(full, target).predict(full), expected, tol)
    assert model.rank == 6
    close(model.coef[1], model.coef[2], 50 * tol)


def test_digits():
    X, y = load_digits(return_X_y=True)
    expected = discriminant_analysis.LinearDiscriminantAnalysis().fit(X, y)
    X = X.astype(np.float32)
    linear = LDA().fit(X, y)
    np.testing.assert_array_equal(linear.predict(X), expected.predict(X))
    close(linear.explained_variance_ratio_, expected.explained_variance_ratio_, 1e-5)
    with pytest.raises(ValueError, match="singular in class 0"):
        QDA().fit(X, y)
    assert QDA(shrinkage=0.1).fit(X, y).score(X, y) > 0.99


def test_more_features_than_rows():
    X, y = blobs(12, 30, 4)
    ratios = LDA(solver="eigen", shrinkage=0.5).fit(X, y).explained_variance_ratio_
    close(fisher.fit(X, y, 4, shrinkage=0.5).explained_variance_ratio, ratios)
    assert ratios.shape == (3,)
    assert (ratios > 0).all()
    close(ratios.sum(), 1.0)


def test_classes_with_no_spread():
    X, y = np.array([[0.0], [0], [1], [1]]), np.array([0, 0, 1, 1])
    with pytest.raises(ValueError, match="zero variance"):
        mv.check(discriminant.fit(X, y, 2, kind="linear"))
    with pytest.warns(UserWarning, match="zero variance"):
        np.testing.assert_array_equal(LDA().fit(X, y).predict(X), y)
    with pytest.raises(ValueError, match="zero variance"):
        LDA(tol=0).fit(X, y)
    np.testing.assert_array_equal(E.GaussianNB().fit(X, y).predict(X), y)


def test_priors_move_only_the_intercepts():
    even, skewed = LDA().fit(IRIS, SPECIES), LDA(priors=[0.8, 0.1, 0.1]).fit(IRIS, SPECIES)
    close(skewed.coef_, even.coef_)
    close(skewed.intercept_ - even.intercept_, np.log([2.4, 0.3, 0.3]))


def test_the_variance_floor_is_per_column():
    X = np.c_[IRIS, 1e6 * np.random.default_rng(0).standard_normal(150)]
    assert E.GaussianNB().fit(X, SPECIES).score(X, SPECIES) >= 0.95


def test_a_column_that_is_constant_in_one_class_at_an_offset():
    X = IRIS32 + np.float32(1e4)
    X[SPECIES == 0, 3] = X[0, 3]
    assert E.GaussianNB().fit(X, SPECIES).score(X, SPECIES) >= 0.95


@pytest.mark.parametrize("wrapper", SCALE_FREE.values())
def test_uneven_chunks_with_a_late_class(wrapper):
    X, streamed = IRIS + 1e3, wrapper()
    for part in np.split(np.arange(150), [1, 3, 70, 149]):
        streamed.partial_fit(X[part], SPECIES[part], classes=[0, 1, 2])
    close(streamed.predict_log_proba(X), wrapper().fit(X, SPECIES).predict_log_proba(X))


@pytest.mark.parametrize("kind", SCALE_FREE)
def test_points_far_from_every_class(kind):
    far = (IRIS + 1000 * IRIS.std(0) * blobs()[0]).astype(np.float32)
    result = SCALE_FREE[kind]().fit(IRIS32, SPECIES).predict_log_proba(far)
    close(result, log_posterior(far, *class_parameters(IRIS, SPECIES, kind)), 1e-5)


@pytest.mark.parametrize("kind", SCALE_FREE)
def test_close_classes_beside_a_distant_one(kind):
    """Expanding the squares about a common centre would leave the close pair no digits."""
    X, y = blobs(50_000, dtype=np.float32)
    X[y == 2] += 1e5
    result = discriminant.predict_proba(discriminant.fit(X, y, 3, kind=kind), X)
    close(result, np.exp(log_posterior(X, *class_parameters(X.astype(float), y, kind))), 2e-5)


def test_bernoulli_without_smoothing():
    X = np.eye(2)
    np.testing.assert_array_equal(E.BernoulliNB(alpha=0).fit(X, [0, 1]).predict_proba(X), X)


@pytest.mark.parametrize("method", ["mean", "regression"])
def test_empty_rows_and_columns_keep_their_shape(method):
    X = IRIS.copy()
    X[:, 1], X[0] = np.nan, np.nan
    filled = E.GaussianImputer(method).fit_transform(X)
    close(filled[0], np.nan_to_num(X[1:].mean(0)))
    np.testing.assert_array_equal(filled[1:], np.nan_to_num(X[1:]))


def test_regression_recovers_every_coefficient():
    x = np.linspace(200, 300, 150)
    for X, coef in [
        (blobs(d=3)[0] * [1e7, 1, 1], [2e-7, 3, -1]),
        (np.c_[x, x**2, x**3], [1, -0.02, 3e-5]),
    ]:
        y = 5 + X @ coef
        np.testing.assert_allclose(regression.fit(X, y).coef, coef, rtol=1e-9)
        np.testing.assert_allclose(E.LinearRegression().fit(X, y).coef_, coef, rtol=1e-9)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([7, 7 + 2**32, 7 + 2**33])[SPECIES],
        np.array(["a", "b", "c"])[SPECIES],
        SPECIES > 0,
        pd.Series(np.array(["z", "y", "x"])[SPECIES], dtype="category"),
    ],
)
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_labels_come_back_as_given(labels, place):
    with jax.enable_x64(False):
        result = LDA().fit(IRIS32, labels).predict(place(IRIS32))
    assert result.dtype == np.asarray(labels).dtype
    assert np.mean(np.asarray(result) == np.asarray(labels)) >= 0.98


def test_labels_that_would_wrap_are_out_of_range():
    with jax.enable_x64(False):
        assert int(mv.moments.by_class(IRIS, SPECIES + 2**32, 3).status) == mv.Status.BAD_LABEL


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_timestamps_with_x64_off(dtype):
    t = (1.7e9 + np.arange(150)).astype(dtype)[:, None]
    with jax.enable_x64(False):
        close(E.EmpiricalCovariance().fit(t).covariance_, [[np.arange(150).var()]], 1e-14)
        close(E.LinearRegression().fit(t, np.arange(150)).predict(t), np.arange(150), 1e-14)


def test_counts_and_means_past_2_to_the_24_in_float32():
    n = 2**24 + 2**20
    start = mv.moments.compute(jnp.zeros((n, 1), np.float32))
    one = mv.moments.compute(jnp.ones((1, 1), np.float32))
    end = jax.lax.fori_loop(0, 100_000, lambda _, total: total.merge(one), start)
    share = 100_000 / (n + 100_000)
    assert (int(start.weight), int(end.weight)) == (n, n + 100_000)
    close(end.mean, [share], 2e-7)
    close(end.covariance(), [[share * (1 - share)]], 2e-7)

    counts = mv.discrete.count(np.ones((1, 1), np.float32), [0], 2, weights=[2.0**24])
    one = mv.discrete.count(np.ones((1, 1), np.float32), [0], 2, weights=[1.0])
    assert (
        int(jax.lax.fori_loop(0, 10, lambda _, c: c.merge(one), counts).table[0, 1]) == 2**24 + 10
    )


def test_streamed_float32_correlations_at_a_large_offset():
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((2**20, 4)) @ np.tri(4).T / np.sqrt([1, 2, 3, 4]) + 1000).astype(
        np.float32
    )
    close(mv.stream.reduce(mv.moments.compute, [X] * 48).correlation(), np.corrcoef(X.T), 1e-6)


def test_one_feature():
    assert mv.covariance(IRIS[:, :1]).shape == mv.correlation(IRIS[:, :1]).shape == (1, 1)


def test_gradient_of_fisher_directions_with_more_features_than_classes():
    X, y = blobs(60, 12, 3)
    check_derivatives(lambda X: fisher.fit(X, y, 5, n_components=2).directions, X)


def test_gradient_of_a_distance_at_the_mean():
    g = mv.gaussian.fit(IRIS)
    assert not np.any(jax.grad(lambda x: mv.gaussian.mahalanobis_sq(g, x))(g.mean))


def test_gradient_through_weightless_rows_of_nan():
    def function(X):
        X = jnp.where((WEIGHTS == 0)[:, None], jnp.nan, 0) + X
        coef = regression.fit(X[:, 1:], X[:, 0], weights=WEIGHTS).coef
        return jnp.append(coef, mv.covariance(X, weights=WEIGHTS))

    check_derivatives(function, IRIS)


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


def test_every_layout_gives_the_same_result(tmp_path):
    whole = np.round(10 * IRIS)
    np.save(tmp_path / "rows.npy", whole)
    frame = pd.DataFrame(whole, columns=list("abcd"))
    expected = np.exp(log_posterior(whole, *class_parameters(whole, SPECIES, "linear")))
    for X in [
        frame,
        frame.astype({"a": "Int64", "b": "Float64", "c": "int16"}),
        np.asfortranarray(whole),
        np.repeat(whole, 2, axis=1)[:, ::2],
        np.load(tmp_path / "rows.npy", mmap_mode="r"),
        whole.astype(">f8"),
        whole.astype(np.uint8),
        whole.tolist(),
    ]:
        close(LDA().fit(X, SPECIES).predict_proba(X), expected)
        close(mv.covariance(X), np.cov(whole.T, ddof=0))
        close(mv.stream.reduce(mv.moments.compute, (X,)).mean, whole.mean(0))
    with pytest.raises(ValueError, match="same order"):
        LDA().fit(frame, SPECIES).predict(frame[list("bacd")])
    with pytest.raises(ValueError, match=r"NaN.*column c"):
        LDA().fit(frame.astype("Float64").mask(frame == 69).fillna({"a": 69}), SPECIES)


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


def test_one_class():
    with pytest.raises(ValueError, match="two classes"):
        LDA().fit(IRIS, np.zeros(150))


@pytest.mark.parametrize(
    "call",
    [
        lambda X: mv.covariance(X),
        lambda X: QDA().fit(X, [0, 0, 1, 1]),
        lambda X: mv.impute.fit(X),
        lambda X: regression.polynomial_features(X[:, :1000], 4),
        lambda X: E.CategoricalNB().fit(np.full((4, 1), 10**12), [0, 0, 1, 1]),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size(call):
    with pytest.raises(ValueError, match=r"would need .* GB"):
        call(np.zeros((4, 100_000), np.float32))


def test_twenty_thousand_features():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((100, 20_000)), np.arange(100) % 2
    centred = X - X.mean(0)
    close(
        E.Ridge().fit(X, y).coef_,
        centred.T @ np.linalg.solve(centred @ centred.T + np.eye(100), y - 0.5),
    )
    assert E.GaussianNB().fit(X, y).score(X, y) == 1


@pytest.mark.parametrize(("d", "k"), [(4096, 16), (256, 1000)])
def test_the_stated_sizes_are_accepted(d, k):
    X, y = jax.ShapeDtypeStruct((2**20, d), np.float32), jax.ShapeDtypeStruct((2**20,), np.int32)
    assert jax.eval_shape(
        lambda X, y: discriminant.predict(discriminant.fit(X, y, k), X), X, y
    ).shape == (2**20,)


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_a_far_class_costs_the_others_no_digits_whatever_its_label(order):
    X = (IRIS + 1e6 * (SPECIES == 0)[:, None]).astype(np.float32)
    y = np.array(order)[SPECIES]
    expected = np.exp(
        log_posterior(X.astype(float), *class_parameters(X.astype(float), y, "linear"))
    )
    model = discriminant.from_parameters(
        *(a.astype(np.float32) for a in linear_parameters(X.astype(float), y))
    )
    close(discriminant.predict_proba(model, X), expected, 1e-4)


def linear_parameters(X, y):
    means, covariances, priors = class_parameters(X, y, "linear")
    return means, covariances[0], priors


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


@pytest.mark.parametrize("d", [2, 128])
def test_inference_with_every_column_twice(d):
    Z, y = blobs(300, d)
    model = regression.fit(np.c_[Z, Z], y.astype(float))
    basis = np.linalg.qr(np.c_[np.ones(300), Z])[0]
    close(regression.leverage(model, np.c_[Z, Z]), np.square(basis).sum(1))
    assert f"Redundant columns: {d}." in str(regression.summary(model))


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


def test_a_singular_pooled_covariance_is_named_before_a_class_of_one_row():
    X, y = np.random.default_rng(0).random((6, 8)), np.array([0, 1, 1, 2, 2, 2])
    assert mv.discriminant.fit(X, y, 3).status == mv.Status.ZERO_VARIANCE


HUGE, KEY = 10**9, jax.random.key(0)


@pytest.mark.parametrize(
    "call",
    [
        lambda g, m: mv.moments.resize(m, HUGE),
        lambda g, m: mv.moments.select(m, np.zeros(60_000, int)),
        lambda g, m: mv.gaussian.sample(KEY, g, HUGE),
        lambda g, m: mv.gaussian.ellipse(mv.gaussian.marginal(g, [0, 1]), n_points=HUGE),
        lambda g, m: mv.gaussian.project(g, np.ones((4, 60_000))),
        lambda g, m: mv.mixture.fit(KEY, IRIS, 3, n_init=HUGE),
        lambda g, m: mv.mixture.sample(
            KEY, mv.mixture.from_parameters([1.0], [[0.0]], [[[1.0]]]), HUGE
        ),
        lambda g, m: regression.ridge_path(IRIS, np.ones((150, 1000)), np.ones(10**6)),
        lambda g, m: discriminant.cross_validate(
            IRIS, SPECIES, 3, [[0], [1]], pooling=np.zeros((10**5, 1)), ridge=np.zeros(10**5)
        ),
    ],
)
def test_a_size_that_the_caller_gives_obeys_the_limit(call):
    with pytest.raises(ValueError, match=r"would need .* GB"):
        call(mv.gaussian.fit(IRIS), mv.moments.by_class(IRIS, SPECIES, 3))


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        (lambda g: regression.predict(g, IRIS), "Regression, from mvjax.regression"),
        (lambda g: discriminant.predict(g, IRIS), "Discriminant"),
        (lambda g: discriminant.n_parameters(g), "Discriminant"),
        (lambda g: mv.mixture.step(g, IRIS), "Mixture"),
        (lambda g: mv.moments.compute(IRIS).merge(g), "Moments"),
        (lambda g: mv.gaussian.logpdf(IRIS, g), "Gaussian"),
    ],
)
def test_one_record_in_place_of_another_is_named(call, wanted):
    with pytest.raises(TypeError, match=f"must be a {wanted}"):
        call(mv.gaussian.fit(IRIS))


def test_no_solver_is_given_nan(monkeypatch):
    """On a GPU, that can fail the whole call, and with it every other problem of a batch."""
    finite = []

    def watched(solver):
        def call(a, *args, **kwargs):
            jax.debug.callback(lambda a: finite.append(np.isfinite(a).all()), a)
            return solver(a, *args, **kwargs)

        return call

    for name in "eigh", "eigvalsh", "qr", "svd", "pinv":
        monkeypatch.setattr(jnp.linalg, name, watched(getattr(jnp.linalg, name)))
    jax.clear_caches()
    wide, twice = np.full((4, 64), np.nan), np.c_[IRIS, IRIS]
    models = (
        regression.fit(wide, np.arange(4.0)),
        fisher.fit(wide, np.arange(4) % 2, 2, ridge=1.0),
        jax.vmap(mv.gaussian.fit)(np.stack([twice, np.nan * twice])),
    )
    assert [np.ravel(model.status)[-1] for model in models] == [mv.Status.NOT_FINITE] * 3
    jax.effects_barrier()
    jax.clear_caches()
    assert len(finite) > 3
    assert all(finite)
