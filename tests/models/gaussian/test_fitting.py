import jax
import numpy as np
import pytest
from scipy import stats
from sklearn import covariance as reference
from support import IRIS, SPECIES, class_parameters, close

import mvjax as mv
from mvjax import gaussian
from mvjax import gaussian as G

MEAN, COV = IRIS.mean(0), np.cov(IRIS.T, ddof=0)
X, Y = IRIS, SPECIES
MEANS, COVARIANCES, _ = class_parameters(X, Y)
LOWERS = np.linalg.cholesky(COVARIANCES)


@pytest.fixture(scope="module")
def g():
    return gaussian.fit(IRIS)


@pytest.mark.quick
def test_density_and_distance_match_scipy(g):
    close(gaussian.logpdf(g, IRIS), stats.multivariate_normal(MEAN, COV).logpdf(IRIS))
    distances = ((IRIS - MEAN) @ np.linalg.inv(COV) * (IRIS - MEAN)).sum(1)
    close(gaussian.mahalanobis_sq(g, IRIS.reshape(3, 50, 4)), distances.reshape(3, 50))
    close(gaussian.mahalanobis_sq(g, IRIS[0]), distances[0])
    assert gaussian.logpdf(g, IRIS[:0]).shape == (0,)


def test_whitened_rows_are_standard(g):
    z = np.asarray(gaussian.whiten(g, IRIS))
    close(z.T @ z / 150, np.eye(4))


def test_projection_and_marginal_are_the_fits_of_their_columns(g):
    W = np.random.default_rng(0).standard_normal((4, 2))
    for result, rows in [
        (gaussian.project(g, W), IRIS @ W),
        (gaussian.marginal(g, [3, 1]), IRIS[:, [3, 1]]),
    ]:
        close(result.mean, rows.mean(0))
        close(result.covariance, np.cov(rows.T, ddof=0))


def test_conditional_is_joint_over_marginal(g):
    x, given = IRIS[7], [2, 0]
    marginal = stats.multivariate_normal(MEAN[given], COV[np.ix_(given, given)])
    expected = stats.multivariate_normal(MEAN, COV).logpdf(x) - marginal.logpdf(x[given])
    close(gaussian.logpdf(gaussian.condition(g, given, x[given]), x[[1, 3]]), expected)


def test_samples_have_the_moments(g):
    draws = np.asarray(gaussian.sample(jax.random.key(0), g, 200_000))
    close(draws.mean(0), MEAN, 0.003)
    close(np.cov(draws.T), COV, 0.01)


def test_ellipse_holds_its_level(g):
    u = np.asarray(gaussian.ellipse(gaussian.marginal(g, [3, 1]), 0.9)) - MEAN[[3, 1]]
    distances = (u @ np.linalg.inv(COV[np.ix_([3, 1], [3, 1])]) * u).sum(1)
    close(stats.chi2(2).cdf(distances), np.full(128, 0.9))


def test_many_tiny_densities_match_scipy_and_report_their_own_faults():
    rng = np.random.default_rng(0)
    roots, means, x = rng.standard_normal((1100, 3, 6)), *rng.standard_normal((2, 1100, 3))
    covariances = roots @ roots.mT
    covariances[0], covariances[1, 0, 2] = 1.0, 99.0
    models = jax.vmap(gaussian.from_covariance)(means, covariances)
    result = np.asarray(jax.vmap(gaussian.logpdf)(models, x))
    assert models.status[:3].tolist() == [mv.Status.SINGULAR, mv.Status.BAD_COVARIANCE, 0]
    assert np.isnan(result[:2]).all()
    close(
        result[2:], list(map(stats.multivariate_normal.logpdf, x[2:], means[2:], covariances[2:]))
    )
    with pytest.raises(ValueError, match=r"Model \[0\] of the batch.*singular"):
        mv.check(models)
    with pytest.raises(ValueError, match="vmap"):
        gaussian.logpdf(models, x)


def test_singular_covariance_scores_nan_unless_allowed():
    X = np.c_[IRIS[:, :3], IRIS[:, 0] - IRIS[:, 1]]
    singular = gaussian.fit(X)
    assert int(singular.status) == mv.Status.SINGULAR
    assert np.isnan(gaussian.logpdf(singular, X)).all()
    allowed = gaussian.from_covariance(singular.mean, singular.covariance, allow_singular=True)
    expected = stats.multivariate_normal(X.mean(0), np.cov(X.T, ddof=0), allow_singular=True)
    close(gaussian.logpdf(allowed, X), expected.logpdf(X))


def test_automatic_and_given_shrinkage():
    close(gaussian.fit(IRIS, shrinkage="auto").covariance, reference.ledoit_wolf(IRIS)[0])
    close(mv.shrinkage.shrink(COV, 0.3), reference.shrunk_covariance(COV, 0.3))
    assert np.isnan(mv.shrinkage.shrink(COV, 1.3)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: gaussian.logpdf(g, IRIS[:, :3]), "4 features"),
        (lambda g: gaussian.logpdf(g, IRIS, missing="drop"), "missing must be"),
        (lambda g: gaussian.marginal(g, [0, 4]), "distinct positions"),
        (lambda g: gaussian.condition(g, [0, 1], [1.0]), "one value for each"),
        (lambda g: gaussian.ellipse(g), "two features"),
        (lambda g: gaussian.from_covariance(MEAN, COV[:3]), "shape"),
    ],
)
def test_wrong_shapes_and_options_raise(g, call, message):
    with pytest.raises(ValueError, match=message):
        call(g)


def test_gradient_of_a_distance_at_the_mean():
    g = mv.gaussian.fit(IRIS)
    assert not np.any(jax.grad(lambda x: mv.gaussian.mahalanobis_sq(g, x))(g.mean))


def test_from_a_factor_or_a_precision():
    expected = stats.multivariate_normal(MEANS[0], COVARIANCES[0]).logpdf(X)
    close(G.logpdf(G.from_cholesky(MEANS[0], LOWERS[0] * [1, -1, 1, -1]), X), expected)
    close(G.logpdf(G.from_precision(MEANS[0], np.linalg.inv(COVARIANCES[0])), X), expected)
    assert G.from_cholesky(MEANS[0], LOWERS[0] * [1, 0, 1, 1]).status == mv.Status.BAD_FACTOR
    assert G.from_precision(MEANS[0], -np.eye(4)).status == mv.Status.BAD_PRECISION


def test_a_decaying_spectrum_in_mixed_units_loses_no_direction_in_silence():
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((64, 64)) * np.geomspace(1, 1e-4, 64)[:, None]
    X = np.float32(rng.standard_normal((800, 64)) @ mixing * np.geomspace(1, 100, 64))
    g = G.from_moments(mv.moments.compute(X), allow_singular=True)
    assert g.status == mv.Status.ILL_CONDITIONED
    g = G.from_moments(mv.stream.reduce(mv.moments.compute, X), allow_singular=True)
    assert (g.status, g.rank) == (0, 64)
    close(G.mahalanobis_sq(g, X).mean(), 64.0, 0.01)
