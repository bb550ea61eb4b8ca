"""Contributions and evidence, against leaving out each feature in turn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from awkward import rotated
from scipy import linalg, stats
from support import blobs, check_derivatives, class_parameters, close

import mvjax as mv
from mvjax import discriminant, gaussian
from mvjax._src.linalg.low_rank import LowRank

X, y = blobs()
OTHER = (y + 1) % 3


def falls(function, rows, mean, covariance):
    """How far ``function(u, covariance)`` falls as each feature is deleted from both."""
    u, d = np.asarray(rows, float) - mean, len(mean)
    others = [np.delete(np.arange(d), j) for j in range(d)]
    without = [function(u[:, kept], covariance[np.ix_(kept, kept)]) for kept in others]
    return function(u, covariance)[:, None] - np.stack(without, 1)


def distance(u, covariance):
    return np.square(linalg.solve_triangular(np.linalg.cholesky(covariance), u.T, lower=True)).sum(
        0
    )


def density(u, covariance):
    return -(distance(u, covariance) + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def by_class(function, rows, parameters, labels):
    each = np.stack([falls(function, rows, m, S) for m, S in zip(*parameters[:2], strict=True)])
    return each[labels, np.arange(len(rows))]


def check_both(model, rows, parameters, a, b, tol=1e-10):
    close(discriminant.contributions(model, rows, a), by_class(distance, rows, parameters, a), tol)
    expected = by_class(density, rows, parameters, a) - by_class(density, rows, parameters, b)
    found = discriminant.evidence(model, rows, a, b)
    assert found.dtype == rows.dtype
    close(found, expected, tol)


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes", "spherical"])
def test_effects_are_those_of_leaving_each_feature_out(kind):
    model = discriminant.fit(X, y, 3, kind=kind, priors=[0.7, 0.2, 0.1])
    check_both(model, X, class_parameters(X, y, kind), y, OTHER)


@pytest.mark.parametrize("kind", ["nearest_mean", "inner_product"])
def test_kinds_with_no_covariance_follow_their_own_scores(kind):
    model, means = discriminant.fit(X, y, 3, kind=kind), class_parameters(X, y)[0]
    terms = -np.square(X - means[:, None]) if kind == "nearest_mean" else X * means[:, None]
    close(discriminant.evidence(model, X, 2, 0), terms[2] - terms[0])
    close(discriminant.contributions(model, X, y), np.square(X - means[y]))


def test_the_default_class_is_the_nearest_and_points_keep_their_axes():
    model, parameters = discriminant.fit(X, y, 3), class_parameters(X, y)
    labels = np.argmin([distance(X - m, S) for m, S in zip(*parameters[:2], strict=True)], 0)
    expected = by_class(distance, X, parameters, labels)
    close(discriminant.contributions(model, X.reshape(2, 75, 4)), expected.reshape(2, 75, 4))
    close(discriminant.contributions(model, X[0]), expected[0])
    assert discriminant.evidence(model, X[:0], 0, 1).shape == (0, 4)


def test_many_classes_of_uneven_counts():
    rows, labels = blobs(1200, 4, 60)
    a = np.minimum(np.random.default_rng(0).geometric(0.2, 1200), 59)
    check_both(discriminant.fit(rows, labels, 60), rows, class_parameters(rows, labels), a, labels)


@pytest.mark.parametrize("kind", ["quadratic", "linear"])
@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-9), (np.float32, 2e-4)])
def test_wide_rows_with_a_column_that_dwarfs_the_ridge(kind, dtype, tol):
    rows, labels = blobs(48, 96, dtype=dtype)
    rows[:, 5] *= 300
    model = discriminant.fit(rows[:24], labels[:24], 3, kind=kind, ridge=0.5)
    assert isinstance(model.structure, LowRank)
    parameters = class_parameters(rows[:24].astype(float), labels[:24], kind, ridge=0.5)
    check_both(model, rows[24:], parameters, labels[24:], (labels[24:] + 1) % 3, tol)
    own = by_class(distance, rows[24:], parameters, labels[24:])[:, 5]
    close(discriminant.contributions(model, rows[24:], labels[24:])[:, 5], own, 10 * tol)


@pytest.mark.rounding
@pytest.mark.parametrize("kind", ["quadratic", "linear"])
@pytest.mark.parametrize("case", ["nearly dependent", "far origin", "far rows", "tiny units"])
def test_awkward_rows_in_float32(kind, case):
    rows, labels = rotated(np.geomspace(1, 1e-6 if case == "nearly dependent" else 0.1, 4), n=150)
    units = np.array([1e-14, 1, 1e12, 1] if case == "tiny units" else [1.0] * 4)
    rows = (rows * units + 1e3 * (case == "far origin")).astype(np.float32)
    model = discriminant.fit(rows, labels, 3, kind=kind)
    _, covariances, _ = class_parameters(rows.astype(float), labels, kind)
    rows = rows + np.float32(1e4 * (case == "far rows"))
    parameters = np.asarray(model.means, float), covariances
    check_both(model, rows, parameters, labels, (labels + 1) % 3, 3e-4)


def with_relations(rows):
    """A column that sums the first two, the second with a small weight; and a constant one."""
    return np.column_stack([rows, rows[:, 0] + rows[:, 1] / 64, np.full(len(rows), 7)])


@pytest.mark.parametrize("kind", ["quadratic", "linear"])
@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-10), (np.float32, 1e-4)])
def test_a_column_that_the_others_determine_has_no_effect(kind, dtype, tol):
    rows = with_relations(X).astype(dtype)
    model, parameters = discriminant.fit(rows, y, 3, kind=kind), class_parameters(X, y, kind)
    keep = np.array([0, 0, 1, 1, 0, 0])
    own, other = (np.pad(by_class(density, X, parameters, a), ((0, 0), (0, 2))) for a in (y, OTHER))
    expected = np.pad(by_class(distance, X, parameters, y), ((0, 0), (0, 2))) * keep
    close(discriminant.contributions(model, rows, y), expected, tol)
    close(discriminant.evidence(model, rows, y, OTHER), (own - other) * keep, tol)

    rows[0, 4] += 1
    rows[1, 5] += 1
    found = np.asarray(discriminant.contributions(model, rows, y))
    np.testing.assert_array_equal(found[:2], [[np.nan] * 6, [np.nan] * 5 + [np.inf]])
    found = np.asarray(discriminant.evidence(model, rows, y, OTHER))
    assert np.isnan(found[0]).tolist() == [True, True, False, False, True, False]


def test_a_singular_normal_agrees_with_scipys_marginals():
    def on_subspace(u, covariance):
        normal = stats.multivariate_normal(cov=covariance, allow_singular=True)
        return 2 * (normal.logpdf(0 * u) - normal.logpdf(u))

    rows = np.column_stack([X, np.eye(3)[y], X[:, 0], np.full(150, 7)])
    expected = falls(on_subspace, rows, rows.mean(0), np.cov(rows.T, ddof=0))
    close(gaussian.contributions(gaussian.fit(rows, allow_singular=True), rows), expected, 1e-9)
    single = rows.astype(np.float32)
    g = gaussian.from_moments(mv.moments.compute(single), allow_singular=True)
    close(jax.jit(gaussian.contributions)(g, single), expected, 1e-4)


@pytest.mark.parametrize("kind", ["quadratic", "naive_bayes"])
def test_what_cannot_be_explained_is_nan(kind):
    model, rows, labels = discriminant.fit(X, y, 4, kind=kind), X.copy(), y.astype(float)
    rows[0, 1], rows[1, 2], labels[2:7] = np.nan, np.inf, [-1, 3, 4, 0.5, np.nan]
    for found in (
        discriminant.contributions(model, rows, labels),
        discriminant.evidence(model, rows, 0, labels),
    ):
        assert np.isnan(found[:7]).all()
        assert np.isfinite(found[7:]).all()
    faulty = discriminant.fit(X, y, 4, kind=kind, priors=[-1.0, 1.0, 1.0, 0.0])
    assert np.isnan(discriminant.contributions(faulty, rows, labels)).all()
    assert np.isnan(discriminant.evidence(faulty, rows, 0, labels)).all()
    with pytest.raises(ValueError, match="b must hold one value a row"):
        discriminant.evidence(model, X, 0, y[:3])


def test_sharded_rows_stay_sharded():
    model, parameters = discriminant.fit(X, y, 3), class_parameters(X, y)
    by_rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    rows = jax.device_put(X, by_rows)
    found = jax.jit(discriminant.contributions)(model, rows, y)
    assert found.sharding.is_equivalent_to(by_rows, 2)
    close(found, by_class(distance, X, parameters, y))
    expected = by_class(density, X, parameters, y) - by_class(density, X, parameters, 0 * y)
    close(jax.jit(discriminant.evidence)(model, rows, y, 0), expected)


def test_memory_does_not_grow_with_rows_times_classes():
    n, d, k = 2**17, 32, 256
    rows, labels = jax.ShapeDtypeStruct((n, d), np.float32), jax.ShapeDtypeStruct((n,), np.int32)
    model = jax.eval_shape(lambda X, y: discriminant.fit(X, y, k), rows, labels)
    program = jax.jit(discriminant.evidence).lower(model, rows, labels, labels).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * n * d * k / 16


@pytest.mark.slow
def test_derivatives_of_wide_rows():
    rows, labels = blobs(24, 96)

    def function(rows, weights, ridge):
        model = discriminant.fit(rows, labels, 3, weights=weights, ridge=ridge)
        return discriminant.evidence(model, jnp.sin(rows), labels, 0)

    check_derivatives(function, rows, np.ones(24), 0.5)
