"""Fewer rows than features."""

import functools
import pickle
import re

import jax
import numpy as np
import pytest
from scipy import stats
from sklearn import discriminant_analysis
from support import blobs, check_derivatives, class_parameters, close, for_gpu, log_posterior

import mvjax as mv
from mvjax import discriminant, fisher, gaussian
from mvjax import estimators as E
from mvjax._src.linalg import lapack
from mvjax._src.linalg.low_rank import LowRank

X, y = blobs(24, 70, 3)
NEW = blobs(24, 70, 3, seed=1)[0]
WEIGHTS = np.random.default_rng(0).integers(0, 3, 24).astype(float)


@pytest.mark.parametrize("kind", ["linear", "quadratic"])
@pytest.mark.parametrize(
    "options",
    [{"ridge": 0.5, "ddof": 1}, {"shrinkage": [0.1, 0.5, 0.2], "pooling": 0.3}],
    ids=["ridge", "shrinkage"],
)
def test_low_rank_classifiers_are_their_formulas(kind, options):
    model = discriminant.fit(X, y, 3, kind=kind, **options)
    assert isinstance(model.structure, LowRank)
    means, covariances, priors = class_parameters(X, y, kind, **options)
    close(
        discriminant.predict_log_proba(model, NEW), log_posterior(NEW, means, covariances, priors)
    )
    close(model.covariances[-1], covariances[-1])
    close(model.whiteners[0], np.linalg.inv(np.linalg.cholesky(covariances[0])))


@pytest.mark.parametrize("kind", ["linear", "quadratic"])
def test_weights_constants_gaps_and_automatic_shrinkage_match_the_full_form(kind):
    rows = np.where((WEIGHTS == 0)[:, None], np.nan, np.c_[X[:, 1:], np.full(24, 3.0)])
    padded = np.r_[rows, rows], np.r_[y, y], 3  # too many rows for the low-rank form
    gappy = np.where(np.arange(70) == 5, np.nan, NEW)
    for options in {"shrinkage": "auto"}, {"smoothing": 0.1}:
        low = discriminant.fit(rows, y, 3, kind=kind, weights=WEIGHTS, **options)
        full = discriminant.fit(*padded, kind=kind, weights=np.r_[WEIGHTS, 0 * WEIGHTS], **options)
        assert (low.status, low.rank) == (0, full.rank)
        close(discriminant.scores(low, NEW), discriminant.scores(full, NEW))
    close(*(discriminant.scores(m, gappy, missing="marginalize") for m in (low, full)))


def test_a_low_rank_normal_and_fisher():
    g, covariance = gaussian.fit(X, ridge=0.3), np.cov(X.T, ddof=0) + 0.3 * np.eye(70)
    close(gaussian.logpdf(g, NEW), stats.multivariate_normal(X.mean(0), covariance).logpdf(NEW))
    close(gaussian.marginal(g, [5, 2]).covariance, covariance[np.ix_([5, 2], [5, 2])])
    close(np.cov(gaussian.sample(jax.random.key(0), g, 50_000).T), covariance, 0.03)
    full = fisher.from_moments(mv.moments.by_class(X, y, 3), shrinkage=0.2)
    close(fisher.fit(X, y, 3, shrinkage=0.2).directions, full.directions)


def test_a_singular_wide_normal_takes_a_zero_of_any_type():
    def density(ridge):
        return gaussian.logpdf(gaussian.fit(X, ridge=ridge, allow_singular=True), X)

    for found in density(np.float32(0)), density(jax.numpy.zeros(())), jax.jit(density)(0.0):
        close(found, density(0.0), 1e-8)
    assert np.isfinite(found).all()


def test_a_ridge_that_turns_out_to_be_zero_gets_a_status():
    assert (
        discriminant.fit(X, y, 3, kind="linear", ridge=np.array(0.0)).status
        == mv.Status.ZERO_VARIANCE
    )


