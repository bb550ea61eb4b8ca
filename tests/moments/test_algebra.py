"""The algebra of moments, against NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import IRIS, SPECIES, WEIGHTS, check_derivatives, class_parameters, close

import mvjax as mv
from mvjax import moments as M

X, Y = IRIS, SPECIES
TAKEN = ((np.arange(150) < 70) | (np.arange(150) % 4 == 0)).astype(float)


def of(weights, rows=X, **form):
    return M.by_class(rows, Y, 3, weights=weights.astype(rows.dtype), **form)


def assert_describes(m, weights, rows=X, tol=1e-10):
    means, scatters = np.zeros((3, 4)), np.zeros((3, 4, 4))
    for k in np.unique(Y[weights > 0]):
        w, own = weights[k == Y], rows[k == Y].astype(float)
        means[k] = np.average(own, 0, w)
        scatters[k] = (own - means[k]).T * w @ (own - means[k])
    scatters = scatters.sum(0)[None] if m.pooled else scatters
    assert m.status == 0
    close(m.weight, np.bincount(Y, weights), tol)
    close(m.count, np.bincount(Y, weights > 0), 0)
    close(m.mean, means, tol)
    close(m.scatter, np.einsum("kdd->kd", scatters) if m.diagonal else scatters, tol)


@pytest.mark.parametrize("form", [{}, {"pooled": True}, {"diagonal": True}])
def test_subtract_and_scale(form):
    whole = of(WEIGHTS / 3, **form)
    assert_describes(M.subtract(whole, of(WEIGHTS / 3 * TAKEN, **form)), WEIGHTS / 3 * (1 - TAKEN))
    assert_describes(M.subtract(whole, whole), 0 * WEIGHTS)
    assert_describes(M.scale(whole, 0.3), WEIGHTS / 10)
    forgotten = M.scale(of(WEIGHTS, X + 1e12, **form), 0.0)
    assert not any(np.any(a) for a in (forgotten.weight, forgotten.count, forgotten.scatter))
    assert_describes(M.merge(forgotten, whole), WEIGHTS / 3)
    assert_describes(M.merge(whole, forgotten), WEIGHTS / 3)
    assert_describes(M.subtract(whole, M.scale(whole, 0.25)), WEIGHTS / 4)
    assert M.scale(whole, -1.0).status == mv.Status.BAD_WEIGHT


def test_subtract_in_float32_and_its_statuses():
    ones, far = np.ones(150), (X + 1000).astype(np.float32)
    far[:, 1] = 0.1
    rest = M.subtract(of(ones, far), of(TAKEN, far))
    assert rest.scatter.dtype == np.float32
    assert_describes(rest, 1 - TAKEN, far, 1e-5)
    row = np.eye(150)[60]
    assert_describes(M.subtract(of(ones), of(ones - row)), row)
    far[60, 2] = 1e6
    with pytest.raises(ValueError, match=r"in class 1 \(column 2\) cannot be told from rounding"):
        mv.check(M.subtract(of(ones, far), of(row, far)))
    for wrong in of(2 * ones), of(ones, X + 1), of(ones / 2, X * [1, -1, 1, 1] - [0, -6, 0, 0]):
        assert M.subtract(of(ones), wrong).status == mv.Status.NOT_A_SUBSET


def test_subtract_reports_a_lost_row_and_a_lost_direction():
    def status_without_first(rows):
        rows = np.float32(rows)
        return M.subtract(M.compute(rows), M.compute(rows[:1])).status

    assert status_without_first([[1e9, 1e9], [1.25, 2.5]]) == mv.Status.CANCELLED
    assert status_without_first([[100, 100], [1.25, 2.5]]) == mv.Status.OK
    X = np.random.default_rng(0).standard_normal((200, 4))
    X[0] = 300, -210, 270, 240
    assert status_without_first(X) == mv.Status.OK
    X[1:, 3] = X[1:, 2] + 0.02 * X[1:, 3]
    assert status_without_first(X) == mv.Status.CANCELLED


@pytest.mark.parametrize("form", [{}, {"pooled": True}, {"diagonal": True}])
@pytest.mark.parametrize(
    "between",
    [
        lambda m: m,
        lambda m: M.scale(M.scale(m, 2.0**-20), 2.0**20),
        lambda m: M.select(M.select(m, [3, 2, 1, 0]), [3, 2, 1, 0]),
        lambda m: M.scale(m, 0.0).merge(m),
        lambda m: pickle.loads(pickle.dumps(m)),
    ],
)
def test_subtract_counts_the_errors_of_earlier_subtractions(form, between):
    rows, outliers = X.astype(np.float32), np.eye(150)[60:62]
    rows[60:62, 2] = 1e3, 1e2
    once = between(M.subtract(of(np.ones(150), rows, **form), of(outliers[0], rows, **form)))
    assert_describes(once, 1 - outliers[0], rows, 1e-4)
    twice = M.subtract(once, of(outliers[1], rows, **form))
    with pytest.raises(ValueError, match=r"column 2\) cannot be told from rounding"):
        mv.check(twice)
    fresh = M.subtract(of(1 - outliers[0], rows, **form), of(outliers[1], rows, **form))
    assert fresh.status == mv.Status.OK


@pytest.mark.parametrize("growth", [1.0, 0.99])
def test_a_window_that_slides_by_subtraction_is_right_or_says_so(growth):
    rows = np.random.default_rng(0).standard_normal((2000, 5, 3))
    rows = np.float32(rows * growth ** np.arange(2000)[:, None, None])

    def slide(window, pair):
        window = M.subtract(window.merge(M.compute(pair[0])), M.compute(pair[1]))
        return window, (window.status, window.variance())

    start = M.compute(rows[:10].reshape(-1, 3))
    _, (status, variance) = jax.lax.scan(slide, start, (rows[10:], rows[:-10]))
    exact = np.array([rows[i : i + 10].astype(float).var((0, 1)) for i in range(1, 1991)])
    assert np.all(np.abs(np.float64(variance) / exact - 1)[status == 0] < 0.01)
    assert np.all(status[:300] == 0)
    assert status[-1] == (mv.Status.OK if growth == 1 else mv.Status.CANCELLED)


def test_classes_columns_and_statistics():
    m = of(np.ones(150))
    close(M.resize(m, 5).scatter, np.pad(m.scatter, [(0, 2), (0, 0), (0, 0)]))
    close(M.select(M.of_class(m, 1), [3, 0]).covariance(1), np.cov(X[Y == 1][:, [3, 0]].T))
    assert jax.vmap(M.of_class, (None, 0))(m, np.array([2, 3])).status.tolist() == [0, 22]
    means, covariances, _ = class_parameters(X, Y, ddof=1)
    assert_describes(M.from_statistics(50, means, covariances, ddof=1), np.ones(150))
    assert_describes(M.from_statistics(50, means, covariances.mean(0)[None], ddof=1), np.ones(150))
    for call in lambda: M.resize(m, 2), lambda: M.of_class(m, 3), lambda: M.select(m, [4]):
        with pytest.raises(ValueError, match="must be"):
            call()


def test_derivatives_of_the_algebra():
    def rest(mean, root, factor):
        part = M.from_statistics(5.0, mean, root @ root.T)
        whole = M.scale(M.from_statistics(150, X.mean(0), np.cov(X.T)), factor)
        return M.select(M.subtract(whole, part), [0, 2]).covariance()

    check_derivatives(rest, X.mean(0) + 0.1, np.eye(4) / 5, 0.8)


def test_the_derivative_in_a_factor_of_zero():
    a, b = M.compute(np.array([[9.0], [11]])), M.compute(np.array([[0.0], [2]]))

    def merged(p):
        both = M.merge(M.scale(a, p), b)
        return both.mean[0], both.scatter[0, 0]

    close(np.array(jax.jacfwd(merged)(0.0)), [9.0, 2 + 2 * 9**2])


def test_statistics_that_no_rows_could_have_get_a_status():
    indefinite = np.array([[1.0, 2], [2, 1]])
    assert M.from_statistics(5, np.zeros(2), indefinite).status == mv.Status.INDEFINITE
    with pytest.raises(ValueError, match="indefinite in class 1"):
        mv.check(M.from_statistics(5, np.eye(2), np.stack([np.ones((2, 2)), indefinite])))


def test_an_array_of_the_means_shape_holds_variances_even_if_it_is_square():
    square = np.array([[2.0, 1], [1, 3]])
    close(M.from_statistics(5, np.eye(2), square).variance(), square)
    close(M.from_statistics(5, np.eye(2), square[None]).covariance(), square[None])


@pytest.mark.rounding
def test_counts_and_means_past_2_to_the_24_in_float32():
    n = 2**24 + 2**20
    start = mv.moments.compute(jnp.zeros((n, 1), np.float32))
    one = mv.moments.compute(jnp.ones((1, 1), np.float32))
    end = jax.lax.fori_loop(0, 100_000, lambda _, total: total.merge(one), start)
    share = 100_000 / (n + 100_000)
    assert (int(start.weight), int(end.weight)) == (n, n + 100_000)
    close(end.mean, [share], 2e-7)
    close(end.covariance(), [[share * (1 - share)]], 2e-7)

    counts = mv.discrete.count(np.ones((1, 1), np.float32), [0], 2, weights=[2.0**24])
    one = mv.discrete.count(np.ones((1, 1), np.float32), [0], 2, weights=[1.0])
    assert (
        int(jax.lax.fori_loop(0, 10, lambda _, c: c.merge(one), counts).table[0, 1]) == 2**24 + 10
    )
