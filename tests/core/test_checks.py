"""Sizes and records that are refused before anything is computed."""

import jax
import numpy as np
import pytest
from support import IRIS, SPECIES

import mvjax as mv
from mvjax import discriminant, regression
from mvjax import estimators as E

LDA, QDA = E.LinearDiscriminantAnalysis, E.QuadraticDiscriminantAnalysis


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


@pytest.mark.parametrize(("d", "k"), [(4096, 16), (256, 1000)])
def test_the_stated_sizes_are_accepted(d, k):
    X, y = jax.ShapeDtypeStruct((2**20, d), np.float32), jax.ShapeDtypeStruct((2**20,), np.int32)
    assert jax.eval_shape(
        lambda X, y: discriminant.predict(discriminant.fit(X, y, k), X), X, y
    ).shape == (2**20,)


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


@pytest.mark.parametrize(
    "fit",
    [
        lambda X, y: mv.gaussian.fit(X),
        lambda X, y: discriminant.fit(X, y, 2),
        lambda X, y: mv.fisher.fit(X, y, 2),
        lambda X, y: regression.fit(X, y),
        lambda X, y: mv.mixture.fit(KEY, X, 2),
        lambda X, y: mv.impute.fit(X),
        lambda X, y: mv.discrete.fit_bernoulli(X, y, 2),
        lambda X, y: LDA().fit(X, y),
        lambda X, y: E.GaussianNB().fit(jax.device_put(X), y),
        lambda X, y: E.GaussianMixture().fit(X),
        lambda X, y: E.GaussianImputer().fit(X),
        lambda X, y: E.LedoitWolf().fit(X),
        lambda X, y: E.Ridge().fit(X, y),
    ],
)
def test_a_fit_to_images_suggests_a_reshape(fit):
    with pytest.raises(ValueError, match=r"reshape\(-1, d\), with d = 3 .* d = 15 "):
        fit(np.ones((6, 5, 3)), np.arange(6) % 2)


def test_a_mask_serves_as_weights_under_strict_promotion():
    kept = np.arange(150) % 4 > 0
    model = mv.discriminant.fit(np.where(kept[:, None], IRIS, np.inf), SPECIES, 3, weights=kept)
    means = [IRIS[kept & (k == SPECIES)].mean(0) for k in range(3)]
    np.testing.assert_allclose(model.means, means, rtol=1e-12)
