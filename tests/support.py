"""Data, and independent answers in NumPy and SciPy. Tests share shapes, and so compiled code."""

from pathlib import Path

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from scipy import special, stats
from sklearn.datasets import load_iris

TESTS = Path(__file__).parent
ROOT = TESTS.parent
IRIS, SPECIES = load_iris(return_X_y=True)
WEIGHTS = np.random.default_rng(0).integers(0, 4, 150).astype(float)


def blobs(n=150, d=4, k=3, seed=0, dtype=np.float64):
    """Classes with their own means and correlated covariances."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(n) % k)
    X = rng.standard_normal((n, d))
    for label in range(k):
        mixing = np.eye(d) + rng.standard_normal((d, d)) / (2 * np.sqrt(d))
        X[y == label] = X[y == label] @ mixing + rng.standard_normal(d)
    return X.astype(dtype), y


def with_gaps(X, share=0.25, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < share, np.nan, X).astype(X.dtype)


def repeated(weights, *arrays):
    return [np.repeat(a, weights.astype(int), axis=0) for a in arrays]


def class_parameters(
    X, y, kind="quadratic", pooling=0.0, shrinkage=0.0, ridge=0.0, ddof=0, target="scaled"
):
    """Means, full covariances and priors, straight from the definitions."""
    k, d = y.max() + 1, X.shape[1]
    counts = np.bincount(y)
    means = np.array([X[y == c].mean(0) for c in range(k)])
    own = np.array([np.atleast_2d(np.cov(X[y == c].T, ddof=ddof)) for c in range(k)])
    pooled = np.tensordot(counts - ddof, own, 1) / (len(X) - k * ddof)
    pooling, shrinkage, ridge = (np.reshape(a, (-1, 1, 1)) for a in (pooling, shrinkage, ridge))
    pooling = pooling if kind in ("quadratic", "naive_bayes") else 1.0
    S = (1 - pooling) * own + pooling * pooled
    spheres = np.trace(S, axis1=1, axis2=2)[:, None, None] / d * np.eye(d)
    S = spheres if kind == "spherical" else S if kind in ("quadratic", "linear") else S * np.eye(d)
    T = spheres
    if target == "scaled" and kind != "spherical" and shrinkage.any():
        D = np.diag(pooled)
        T = (np.einsum("kdd->kd", S) / D).mean(1)[:, None, None] * np.diag(D)
    return means, (1 - shrinkage) * S + shrinkage * T + ridge * np.eye(d), counts / len(X)


def log_joint(X, means, covariances, priors):
    densities = [
        stats.multivariate_normal(*p).logpdf(X) for p in zip(means, covariances, strict=True)
    ]
    return np.stack(densities, -1) + np.log(priors)


def log_posterior(X, *parameters):
    return special.log_softmax(log_joint(X, *parameters), axis=-1)


def close(actual, expected, tol=1e-10):
    """Equal to ``tol``, relative to the largest finite value expected."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * scale)


def operations(jaxpr):
    """Every equation of a program, those in its branches and loops included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from operations(inner)


def check_derivatives(function, *args, tol=1e-6):
    """Forward and reverse derivatives of a random projection, against central differences."""
    rng = np.random.default_rng(0)
    args = [np.asarray(a, float) for a in args]
    steps = [rng.standard_normal(a.shape) for a in args]
    probe = rng.standard_normal(jax.eval_shape(function, *args).shape)

    def scalar(*args):
        return (function(*args) * probe).sum()

    reverse = jax.jit(jax.value_and_grad(scalar, range(len(args))))
    ahead, behind = (
        float(reverse(*(a + h * s for a, s in zip(args, steps, strict=True)))[0])
        for h in (1e-6, -1e-6)
    )
    gradients = [np.asarray(g) for g in reverse(*args)[1]]
    assert all(np.isfinite(g).all() for g in gradients)
    expected = (ahead - behind) / 2e-6
    close(sum((g * s).sum() for g, s in zip(gradients, steps, strict=True)), expected, tol)
    close(jax.jit(lambda *args: jax.jvp(scalar, args, tuple(steps))[1])(*args), expected, tol)


def for_gpu(function, *args, chip="NVIDIA H100"):
    """The text of the program that ``function`` lowers to for this card."""
    device = jax.sharding.AbstractDevice(chip, None, "gpu")
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    ):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
