import numpy as np
import pytest
from sklearn import naive_bayes
from support import SPECIES, WEIGHTS, close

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
