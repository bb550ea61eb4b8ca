"""The algebra of moments, and shrinkage targets, against NumPy and scikit-learn."""

import jax
import numpy as np
import pytest
from sklearn import covariance as sk
from support import IRIS, SPECIES, WEIGHTS, blobs, check_derivatives, class_parameters, close

import mvjax as mv
from mvjax import moments as M
from mvjax.estimators import GaussianDiscriminant

X, Y = IRIS, SPECIES
TAKEN = ((np.arange(150) < 70) | (np.arange(150) % 4 == 0)).astype(float)
TARGET = np.eye(4) + 0.5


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


@pytest.mark.parametrize("target", ["spherical", "diagonal"])
def test_named_intensities_match_scikit_learn(target):
    def expected(estimate, rows):
        s = rows.std(0) if target == "diagonal" else np.ones(rows.shape[1])
        return estimate(rows / s)[0] * np.outer(s, s)

    m = of(np.ones(150))
    model = mv.discriminant.from_moments(m, shrinkage="oas", target=target)
    close(model.covariances, [expected(sk.oas, X[k == Y]) for k in range(3)])
    model = mv.discriminant.from_moments(m, kind="linear", shrinkage="oas", target=target)
    close(model.covariances[0], expected(sk.oas, X - np.asarray(m.mean)[Y]))
    close(mv.shrinkage.ledoit_wolf(X, target=target).covariance, expected(sk.ledoit_wolf, X))
    wide, _ = blobs(12, 64)
    g = mv.gaussian.fit(wide, shrinkage="oas", target=target)
    assert type(g.structure).__name__ == "LowRank"
    close(g.covariance, expected(sk.oas, wide))


def test_a_matrix_target():
    S = class_parameters(X, Y)[1]
    close(mv.shrinkage.shrink(S, 0.2, target=TARGET), 0.8 * S + 0.2 * TARGET)
    m, variances = of(np.ones(150)), np.einsum("kdd->kd", S)
    model = mv.discriminant.from_moments(m, kind="naive_bayes", shrinkage="oas", target=TARGET)
    share = (2 * (variances**2).sum(1) / 51 / ((variances - 1.5) ** 2).sum(1))[:, None]
    close(model.covariances, (1 - share) * variances + share * 1.5)
    # A column that is redundant in the rows and in the target calls for the second pass.
    extend = np.c_[np.eye(4), [1, 0.3, 0, 0]]
    rows, target = X @ extend, extend.T @ TARGET @ extend
    g = mv.gaussian.fit(rows, shrinkage=0.2, target=target, allow_singular=True)
    assert (g.status, g.rank) == (0, 4)
    expected = np.linalg.pinv(0.8 * np.cov(rows.T, ddof=0) + 0.2 * target, 1e-10)
    close(g.whitener.T @ g.whitener, expected)
    assert np.isnan(mv.shrinkage.shrink(S, 0.2, target=np.triu(TARGET))).all()


def test_partial_fit_takes_new_classes(tmp_path):
    names = np.array(["m", "a", "z"])[Y]
    streamed = GaussianDiscriminant(shrinkage="oas", target=TARGET)
    assert set(streamed.partial_fit(X[:50], names[:50]).predict(X)) == {"m"}
    mv.save(tmp_path / "first.npz", streamed)
    streamed = mv.load(tmp_path / "first.npz").partial_fit(X[50:], names[50:])
    assert streamed.classes_.tolist() == ["a", "m", "z"]
    S = class_parameters(X, Y)[1][[1, 0, 2]]
    error = ((S**2).sum((1, 2)) + np.einsum("kdd->k", S) ** 2) / 51
    share = (error / ((S - TARGET) ** 2).sum((1, 2)))[:, None, None]
    close(streamed.covariances_, (1 - share) * S + share * TARGET)
    with pytest.raises(ValueError, match="mixes types"):
        streamed.partial_fit(X, Y)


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


def test_shrink_says_which_call_estimates_an_intensity():
    with pytest.raises(ValueError, match="oas_from_moments"):
        mv.shrinkage.shrink(np.eye(2), "oas")
