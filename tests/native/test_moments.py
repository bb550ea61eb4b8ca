"""Every build of the moments kernel, against two passes of NumPy in extended precision."""

import numpy as np
import pytest

from mvjax._src.native import calls

FLOATS = [np.float32, np.float64]


def moments(build, X, labels=None, weights=None, targets=None, *, k=1, dtype=np.float32, **form):
    form = {"diagonal": False, "pooled": False} | form
    found = calls.class_moments(build, X, labels, weights, targets, k=k, dtype=dtype, **form)
    count, weight, mean, error, scatter = (np.asarray(a, np.longdouble) for a in found)
    return count, weight, mean + error, scatter


def exact(X, labels, weights, targets, k):
    x = (X if targets is None else np.c_[X, targets]).astype(np.longdouble)
    labels = np.zeros(len(x), int) if labels is None else labels
    for c in range(k):
        w = (labels == c if labels.ndim == 1 else labels[:, c]).astype(np.longdouble)
        w = w if weights is None else np.where(weights == 0, 0, weights * w)
        own, w = x[w != 0], w[w != 0]
        origin = own[w.argmax()] if len(w) else np.zeros(x.shape[1])
        shift = w @ (own - origin) / (w.sum() or 1)
        u = own - origin - shift
        yield len(w), w.sum(), origin + shift, (w * u.T) @ u


def assert_within(found, expected, allowed):
    excess = np.abs(found - expected) / (allowed + np.finfo(float).tiny)
    assert excess.max() <= 1, np.unravel_index(excess.argmax(), excess.shape)


def check(build, X, labels=None, weights=None, targets=None, *, k=1, dtype=np.float32, **form):
    """Each error must be a few epsilons of the deviations concerned, however far the rows lie."""
    found = moments(build, X, labels, weights, targets, k=k, dtype=dtype, **form)
    count, weight, mean, scatter = map(
        np.array, zip(*exact(X, labels, weights, targets, k), strict=True)
    )
    tolerance = 16 * np.finfo(dtype).eps  # half the noise that the rank rule allows a scatter
    np.testing.assert_array_equal(found[0], count)
    assert_within(found[1], weight, tolerance * weight)
    deviations = np.sqrt(scatter.diagonal(0, 1, 2) / np.maximum(weight, 1e-300)[:, None])
    slack = np.finfo(np.longdouble).eps * np.abs(mean)
    assert_within(found[2], mean, tolerance * deviations + slack)
    scatter = scatter.sum(0, keepdims=True) if form.get("pooled") else scatter
    roots = np.sqrt(scatter.diagonal(0, 1, 2))
    if form.get("diagonal"):
        assert_within(found[3], roots**2, tolerance * roots**2)
    else:
        assert_within(found[3], scatter, tolerance * roots[:, None] * roots[..., None])
        np.testing.assert_array_equal(found[3], found[3].mT)


@pytest.mark.parametrize("seed", range(96))
def test_odd_sizes(build, seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 2]
    n, d, k = (int(np.exp(rng.uniform(0, np.log(most)))) for most in (1500, 150, 30))
    rows = calls.ROW_TYPES[rng.integers(5)]
    X = rng.uniform(0, 200, (n, d)).astype(dtype if rows == np.float64 else rows)
    soft = (rng.random((n, k)) * (rng.random((n, k)) < 0.5)).astype(dtype)
    labels = [None, rng.integers(k, size=n), soft][seed % 3]
    weights = (rng.random(n) * (rng.random(n) < 0.8)).astype(dtype) if seed & 2 else None
    targets = rng.normal(size=(n, rng.integers(1, 12))).astype(dtype) if seed & 4 else None
    if weights is not None and rows.kind == "f":
        X[weights == 0] = np.nan
    form = {"diagonal": bool(seed & 8), "pooled": bool(seed & 16)}
    check(build, X, labels, weights, targets, k=1 if labels is None else k, dtype=dtype, **form)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("form", [{}, {"pooled": True}, {"diagonal": True}], ids=str)
def test_awkward_columns_on_several_threads(build, form, dtype):
    rng, n = np.random.default_rng(0), 60_001
    noise, y = rng.normal(size=(7, n)), rng.integers(3, size=n)
    columns = [
        1e6 + noise[0],
        np.full(n, 0.1),
        np.arange(n) + noise[1],
        1e5 * y + noise[2],
        np.r_[-1e7, noise[3, 1:]],
        1e-12 * noise[4],
        1e12 * noise[5],
        np.where(np.arange(n) < n // 2, 0, 1e4) + noise[6],
    ]
    X = np.transpose(columns).astype(dtype)
    check(build, X, y, k=4, dtype=dtype, **form)
    # Rows of next to no weight lie far off, and come first.
    weights = np.where(np.arange(n) < 2000, 1e-30, rng.uniform(0.5, 2, n)).astype(dtype)
    X[:2000, 0] = 1e12
    check(build, X, y, weights, k=4, dtype=dtype, **form)


@pytest.mark.parametrize("soft", [False, True])
def test_so_many_classes_that_threads_share_them_out(build, soft):
    rng, (n, d, k) = np.random.default_rng(0), (400, 70, 60) if soft else (40_001, 9, 1100)
    X, y = rng.normal(size=(n, d)).astype("f"), np.minimum(rng.zipf(1.2, n), k) - 1
    check(build, X, rng.random((n, k), "f") if soft else y, k=k)


@pytest.mark.parametrize("k", [3, 20_000])
def test_stray_labels_are_clipped(build, k):
    X, most = np.random.default_rng(0).normal(size=(6, 3)).astype("f"), 2**31 - 1
    stray = np.int32([-1, -most - 1, 1, k, most, 2])
    found, clipped = (moments(build, X, y, k=k) for y in (stray, stray.clip(0, k - 1)))
    assert found[0].sum() == 6
    for a, b in zip(found, clipped, strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_bad_entry_spoils_its_own_class_and_column_alone(build):
    X, y = np.random.default_rng(0).normal(size=(900, 3)).astype("f"), np.arange(900) % 3
    X[4, 0] = np.nan
    _, _, mean, scatter = moments(build, X, y, k=3)
    assert np.argwhere(np.isnan(mean)).tolist() == [[1, 0]]
    assert all(c == 1 and 0 in pair for c, *pair in np.argwhere(np.isnan(scatter)))


def test_results_repeat_bit_for_bit(build):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100_003, 9)), rng.integers(5, size=100_003)
    first, *others = (moments(build, X, y, k=5, dtype=np.float64) for _ in range(6))
    for other in others:
        assert all((a == b).all() for a, b in zip(first, other, strict=True))


def test_no_rows(build):
    found = moments(build, np.zeros((0, 3), "f"), np.zeros(0, int), k=2)
    assert [a.shape for a in found] == [(2,), (2,), (2, 3), (2, 3, 3)]
    assert not any(a.any() for a in found)
