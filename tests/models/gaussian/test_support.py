"""A row off a singular model's subspace is infinitely far, and one on it is scored as ever."""

import awkward
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import stats
from sklearn import covariance
from support import IRIS, SPECIES, blobs, check_derivatives, close, with_gaps

import mvjax as mv
from mvjax import discriminant, gaussian, mixture
from mvjax import estimators as E

each_precision = pytest.mark.parametrize("dtype", [np.float32, np.float64])
# A column of zeros, a constant, and a combination of two others.
SINGULAR = np.c_[IRIS, np.zeros(150), np.full(150, 0.1), IRIS[:, 0] - 2 * IRIS[:, 1]]
OFF = np.arange(150) % 5 < 3


def strayed(step, rows=SINGULAR):
    """Of each five rows, the first three leave the subspace, each in its own column."""
    return rows + step * np.eye(5, 7, 4)[np.arange(150) % 5]


@each_precision
@pytest.mark.parametrize("step", [1e-3, 1e6])
@pytest.mark.usefixtures("_each_form")
def test_a_singular_normal_is_scipys(dtype, step):
    g, rows = gaussian.fit(SINGULAR.astype(dtype), allow_singular=True), strayed(step)
    law = stats.multivariate_normal(SINGULAR.mean(0), np.cov(SINGULAR.T, ddof=0), True)
    expected, rows = law.logpdf(rows), rows.astype(dtype)
    np.testing.assert_array_equal(expected == -np.inf, OFF)
    close(gaussian.logpdf(g, rows), expected, 1e-4)
    close(jax.jit(gaussian.logpdf)(g, rows), expected, 1e-4)
    squared = covariance.EmpiricalCovariance().fit(IRIS).mahalanobis(IRIS)
    close(gaussian.mahalanobis_sq(g, rows), np.where(OFF, np.inf, squared), 1e-4)
    close(gaussian.tail_probability(g, rows), np.where(OFF, 0, stats.chi2(4).sf(squared)), 1e-4)
    np.testing.assert_array_equal(gaussian.tail_probability(g, rows, n_fitted=150) == 0, OFF)


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes", "diagonal_linear"])
def test_classifiers_find_the_row_far_and_label_it_as_before(kind):
    model = discriminant.fit(np.float32(SINGULAR[:, :6]), SPECIES, 3, kind=kind)
    plain, rows = discriminant.fit(IRIS, SPECIES, 3, kind=kind), np.float32(strayed(1e6)[:, :6])
    off = np.arange(150) % 5 < 2
    found, expected = discriminant.nearest(model, rows), discriminant.nearest(plain, IRIS)
    np.testing.assert_array_equal(found.label, expected.label)
    close(found.distance_sq, np.where(off, np.inf, expected.distance_sq), 1e-4)
    for score, far in (discriminant.mahalanobis_sq, np.inf), (discriminant.log_joint, -np.inf):
        close(score(model, rows), np.where(off[:, None], far, score(plain, IRIS)), 1e-4)
    close(discriminant.predict_proba(model, rows), discriminant.predict_proba(plain, IRIS), 1e-4)
    densities = gaussian.logpdf(discriminant.component(model, 1), rows)
    np.testing.assert_array_equal(densities == -np.inf, off)


@each_precision
def test_units_and_origins_do_not_matter(dtype):
    def moved(rows):
        return ((rows + np.eye(7)[2] * 1e4) * np.geomspace(1e6, 1e-6, 7))[:, ::-1].astype(dtype)

    rows = moved(SINGULAR)
    from_moments = discriminant.from_moments(mv.moments.by_class(rows, SPECIES, 3))
    for model in discriminant.fit(rows, SPECIES, 3), from_moments:
        squared = discriminant.nearest(model, moved(strayed(0.1))).distance_sq
        np.testing.assert_array_equal(squared == np.inf, OFF)


@each_precision
def test_rows_on_the_subspace_are_never_off_it(dtype):
    for seed in range(3):
        X, y = awkward.FAMILIES["deficient"](seed)
        X = np.c_[X, np.full(len(X), 3.3)]
        far = X[:1] + 1e3 * (X - X[::-1])
        rows, fitted = np.r_[X, far].astype(dtype), X.astype(dtype)
        model = discriminant.fit(fitted, y, awkward.K)
        assert np.isfinite(discriminant.nearest(model, rows).distance_sq).all()
        g = gaussian.from_moments(mv.moments.compute(fitted), allow_singular=True)
        assert np.isfinite(gaussian.logpdf(g, rows)).all()


def test_rows_have_their_own_rounding():
    g = gaussian.fit(SINGULAR, allow_singular=True)
    for dtype in np.float32, np.float16:
        assert np.isfinite(gaussian.logpdf(g, SINGULAR.astype(dtype))).all()


