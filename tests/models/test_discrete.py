from functools import partial

import numpy as np
import pytest
from sklearn import naive_bayes
from support import SPECIES, WEIGHTS, close, with_gaps

import mvjax as mv
from mvjax import discrete, estimators

SIZES = [2, 5, 3, 9]
CODES = np.random.default_rng(0).integers(0, SIZES, (150, 4)).astype(float)


def test_bernoulli_matches_scikit_learn():
    X = CODES % 2
    expected = naive_bayes.BernoulliNB(alpha=0.5).fit(X, SPECIES, WEIGHTS)
    model = discrete.fit_bernoulli(X, SPECIES, 3, alpha=0.5, weights=WEIGHTS)
    close(discrete.scores(model, X), expected.predict_joint_log_proba(X))


def test_categorical_matches_scikit_learn_over_many_blocks():
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, SIZES * 5, (40_001, 20)), rng.integers(0, 3, 40_001)
    expected = naive_bayes.CategoricalNB().fit(X, y)
    close(
        discrete.predict_log_proba(discrete.fit_categorical(X, y, 3, SIZES * 5), X),
        expected.predict_log_proba(X),
    )


@pytest.mark.parametrize(
    ("value", "policy"), [(np.nan, "missing"), (5, "unknown"), (-1, "unknown"), (1.5, "unknown")]
)
def test_a_stray_value_fails_its_row_or_is_left_out(value, policy):
    model, rows = discrete.fit_categorical(CODES, SPECIES, 3, SIZES), CODES.copy()
    rows[0, 1] = value
    assert (np.asarray(discrete.predict(model, rows)) < 0).nonzero()[0].tolist() == [0]
    rest = CODES[:, [0, 2, 3]]
    expected = naive_bayes.CategoricalNB().fit(rest, SPECIES).predict_joint_log_proba(rest)
    close(discrete.scores(model, rows, **{policy: "marginalize"})[0], expected[0])
    with pytest.raises(ValueError, match="column 1"):
        mv.check(discrete.fit_categorical(rows, SPECIES, 3, SIZES))


def test_counts_grow_as_new_categories_arrive():
    order = CODES[:, 3].argsort()
    streamed = estimators.CategoricalNB()
    for part in np.split(order, 2):
        streamed.partial_fit(CODES[part], SPECIES[part], classes=[0, 1, 2])
    close(
        streamed.predict_proba(CODES),
        naive_bayes.CategoricalNB().fit(CODES, SPECIES).predict_proba(CODES),
    )
    with pytest.raises(ValueError, match=r"unknown category.*column 0"):
        streamed.predict_proba(CODES + 1)


def test_a_row_that_every_class_rules_out():
    model = discrete.fit_bernoulli([[1, 0], [0, 1]], [0, 1], 2, alpha=0.0)
    assert discrete.predict(model, [[1, 1], [0, 1]]).tolist() == [-1, 1]


@pytest.mark.parametrize("binary", [True, False])
def test_a_gap_counts_toward_nothing_in_its_feature(binary):
    X, options = with_gaps(CODES % 2 if binary else CODES), {"missing": "marginalize"}
    expected = np.log(np.bincount(SPECIES, WEIGHTS) / WEIGHTS.sum()) + np.zeros((150, 1))
    for column in X.T:
        seen = ~np.isnan(column)
        alone = naive_bayes.CategoricalNB().fit(column[seen, None], SPECIES[seen], WEIGHTS[seen])
        expected[seen] += alone.feature_log_prob_[0].T[column[seen].astype(int)]
    sizes = None if binary else SIZES
    counts = discrete.count(X, SPECIES, 3, sizes, weights=WEIGHTS, **options)
    close(discrete.scores(discrete.from_counts(counts), X, **options), expected)
    fit = (
        discrete.fit_bernoulli if binary else partial(discrete.fit_categorical, n_categories=SIZES)
    )
    model = fit(X, np.eye(3)[SPECIES], 3, weights=WEIGHTS, **options)
    close(discrete.scores(model, X, **options), expected)
    wrapper = estimators.BernoulliNB if binary else estimators.CategoricalNB
    close(wrapper(**options).fit(X, SPECIES, WEIGHTS).predict_joint_log_proba(X), expected)
    with pytest.raises(ValueError, match="missing='marginalize'"):
        wrapper().fit(X, SPECIES, WEIGHTS)


def test_a_feature_that_a_class_never_shows_needs_alpha():
    X = np.where((SPECIES[:, None] == 1) & (np.arange(4) == 2), np.nan, CODES)
    counts = discrete.count(X, SPECIES, 3, SIZES, weights=WEIGHTS, missing="marginalize")
    close(discrete.from_counts(counts).log_probabilities[1, 7:10], np.log([1 / 3] * 3))
    with pytest.raises(ValueError, match=r"class 1 \(column 2\)"):
        mv.check(discrete.from_counts(counts, alpha=0.0))


def test_weights_whose_sums_may_overflow_have_a_status():
    X, large = np.float32(CODES), np.full(150, 1e36, np.float32)
    for model in (
        discrete.fit_categorical(X, SPECIES, 3, SIZES, weights=large),
        discrete.fit_bernoulli(X % 2, SPECIES, 3, weights=100 * large),
    ):
        assert model.status == mv.Status.LARGE_WEIGHTS
    half = discrete.count(X, SPECIES, 3, SIZES, weights=large / 2e6)
    assert (half.status, half.merge(half).status) == (0, mv.Status.LARGE_WEIGHTS)
    assert discrete.from_counts(half, alpha=1e38).status == mv.Status.BAD_PENALTY
