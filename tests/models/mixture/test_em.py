import functools
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import special
from sklearn import mixture as reference
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from support import IRIS, WEIGHTS, blobs, check_derivatives, close, log_joint, repeated

import mvjax as mv
from mvjax import mixture
from mvjax._src.io.staging import HostBatch
from mvjax._src.models.mixture.em import EmInputs, likeliest_run
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.regularisation import Regularisation
from mvjax.estimators import GaussianMixture

KEY = jax.random.key(0)
START = np.array([0.2, 0.3, 0.5]), IRIS[::50], np.tile(np.eye(4), (3, 1, 1))
ATTRIBUTES = "weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"


def plain_step(X, weights, means, covariances):
    joint = log_joint(X, means, covariances, weights)
    shares = special.softmax(joint, axis=1).T
    means = np.array([np.average(X, 0, s) for s in shares])
    covariances = np.array([np.cov(X.T, aweights=s, ddof=0) for s in shares])
    return (shares.mean(1), means, covariances), special.logsumexp(joint, axis=1).mean()


def plain_fit(X, start, tol):
    """The means that EM reaches from ``start``, and the mean log-density before each step."""
    parameters, history = jax.device_get((start.weights, start.means, start.covariances)), [-np.inf]

    def is_finished():
        *_, last, gain = np.abs(np.r_[np.inf, np.inf, np.diff(history)])
        return gain * (len(history) - 1 or 1) < tol and gain < tol * (1 - gain / last)

    while not is_finished():
        parameters, likelihood = plain_step(X, *parameters)
        history.append(likelihood)
    return parameters[1], history[1:]


