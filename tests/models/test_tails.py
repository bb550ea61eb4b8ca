"""Tail probabilities, against SciPy and against the rate of false alarms."""

import jax
import numpy as np
import pytest
from scipy import stats
from support import IRIS, SPECIES, check_derivatives, close, with_gaps

from mvjax import discriminant, gaussian
from mvjax._src.models import tails


@pytest.mark.parametrize("d", [1, 2, 7, 200])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-10), (np.float32, 3e-4)])
def test_tails_match_scipy_from_few_rows_to_very_many(d, dtype, rtol):
    g = gaussian.from_covariance(np.zeros(d, dtype), np.eye(d, dtype=dtype))
    levels = np.array([1, 0.999, 0.5, 1e-2, 1e-4, 1e-6])
    for n in d + 1, d + 2.5, 10 * d, 1e4, 1e8, None:
        law = stats.chi2(d) if n is None else stats.f(d, n - d, 0, (n * n - 1) * d / n / (n - d))
        X = (np.sqrt(law.isf(levels))[:, None] * np.eye(d)[0]).astype(dtype)
        found = gaussian.tail_probability(g, X, n_fitted=n and float(n), ddof=1)
        assert found.dtype == dtype
        np.testing.assert_allclose(
            found, law.sf(X[:, 0].astype(float) ** 2), max(rtol, 1e-16 * (n or 0))
        )


def test_alarms_sound_at_the_stated_rate_where_chi_square_raises_too_many():
    def tails(X):
        g = gaussian.fit(X[:12])
        return gaussian.tail_probability(g, X[12], n_fitted=12), gaussian.tail_probability(g, X[12])

    exact, naive = jax.jit(jax.vmap(tails))(np.random.default_rng(0).standard_normal((4000, 13, 5)))
    assert stats.kstest(exact, "uniform").pvalue > 0.01
    assert np.mean(np.asarray(naive) < 0.01) > 0.15


def test_a_redundant_column_adds_no_degree_of_freedom():
    X = np.column_stack([IRIS, IRIS[:, 0] - IRIS[:, 1]])
    close(
        gaussian.tail_probability(gaussian.fit(X, allow_singular=True), X, n_fitted=150),
        gaussian.tail_probability(gaussian.fit(IRIS), IRIS, n_fitted=150),
    )


def test_what_cannot_be_judged_is_nan():
    g, X = gaussian.fit(IRIS), np.where(np.arange(150)[:, None] == 3, np.nan, IRIS)
    for n in None, 150:
        assert np.isnan(gaussian.tail_probability(g, X, n_fitted=n)).nonzero()[0].tolist() == [3]
    assert np.isnan(gaussian.tail_probability(g, X, n_fitted=4)).all()


def test_the_f_rule_is_for_plain_covariances_alone():
    def of_class(k, **options):
        return discriminant.component(discriminant.fit(IRIS, SPECIES, 3, **options), k)

    def tails(g, **options):
        return gaussian.tail_probability(g, IRIS[:50, : len(g.mean)], **options)

    plain, shrunk = gaussian.fit(IRIS[:50]), gaussian.fit(IRIS[:50], shrinkage=0.5)
    for g in (
        shrunk,
        gaussian.fit(IRIS[:50], shrinkage="auto"),
        gaussian.fit(IRIS[:50], shrinkage=0.5, target=np.eye(4)),
        gaussian.fit(IRIS[:50], ridge=0.1),
        gaussian.marginal(shrunk, [0, 1]),
        gaussian.project(shrunk, np.eye(4, 2)),
        gaussian.condition(plain, [3], [0.2]),
        of_class(0, pooling=[0.5, 0.0, 0.0]),
        of_class(0, kind="linear"),
        of_class(0, kind="naive_bayes"),
    ):
        assert np.isnan(tails(g, n_fitted=50)).all()
        assert np.isfinite(tails(g)).all()
    traced_zero = jax.jit(lambda s: gaussian.fit(IRIS[:50], shrinkage=s, ridge=s))(0.0)
    for g in traced_zero, of_class(0, pooling=[0.0, 0.5, 0.5]):
        close(tails(g, n_fitted=50), tails(plain, n_fitted=50))
    assert np.isfinite(tails(gaussian.marginal(plain, [0, 1]), n_fitted=50)).all()


def test_derivatives_of_a_tail():
    g = gaussian.fit(IRIS[:, :3])
    check_derivatives(lambda X, n: gaussian.tail_probability(g, X, n_fitted=n), IRIS[:, :3], 20.0)


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-11), (np.float32, 2e-5)])
def test_students_t(dtype, tol):
    t, levels = np.array([0, 1e-3, 0.5, 2, 8], dtype), np.array([0.01, 0.5, 0.95, 0.999], dtype)
    p, critical = (
        jax.jit(tails.two_sided_p),
        jax.jit(jax.vmap(tails.critical_value, (0, None))),
    )
    for freedom in np.array([1, 2.5, 30, 1e7], dtype):
        exact_t = stats.t(float(freedom))
        np.testing.assert_allclose(p(t, freedom), 2 * exact_t.sf(t.astype(float)), rtol=tol)
        np.testing.assert_allclose(
            critical(levels, freedom), exact_t.isf((1 - levels.astype(float)) / 2), rtol=tol
        )


@pytest.mark.parametrize("n", [None, 150])
@pytest.mark.parametrize("singular", [False, True])
def test_a_row_with_gaps_has_the_degrees_of_freedom_of_its_own_features(n, singular):
    X = np.column_stack([IRIS, IRIS[:, 0] - IRIS[:, 1], np.ones(150)]) if singular else IRIS
    rows, expected = with_gaps(X, 0.4), np.ones(150)
    rows[0] = np.nan
    for i, seen in enumerate(~np.isnan(rows)):
        centred = (X - X.mean(0))[:, seen]
        if seen.any() and (p := np.linalg.matrix_rank(centred, 1e-9)):
            squared = 150 * np.square(centred[i] @ np.linalg.pinv(centred, 1e-9)).sum()
            law = stats.chi2(p) if n is None else stats.f(p, n - p, 0, (n + 1) * p / (n - p))
            expected[i] = law.sf(squared)
    if singular:
        rows[1], expected[1] = X[1] + [0, 0, np.nan, 0, 1, 0], 0
    g = gaussian.fit(X, allow_singular=singular)
    close(gaussian.tail_probability(g, rows, n_fitted=n, missing="marginalize"), expected, 1e-8)
