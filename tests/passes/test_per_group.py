"""Each row by its own model, against a loop over the models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import IRIS, SPECIES, check_derivatives, close

import mvjax as mv

GROUPS = np.random.default_rng(0).choice([0, 1, 3], 150, p=[0.6, 0.25, 0.15])
SHARES = 1.0 * (np.arange(4)[:, None] == GROUPS)  # group 2 is empty, so its model has a fault


def normals(X=IRIS):
    return jax.vmap(mv.gaussian.from_moments)(mv.moments.by_group(X, GROUPS, 4))


def classifiers():
    return jax.vmap(lambda w: mv.discriminant.fit(IRIS, SPECIES, 3, ridge=0.1, weights=w))(SHARES)


@pytest.mark.parametrize(
    ("stack", "score"),
    [
        (normals, mv.gaussian.logpdf),
        (normals, mv.gaussian.whiten),
        (classifiers, mv.discriminant.predict),
        (classifiers, functools.partial(mv.discriminant.top_k, k=2)),
    ],
)
def test_each_row_gets_what_its_own_model_gives(stack, score):
    models, groups = stack(), GROUPS.copy()
    groups[:3] = 2, -1, 4
    found = mv.per_group(score, models, IRIS, groups)
    every = jax.vmap(score, (0, None))(models, IRIS)
    for own, of_all in zip(jax.tree.leaves(found), jax.tree.leaves(every), strict=True):
        close(own[3:], np.asarray(of_all)[GROUPS, np.arange(150)][3:])
        np.testing.assert_array_equal(own[:3], -1 if own.dtype.kind == "i" else np.nan)


def test_derivatives_reach_the_fitted_rows_and_the_scored():
    def scores(fitted, scored):
        return mv.per_group(mv.gaussian.logpdf, normals(fitted), scored, GROUPS)

    check_derivatives(scores, IRIS, IRIS[::-1])


def test_many_blocks_need_no_matrix_for_each_row():
    rng = np.random.default_rng(0)
    X, groups = rng.standard_normal((70_000, 32)), rng.integers(0, 500, 70_000)
    means, variances = rng.standard_normal((500, 32)), 1 + rng.random((500, 32))
    models = jax.vmap(mv.gaussian.from_covariance)(means, jax.vmap(jnp.diag)(variances))
    score = jax.jit(functools.partial(mv.per_group, mv.gaussian.mahalanobis_sq))
    score = score.lower(models, X, groups).compile()
    assert score.memory_analysis().temp_size_in_bytes < 8 * X.nbytes
    close(score(models, X, groups), ((X - means[groups]) ** 2 / variances[groups]).sum(1))


def test_no_rows_give_no_scores():
    assert mv.per_group(mv.gaussian.logpdf, normals(), IRIS[:0], GROUPS[:0]).shape == (0,)


def test_errors():
    with pytest.raises(ValueError, match="must be a stack"):
        mv.per_group(mv.gaussian.logpdf, mv.gaussian.fit(IRIS), IRIS, GROUPS)
    with pytest.raises(ValueError, match="groups must hold one value a row"):
        mv.per_group(mv.gaussian.logpdf, normals(), IRIS, GROUPS[1:])
    with pytest.raises(ValueError, match="an entry for each row"):
        mv.per_group(lambda model, X: X.sum(), normals(), IRIS, GROUPS)


def test_a_tuple_of_stacks_gives_each_group_its_own_settings():
    def tail(own, X):
        return mv.gaussian.tail_probability(own[0], X, n_fitted=own[1])

    stack = normals(), SHARES.sum(1)
    every = jax.vmap(tail, (0, None))(stack, IRIS)
    close(mv.per_group(tail, stack, IRIS, GROUPS), np.asarray(every)[GROUPS, np.arange(150)])


def test_a_users_function_gets_nothing_from_a_faulty_member():
    def offsets(own, X):
        return X - own[0].mean[None], (X[:, 0] > own[0].mean[0]).astype(int)

    groups = np.r_[2, GROUPS[1:]]
    steps, signs = mv.per_group(offsets, (normals(), np.ones(4)), IRIS, groups)
    assert (np.isnan(steps[0]).all(), signs[0]) == (True, -1)
    close(steps[1:], (IRIS - pd.DataFrame(IRIS).groupby(GROUPS).transform("mean"))[1:])


@pytest.mark.parametrize("score", [mv.gaussian.logpdf, mv.gaussian.whiten])
def test_it_is_exported_for_any_number_of_rows(score):
    models, (n,) = normals(), jax.export.symbolic_shape("n")
    shapes = jax.ShapeDtypeStruct((n, 4), float), jax.ShapeDtypeStruct((n,), int)
    program = jax.export.export(jax.jit(functools.partial(mv.per_group, score, models)))(*shapes)
    groups, every = np.r_[2, GROUPS[1:]], np.asarray(jax.vmap(score, (0, None))(models, IRIS))
    for rows in np.arange(3), np.arange(150):
        close(program.call(IRIS[rows], groups[rows]), every[groups[rows], rows])


def _normals_of(X, groups):
    return jax.vmap(mv.gaussian.from_moments)(mv.moments.by_group(X, groups, 4))


def _regressions_of(X, groups):
    return jax.vmap(mv.regression.from_moments)(mv.moments.by_group(X, groups, 4))


def _of_classes(fit, X, groups):
    def one(weights):
        return fit(mv.moments.by_class(X, SPECIES % 2, 2, weights=weights))

    return jax.vmap(one)(1.0 * (np.arange(4)[:, None] == groups))


@pytest.mark.parametrize(
    ("fit", "score", "d"),
    [
        (_normals_of, mv.gaussian.mahalanobis_sq, 4),
        (_regressions_of, mv.regression.predict, 3),
        (functools.partial(_of_classes, mv.fisher.from_moments), mv.fisher.transform, 4),
        (functools.partial(_of_classes, mv.discriminant.from_moments), mv.discriminant.scores, 4),
    ],
    ids=["normal", "regression", "fisher", "classifier"],
)
def test_a_faulty_member_spoils_the_gradient_only_if_it_is_used(fit, score, d):
    fitted = np.arange(150) % 2 + 2
    fitted[[0, 50]] = 0  # group 0 is singular, and group 1 is empty

    @jax.jit
    @jax.value_and_grad
    def loss(shift, groups):
        scores = mv.per_group(score, fit(IRIS + shift * IRIS[::-1], fitted), IRIS[:, :d], groups)
        return jnp.where(groups >= 0, scores.reshape(150, -1)[:, 0], 0).sum()

    groups = np.where(fitted, fitted, -1)
    ahead, behind = (loss(0.1 + step, groups)[0] for step in (1e-6, -1e-6))
    close(loss(0.1, groups)[1], (ahead - behind) / 2e-6, 1e-6)
    if fit(IRIS, fitted).status[0]:  # a regression takes singular rows
        assert np.isnan(loss(0.1, fitted)).all()


def test_the_slopes_of_a_faulty_regression_have_no_derivative():
    def slope(shift):
        return mv.regression.fit(IRIS + shift * IRIS[::-1], SPECIES, ridge=-1e-3).coef[0]

    assert np.isnan([jax.grad(slope)(0.1), jax.jacfwd(slope)(0.1)]).all()