def with_fill_rows(value, spread=0.0):
    """Two unit clusters in float32, and five rows of a fill ``value``."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 6)) + 8 * (np.arange(300) % 2)[:, None]
    X[:5] = value + spread * rng.standard_normal((5, 6))
    return X.astype(np.float32)


@pytest.mark.rounding
@pytest.mark.parametrize(
    ("kind", "value", "spread"),
    [("quadratic", 999_999_999, 0), ("naive_bayes", 999_999_999, 0), ("naive_bayes", 1e9, 1e7)],
)
def test_a_far_component_does_not_widen_the_others(kind, value, spread):
    X, unit = with_fill_rows(value, spread), np.eye(6) if kind == "quadratic" else np.ones(6)
    means, sizes = np.float32([[0], [8], [value]] * np.ones(6)), np.array([1, 1, 1 + spread**2])
    start = np.ones(3, np.float32), means, np.multiply.outer(sizes, unit).astype(np.float32)
    model, _ = mixture.step(mixture.from_parameters(*start, kind=kind), X)
    mv.check(model)
    close(model.components.structure.variances[:2], [X[6::2].var(0), X[5::2].var(0)], 1e-3)


@pytest.mark.rounding
@pytest.mark.parametrize("value", [-9999, 999_999_999])
def test_the_wrapper_gives_fill_rows_a_component(value):
    X = with_fill_rows(value)
    start = {
        "means_init": np.array([[0], [8], X[0, :1]]) * np.ones(6),
        "weights_init": [0.4, 0.4, 0.2],
    }
    start["precisions_init"] = np.tile(np.eye(6), (3, 1, 1))
    ours = GaussianMixture(3, **start).fit(X)
    close(ours.covariances_[0], np.cov(X[6::2].T, ddof=0), 1e-4)
    close(ours.covariances_[2], 1e-6 * np.eye(6), 1e-4)


@pytest.mark.rounding
@pytest.mark.parametrize("pair", [(54, 53, 55), (80, 71, 95)])
def test_a_fitted_mixtures_own_parameters_are_accepted(pair):
    X = np.r_[np.random.default_rng(0).standard_normal((100, 3)), [(50, 50, 50), pair]]
    fitted = mixture.fit(KEY, X := X.astype(np.float32), 2)
    again = mixture.from_parameters(fitted.weights, fitted.means, fitted.covariances)
    mv.check(again)
    close(mixture.predict_proba(again, X), mixture.predict_proba(fitted, X), 1e-6)


@pytest.mark.rounding
def test_a_fitted_wrappers_own_parameters_are_a_start():
    X = np.r_[np.random.default_rng(0).standard_normal((100, 3)), [(50, 50, 50), (54, 53, 55)]]
    one = GaussianMixture(2, random_state=0).fit(X := X.astype(np.float32))
    start = {
        "weights_init": one.weights_,
        "means_init": one.means_,
        "precisions_init": one.precisions_,
    }
    close(GaussianMixture(2, **start).fit(X).means_, one.means_, 1e-6)


def test_a_small_tol_finds_parallel_clusters():
    rng, y = np.random.default_rng(0), np.arange(600) % 3
    X = (rng.standard_normal((600, 2)) * [10, 0.2] + np.c_[0 * y, 2 * y]) @ [[1, 1], [-1, 1]]
    model = mixture.fit(KEY, X / np.sqrt(2), 3, n_init=10, tol=1e-6, max_iter=1000)
    assert adjusted_rand_score(y, mixture.predict(model, X / np.sqrt(2))) > 0.99


@pytest.mark.parametrize(("seed", "turned"), [(0, False), (2, False), (1, True), (2, True)])
def test_a_fit_on_a_plateau_has_not_converged(seed, turned):
    rng, y = np.random.default_rng(seed), np.arange(600) % 3
    X = rng.standard_normal((600, 2)) * [10, 0.2] + np.c_[0 * y, 2 * y]
    X = np.float32(X @ [[1, 1], [-1, 1]] / np.sqrt(2) if turned else X)
    model = mixture.fit(KEY, X, 3, n_init=10)
    found = adjusted_rand_score(y, mixture.predict(model, X)) > 0.99
    assert found or (turned and not model.converged)


def test_shrinkage_is_toward_a_sphere():
    model, _ = mixture.step(mixture.from_parameters(*START), IRIS, shrinkage=0.5, smoothing=0.0)
    (*_, own), _ = plain_step(IRIS, *START)
    close(model.covariances, own / 2 + np.trace(own, 0, 1, 2)[:, None, None] / 8 * np.eye(4))


def test_a_weighted_step_is_the_textbook_one():
    rows = np.where(WEIGHTS[:, None] == 0, np.nan, IRIS)
    model, likelihood = mixture.step(
        mixture.from_parameters(*START), rows, weights=WEIGHTS, smoothing=0.0
    )
    expected, expected_likelihood = plain_step(*repeated(WEIGHTS, IRIS), *START)
    for actual, wanted in zip(
        (model.weights, model.means, model.covariances), expected, strict=True
    ):
        close(actual, wanted)
    close(likelihood, expected_likelihood)


@pytest.mark.parametrize(
    ("covariance_type", "start"),
    [
        ("full", "kmeans"),
        ("tied", "random"),
        ("diag", "k-means++"),
        ("spherical", "random_from_data"),
    ],
)
def test_the_wrapper_follows_scikit_learn_from_the_same_start(covariance_type, start):
    X = IRIS + np.random.default_rng(0).uniform(-0.05, 0.05, IRIS.shape)  # no two distances tie
    options = {"covariance_type": covariance_type, "init_params": start, "random_state": 0}
    ours, theirs = (m(3, **options).fit(X) for m in (GaussianMixture, reference.GaussianMixture))
    for name in ATTRIBUTES:
        close(getattr(ours, name), getattr(theirs, name), 1e-7)
    # scikit-learn's first bound has cancelled digits where a start has one row a component.
    close(ours.lower_bounds_[1:], theirs.lower_bounds_[1:], 1e-7)
    assert (ours.n_iter_, ours.converged_) == (theirs.n_iter_, theirs.converged_)
    for name in "score_samples", "predict_proba", "bic", "aic":
        close(getattr(ours, name)(IRIS), getattr(theirs, name)(IRIS), 1e-7)

    given = {
        "weights_init": START[0],
        "means_init": START[1],
        "precisions_init": theirs.precisions_,
    }
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = (
            m(3, covariance_type=covariance_type, max_iter=2, warm_start=True, **given)
            .fit(IRIS)
            .fit(IRIS)
            for m in (GaussianMixture, reference.GaussianMixture)
        )
    close(ours.covariances_, theirs.covariances_, 1e-7)


@pytest.mark.parametrize("way", ["eager", "jit", "no_refining", "memory_map"])
def test_every_way_to_run_the_loop_stops_where_the_textbook_does(way, tmp_path):
    X = IRIS + np.random.default_rng(0).uniform(-0.05, 0.05, IRIS.shape)
    starts = [mixture.init(key, X, 4, smoothing=0.0) for key in jax.random.split(KEY, 3)]
    runs = [plain_fit(X, start, 1e-3) for start in starts]
    assert len({len(history) for _, history in runs}) > 1
    means, history = max(runs, key=lambda run: run[1][-1])

    fit = functools.partial(mixture.fit, n_components=4, n_init=3, smoothing=0.0)
    if way == "memory_map":
        np.save(tmp_path / "rows.npy", X)
        X = np.load(tmp_path / "rows.npy", mmap_mode="r")
    with mv.options(refine=way != "no_refining"):
        model = (jax.jit(fit) if way == "jit" else fit)(KEY, X)
    assert (model.n_iter, model.converged) == (len(history), True)
    close(model.means, means)
    close(model.log_likelihood, history[-1])


def test_a_start_that_collapses_gives_way_to_one_that_does_not():
    rows = np.r_[IRIS[:-2], START[1][[2, 2]] + 30]
    far = mixture.from_parameters(START[0], START[1] + [[0], [0], [30]], START[2])
    starts = [far, mixture.from_parameters(START[0], START[1] - [[1e3], [1e3], [0]], START[2])]
    job = EmInputs(HostBatch(rows), Regularisation(), 1e-3)
    seen = []
    best = likeliest_run(starts.__getitem__, [0, 1], job, 9, seen.append)
    assert [run.model.status for run in seen[:3]] == [0, mv.Status.SINGULAR_CLASS, 0]
    assert best.model.status == 0
    close(best.model.means[2], rows.mean(0))


def test_without_refining_the_loop_does_not_branch():
    def program():
        model = mixture.from_parameters(*START[:2], np.ones((3, 4)), kind="naive_bayes")

        def run(X):
            job = EmInputs(Batch.checked(X), Regularisation(), 1e-3)
            return likeliest_run(lambda _: model, [KEY], job, 7).model

        return str(jax.make_jaxpr(run)(IRIS))

    assert " cond[" in program()
    with mv.options(refine=False):
        assert " cond[" not in program()
        assert " while[" not in program()


def test_the_wrapper_prints_its_progress_and_goes_on_from_a_converged_fit(capsys):
    options = {"warm_start": True, "random_state": 0, "verbose_interval": 2}
    ours = GaussianMixture(3, verbose=1, **options).fit(IRIS)
    theirs = reference.GaussianMixture(3, **options).fit(IRIS)
    assert capsys.readouterr().out.splitlines() == [
        f"  Iteration {i}: mean log-density {theirs.lower_bounds_[i - 1]:.5f}"
        for i in range(2, theirs.n_iter_ + 1, 2)
    ]
    close(ours.fit(IRIS).lower_bounds_, theirs.fit(IRIS).lower_bounds_, 1e-7)
    assert (ours.n_iter_, ours.converged_) == (theirs.n_iter_, True)


def test_the_wrapper_keeps_the_likeliest_start():
    options = {"init_params": "random", "n_init": 3, "random_state": 1}
    ours, theirs = (m(3, **options).fit(IRIS) for m in (GaussianMixture, reference.GaussianMixture))
    close(ours.means_, theirs.means_, 1e-7)
    rows, labels = ours.sample(37)
    assert rows.shape == (37, 4)
    assert (np.diff(labels) >= 0).all()


def test_several_starts_find_the_clusters_in_float32_whatever_the_units():
    X, y = blobs(6000)
    X = ((X + 8 * np.eye(4)[y]) * [1e3, 1, 1e-3, 1] + [0, 1e3, 0, 0]).astype(np.float32)
    model = mixture.fit(KEY, X, 3, n_init=2)
    assert (model.converged, model.means.dtype) == (True, np.float32)
    assert adjusted_rand_score(y, mixture.predict(model, X)) > 0.99


def test_densities_criteria_and_samples():
    model = mixture.from_parameters(START[0], 3 * START[1], START[2] * [[[1]], [[2]], [[3]]])
    joint = log_joint(IRIS, model.means, model.covariances, START[0])
    total = special.logsumexp(joint, axis=1).sum()
    close(mixture.bic(model, IRIS), 44 * np.log(150) - 2 * total)
    close(mixture.aic(model, IRIS), 88 - 2 * total)
    rows, labels = map(np.asarray, mixture.sample(KEY, model, 30_000))
    close(np.bincount(labels) / 30_000, START[0], 0.02)
    close(rows[labels == 2].mean(0), 3 * START[1][2], 0.005)
    close(np.cov(rows[labels == 2].T), 3 * np.eye(4), 0.05)


def test_reverse_mode_through_a_fixed_number_of_steps():
    def function(X, ridge):
        def one(model, _):
            return mixture.step(model, X, ridge=ridge)

        return jax.lax.scan(
            one, mixture.from_parameters(*START[:2], np.ones((3, 4)), kind="naive_bayes"), length=3
        )[0].means

    check_derivatives(function, IRIS, 0.1)


def test_the_derivative_of_a_few_steps_includes_the_start():
    X, step = np.random.default_rng(0).standard_normal((2, 200, 2))
    X[:100, 0] += 2.5

    @jax.jit
    def mean(t):
        return mixture.fit(jax.random.key(0), X + t * step, 2).means[1, 0]

    close(jax.jvp(mean, (0.0,), (1.0,))[1], (mean(1e-6) - mean(-1e-6)) / 2e-6, 1e-5)


def test_the_gradient_of_a_converged_fit_is_that_of_its_fixed_point():
    def function(X):
        return mixture.fit(KEY, X, 2, kind="naive_bayes", tol=0.0, max_iter=40).means

    check_derivatives(function, IRIS)


def test_a_component_that_empties_or_collapses():
    far = mixture.from_parameters(START[0], START[1] + [[0], [0], [1e3]], START[2])
    emptied, _ = mixture.step(mixture.step(far, IRIS)[0], IRIS)
    assert (emptied.status, emptied.weights[2]) == (0, 0)
    assert np.isfinite(mixture.logpdf(emptied, IRIS)).all()

    rows = np.r_[IRIS[:-2], START[1][[2, 2]] + 1e3]
    collapsed, _ = mixture.step(far, rows)
    *_, covariances = plain_step(rows[:-2], *(a[:2] for a in START))[0]
    within = collapsed.weights[:2] @ covariances.diagonal(0, 1, 2)
    close(collapsed.covariances[2], np.diag(1e-6 * within + 1e-12 * rows.var(0)), 1e-6)
    assert mixture.step(far, rows, smoothing=0.0)[0].status == mv.Status.SINGULAR_CLASS


def test_the_default_floor_ignores_a_far_cluster():
    X = np.random.default_rng(0).standard_normal((600, 4)) + 1e4 * (np.arange(600) % 3)[:, None]
    model = mixture.fit(KEY, X.astype(np.float32), 3, kind="naive_bayes")
    close(np.sort(model.covariances, 0), np.sort([X[k::3].var(0) for k in range(3)], 0), 1e-3)


@pytest.mark.parametrize("kind", ["quadratic", "naive_bayes"])
def test_the_defaults_fit_pixels_and_flags_in_float32(kind):
    pixels = load_digits().data
    for X in pixels, pixels > 8:
        model = mixture.fit(KEY, X.astype(np.float32), 10, kind=kind)
        assert model.status == 0
        assert np.isfinite(mixture.logpdf(model, X.astype(np.float32))).all()


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
@pytest.mark.parametrize("noise", [0, 3e-3])
def test_float32_keeps_a_direction_that_one_pass_cannot_resolve(covariance_type, noise):
    X, y = blobs(600, d=3)
    X += 9 * np.eye(3)[y]
    X = np.c_[X, X.sum(1) + noise * np.random.default_rng(1).standard_normal(600)].astype("f")
    options = {"covariance_type": covariance_type, "random_state": 0}
    ours = GaussianMixture(3, **options).fit(X)
    theirs = reference.GaussianMixture(3, **options).fit(X.astype(float))
    assert ours.model_.rank == 4
    close(ours.score_samples(X), theirs.score_samples(X.astype(float)), 2e-3)
    stray = X[:1] + np.float32([0, 0, 0, 1])
    close(ours.score_samples(stray), theirs.score_samples(stray.astype(float)), 2e-3)


def test_criteria_count_one_variance_for_a_component_shrunk_in_full():
    model = mixture.fit(KEY, IRIS, 3, kind="naive_bayes", shrinkage=1)
    assert model.n_parameters == 3 * 4 + 3 + 2
    theirs = reference.GaussianMixture(3, covariance_type="spherical", random_state=0).fit(IRIS)
    close(mixture.bic(model, IRIS), theirs.bic(IRIS), 1e-3)


def test_a_warm_start_refuses_other_settings():
    wrapper = GaussianMixture(3, warm_start=True, random_state=0).fit(IRIS)
    with pytest.raises(ValueError, match="another covariance_type"):
        wrapper.set_params(covariance_type="tied").fit(IRIS)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="NaN"):
        mv.check(
            mixture.step(mixture.from_parameters(*START), np.where(IRIS == 5.9, np.nan, IRIS))[0]
        )
    with pytest.raises(ValueError, match="no covariance"):
        mixture.fit(KEY, IRIS, 3, kind="nearest_mean")
    with pytest.raises(ValueError, match="n_components"):
        mixture.fit(KEY, IRIS[:2], 3)


def test_a_memory_map_and_shards_give_the_same_steps(tmp_path):
    X, y = blobs(600_000)
    np.save(tmp_path / "rows.npy", X + 6 * np.eye(4)[y])
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    streamed = mixture.fit(KEY, mapped, 3, kind="naive_bayes")
    assert adjusted_rand_score(y[:150], mixture.predict(streamed, mapped[:150])) > 0.9
    mesh = jax.make_mesh(
        (4,), ("rows",), axis_types=(AxisType.Explicit,), devices=jax.devices("cpu")
    )
    sharded = jax.device_put(np.array(mapped), NamedSharding(mesh, PartitionSpec("rows")))
    close(mixture.step(streamed, sharded)[0].means, mixture.step(streamed, mapped)[0].means)
    close(
        np.sort(mixture.fit(KEY, sharded, 3, kind="naive_bayes").means, 0),
        np.sort(streamed.means, 0),
        1e-2,
    )


def test_one_key_serves_every_shard_of_a_shard_map():
    X, y = blobs(4 * 5000)
    X, weights = X + 6 * np.eye(4)[y], 1.0 + np.arange(len(X)) % 3
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu"))

    def means(X, weights):
        return mixture.fit(KEY, X, 3, kind="naive_bayes", weights=weights).means

    split = PartitionSpec("x")
    each = jax.jit(jax.shard_map(means, mesh=mesh, in_specs=split, out_specs=split))(X, weights)
    close(each[3:6], means(X[5000:10_000], weights[5000:10_000]))


def test_a_step_stores_nothing_of_size_n_by_k():
    model = mixture.from_parameters(
        np.ones(32, "f"), np.eye(32, 8, dtype="f"), np.ones((32, 8), "f"), kind="naive_bayes"
    )
    rows = jax.ShapeDtypeStruct((4_000_000, 8), np.float32)
    plan = jax.jit(mixture.step).lower(model, rows).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 4 * 4_000_000 * 32 / 8


def test_the_wrappers_weights_count_copies_of_rows():
    start = {"means_init": IRIS[::50], "weights_init": [1 / 3] * 3}
    start |= {"precisions_init": np.stack([np.eye(4)] * 3), "n_components": 3}
    expected = reference.GaussianMixture(**start).fit(*repeated(WEIGHTS, IRIS))
    X = np.where(WEIGHTS[:, None] == 0, np.nan, IRIS)
    found = GaussianMixture(**start).fit(X, sample_weight=WEIGHTS)
    close(found.covariances_, expected.covariances_)
    close(found.lower_bound_, expected.lower_bound_)
    with pytest.raises(ValueError, match="sample_weight"):
        found.fit(IRIS, sample_weight=WEIGHTS - 1)


@pytest.mark.parametrize("start", ["kmeans", "k-means++", "random", "random_from_data"])
def test_the_wrappers_starts_follow_the_weights(start):
    faint = np.arange(150) % 2 == 0
    model = GaussianMixture(3, init_params=start, random_state=0, max_iter=0)
    model.fit(IRIS + 100 * faint[:, None], sample_weight=np.where(faint, 1e-12, 1))
    assert model.means_.max() < 10


def test_one_component_is_the_normal_of_the_rows():
    redundant = np.c_[IRIS, IRIS[:, 0] + IRIS[:, 1]]
    expected = np.cov(redundant.T, ddof=0)
    model = mixture.fit(KEY, redundant, 1, smoothing=0.0)
    mv.check(model)
    close(model.means[0], redundant.mean(0))
    close(model.covariances[0], expected)
    assert model.rank == 4
    wrapper = GaussianMixture().fit(redundant.astype(np.float32))
    close(
        wrapper.score(redundant), reference.GaussianMixture().fit(redundant).score(redundant), 1e-4
    )


@pytest.mark.rounding
@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes", "diagonal_linear"])
def test_indicator_columns_that_the_components_come_to_separate(kind):
    rng = np.random.default_rng(0)
    level = rng.integers(0, 3, 600)
    X = np.float32(np.c_[level == 0, level == 1, rng.standard_normal(600)])
    for seed in range(20):
        mv.check(mixture.fit(jax.random.key(seed), X, 3, kind=kind))
