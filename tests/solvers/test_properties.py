"""What must hold for any data. Shapes are fixed, so that each example costs no compilation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import blobs, close, repeated

import mvjax as mv
from mvjax import discriminant, fisher, moments, regression

seeds = given(seed=st.integers(0, 2**32 - 1))
ONES = np.ones(150)


def posteriors(kind):
    def model(X, y, weights, new):
        return discriminant.predict_log_proba(
            discriminant.fit(X, y, 3, kind=kind, weights=weights), new
        )

    return model


def projection(X, y, weights, new):
    return np.abs(fisher.transform(fisher.fit(X, y, 3, weights=weights), new))


def least_squares(X, y, weights, new):
    return regression.predict(regression.fit(X, y.astype(float), weights=weights), new)


AFFINE = {
    "quadratic": posteriors("quadratic"),
    "linear": posteriors("linear"),
    "fisher": projection,
    "regression": least_squares,
}
MODELS = AFFINE | {kind: posteriors(kind) for kind in ("naive_bayes", "diagonal_linear")}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@pytest.mark.parametrize("form", [{}, {"pooled": True}, {"diagonal": True}])
@seeds
def test_any_split_and_merge_equals_one_pass(form, seed):
    rng, (X, y) = np.random.default_rng(seed), blobs(seed=seed)
    part = rng.choice(6, 150, p=rng.dirichlet(np.full(6, 0.3)))
    parts = [moments.by_class(X + 1e3, y, 3, weights=ONES * (part == p), **form) for p in range(6)]
    while len(parts) > 1:
        parts.append(moments.merge(*(parts.pop(rng.integers(len(parts))) for _ in range(2))))
    whole = moments.by_class(X + 1e3, y, 3, weights=ONES, **form)
    for name in "count", "weight", "mean", "scatter":
        close(getattr(parts[0], name), getattr(whole, name), 1e-14)


@each_model
@seeds
def test_weights_equal_repeated_rows(model, seed):
    X, y = blobs(seed=seed)
    weights = np.random.default_rng(seed).multinomial(150, ONES / 150).astype(float)
    close(model(X, y, weights, X), model(*repeated(weights, X, y), ONES, X))


@each_model
@seeds
def test_row_order_units_and_origins_change_nothing(model, seed):
    rng, (X, y) = np.random.default_rng(seed), blobs(seed=seed)
    order, moved = (
        rng.permutation(150),
        (X + rng.uniform(-100, 100, 4)) * 10 ** rng.uniform(-8, 8, 4),
    )
    close(model(moved[order], y[order], ONES, moved), model(X, y, ONES, X))


@pytest.mark.parametrize("model", AFFINE.values(), ids=AFFINE)
@seeds
def test_invariance_to_invertible_affine_maps(model, seed):
    rng, (X, y) = np.random.default_rng(seed), blobs(seed=seed)
    left, right = np.linalg.qr(rng.standard_normal((2, 4, 4)))[0]
    moved = X @ (left * 10 ** rng.uniform(-1, 1, 4)) @ right + rng.standard_normal(4)
    close(model(moved, y, ONES, moved), model(X, y, ONES, X))


@seeds
def test_label_names_change_nothing_and_posteriors_sum_to_one(seed):
    (X, y), names = blobs(seed=seed), np.random.default_rng(seed).permutation(3)
    for kind in "quadratic", "linear", "naive_bayes":
        result = np.asarray(MODELS[kind](X, names[y], ONES, 30 * X))
        close(result[:, names], MODELS[kind](X, y, ONES, 30 * X))
        close(np.exp(result).sum(1), ONES)
    close(*(mv.fisher.fit(X, labels, 3, weights=ONES).directions for labels in (names[y], y)))
