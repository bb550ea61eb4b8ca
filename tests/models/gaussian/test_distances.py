"""Distances between normals, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import linalg, stats
from support import IRIS, SPECIES, check_derivatives, class_parameters, close

from mvjax import gaussian as G

X, Y = IRIS, SPECIES
MEANS, COVARIANCES, _ = class_parameters(X, Y)
LOWERS = np.linalg.cholesky(COVARIANCES)


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-10), (np.float32, 1e-5)])
def test_distances(dtype, tol):
    normals = jax.vmap(G.from_cholesky)(MEANS.astype(dtype), LOWERS.astype(dtype))
    a = jax.tree.map(lambda x: x[0], normals)
    kl, frechet = (jax.vmap(f, (None, 0))(a, normals) for f in (G.kl, G.frechet))
    assert kl.dtype == frechet.dtype == dtype
    A = COVARIANCES[0]
    for k in 1, 2:
        B, step = COVARIANCES[k], MEANS[k] - MEANS[0]
        ratio = np.linalg.solve(B, A)
        twice = np.trace(ratio) - 4 - np.linalg.slogdet(ratio)[1] + step @ np.linalg.solve(B, step)
        close(kl[k], twice / 2, tol)
        close(frechet[k], step @ step + np.trace(A + B - 2 * linalg.sqrtm(A @ B).real), tol)
    assert 0 <= kl[0] < tol
    assert 0 <= frechet[0] < tol**2


def test_gradients_of_distances():
    def both(mean, lower, root):
        a, b = G.from_cholesky(mean, lower), G.from_precision(MEANS[0], root @ root.T)
        return G.kl(a, b) + G.frechet(a, b)

    check_derivatives(both, MEANS[1], LOWERS[1], LOWERS[2] + np.eye(4))
    for gradient in jax.jit(jax.grad(both, (0, 1, 2)))(MEANS[0], np.eye(4), np.eye(4)):
        np.testing.assert_allclose(gradient, 0, atol=1e-12)


@pytest.mark.parametrize("start", [LOWERS[1], LOWERS[0]], ids=["apart", "equal"])
def test_second_derivatives_of_the_frechet_distance(start):
    def distance(first, second):
        a = G.from_covariance(MEANS[0], first @ first.T)
        return G.frechet(a, G.from_cholesky(MEANS[1], second))

    check_derivatives(lambda *roots: sum(jax.grad(distance, (0, 1))(*roots)), start, LOWERS[0])


@pytest.mark.parametrize("rank", [2, 3])
def test_second_derivatives_of_the_frechet_distance_to_a_singular_normal_are_nan(rank):
    def distance(root, mean):
        a = G.from_covariance(mean, root @ root.T, allow_singular=True)
        return G.frechet(a, G.from_cholesky(MEANS[1], LOWERS[1]))

    root = LOWERS[0][:, :rank]
    assert np.isnan(jax.jvp(lambda r: jax.grad(distance)(r, MEANS[0]), [root], [root])[1]).all()
    close(jax.hessian(distance, 1)(root, MEANS[0]), 2 * np.eye(4))


@pytest.mark.parametrize("units", [[1e4, 1, 1], [1e-6, 1, 1], [1, 3e3, 1], [1e5, 1e-2, 1]], ids=str)
def test_singular_normals_in_float32_with_columns_far_apart(units):
    embed = np.c_[np.eye(3), [0, 1, 1]] * np.array(units)[:, None]
    Z = np.random.default_rng(0).standard_normal((2, 500, 3)) * [[[1, 1, 1]], [[1.5, 1, 0.7]]]
    a, b = (G.fit(np.float32(z @ embed), allow_singular=True) for z in Z)
    A, B = (np.cov(z.T, ddof=0) for z in Z)
    log_stretch = np.linalg.slogdet(embed @ embed.T)[1] / 2
    density = stats.multivariate_normal(Z[0].mean(0), A).logpdf(Z[0]) - log_stretch
    close(G.logpdf(a, np.float32(Z[0] @ embed)), density, 1e-3)
    shift, ratio = Z[0].mean(0) - Z[1].mean(0), np.linalg.solve(B, A)
    kl = np.trace(ratio) + shift @ np.linalg.solve(B, shift) - 3 - np.linalg.slogdet(ratio)[1]
    close(G.kl(a, b), kl / 2, 5e-3)


def test_distances_of_singular_normals():
    def normal(root):
        return G.from_covariance(np.zeros(4), root @ root.T, allow_singular=True)

    def expected(root):
        return (root**2).sum() + (B**2).sum() - 2 * linalg.svdvals(root.T @ B).sum()

    A, B = LOWERS[0][:, :2], LOWERS[1][:, :2]
    a, b = normal(A), normal(B)
    distance = jax.value_and_grad(lambda root: G.frechet(normal(root), b))
    value, gradient = distance(A)
    close(value, expected(A))
    steps = 1e-6 * np.eye(8).reshape(8, 4, 2)
    close(gradient.ravel(), [(expected(A + s) - expected(A - s)) / 2e-6 for s in steps], 1e-6)
    np.testing.assert_allclose(distance(B)[1], 0, atol=1e-12)
    assert G.kl(a, b) == np.inf
    close(G.kl(a, normal(2 * A)), np.log(4) - 0.75)