@pytest.mark.rounding
def test_a_tiny_ridge_on_smooth_wide_rows_in_float32():
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 400)
    bumps = np.exp(-np.square(t - np.linspace(0, 1, 8)[:, None]) / 0.05)
    rows = ((rng.standard_normal((120, 8)) + np.arange(120)[:, None] % 2) @ bumps).astype("f")
    labels = np.arange(60) % 2
    model = discriminant.fit(rows[:60], labels, 2, kind="linear", ridge=1e-5)
    parameters = class_parameters(rows[:60].astype(float), labels, "linear", ridge=1e-5)
    close(discriminant.predict_proba(model, rows), np.exp(log_posterior(rows, *parameters)), 1e-3)


def exact_distances(rows, labels, kind, ridge):
    means, covariances, _ = class_parameters(rows.astype(float), labels, kind, ridge=ridge)
    steps = rows[None] - means[:, None]
    return np.einsum("knd,kdn->nk", steps, np.linalg.solve(covariances, steps.mT))


@pytest.mark.rounding
@pytest.mark.parametrize("kind", ["linear", "quadratic"])
@pytest.mark.parametrize(
    ("moved", "by", "ridge"),
    [(3, -9999, 1e-3), (slice(0, None, 3), 5000, 1e-4)],
    ids=["row", "class"],
)
def test_a_fill_row_or_a_far_class_among_wide_rows(kind, moved, by, ridge):
    rows, labels = np.random.default_rng(0).standard_normal((24, 96)), np.arange(24) % 3
    rows[moved] = by if moved == 3 else rows[moved] + by
    rows = rows.astype(np.float32)
    model = discriminant.fit(rows, labels, 3, kind=kind, ridge=ridge)
    expected = exact_distances(rows, labels, kind, ridge)
    np.testing.assert_array_equal(discriminant.predict(model, rows), labels)
    # A row in the span gains what a move of a few last digits off it would add.
    by_rounding = np.square(3 * np.spacing(rows)).sum(1, keepdims=True) / ridge
    by_rounding = by_rounding if moved == 3 else 0
    errors = np.abs(np.asarray(discriminant.mahalanobis_sq(model, rows)) - expected)
    np.testing.assert_array_less(errors, 0.03 * expected + by_rounding)


def awkward_wide_rows(name, n=24, d=600):
    rng, t = np.random.default_rng(0), np.linspace(0, 1, d)
    rows = rng.standard_normal((n, d))
    bumps = np.exp(-np.square(t - np.linspace(0, 1, 8)[:, None]) / 0.05)
    return {
        "smooth": rows[:, :8] @ bumps,
        "repeated": rows[np.arange(n) % 6],
        "fill row": np.where(np.arange(n)[:, None] == 3, -999, rows),
        "far class": rows + 500 * (np.arange(n)[:, None] % 3 == 0),
        "zeros": 0 * rows,
    }[name].astype(np.float32)


@pytest.mark.rounding
@pytest.mark.parametrize("name", ["smooth", "repeated", "fill row", "far class", "zeros"])
def test_a_gpus_basis_of_awkward_rows(name, monkeypatch):
    # No other test has rows of this shape, so none shares the compiled program.
    monkeypatch.setattr(lapack, "_basis_by_lapack", lapack._basis_by_products)
    rows, labels = awkward_wide_rows(name), np.arange(24) % 3
    model = discriminant.fit(rows, labels, 3, ridge=1e-3)
    basis = np.asarray(model.structure.basis[0], float)
    assert np.abs(basis @ basis.T - np.eye(32)).max() < 2e-6
    expected = exact_distances(rows, labels, "quadratic", 1e-3)
    np.testing.assert_allclose(discriminant.mahalanobis_sq(model, rows), expected, 0.01, 1e-4)


@pytest.mark.parametrize("kind", ["linear", "quadratic"])
def test_episodes_on_a_gpu_call_only_solvers_that_take_a_batch(kind):
    def loss(rows):
        model = discriminant.fit(rows, np.arange(25) % 5, 5, kind=kind, ridge=0.1)
        return discriminant.predict_log_proba(model, rows)[:, 0].sum()

    text = for_gpu(jax.vmap(jax.grad(loss)), jax.ShapeDtypeStruct((64, 25, 512), np.float32))
    assert set(re.findall(r"solver_(\w+)_ffi", text)) - {"potrf"} == {"geqrf"}


