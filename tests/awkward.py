"""Nearly singular data, and answers for it from singular value decompositions in float64."""

import numpy as np
from scipy import special

N, D, K = 1200, 24, 3


def smooth(n=2000, seed=0):
    """Spectra of 60 points, made of 30 broad bumps; the second class has more of one."""
    rng, t, y = np.random.default_rng(seed), np.linspace(0, 1, 60), np.arange(n) % 2
    bumps = np.exp(-((t - np.linspace(-0.2, 1.2, 30)[:, None]) ** 2) / 0.04)
    return rng.standard_normal((n, 30)) @ bumps + 6 * y[:, None] * bumps[24], y


def rotated(variances, n=N, k=K, seed=0, own_axes=False):
    """Classes with this spectrum on random axes, whose means differ along every axis."""
    rng, d = np.random.default_rng(seed), len(variances)
    y, axes = np.arange(n) % k, np.linalg.qr(rng.standard_normal((k if own_axes else 1, d, d)))[0]
    z = (rng.standard_normal((n, d)) + 2 * rng.standard_normal((k, d))[y] / np.sqrt(d)) * np.sqrt(
        variances
    )
    return np.choose((y % len(axes))[:, None], z @ axes), y


def with_one_huge_row(value, seed=0):
    X, y = rotated(np.ones(D), seed=seed)
    X[0] = value
    return X, y


def from_few_factors(seed=0):
    """Exactly deficient: small whole numbers, so that no precision rounds the dependence away."""
    rng, y = np.random.default_rng(seed), np.arange(N) % K
    factors = rng.integers(-20, 20, (N, D // 2)) + rng.integers(-5, 5, (K, D // 2))[y]
    return (factors @ rng.integers(-3, 4, (D // 2, D))).astype(float), y


FAMILIES = {
    "flat": lambda seed: rotated(np.ones(D), seed=seed),
    "decaying": lambda seed: rotated(np.geomspace(1, 1e-8, D), seed=seed),
    "gapped": lambda seed: rotated(np.repeat([1, 1e-8], D // 2), seed=seed),
    "deficient": from_few_factors,
    "one huge row": lambda seed: with_one_huge_row(-9999, seed),
}


def whitener(centred, scale=None, cutoff=1e-13):
    """A matrix that whitens these rows on their span, from an SVD of their scaled columns."""
    scale = np.sqrt(np.mean(centred**2, 0)) if scale is None else scale
    _, values, axes = np.linalg.svd(centred / scale, full_matrices=False)
    kept = values > cutoff * values[0]
    return (axes[kept] / scale).T / values[kept] * np.sqrt(len(centred))


def posteriors(X, y, kind, new):
    """The discriminant's posteriors for ``new`` rows."""
    X, new, classes = X.astype(float), new.astype(float), np.unique(y)
    means = np.array([X[y == c].mean(0) for c in classes])
    shared, scores = whitener(X - means[y]), []
    for c in classes:
        own = np.eye(shared.shape[1])
        if kind == "quadratic":
            own = whitener((X[y == c] - means[c]) @ shared, scale=1.0)
        distances = np.square((new - means[c]) @ shared @ own).sum(1)
        scores.append(np.log(np.mean(y == c)) + np.linalg.slogdet(own)[1] - distances / 2)
    return special.softmax(np.stack(scores, 1), axis=1)