def test_variance_too_small_to_resolve_is_no_departure():
    t = np.linspace(0, 1, 60)
    kernel = np.exp(-np.square(t[:, None] - t) / 0.08)
    g = gaussian.from_covariance(np.zeros(60, np.float32), np.float32(kernel), allow_singular=True)
    rng = np.random.default_rng(0)
    draws = rng.multivariate_normal(np.zeros(60), kernel, 5000, method="eigh")
    assert np.isfinite(gaussian.logpdf(g, np.float32(draws))).all()
    rough = draws + 0.1 * rng.standard_normal(draws.shape)
    assert (gaussian.mahalanobis_sq(g, np.float32(rough)) > 2000).all()


@each_precision
def test_a_row_with_gaps_is_off_only_if_no_filling_puts_it_on(dtype):
    model, rows = discriminant.fit(SINGULAR.astype(dtype), SPECIES, 3), with_gaps(strayed(0.01))
    seen, which = ~np.isnan(rows), np.arange(150) % 5
    shows = [seen[:, 4], seen[:, 5], seen[:, [0, 1, 6]].all(1)]
    off = np.select([which == i for i in range(3)], shows, False)
    found = discriminant.log_joint(model, rows.astype(dtype), missing="marginalize")
    np.testing.assert_array_equal(np.isfinite(found).all(1), ~off)
    assert (np.asarray(found)[off] == -np.inf).all()
    assert np.isnan(discriminant.log_joint(model, rows.astype(dtype))[~seen.all(1)]).all()


def test_wide_rows_with_a_constant_column():
    X, y = blobs(24, 70)
    X[:, 3] = 2.0
    model = discriminant.fit(X, y, 3, shrinkage=0.2)
    squared = discriminant.nearest(model, X + np.eye(24, 70)).distance_sq
    np.testing.assert_array_equal(squared == np.inf, np.arange(24) == 3)


def test_a_mixture_and_its_criteria():
    model = mixture.fit(jax.random.key(0), SINGULAR[:, :6], 2, kind="naive_bayes")
    rows, off = strayed(1.0)[:, :6], np.arange(150) % 5 < 2
    np.testing.assert_array_equal(mixture.logpdf(model, rows) == -np.inf, off)
    close(mixture.bic(model, rows, weights=1.0 * ~off), mixture.bic(model, rows[~off]))


def test_wrappers_give_the_distance_and_do_not_raise():
    wrapper = E.LinearDiscriminantAnalysis().fit(SINGULAR, SPECIES)
    np.testing.assert_array_equal(wrapper.mahalanobis(strayed(1.0)) == np.inf, OFF)
    assert np.isfinite(wrapper.decision_function(strayed(1.0))).all()


def test_a_batch_of_models_of_which_one_is_singular():
    def densities(X):
        return gaussian.logpdf(gaussian.fit(X, allow_singular=True), strayed(1.0))

    regular = SINGULAR + np.random.default_rng(0).standard_normal(SINGULAR.shape)
    for refine in True, False:
        with mv.options(refine=refine):
            rows = np.stack([regular, np.where(np.arange(7) == 6, regular, SINGULAR)])
            far = jax.vmap(densities)(rows) == -np.inf
        np.testing.assert_array_equal(far, [np.zeros(150, bool), np.arange(150) % 5 < 2])


def test_rows_that_are_off_spoil_no_derivative():
    def tails(X):
        g = gaussian.fit(jnp.c_[X, np.zeros(150)], allow_singular=True)
        return gaussian.tail_probability(g, strayed(1.0)[:, :5], n_fitted=150)

    check_derivatives(tails, IRIS)


def test_a_model_of_full_rank_compiles_no_check():
    model = discriminant.fit(IRIS, SPECIES, 3, kind="linear")
    assert "cond" not in str(
        jax.make_jaxpr(lambda X: discriminant.nearest(model, X))(IRIS)
    ).replace("branches_platforms", "")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows(axis_type):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(axis_type,))
    rows = jax.device_put(strayed(1.0), NamedSharding(mesh, PartitionSpec("rows")))
    model = jax.device_put(
        discriminant.fit(SINGULAR, SPECIES, 3), NamedSharding(mesh, PartitionSpec())
    )
    by_device = jax.shard_map(
        discriminant.log_joint,
        mesh=mesh,
        in_specs=(PartitionSpec(), rows.sharding.spec),
        out_specs=rows.sharding.spec,
    )
    for score in discriminant.log_joint, jax.jit(by_device):
        np.testing.assert_array_equal(np.asarray(score(model, rows))[:, 0] == -np.inf, OFF)


def test_wrappers_give_no_density_off_the_subspace():
    rows = SINGULAR[:, :5]
    strays = rows + np.eye(150, 5, 4)
    assert E.EmpiricalCovariance().fit(rows).score(strays) == -np.inf
    joint = E.GaussianNB(var_smoothing=0).fit(rows, SPECIES).predict_joint_log_proba(strays)
    assert (np.isneginf(joint) == (np.arange(150) == 0)[:, None]).all()
    normal = gaussian.fit(rows, allow_singular=True)
    assert gaussian.condition(normal, [4], [1e6]).status == mv.Status.SINGULAR
