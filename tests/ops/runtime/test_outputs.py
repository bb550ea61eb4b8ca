"""Rankings and log totals, which the scoring passes reduce each block to."""

import functools

import jax
import numpy as np
import pytest
from scipy import special
from support import IRIS, SPECIES, blobs, check_derivatives, class_parameters, close, log_posterior

import mvjax as mv
from mvjax import discriminant


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes"])
@pytest.mark.usefixtures("_each_form")
def test_top_k_of_many_classes_and_blocks(kind):
    X, y = blobs(20_001, 6, 40)
    X[y == 7] += 1e5
    expected = log_posterior(X, *class_parameters(X, y, kind))
    model = discriminant.fit(X, y, 40, kind=kind)
    X[5, 0], X[6, 1] = np.nan, np.inf
    labels, log_proba = map(np.asarray, discriminant.top_k(model, X, 3))
    assert (labels[5:7] == -1).all()
    assert np.isnan(log_proba[5:7]).all()
    np.testing.assert_array_equal(labels[7:], np.argsort(-expected)[7:, :3])
    np.testing.assert_allclose(log_proba[7:], -np.sort(-expected)[7:, :3], rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    ("kind", "missing"), [("inner_product", "error"), ("linear", "marginalize")]
)
def test_top_k_of_the_other_passes(kind, missing):
    model, X = discriminant.fit(IRIS, SPECIES, 3, kind=kind), IRIS.reshape(3, 50, 4).copy()
    X[0, 0, 0] = np.nan
    expected = np.asarray(discriminant.predict_log_proba(model, X, missing=missing))
    close(discriminant.top_k(model, X, 2, missing=missing).log_proba, -np.sort(-expected)[..., :2])


def test_a_model_with_a_fault_ranks_nothing():
    labels, log_proba = discriminant.top_k(discriminant.fit(IRIS, SPECIES + 1, 3), IRIS, 2)
    assert (labels == -1).all()
    assert np.isnan(log_proba).all()
    with pytest.raises(ValueError, match="k must be a whole number from 1 to 3"):
        discriminant.top_k(discriminant.fit(IRIS, SPECIES, 3), IRIS, 4)


@pytest.mark.usefixtures("_each_form")
@pytest.mark.parametrize("kind", ["quadratic", "linear", "inner_product"])
def test_a_class_with_no_rows_is_never_ranked(kind):
    labels, log_proba = discriminant.top_k(
        discriminant.fit(IRIS, SPECIES + 1, 4, kind=kind), IRIS, 4
    )
    assert (np.sort(labels[:, :3]) == [[1, 2, 3]]).all()
    assert (labels[:, 3] == -1).all()
    assert (log_proba[:, 3] == -np.inf).all()


def test_derivatives_of_a_ranking():
    def log_proba(X):
        model = discriminant.fit(X, SPECIES, 3, kind="linear")
        return discriminant.top_k(model, X, 2).log_proba

    with mv.options(refine=False):
        check_derivatives(log_proba, IRIS)


def test_a_named_kernel_leaves_rankings_to_xla():
    model = discriminant.fit(IRIS, SPECIES, 3)
    with mv.options(kernels="mosaic"):
        labels, _ = discriminant.top_k(model, IRIS, 1)
    np.testing.assert_array_equal(labels[:, 0], discriminant.predict(model, IRIS))


def test_nothing_as_large_as_all_scores_is_stored():
    rng = np.random.default_rng(0)
    X, means = rng.standard_normal((2**17, 4)), rng.standard_normal((500, 4))
    mixture = mv.mixture.from_parameters(np.ones(500), means, 1.0, kind="spherical")
    top = functools.partial(discriminant.top_k, k=5)
    for score, model in (top, mixture.components), (mv.mixture.logpdf, mixture):
        program = jax.jit(score).lower(model, X).compile()
        assert program.memory_analysis().temp_size_in_bytes < len(X) * 500 * 8 / 8
    joint = -np.square(X[:99, None] - means).sum(2) / 2 - np.log(500 * 4 * np.pi**2)
    close(program(mixture, X)[:99], special.logsumexp(joint, 1))
    close(mv.mixture.predict_log_proba(mixture, X[:99]), special.log_softmax(joint, 1))