@pytest.mark.rounding
def test_a_floor_that_rounding_outweighs_gets_a_status():
    rows, labels = awkward_wide_rows("smooth", d=400), np.arange(24) % 3
    fit = functools.partial(discriminant.fit, rows, labels, 3)
    assert [fit(ridge=ridge).status for ridge in (1e-7, 3e-10)] == [0, mv.Status.SINGULAR_CLASS]
    with mv.options(refine=False):
        assert [fit(ridge=ridge).status for ridge in (0.1, 1e-7)] == [0, mv.Status.UNRESOLVED]


@pytest.mark.rounding
@pytest.mark.parametrize("ridge", [1e-4, 1e-5, 1e-6, 1e-7])
def test_wide_normals_with_tiny_ridges_are_compared_and_whitened(ridge):
    rows = np.random.default_rng(0).standard_normal((24, 96)).astype(np.float32)
    a, b = (gaussian.fit(rows, ridge=s) for s in (ridge, 1.1 * ridge))
    values = np.r_[np.linalg.svd(rows - rows.mean(0, float))[1][:23] ** 2 / 24, np.zeros(73)]
    ours, theirs = values + ridge, values + 1.1 * ridge
    close(gaussian.kl(a, b), (ours / theirs - 1 - np.log(ours / theirs)).sum() / 2, 1e-2)
    # Its root is a difference of matrices of the size of the rows, so it has their rounding error.
    expected, rounding = np.linalg.norm(np.sqrt(ours) - np.sqrt(theirs)), 1e-6 * np.sqrt(ours.sum())
    assert abs(np.sqrt(gaussian.frechet(a, b)) - expected) < rounding
    close(np.square(gaussian.whiten(a, rows)).sum(1).mean(), (values / ours).sum(), 1e-3)


def test_means_that_are_moved_off_the_span_are_still_scored():
    model = discriminant.fit(X, y, 3, ridge=0.5)
    moved = model.replace(means=model.means + NEW[:3])
    full = discriminant.from_parameters(moved.means, model.covariances)
    close(discriminant.mahalanobis_sq(moved, NEW), discriminant.mahalanobis_sq(full, NEW))


def test_episodes_under_vmap_and_grad():
    def episodes(rows, ridge):
        def one(rows):
            model = discriminant.fit(rows, y, 3, kind="linear", ridge=ridge)
            return discriminant.predict_log_proba(model, NEW)

        return jax.vmap(one)(rows)

    check_derivatives(episodes, np.stack([X, X[::-1]]), 1.0)


def normal_of(weights):
    return gaussian.fit(X, weights=weights, ridge=0.5)


def classifier_of(**options):
    return discriminant.predict_log_proba(discriminant.fit(X, y, 3, **options), NEW[:4])


ZEROS = (WEIGHTS == 0).astype(float)
FROM_AN_EDGE = {
    "weights, linear": lambda t: classifier_of(
        weights=WEIGHTS + t * ZEROS, kind="linear", shrinkage="oas"
    ),
    "weights, quadratic": lambda t: classifier_of(weights=WEIGHTS + t * ZEROS, shrinkage=0.3),
    "weights, normal": lambda t: gaussian.logpdf(normal_of(WEIGHTS + t * ZEROS), NEW[:4]),
    "weights, whitener": lambda t: gaussian.whiten(normal_of(WEIGHTS + t * ZEROS), NEW[:4]),
    "weights, Fisher": lambda t: (
        fisher.fit(X, y, 3, weights=WEIGHTS + t * ZEROS, shrinkage=0.3).directions
    ),
    "pooling": lambda t: classifier_of(pooling=t, shrinkage=0.3, target="diagonal"),
    "shrinkage": lambda t: classifier_of(shrinkage=1 - t, kind="linear"),
}


