"""Regression with many targets, a ridge for each, and penalty factors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from awkward import smooth
from sklearn import linear_model
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.model_selection import KFold, LeaveOneOut, ShuffleSplit
from support import WEIGHTS, check_derivatives, close

import mvjax as mv
from mvjax import estimators, regression

T = 20
RIDGES = np.geomspace(1e-2, 1e4, T)
FACTORS = {
    "tall": np.array([0, 1, 1, 30, 30, 0.01]),
    "wide": np.repeat([0, 1, 30, 0.01], [3, 12, 12, 13]),
}


def problem(shape, t=T):
    rng, (n, d) = np.random.default_rng(0), {"tall": (150, 6), "wide": (18, 40)}[shape]
    X = rng.standard_normal((n, d))
    Y = X @ rng.standard_normal((d, t)) + rng.standard_normal((n, t)) * np.geomspace(0.3, 30, t)
    return X + 3, Y + 5, WEIGHTS[:n]


def exact(X, Y, ridges, factors=1.0, weights=None, intercept=True):
    """Slopes and intercepts, by least squares on each target's rows and its penalty's."""
    X, Y = X.astype(float), Y.astype(float)
    w = np.ones(len(X)) if weights is None else weights
    centre, level = (np.average(a, 0, w) * intercept for a in (X, Y))
    A, B, coef = np.sqrt(w)[:, None] * (X - centre), np.sqrt(w)[:, None] * (Y - level), []
    for b, ridge in zip(B.T, np.broadcast_to(ridges, len(level)), strict=True):
        padded = np.r_[A, np.sqrt(ridge * factors) * np.eye(len(centre))]
        scale, b = np.linalg.norm(padded, axis=0), np.r_[b, 0 * centre]
        padded /= scale
        if np.linalg.cond(padded) < 10:  # under a huge ridge, only this keeps the slopes' digits
            padded, b = padded.T @ padded, padded.T @ b
        coef.append(np.linalg.lstsq(padded, b, 1e-13)[0] / scale)
    return np.transpose(coef), level - np.array(coef) @ centre


@pytest.mark.parametrize("shape", FACTORS)
@pytest.mark.parametrize(("ridge", "intercept"), [(2.0, True), (RIDGES, True), (RIDGES, False)])
def test_each_slope_has_its_own_penalty(shape, ridge, intercept):
    (X, Y, w), factors = problem(shape), FACTORS[shape]
    options = {"ridge": ridge, "penalty_factor": factors, "intercept": intercept}
    model = regression.fit(X, Y, weights=w, **options)
    coef, constant = exact(X, Y, ridge, factors, w, intercept)
    close(model.coef, coef)
    close(regression.predict(model, X), X @ coef + constant)
    close(model.residual_ss, w @ np.square(Y - X @ coef - constant))
    for between in True, False:
        summary = regression.joint_moments(X, Y, weights=w, between_targets=between)
        close(regression.from_moments(summary, n_targets=T, **options).coef, coef, 1e-8)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("shape", FACTORS)
def test_ridges_from_zero_to_huge_beside_a_redundant_column(shape, traced):
    X, Y, _ = problem(shape)
    X[:, 1] = 8 * X[:, 0]
    ridges = np.r_[0, 0, np.geomspace(1e-3, 1e20, T - 2)]
    fit = (jax.jit if traced else lambda f: f)(lambda r: regression.fit(X, Y, ridge=r))
    found, (expected, _) = np.array(fit(ridges).coef), exact(X, Y, ridges)
    close(found / np.abs(expected).max(0), expected / np.abs(expected).max(0), 1e-8)


AWKWARD = {
    "smooth": lambda X: smooth(len(X))[0][:, :: 60 // X.shape[1]][:, : X.shape[1]],
    "units": lambda X: X * np.geomspace(1e-4, 1e4, X.shape[1]),
    "offset": lambda X: X + 1e4,
    "repeated": lambda X: np.c_[X[:, 1:], 2 * X[:, 1]],
}


@pytest.mark.rounding
@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("shape", FACTORS)
def test_own_ridges_in_float32_are_as_good_as_a_fit_for_each(shape, kind):
    X, Y, _ = problem(shape)
    X, Y = AWKWARD[kind](X).astype(np.float32), (Y + 100).astype(np.float32)
    ridges = np.geomspace(1e-4, 1e12, T)
    expected, _ = exact(X, Y, ridges)
    alone = [regression.fit(X, Y, ridge=ridge).coef[:, j] for j, ridge in enumerate(ridges)]

    def errors(coef):
        return np.linalg.norm(np.array(coef) - expected, axis=0) / np.linalg.norm(expected, axis=0)

    limit = np.fmax(1e-4, 10 * np.nanmax(errors(np.transpose(alone))))
    assert errors(regression.fit(X, Y, ridge=ridges).coef).max() < limit


def test_redundant_columns_share_a_slope_by_their_factors_however_small_the_ridge():
    X, Y, _ = problem("tall")
    X[:, 1], X[:, 3] = X[:, 0], X[:, 2]
    coef = regression.fit(X, Y, ridge=1e-13, penalty_factor=FACTORS["tall"]).coef
    a, b, c, d = exact(X[:, [0, 2, 4, 5]], Y, 0)[0]
    close(coef, [a, 0 * a, b * 30 / 31, b / 31, c, d])


@pytest.mark.parametrize("shape", FACTORS)
def test_derivatives_in_rows_ridges_and_factors(shape):
    (X, Y, w), free = problem(shape), FACTORS[shape] == 0

    def outputs(X, Y, w, ridges, factors):
        factors = jnp.where(free, 0, factors)
        model = regression.fit(X, Y, weights=w, ridge=ridges, penalty_factor=factors)
        return jnp.vstack([model.coef, model.intercept, model.residual_ss / 100])

    check_derivatives(outputs, X, Y, w + 1, RIDGES, FACTORS[shape])


@pytest.mark.parametrize("shape", FACTORS)
def test_a_path_with_factors_equals_refitting(shape):
    (X, Y, _), ridges = problem(shape), [0.1, 30.0]
    path = regression.ridge_path(X, Y, ridges, penalty_factor=FACTORS[shape])
    for ridge, coef, errors in zip(ridges, path.coef, path.loo_error, strict=True):
        close(coef, exact(X, Y, ridge, FACTORS[shape])[0])
        fits = [exact(X, Y, ridge, FACTORS[shape], 1 - row) for row in np.eye(len(X))]
        predictions = [x @ coef + constant for x, (coef, constant) in zip(X, fits, strict=True)]
        close(errors, np.square(Y - predictions).mean(0), 1e-9)


@pytest.mark.parametrize("shape", FACTORS)
@pytest.mark.parametrize(
    ("cv", "scoring"),
    [
        (None, None),
        (KFold(4), None),
        (ShuffleSplit(2, test_size=4, random_state=0), "neg_mean_squared_error"),
    ],
    ids=["left out", "folds", "splits"],
)
def test_each_target_gets_the_alpha_that_it_would_alone(shape, cv, scoring):
    (X, Y, _), options = problem(shape), {"alphas": RIDGES[::5], "cv": cv, "scoring": scoring}
    ours = estimators.RidgeCV(**options, alpha_per_target=True).fit(X, Y)
    alone = [linear_model.RidgeCV(**options).fit(X, y) for y in Y.T]
    assert len(set(ours.alpha_)) > 1
    for name in "alpha_", "best_score_", "coef_", "intercept_":
        close(getattr(ours, name), [getattr(one, name) for one in alone], 1e-8)


def test_streams_and_partial_fit_keep_no_products_between_targets():
    X, Y, w = problem("tall")
    batches = list(zip(*(np.split(a, 3) for a in (X, Y, w)), strict=True))
    summary = mv.stream.reduce(
        regression.joint_moments, batches, weighted=True, between_targets=False
    )
    wrapper, (coef, _) = estimators.Ridge(RIDGES), exact(X, Y, RIDGES, weights=w)
    for batch in batches:
        wrapper.partial_fit(*batch)
    assert summary.scatter.shape == wrapper.moments_.scatter.shape == (7, 6 + T)
    close(regression.from_moments(summary, ridge=RIDGES).coef, coef)
    close(wrapper.coef_.T, coef)
    last = regression.joint_moments(X[100:], Y[100:], weights=w[100:], between_targets=False)
    rest = mv.moments.scale(mv.moments.subtract(summary, last), 2)
    close(regression.from_moments(rest).coef, exact(X[:100], Y[:100], 0, weights=w[:100])[0])
    close(summary.variance(), np.diag(np.cov(np.c_[X, Y].T, aweights=w, ddof=0)))
    for use in mv.gaussian.from_moments, type(summary).covariance, type(summary).correlation:
        with pytest.raises(ValueError, match="between_targets=True"):
            use(summary)


@pytest.mark.parametrize("shape", FACTORS)
def test_nothing_is_planned_for_pairs_of_targets(shape):
    X, t = problem(shape)[0], 30_000
    Y, ridges = (jax.ShapeDtypeStruct(s, float) for s in ((len(X), t), (t,)))
    for job in (
        lambda Y, r: regression.fit(X, Y, ridge=r),
        lambda Y, r: regression.ridge_path(X, Y, r[:3]),
    ):
        memory = jax.jit(job).lower(Y, ridges).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 6 * (8 * Y.size + memory.output_size_in_bytes)
    with pytest.raises(ValueError, match="between_targets=False"):
        jax.eval_shape(regression.joint_moments, X, Y)


def test_constant_and_far_targets_take_one_pass():
    X, Y, _ = problem("tall")
    Y[:, 0], Y[:, 1] = 0.1, Y[:, -1] + 1e6
    X, Y = X.astype(np.float32), Y[:, [0, 1, *[-1] * (T - 2)]].astype(np.float32)
    wrapper = estimators.Ridge().fit(X, Y)
    assert set(wrapper.n_iter_) == {1}
    assert not wrapper.coef_[0].any()
    close(wrapper.coef_.T, exact(X, Y, 1.0)[0], 1e-5)


@pytest.mark.parametrize("between", [True, False])
def test_mean_squared_error_is_that_of_the_rows(between):
    X, Y, w = problem("tall")
    model, X, Y = regression.fit(X, Y, ridge=RIDGES), X[::-1] + 1, Y[::-1]
    summary = regression.joint_moments(X, Y, weights=w, between_targets=between)
    errors = np.square(Y - regression.predict(model, X))
    close(regression.mean_squared_error(model, summary), np.average(errors, 0, w))
    with pytest.raises(ValueError, match="6 features and 1 targets"):
        regression.mean_squared_error(regression.fit(X, Y[:, 0]), summary)


@pytest.mark.rounding
@pytest.mark.parametrize(
    ("gap", "noise", "expected"), [(1, 1e-5, np.nan), (1, 0.1, 0.01), (1e-3, 0.1, np.nan)]
)
def test_mean_squared_error_reports_no_rounding_noise(gap, noise, expected):
    a, b, c = np.random.default_rng(0).standard_normal((3, 4000))
    X, y = np.c_[a, a + gap * b].astype(np.float32), (b + noise * c).astype(np.float32)
    error = regression.mean_squared_error(regression.fit(X, y), regression.joint_moments(X, y))
    np.testing.assert_allclose(error, expected, rtol=0.05)


@pytest.mark.parametrize("shape", FACTORS)
def test_bad_penalties_are_named(shape):
    (X, Y, _), factors = problem(shape), FACTORS[shape]
    for ridge, factor in (RIDGES - 1, factors), (RIDGES, factors - 1), (RIDGES + np.inf, factors):
        model = regression.fit(X, Y, weights=np.ones(len(X)), ridge=ridge, penalty_factor=factor)
        assert model.status == mv.Status.BAD_PENALTY
        assert np.isnan(model.coef).all()
    path = regression.ridge_path(X, Y, [0.1, 30.0], penalty_factor=factors - 1)
    assert path.status == mv.Status.BAD_PENALTY
    with pytest.raises(ValueError, match="one for each of 20 targets"):
        regression.fit(X, Y, ridge=RIDGES[1:])
    with pytest.raises(ValueError, match="penalty_factor must hold one number for each of"):
        regression.fit(X, Y, penalty_factor=factors[1:])


@pytest.mark.parametrize("shape", FACTORS)
def test_own_ridges_under_vmap_without_refining_and_to_second_order(shape):
    (X, Y, _), scales = problem(shape), np.array([1 - 1e-4, 1, 1 + 1e-4])

    def total(scale):
        return jnp.square(regression.fit(X, Y, ridge=scale * RIDGES).coef).sum()

    behind, here, ahead = (np.square(exact(X, Y, s * RIDGES)[0]).sum() for s in scales)
    with mv.options(refine=False):
        close(jax.jit(jax.vmap(total))(scales), [behind, here, ahead])
        curvature = jax.jit(jax.hessian(total))(1.0)
    close(curvature, (behind - 2 * here + ahead) / 1e-8, 1e-4)


@pytest.mark.parametrize("shape", FACTORS)
@pytest.mark.parametrize("name", ["Ridge", "RidgeCV"])
def test_a_target_that_is_not_finite_is_named(shape, name):
    X, Y, _ = problem(shape)
    Y[3, 7] = np.nan
    with pytest.raises(ValueError, match="y contains NaN"):
        getattr(estimators, name)().fit(X, Y)


@pytest.mark.parametrize("shape", FACTORS)
def test_each_target_may_get_an_alpha_of_zero(shape):
    X, Y, _ = problem(shape, 4)
    options = {"alphas": [0, 3.0, 1e3], "cv": KFold(3)}
    ours = estimators.RidgeCV(**options, alpha_per_target=True).fit(X, Y)
    library = linear_model if shape == "tall" else estimators  # whose least norm is in other units
    alone = [library.RidgeCV(**options).fit(X, y) for y in Y.T]
    assert 0 in ours.alpha_ or shape == "wide"
    for name in "alpha_", "best_score_", "coef_":
        close(getattr(ours, name), [getattr(one, name) for one in alone], 1e-8)


def test_folds_of_one_row_have_no_r2():
    X, Y, _ = problem("wide", 2)
    with pytest.warns(UndefinedMetricWarning):
        ours = estimators.RidgeCV(cv=LeaveOneOut(), alpha_per_target=True).fit(X, Y)
    assert np.isnan(ours.best_score_).all()
    assert ours.alpha_.tolist() == [0.1, 0.1]


def left_out_by_refitting(X, y, ridges, intercept=True):
    X, y, errors = X.astype(float), y.astype(float), []
    for i in range(len(X)):
        A, b = np.delete(X, i, 0), np.delete(y, i)
        centre, level = A.mean(0) * intercept, b.mean() * intercept
        left, values, right = np.linalg.svd(A - centre, full_matrices=False)
        parts = (right @ (X[i] - centre)) * (left.T @ (b - level)) * values
        errors.append(y[i] - level - (parts / (values**2 + np.c_[ridges])).sum(1))
    return np.square(errors).mean(0)


@pytest.mark.rounding
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("d", "intercept"), [(98, True), (99, True), (100, True), (100, False)])
def test_a_path_through_nearly_square_rows(d, intercept, traced):
    rng, ridges = np.random.default_rng(0), [0.1, 1.0, 10.0]
    X, y = np.float32(1000 * rng.standard_normal((100, d))), np.float32(rng.standard_normal(100))

    def errors(X):
        return regression.ridge_path(X, y, ridges, intercept=intercept).loo_error

    found = (jax.jit(errors) if traced else errors)(X)
    np.testing.assert_allclose(found, left_out_by_refitting(X, y, ridges, intercept), rtol=0.01)


@pytest.mark.rounding
def test_a_path_with_a_category_of_one_row():
    (X, Y, _), ridges = problem("tall"), [1e-5, 1e-3, 1.0]
    X, y = (
        np.float32(np.c_[X, np.arange(150) == 7]),
        np.float32(Y[:, 0] + 5 * (np.arange(150) == 7)),
    )
    errors = regression.ridge_path(X, y, ridges).loo_error
    np.testing.assert_allclose(errors, left_out_by_refitting(X, y, ridges), rtol=0.01)


@pytest.mark.rounding
def test_square_rows_always_get_a_choice_of_alpha():
    alphas = np.geomspace(1e-6, 1e3, 10)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = np.float32(rng.standard_normal((100, 100)))
        y = np.float32(X[:, :10].sum(1) + rng.standard_normal(100))
        expected = linear_model.RidgeCV(alphas, store_cv_results=True).fit(np.float64(X), y)
        ours = estimators.RidgeCV(alphas).fit(X, y)
        np.testing.assert_allclose(ours.loo_error_[:, 0], expected.cv_results_.mean(0), rtol=0.01)


def test_a_tiny_target_gets_the_same_alpha():
    X, Y, _ = problem("tall")
    expected = linear_model.RidgeCV(RIDGES).fit(X, Y[:, -1])
    X, y = np.float32(X), np.float32(1e-25 * Y[:, -1])
    ours = estimators.RidgeCV(RIDGES).fit(X, y)
    assert ours.alpha_ == expected.alpha_
    close(ours.best_score_, 1e-50 * expected.best_score_, 1e-4)
    assert regression.ridge_path(X, y, RIDGES).status != 0


@pytest.mark.rounding
@pytest.mark.parametrize("route", ["rows", "moments", "path"])
@pytest.mark.parametrize(("ridge", "dtype"), [(1.0, "f"), (1e-3, "f"), (1e-6, "d"), (0.0, "f")])
def test_derivatives_of_how_redundant_columns_share_a_slope(ridge, dtype, route):
    x, z, noise = np.random.default_rng(0).standard_normal((3, 10_000)).astype(dtype)
    y = x + z + noise / 10
    if route == "path" and not ridge:
        return

    def slopes(options):
        X, factors = jnp.stack([x, options[0] * x, z], 1), options[1:]
        if route == "path":
            return regression.ridge_path(X, y, [ridge], penalty_factor=factors).coef[0]
        if route == "rows":
            return regression.fit(X, y, ridge=ridge, penalty_factor=factors).coef
        summary = regression.joint_moments(X, y)
        return regression.from_moments(summary, ridge=ridge, penalty_factor=factors).coef

    def expected(options):
        a, first, second, third = options
        first, second = (first, second) if ridge else (1, a * a)
        shares = np.array([1 / first, a / second]) / (1 / first + a * a / second)
        factors = np.array([shares**2 @ [first, second], third])
        (both,), (other,) = exact(np.c_[x, z], np.c_[y], ridge, factors)[0]
        return np.r_[both * shares, other]

    at = np.array([2.0, 1, 3, 1])
    differences = [(expected(at + h) - expected(at - h)) / 2e-5 for h in 1e-5 * np.eye(4)]
    for derivative in jax.jacfwd, jax.jacrev:
        close(derivative(slopes)(at.astype(dtype)), np.transpose(differences), 5e-3)


@pytest.mark.parametrize("ridge", [2.0, RIDGES[:3] * 100], ids=["one", "each"])
def test_wide_rows_have_derivatives_in_weights_and_factors_of_zero(ridge):
    (X, Y, w), factors = problem("wide", 3), FACTORS["wide"]
    at = np.r_[w, factors]
    assert (w == 0).any()

    def outputs(options):
        w, factors = options[:18], options[18:]
        model = regression.fit(X, Y, weights=w, ridge=ridge, penalty_factor=factors)
        return jnp.vstack([model.coef, model.intercept, model.residual_ss, model.total_ss / 100])

    def expected(options):
        w = options[:18]
        coef, constant = exact(X, Y, ridge, options[18:], w)
        total = w @ np.square(Y - np.average(Y, 0, w)) / 100
        return np.vstack([coef, constant, w @ np.square(Y - X @ coef - constant), total])

    steps = 1e-8 * np.eye(len(at))
    differences = np.stack([(expected(at + h) - expected(at)) / 1e-8 for h in steps], -1)
    for derivative in jax.jacfwd, jax.jacrev:
        found = jax.jit(derivative(outputs))(at)
        close(found[..., :18], differences[..., :18], 1e-3)
        close(found[..., 18:], differences[..., 18:], 1e-3)

    def left_out(options):
        w, factors = options[:18], options[18:]
        return regression.ridge_path(X, Y, [2.0], weights=w, penalty_factor=factors).loo_error.sum()

    assert (np.isnan(jax.grad(left_out)(at)) == (at == 0)).all()
