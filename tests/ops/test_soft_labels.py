"""Soft labels, against NumPy and scikit-learn on a copy of each row for every class."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.naive_bayes import BernoulliNB, CategoricalNB
from support import IRIS, SPECIES, WEIGHTS, close, log_posterior, repeated

import mvjax as mv

RNG = np.random.default_rng(0)
COPIES = RNG.integers(0, 2, (150, 3)) + 3.0 * np.eye(3)[SPECIES]  # whole, so rows can be repeated
SOFT = COPIES * RNG.random((150, 3))


def copied(X, memberships):
    """Rows, labels and weights, with each row once for every class."""
    n, k = memberships.shape
    return np.repeat(X, k, 0), np.tile(np.arange(k), n), memberships.ravel()


def parameters(X, memberships):
    """Means, covariances and priors."""
    X, weights = X.astype(float), memberships.T.astype(float)
    means = np.array([np.average(X, 0, w) for w in weights])
    covariances = np.array([np.cov(X.T, aweights=w, ddof=0) for w in weights])
    return means, covariances, weights.sum(1) / weights.sum()


@pytest.mark.usefixtures("_each_form")
def test_moments_leave_out_rows_with_no_weight():
    X, y = IRIS.copy(), SOFT.copy()
    y[7], X[7], X[WEIGHTS == 0], y[WEIGHTS == 0] = 0, np.nan, np.inf, np.nan
    moments = mv.moments.by_class(X, y, 3, weights=WEIGHTS)
    weights = np.nan_to_num(y) * WEIGHTS[:, None]
    means, covariances, _ = parameters(IRIS, weights)
    close(moments.count, (weights > 0).sum(0))
    close(moments.weight, weights.sum(0))
    close(moments.mean, means)
    close(moments.covariance(), covariances)


@pytest.mark.parametrize("bad", [-0.1, np.nan, np.inf])
def test_a_bad_membership_is_a_fault(bad):
    y = SOFT.copy()
    y[WEIGHTS.argmax(), 1] = bad
    assert mv.moments.by_class(IRIS, y, 3, weights=WEIGHTS).status == mv.Status.BAD_WEIGHT
    assert mv.discrete.fit_bernoulli(1.0 * (IRIS > 3), y, 3).status == mv.Status.BAD_WEIGHT


@pytest.mark.parametrize("fit", [mv.moments.by_class, mv.discriminant.fit, mv.discrete.count])
def test_a_wrong_shape_raises(fit):
    for y in SOFT[:, :2], SOFT[:, :1], SOFT.T, SOFT[:, :, None]:
        with pytest.raises((ValueError, TypeError), match=r"membership|parameter 'y'"):
            fit(IRIS, y, 3)


def test_leave_one_out_refuses_them():
    with pytest.raises(ValueError, match="soft labels, use cross_validate"):
        mv.discriminant.leave_one_out(IRIS, SOFT, 3)


@pytest.mark.rounding
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.usefixtures("_each_form")
def test_float32_far_from_the_origin_and_from_each_other(pooled):
    rng = np.random.default_rng(0)
    labels = np.arange(20_000) % 4
    labels[::20] = 0  # the sample that gives the first centres misses the other classes
    X = rng.normal(size=(20_000, 3)) + np.array([1e4, 1e4 + 1, 1e4 - 1, -3e4])[labels, None]
    X[:, 2] = 0.1
    y = np.eye(4)[labels]
    y[(labels < 3) & (np.arange(20_000) % 20 > 0), :3] += 0.3
    X, y = X.astype("f"), y.astype("f")
    moments = mv.moments.by_class(X, y, 4, pooled=pooled)
    means, covariances, priors = parameters(X, y)
    assert moments.scatter.dtype == np.float32
    close(moments.mean, means, 1e-7)
    expected = np.tensordot(priors, covariances, 1)[None] if pooled else covariances
    close(moments.covariance(), expected, 2e-6)
    assert not moments.scatter[:, 2].any()


@pytest.mark.parametrize("pooled", [False, True])
def test_gradients_in_the_memberships_even_where_they_are_zero(pooled):
    def trace(y):
        return jnp.trace(mv.moments.by_class(IRIS, y, 3, pooled=pooled).scatter.sum(0))

    means, _, _ = parameters(IRIS, SOFT)
    assert (SOFT == 0).any()
    close(jax.jit(jax.grad(trace))(SOFT), np.square(IRIS[:, None] - means).sum(2))


@pytest.mark.parametrize("pooled", [False, True])
def test_no_array_has_an_entry_for_each_row_class_and_feature(pooled):
    n, k, d = 2000, 32, 32

    def total(X, y):
        return mv.moments.by_class(X, y, k, pooled=pooled).scatter.sum()

    shapes = (jax.ShapeDtypeStruct((n, width), np.float32) for width in (d, k))
    program = jax.jit(jax.grad(total, (0, 1))).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * n * k * d / 2


def test_vmap_shards_and_streams():
    X, y = IRIS[:148], SOFT[:148]
    _, expected, _ = parameters(X, y)
    stack = jax.vmap(lambda y: mv.moments.by_class(X, y, 3).covariance())(np.stack([y, y[:, ::-1]]))
    close(stack, np.stack([expected, expected[::-1]]))
    rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    close(mv.moments.by_class(*jax.device_put((X, y), rows), 3).covariance(), expected)
    batches = [(X[:70], y[:70]), (X[70:], y[70:])]
    close(mv.stream.reduce(mv.moments.by_class, batches, n_classes=3).covariance(), expected)


def test_ledoit_wolf_shrinkage_counts_memberships_as_copies():
    model = mv.discriminant.fit(IRIS, COPIES, 3, shrinkage="auto", target="spherical")
    for covariance, copies in zip(model.covariances, COPIES.T, strict=True):
        (X,) = repeated(copies, IRIS)
        S, intensity = np.cov(X.T, ddof=0), ledoit_wolf_shrinkage(X)
        close(covariance, (1 - intensity) * S + intensity * np.trace(S) / 4 * np.eye(4))


@pytest.mark.rounding
def test_the_second_pass_resolves_a_nearly_redundant_column():
    X = IRIS.copy()
    X[:, 3] = X[:, 0] + 1e-7 * X[:, 3]  # a change of basis, which moves no posterior
    model = mv.discriminant.fit(X, SOFT, 3)
    expected = np.exp(log_posterior(IRIS, *parameters(IRIS, SOFT)))
    close(mv.discriminant.predict_proba(model, X), expected, 1e-6)


def test_fisher():
    means, covariances, priors = parameters(IRIS, SOFT)
    between, within = np.cov(means.T, aweights=priors, ddof=0), np.tensordot(priors, covariances, 1)
    close(mv.fisher.scatter_matrices(IRIS, SOFT, 3), SOFT.sum() * np.stack([between, within]))
    values = np.sort(np.linalg.eigvals(np.linalg.solve(within, between)).real)[::-1]
    close(mv.fisher.fit(IRIS, SOFT, 3).eigenvalues, values[:2])


def test_wide_rows_take_the_full_form():
    X, y = np.random.default_rng(0).normal(size=(15, 64)), SOFT[::10]
    _, covariances, priors = parameters(X, y)
    model = mv.discriminant.fit(X, y, 3, kind="linear", ridge=1.0)
    close(model.covariances[0], np.tensordot(priors, covariances, 1) + np.eye(64))


def test_discrete_fits():
    X = 1.0 * (IRIS > 3)
    expected = BernoulliNB().fit(*copied(X, SOFT))
    model = mv.discrete.fit_bernoulli(X, SOFT, 3)
    close(model.log_probabilities[:, 1::2], expected.feature_log_prob_)
    close(model.priors, np.exp(expected.class_log_prior_))
    X = IRIS.astype(int)
    expected = CategoricalNB(min_categories=8).fit(*copied(X, SOFT))
    model = mv.discrete.fit_categorical(X, SOFT, 3, 8)
    close(model.log_probabilities, np.hstack(expected.feature_log_prob_))


def test_cross_validation():
    folds = np.arange(150).reshape(-1, 2).T
    result = mv.discriminant.cross_validate(IRIS, SOFT, 3, folds)
    for fold, (test, train) in enumerate([folds, folds[::-1]]):
        log_proba, y = log_posterior(IRIS[test], *parameters(IRIS[train], SOFT[train])), SOFT[test]
        close(result.accuracy[fold], y[np.arange(75), log_proba.argmax(1)].sum() / y.sum())
        close(result.log_loss[fold], -(y * log_proba).sum() / y.sum())