@pytest.mark.parametrize("name", FROM_AN_EDGE)
def test_first_and_second_derivatives_at_the_edges_of_weights_and_blends(name):
    function, h = FROM_AN_EDGE[name], 1e-6
    probe = np.random.default_rng(0).standard_normal(jax.eval_shape(function, 0.0).shape)
    value_and_slope = jax.value_and_grad(lambda t: (function(t) * probe).sum())
    both = jax.jit(lambda t: jax.jvp(value_and_slope, (t,), (1.0,)))
    at, near, far = (np.array(both(t)[0]) for t in (0.0, h, 2 * h))
    expected = (4 * near - 3 * at - far) / (2 * h)
    np.testing.assert_allclose([at[1], *both(0.0)[1]], expected[[0, 0, 1]], rtol=1e-5)


def test_a_samples_spread_follows_a_weight_of_zero():
    direction = X[ZEROS.argmax()] - np.average(X, 0, WEIGHTS)

    def variances(t):
        g = normal_of(WEIGHTS + t * ZEROS)
        drawn = gaussian.sample(jax.random.key(0), g, 20_000) @ direction
        return drawn.var(), direction @ g.covariance @ direction

    close(*jax.jvp(variances, (0.0,), (1.0,))[1], 0.05)


@pytest.mark.parametrize("fill", [-9999, 1e12, 1e30, np.nan])
def test_padding_of_any_size_changes_no_value_or_gradient(fill):
    def loss(rows):
        model = discriminant.fit(rows, y, 3, weights=WEIGHTS.astype("f"), shrinkage="oas")
        return discriminant.predict_log_proba(model, NEW.astype("f")).mean()

    clean, padded = (np.where(ZEROS[:, None], a, X).astype("f") for a in (0, fill))
    for ours, theirs in zip(*map(jax.value_and_grad(loss), (padded, clean)), strict=True):
        close(ours, theirs, 1e-4)


def test_gradients_form_nothing_of_size_d_by_d():
    def loss(rows):
        model = discriminant.fit(rows, y, 3, shrinkage=0.1)
        return discriminant.predict_log_proba(model, rows)[:, 0].sum()

    rows = jax.ShapeDtypeStruct((24, 30_000), np.float32)
    plan = jax.jit(jax.grad(loss)).lower(rows).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 100 * 4 * rows.size


def test_the_wrapper_fits_wide_rows_by_default_and_goes_on_from_them(tmp_path):
    with pytest.warns(UserWarning, match="zero variance"):
        wrapper = E.LinearDiscriminantAnalysis().fit(X, y)
    assert isinstance(wrapper.model_.structure, LowRank)
    full = discriminant.from_moments(mv.moments.by_class(X, y, 3), kind="linear", smoothing=1e-4)
    close(wrapper.predict_log_proba(NEW), discriminant.predict_log_proba(full, NEW), 1e-8)
    mv.save(tmp_path / "wide.npz", wrapper)
    loaded = mv.load(tmp_path / "wide.npz")
    close(loaded.transform(NEW), wrapper.transform(NEW))
    close(loaded.transform(NEW), pickle.loads(pickle.dumps(wrapper)).transform(NEW), 0)
    loaded.set_params(shrinkage=0.2).partial_fit(NEW, y)
    whole = E.LinearDiscriminantAnalysis(shrinkage=0.2).fit(np.r_[X, NEW], np.r_[y, y])
    close(loaded.coef_, whole.coef_)


def test_wide_rows_that_are_only_redundant_need_no_floor():
    rows = X[:, np.arange(70) % 4]
    expected = log_posterior(X[:, :4], *class_parameters(X[:, :4], y, "linear"))
    close(E.LinearDiscriminantAnalysis().fit(rows, y).predict_log_proba(rows), expected)


def test_scikit_learns_reg_param_on_wide_rows():
    wrapper = E.QuadraticDiscriminantAnalysis(reg_param=0.3).fit(X, y)
    close(wrapper.covariance_[1], 0.7 * np.cov(X[y == 1].T, ddof=0) + 0.3 * np.eye(70))


def test_scikit_learns_automatic_shrinkage_on_wide_rows():
    ours, theirs = (
        module.LinearDiscriminantAnalysis("lsqr", "auto").fit(X, y)
        for module in (E, discriminant_analysis)
    )
    assert isinstance(ours.model_.structure, LowRank)
    close(ours.covariance_, theirs.covariance_)
