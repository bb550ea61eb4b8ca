"""Nearly singular data: what the rows hold is resolved, or the result says that it was not."""

import itertools
import warnings

import awkward
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from awkward import FAMILIES, D, K, N
from scipy import stats
from sklearn import covariance, discriminant_analysis, linear_model
from support import (
    IRIS,
    SPECIES,
    WEIGHTS,
    check_derivatives,
    class_parameters,
    close,
    log_posterior,
    with_gaps,
)

import mvjax as mv
from mvjax import Status, discriminant, fisher, gaussian, regression
from mvjax import estimators as E
from mvjax._src.models.discriminant.kinds import task_of
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.estimator import estimate
from mvjax._src.solvers.regularisation import Regularisation

each_family = pytest.mark.parametrize("family", FAMILIES)
each_precision = pytest.mark.parametrize("dtype", [np.float32, np.float64])
# Rounding a row to float32 moves it by 1e-3 deviations along a direction of variance 1e-8.
TOLERANCE = {np.float32: 1e-2, np.float64: 1e-6}
SUM = np.c_[IRIS[:, :3], IRIS[:, 0] + IRIS[:, 1]]
LDA, QDA = E.LinearDiscriminantAnalysis, E.QuadraticDiscriminantAnalysis
SCALE_FREE = {"quadratic": QDA, "linear": LDA, "naive_bayes": E.GaussianNB}


def draws(family, dtype):
    """Seeded data of a family, with the columns in their own order and then shuffled."""
    for seed in range(3):
        X, y = FAMILIES[family](seed)
        yield X.astype(dtype), y, np.random.default_rng(seed).permutation(D)


