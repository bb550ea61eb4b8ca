"""Projections, marginals and conditionals keep the digits that the fit has."""

import jax
import numpy as np
import pytest
from support import close

import mvjax as mv
from mvjax import gaussian

Z = np.random.default_rng(0).standard_normal((400, 3))


def near_twins(gap):
    """The third column follows the difference of the first two."""
    return np.float32(np.c_[Z[:, 0], Z[:, 0] + gap * Z[:, 1], Z[:, 1] + 0.1 * Z[:, 2]])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("gap", [1e-2, 1e-4])
def test_beside_near_twins(gap, traced):
    def results(X):
        g = gaussian.fit(X)
        given, both = gaussian.condition(g, [0, 1], X[0, :2]), gaussian.marginal(g, [1, 0])
        apart = gaussian.project(g, np.float32([1, -1, 0]))
        return given.mean, given.covariance, apart.covariance, both.whitener[1, 1]

    X = near_twins(gap)
    design, exact = np.c_[np.ones(400), X[:, :2]], X.astype(float)
    slopes, squares, *_ = np.linalg.lstsq(design, exact[:, 2])
    expected = (
        [design[0] @ slopes],
        [squares / 400],
        [[np.var(exact[:, 0] - exact[:, 1])]],
        np.linalg.inv(np.cov(exact[:, :2].T, ddof=0))[0, 0] ** 0.5,
    )
    for pair in zip((jax.jit(results) if traced else results)(X), expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=0.02)


def test_what_the_known_features_determine_is_singular():
    g = gaussian.fit(np.float32(np.c_[Z, Z[:, 0] + Z[:, 1]]), allow_singular=True)
    given = gaussian.condition(g, [0, 1], [1.0, 2.0])
    assert given.status == mv.Status.SINGULAR
    close(given.mean[1], 3, 1e-5)
    assert gaussian.project(g, np.float32([1, 1, 0, -1])).status == mv.Status.SINGULAR
    close(gaussian.marginal(g, [0, 1, 2]).covariance, np.cov(Z.T, ddof=0), 1e-5)


def test_a_marginal_of_wide_rows_keeps_a_tiny_ridge():
    X = np.random.default_rng(0).standard_normal((6, 96)).astype(np.float32)
    found = gaussian.marginal(gaussian.fit(X, ridge=1e-7), range(10))
    exact = np.cov(X[:, :10].astype(float).T, ddof=0) + 1e-7 * np.eye(10)
    close(found.structure.log_det[0], np.linalg.slogdet(exact)[1], 1e-4)


def test_the_derivative_beside_near_twins():
    X = np.c_[Z[:, 0], Z[:, 0] + 1e-6 * Z[:, 1], Z[:, 1] + 0.1 * Z[:, 2]]

    @jax.jit
    def variance(t):
        g = gaussian.fit(X, weights=1 + t * (np.arange(400.0) % 5))
        return gaussian.condition(g, [0, 1], X[0, :2]).covariance[0, 0]

    close(jax.grad(variance)(0.0), (variance(1e-3) - variance(-1e-3)) / 2e-3, 1e-3)


def test_a_given_mean_that_float32_cannot_hold_gets_a_status():
    mean, small, large = np.float32([1.7e9]), np.float32([[100]]), np.float32([[1e12]])
    for make in gaussian.from_covariance, gaussian.from_cholesky:
        assert make(mean, small).status == mv.Status.LARGE_INTEGERS
        assert make(mean, large).status == mv.Status.OK
