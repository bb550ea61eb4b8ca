import jax
import numpy as np
import pytest
from support import IRIS, SPECIES, WEIGHTS, blobs, close

import mvjax as mv
from mvjax import moments
from mvjax._src.core.options import Choice, pinned
from mvjax._src.ops.runtime.config import GPU


@pytest.mark.quick
def test_covariance_and_correlation_match_numpy():
    close(mv.covariance(IRIS), np.cov(IRIS.T, ddof=0))
    close(mv.covariance(IRIS, weights=WEIGHTS, ddof=1), np.cov(IRIS.T, fweights=WEIGHTS))
    close(mv.correlation(IRIS), np.corrcoef(IRIS.T))


def test_leading_axes_are_a_batch():
    X, weights = IRIS.reshape(2, 3, 25, 4), WEIGHTS.reshape(2, 3, 25)
    expected = [
        np.cov(x.T, fweights=w, ddof=0)
        for x, w in zip(X.reshape(6, 25, 4), weights.reshape(6, 25), strict=True)
    ]
    close(mv.covariance(X, weights=weights), np.reshape(expected, (2, 3, 4, 4)))


@pytest.mark.parametrize(
    ("n", "d", "k", "form"),
    [
        (40_003, 40, 7, {}),  # sorted into tiles, in several blocks
        (70_001, 3, 4, {}),  # masked
        (20_001, 40, 300, {"pooled": True}),
        (20_001, 40, 5, {"diagonal": True}),
    ],
)
@pytest.mark.usefixtures("_each_form")
def test_class_moments_of_odd_uneven_blocks(n, d, k, form):
    rng = np.random.default_rng(0)
    y = np.minimum(rng.geometric(2 / k, n) - 1, k - 2)  # the last class is empty
    X, w = rng.standard_normal((n, d)) + 50.0 * y[:, None], rng.random(n)
    result = moments.by_class(X, y, k, weights=w, **form)
    weight, means, scatters = np.bincount(y, w, k), np.zeros((k, d)), np.zeros((k, d, d))
    for c in np.unique(y):
        means[c] = np.average(X[y == c], 0, w[y == c])
        scatters[c] = (X[y == c] - means[c]).T * w[y == c] @ (X[y == c] - means[c])
    scatters = scatters.sum(0, keepdims=True) if "pooled" in form else scatters
    close(result.count, np.bincount(y, minlength=k))
    close(result.weight, weight)
    close(result.mean, means)
    close(result.scatter, np.diagonal(scatters, 0, 1, 2) if "diagonal" in form else scatters)


def test_total_is_the_moments_of_all_rows():
    total = moments.total(moments.by_class(IRIS, SPECIES, 3))
    close(total.mean, IRIS.mean(0))
    close(total.covariance(), np.cov(IRIS.T, ddof=0))


@pytest.mark.rounding
@pytest.mark.usefixtures("_each_form")
def test_a_misleading_sample_costs_no_digits():
    """Every row that the first centre is sampled from is an outlier of no weight."""
    X = blobs(8192, dtype=np.float32)[0] + np.float32(1e4)
    weights = np.where(np.arange(8192) % 8 == 0, 0, 1).astype(np.float32)
    X[::8] = -1e6
    close(mv.covariance(X, weights=weights), np.cov(X[weights > 0].T, ddof=0), 1e-6)


@pytest.mark.rounding
@pytest.mark.parametrize(("outlier", "weight"), [(1000.05, 1), (1000.05, 1e-6), (1e9, 1e-25)])
@pytest.mark.usefixtures("_each_form")
def test_a_last_row_far_from_the_rest_costs_no_digits(outlier, weight):
    X = np.float32(1000 + np.random.default_rng(0).standard_normal((1000, 2)) * [0, 1e-3])
    X[-1], weights = outlier, np.float32([1] * 999 + [weight])
    expected = np.cov(X.T.astype(float), aweights=weights, ddof=0)
    found = mv.covariance(X, weights=weights, ddof=0)
    np.testing.assert_allclose(np.diag(found), np.diag(expected), 1e-5)


@pytest.mark.rounding
@pytest.mark.usefixtures("_each_form")
def test_repeated_values_do_not_drift_in_float32():
    X = np.eye(4, dtype=np.float32)[np.random.default_rng(0).integers(0, 4, 300_000)]
    close(mv.covariance(X), np.cov(X.T, ddof=0), 4e-6)


@pytest.mark.rounding
@pytest.mark.usefixtures("_each_form")
def test_a_constant_column_has_no_variance_and_no_correlation():
    X = np.c_[IRIS[:, :3], np.full(150, 0.1)]
    assert not np.asarray(mv.covariance(X))[3].any()
    assert np.isnan(mv.correlation(X)[3]).all()


@pytest.mark.parametrize(
    ("given", "expected"), [("float16", "float32"), ("bfloat16", "float32"), ("int32", "float64")]
)
def test_narrow_types_accumulate_in_wider_ones(given, expected):
    X = jax.numpy.asarray(np.round(10 * IRIS), given)
    result = mv.covariance(X)
    assert result.dtype == expected
    close(result, np.cov(np.asarray(X, float).T, ddof=0), 1e-6)


def test_moments_of_different_forms_do_not_merge():
    with pytest.raises(ValueError, match="one shape and form"):
        moments.merge(moments.compute(IRIS), moments.by_class(IRIS, SPECIES, 3))


def test_a_fault_survives_merging_and_spoils_the_covariance():
    merged = moments.compute(IRIS).merge(moments.compute(IRIS, weights=WEIGHTS - 1))
    assert int(merged.status) == mv.Status.BAD_WEIGHT
    assert np.isnan(merged.covariance()).all()


@pytest.mark.rounding
def test_the_drift_of_a_gpus_long_panels_leaves_one_hot_columns_usable():
    rng = np.random.default_rng(0)
    y, codes = rng.integers(2, size=20_000), rng.integers(3, size=(20_000, 12))
    X = np.c_[np.eye(3)[codes].reshape(-1, 36), y + rng.standard_normal(20_000)]
    with pinned(Choice("class_sums", "xla", GPU)):
        model = mv.discriminant.fit(X.astype(np.float32), y, 2, kind="linear")
    expected = mv.discriminant.fit(X, y, 2, kind="linear")
    assert (model.status, model.rank) == (0, 25)
    close(model.slopes, expected.slopes, 1e-4)


def test_one_feature():
    assert mv.covariance(IRIS[:, :1]).shape == mv.correlation(IRIS[:, :1]).shape == (1, 1)