@each_family
@each_precision
@pytest.mark.parametrize("kind", ["linear", "quadratic"])
def test_classifiers_match_an_svd_in_any_column_order(family, dtype, kind):
    for X, y, order in draws(family, dtype):
        expected = awkward.posteriors(X, y, kind, X[1:])
        for rows in X, X[:, order]:
            model = discriminant.fit(rows, y, K, kind=kind)
            assert model.rank == (D // 2 if family == "deficient" else D)
            close(discriminant.predict_proba(model, rows)[1:], expected, TOLERANCE[dtype])


@each_family
@each_precision
def test_a_classifier_from_moments_is_right_or_says_that_it_may_not_be(family, dtype):
    for X, y, _ in draws(family, dtype):
        with warnings.catch_warnings(record=True, action="always") as caught:
            wrapper = E.LinearDiscriminantAnalysis().partial_fit(X, y, classes=range(K))
        assert not caught or family not in ("flat", "deficient")
        if not caught:
            close(wrapper.predict_proba(X)[1:], awkward.posteriors(X, y, "linear", X[1:]), 1e-2)


@each_family
@each_precision
def test_normals_match_an_svd_in_any_column_order(family, dtype):
    for X, _, order in draws(family, dtype):
        centred = X.astype(float) - X.astype(float).mean(0)
        whitener = awkward.whitener(centred, scale=1.0)
        log_det = -2 * np.log(np.linalg.norm(whitener, axis=0)).sum()
        distances = np.square(centred @ whitener).sum(1)
        expected = -(distances + log_det + whitener.shape[1] * np.log(2 * np.pi)) / 2
        for rows in X, X[:, order]:
            g = gaussian.fit(rows, allow_singular=True)
            close(gaussian.logpdf(g, rows)[1:], expected[1:], TOLERANCE[dtype] / 10)


@each_family
@each_precision
def test_regression_matches_an_svd_in_any_column_order(family, dtype):
    for X, y, order in draws(family, dtype):
        centred = X.astype(float) - X.astype(float).mean(0)
        basis = centred @ awkward.whitener(centred) / np.sqrt(N)
        for rows in X, X[:, order]:
            model = regression.fit(rows, y.astype(dtype))
            close(regression.predict(model, rows), y.mean() + basis @ (y @ basis), TOLERANCE[dtype])
            close(
                regression.leverage(model, rows), np.square(basis).sum(1) + 1 / N, TOLERANCE[dtype]
            )


@each_precision
@pytest.mark.parametrize("n", [D - 8, D + 8])
def test_either_side_of_as_many_rows_as_features(dtype, n):
    X, y = awkward.rotated(np.geomspace(1, 1e-4, D), n)
    X, new = X.astype(dtype), awkward.rotated(np.ones(D), n, seed=1)[0].astype(dtype)
    centred = X.astype(float) - X.astype(float).mean(0)
    whitener = awkward.whitener(centred, scale=1.0)
    distances = np.square((new - X.astype(float).mean(0)) @ whitener).sum(1)
    slopes = np.linalg.lstsq(centred / centred.std(0), y - y.mean(), rcond=1e-10)[0] / centred.std(
        0
    )
    for order in slice(None), slice(None, None, -1):
        close(
            E.EmpiricalCovariance().fit(X[:, order]).mahalanobis(new[:, order]),
            distances,
            TOLERANCE[dtype],
        )
        close(E.LinearRegression().fit(X[:, order], y).coef_, slopes[order], TOLERANCE[dtype])
        status = discriminant.fit(X[:, order], y, K, kind="linear").status
        assert status == (Status.ZERO_VARIANCE if n < D else Status.OK)


def test_classes_that_are_ill_conditioned_on_their_own_axes():
    X, y = awkward.rotated(np.geomspace(1, 1e-8, D), own_axes=True)
    X = X.astype(np.float32)
    distances = discriminant.mahalanobis_sq(discriminant.fit(X, y, K), X)
    for c in range(K):
        centred = X[y == c].astype(float) - X[y == c].astype(float).mean(0)
        close(distances[y == c, c], np.square(centred @ awkward.whitener(centred)).sum(1), 1e-2)


@each_precision
def test_smooth_columns(dtype):
    X, y = awkward.smooth()
    X, train, test = X.astype(dtype), slice(1000), slice(1000, None)
    for order in slice(None), slice(None, None, -1):
        rows = X[:, order]
        for wrapper in E.LinearDiscriminantAnalysis(), E.QuadraticDiscriminantAnalysis():
            assert wrapper.fit(rows[train], y[train]).score(rows[test], y[test]) > 0.96
    with pytest.warns(UserWarning, match="resolve"):
        streamed = E.LinearDiscriminantAnalysis().partial_fit(X[train], y[train], classes=[0, 1])
    assert streamed.score(X[test], y[test]) > 0.9

    target = X[:, 55] + np.random.default_rng(1).standard_normal(2000) / 100
    for wrapper in E.LinearRegression(), E.Ridge(1e-8):
        for rows in train, slice(40):
            assert wrapper.fit(X[rows], target[rows]).score(X[rows], target[rows]) > 0.999


@pytest.mark.parametrize("n", [50, 1000])
def test_every_ridge_of_a_path_is_scored_in_float32(n):
    X, y = awkward.smooth(n)
    X, alphas = X.astype(np.float32), np.logspace(-8, 1, 10)
    target = (X[:, 55] + y + np.random.default_rng(1).standard_normal(n) / 10).astype(np.float32)
    expected = linear_model.RidgeCV(alphas, gcv_mode="svd", store_cv_results=True)
    expected.fit(X.astype(float), target.astype(float))
    errors = E.RidgeCV(alphas).fit(X, target).loo_error_[:, 0]
    # Below 1e-5, the answer turns on directions that the rows hold to a few bits.
    np.testing.assert_allclose(errors[3:], expected.cv_results_.mean(0)[3:], rtol=1e-2)
    assert np.isfinite(errors).all()


def test_equal_columns_get_equal_slopes_under_a_tiny_ridge():
    a = np.random.default_rng(0).standard_normal((1000, 3))
    X, y = (a[:, [0, 0, 0, 1, 1]] * 1e4).astype(np.float32), (a @ [6, -3, 1]).astype(np.float32)
    expected = np.linalg.lstsq(X.astype(float) - X.astype(float).mean(0), y)[0]
    for wrapper in E.Ridge(), E.RidgeCV():
        close(wrapper.fit(X, y).coef_, expected, 1e-4)


@pytest.mark.parametrize("value", [-1e9, 1e15])
def test_a_row_too_huge_to_see_past_is_named(value):
    X, y = awkward.with_one_huge_row(value)
    X = X.astype(np.float32)
    for model in (
        discriminant.fit(X, y, K, kind="linear"),
        gaussian.fit(X, allow_singular=True),
        regression.fit(X, y.astype(np.float32)),
    ):
        with pytest.raises(ValueError, match="huge values"):
            mv.check(model)


def test_moments_that_are_known_to_miss_the_separation_have_a_status():
    X, y = awkward.with_one_huge_row(-99999)
    moments = mv.moments.by_class(X.astype(np.float32), y, K, pooled=True)
    assert discriminant.from_moments(moments, kind="linear").status == Status.ZERO_VARIANCE


def test_finite_values_that_overflow_are_not_called_nan():
    with pytest.raises(ValueError, match="too large") as error:
        E.EmpiricalCovariance().fit(IRIS.astype(np.float32) * np.float32(1e20))
    assert "NaN" not in str(error.value)


def test_refinement_under_jit_vmap_and_grad():
    (hard, y), (easy, _) = FAMILIES["decaying"](0), FAMILIES["flat"](0)

    def loss(weights, X):
        model = discriminant.fit(X, y, K, kind="linear", weights=weights)
        return discriminant.predict_log_proba(model, X)[np.arange(N), y].mean()

    run, args = (
        jax.jit(jax.vmap(jax.value_and_grad(loss))),
        (np.ones((2, N)), np.stack([hard, easy])),
    )
    single, double = run(*(a.astype(np.float32) for a in args)), run(*args)
    close(single[0], double[0], 1e-3)
    close(single[1], double[1], 1e-2)
    expected = np.log(awkward.posteriors(hard, y, "linear", hard))[np.arange(N), y].mean()
    close(double[0][0], expected, 1e-8)


def test_derivatives_with_a_redundant_column():
    def function(X, pooling):
        rows = jnp.c_[X, X[:, 0] - X[:, 1]]
        model = discriminant.fit(rows, SPECIES, 3, pooling=pooling)
        slopes = regression.fit(rows, SPECIES.astype(float)).coef
        return discriminant.predict_proba(model, rows) * jnp.dot(rows, slopes)[:, None]

    check_derivatives(function, IRIS, 0.3)


@each_precision
def test_samples_of_a_singular_normal_have_its_covariance(dtype):
    t = np.linspace(0, 1, 60)
    kernel = np.exp(-np.square(t[:, None] - t) / 0.08).astype(dtype)
    g = gaussian.from_covariance(np.zeros(60, dtype), kernel, allow_singular=True)
    assert g.rank < 30
    close(np.cov(gaussian.sample(jax.random.key(0), g, 50_000).T), kernel, 0.03)


def test_a_singular_normal_is_scipys_on_its_subspace_and_scikit_learns_off_it():
    X = np.c_[SUM * [1, 10, 0.1, 1], np.full(150, 7.0)]
    ours, theirs = E.EmpiricalCovariance().fit(X), covariance.EmpiricalCovariance().fit(X)
    expected = stats.multivariate_normal(X.mean(0), theirs.covariance_, allow_singular=True)
    close(gaussian.logpdf(ours.model_, X), expected.logpdf(X), 1e-7)
    off = X + np.array([0, 0, 0, 1000, 5])
    close(ours.mahalanobis(off), theirs.mahalanobis(off), 1e-8)
    close(ours.precision_, theirs.precision_, 1e-7)


def test_units_far_apart_do_not_harm_a_singular_normal():
    X = (SUM * [1e6, 1e6, 1e-6, 1e6]).astype(np.float32)
    expected = covariance.EmpiricalCovariance().fit(IRIS[:, :3]).mahalanobis(IRIS[:, :3])
    close(gaussian.mahalanobis_sq(gaussian.fit(X, allow_singular=True), X), expected, 1e-3)


@pytest.mark.rounding
def test_a_redundant_column_in_far_units_harms_no_order_of_the_columns():
    X = (SUM * [1e4, 1e4, 1e-4, 1e4]).astype(np.float32)
    expected = awkward.posteriors(IRIS[:, :3], SPECIES, "quadratic", IRIS[:, :3])
    # The sum stretches the plane of the first two columns, by the root of 3 in area.
    own = [np.cov(X[c == SPECIES, :3].T.astype(float), ddof=0) for c in range(3)]
    for order in itertools.permutations(range(4)):
        model = discriminant.fit(X[:, order], SPECIES, 3)
        close(discriminant.predict_proba(model, X[:, order]), expected, 1e-4)
        close(model.structure.log_det, np.linalg.slogdet(own)[1] + np.log(3), 1e-5)


def test_a_row_off_the_subspace_is_classified_alike_in_any_order_and_units():
    off, units = SUM + np.array([0, 0, 0, 0.7]), np.array([1e3, 1, 1e-2, 5])

    def posteriors(change):
        return discriminant.predict_proba(discriminant.fit(change(SUM), SPECIES, 3), change(off))

    close(posteriors(lambda X: X[:, ::-1] * units), posteriors(lambda X: X), 1e-9)


def test_smoothing_gives_a_finite_distance_to_a_row_that_leaves_the_subspace():
    model = discriminant.fit(SUM, SPECIES, 3, smoothing=1e-6)
    inside, outside = (
        discriminant.mahalanobis_sq(model, SUM + np.array([0, 0, 0, s])).min(1) for s in (0, 0.1)
    )
    assert outside.min() > 10 * inside.max()


def test_a_gap_is_filled_from_a_redundant_column():
    model, rows = discriminant.fit(SUM, SPECIES, 3), SUM.copy()
    rows[::2, 0], rows[1::2, 3] = np.nan, np.nan
    result = discriminant.predict_proba(model, rows, missing="marginalize")
    close(result, discriminant.predict_proba(model, SUM), 1e-5)


def test_imputation_does_not_depend_on_the_order_of_redundant_columns():
    rows = with_gaps(SUM, 0.1)
    forward, backward = (E.GaussianImputer().fit_transform(X) for X in (rows, rows[:, ::-1]))
    close(forward, backward[:, ::-1], 1e-6)


def test_leaving_out_and_cross_validation_resolve_what_a_fit_does():
    X, y = FAMILIES["decaying"](0)
    X, folds = X.astype(np.float32), np.arange(N).reshape(2, -1)
    left_out = np.exp(discriminant.leave_one_out(X, y, K, kind="linear"))
    close(left_out[:1], awkward.posteriors(X[1:], y[1:], "linear", X[:1]), 1e-2)
    assert np.isfinite(left_out).all()
    result = discriminant.cross_validate(X, y, K, folds, kind="linear")
    expected = awkward.posteriors(X[folds[1]], y[folds[1]], "linear", X[folds[0]])
    close(result.log_loss[0], -np.log(expected[np.arange(N // 2), y[folds[0]]]).mean(), 1e-3)


def test_candidates_that_drop_out_of_cross_validation_are_announced():
    X = np.where((SPECIES == 0)[:, None] & (np.arange(4) == 3), 0.2, IRIS)
    with pytest.warns(UserWarning, match=r"left out: \[\(0.0, 0.0\)\]"):
        E.GaussianDiscriminantCV().fit(X, SPECIES)


def test_fisher_with_a_class_absent():
    def loss(X):
        model = fisher.fit(X, np.minimum(SPECIES, 1), 3)
        return jnp.log(jnp.where(np.int32([0, 1]) < model.rank, model.eigenvalues, 1)).sum()

    model = fisher.fit(IRIS, np.minimum(SPECIES, 1), 3)
    assert (model.rank, model.within_rank, model.eigenvalues[1]) == (1, 4, 0)
    check_derivatives(loss, IRIS)


@pytest.mark.parametrize("rows", [1, 2])
def test_automatic_shrinkage_serves_a_tiny_class(rows):
    y = np.where(np.arange(150) < 100 + rows, SPECIES, 1)
    model = discriminant.fit(IRIS, y, 3, shrinkage="auto")
    assert np.mean(y == np.asarray(discriminant.predict(model, IRIS))) > 0.95


def test_an_indefinite_covariance_says_so():
    matrix = np.array([[1.0, 2], [2, 1]])
    for model in (
        gaussian.from_covariance(np.zeros(2), matrix),
        gaussian.from_covariance(np.zeros(2), matrix, allow_singular=True),
        discriminant.from_parameters(np.eye(2), matrix),
        discriminant.from_parameters(np.eye(2), np.stack([9 * np.eye(2), matrix])),
    ):
        with pytest.raises(ValueError, match="indefinite"):
            mv.check(model)


def test_well_conditioned_data_is_factored_once():
    arguments = task_of("linear", 3), Regularisation(), Batch(IRIS, SPECIES)
    assert not estimate(*arguments).ill_conditioned
    with mv.options(refine=False):
        program = jax.jit(estimate).lower(*arguments).as_text()
    assert program.count("potrf") == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.rounding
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


def test_the_pseudo_determinant_of_many_twins_in_far_apart_units():
    rng = np.random.default_rng(0)
    Z, units = rng.standard_normal((500, 48)), rng.permutation(np.logspace(-12, 0, 48))
    X = np.c_[Z * units, 2 * Z * units].astype(np.float32)
    expected = np.linalg.slogdet(np.cov(Z.T, ddof=0))[1] + np.log(5 * units**2).sum()
    model = mv.gaussian.fit(X, allow_singular=True)
    assert model.rank == 48
    np.testing.assert_allclose(model.structure.log_det[0], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("unit", [1e-3, 1e-7, 1e-12])
def test_the_pseudo_determinant_of_redundant_columns_in_far_apart_units(unit):
    Z = np.random.default_rng(0).standard_normal((500, 2))
    for first, second in ([1, 2, 0], [unit, 3 * unit]), ([1, unit, 3], [1, 0]):
        X = np.c_[np.outer(Z[:, 0], first), np.outer(Z[:, 1], second)].astype(np.float32)
        expected = np.log(np.linalg.det(np.cov(Z.T, ddof=0)) * np.dot(first, first))
        expected += np.log(np.dot(second, second))
        for model in (
            mv.gaussian.fit(X, allow_singular=True),
            mv.gaussian.from_moments(mv.moments.compute(X), allow_singular=True),
        ):
            close(model.structure.log_det[0], expected, 1e-4)
