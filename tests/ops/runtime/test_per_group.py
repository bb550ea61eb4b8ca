"""Each row by its own model, against a loop over the models."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import IRIS, SPECIES, check_derivatives, close, for_gpu

import mvjax as mv
from mvjax._src.ops.runtime import per_group
from mvjax._src.ops.runtime.config import GPU

GROUPS = np.random.default_rng(0).choice([0, 1, 3], 150, p=[0.6, 0.25, 0.15])
SHARES = 1.0 * (np.arange(4)[:, None] == GROUPS)  # group 2 is empty, so its model has a fault


@pytest.fixture(params=["cpu", "gpu"])
def either_route(request, monkeypatch):
    """The route of each device, on this one. A GPU's takes the rows in a few blocks."""
    if request.param == "gpu":
        monkeypatch.setattr(per_group, "_visit", per_group._on_gpu)
        monkeypatch.setattr(per_group, "GPU", GPU._replace(block_entries=2**10))
        compiled = per_group._per_group
        monkeypatch.setattr(  # a new function is traced anew
            per_group, "_per_group", lambda score, *args: compiled(functools.partial(score), *args)
        )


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
@pytest.mark.usefixtures("either_route")
def test_each_row_gets_what_its_own_model_gives(stack, score):
    models, groups = stack(), GROUPS.copy()
    groups[:3] = 2, -1, 4
    found = mv.per_group(score, models, IRIS, groups)
    every = jax.vmap(score, (0, None))(models, IRIS)
    for own, of_all in zip(jax.tree.leaves(found), jax.tree.leaves(every), strict=True):
        close(own[3:], np.asarray(of_all)[GROUPS, np.arange(150)][3:])
        np.testing.assert_array_equal(own[:3], -1 if own.dtype.kind == "i" else np.nan)


@pytest.mark.usefixtures("either_route")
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


@pytest.mark.usefixtures("either_route")
def test_a_row_off_a_singular_members_subspace_has_no_density():
    flat = np.where((GROUPS == 1)[:, None], IRIS[:, [0, 1, 2, 2]], IRIS)
    models = jax.vmap(lambda w: mv.gaussian.fit(flat, weights=w, allow_singular=True))(SHARES)
    X = np.where(np.arange(150)[:, None] < 75, flat, IRIS)
    found = mv.per_group(mv.gaussian.logpdf, models, X, GROUPS)
    np.testing.assert_array_equal(np.isneginf(found), (flat != X).any(1))
    close(found, jax.vmap(mv.gaussian.logpdf, (0, None))(models, X)[GROUPS, np.arange(150)])


@pytest.mark.usefixtures("either_route")
def test_rows_may_be_batched_and_sharded():
    models, X, groups = normals(), np.stack([IRIS[:148], IRIS[2:]]), GROUPS[:148]
    score = functools.partial(mv.per_group, mv.gaussian.logpdf, models)
    every = jax.vmap(mv.gaussian.logpdf, (0, None))(models, X)
    expected = np.asarray(every)[groups, :, np.arange(148)].T
    close(jax.vmap(score, (0, None))(X, groups), expected)
    by_rows = jax.NamedSharding(jax.make_mesh((len(jax.devices()),), ("rows",)), jax.P("rows"))
    close(score(*jax.device_put((X[0], groups), by_rows)), expected[0])


@pytest.mark.usefixtures("either_route")
def test_a_score_may_close_over_what_is_differentiated():
    models = normals()

    def scores(scale):
        return mv.per_group(lambda g, X: mv.gaussian.logpdf(g, scale * X), models, IRIS, GROUPS)

    check_derivatives(scores, 1.1)


def _on_a_gpu(score, d, transform=lambda job: job, n=2**22, k=4000):
    """The program that scores many rows by many normals."""
    means, matrices, X = (jax.ShapeDtypeStruct(s, np.float32) for s in ((k, d), (k, d, d), (n, d)))
    models = jax.eval_shape(jax.vmap(mv.gaussian.from_covariance), means, matrices)
    job = transform(functools.partial(mv.per_group, score))
    return for_gpu(job, models, X, jax.ShapeDtypeStruct((n,), np.int32))


def _most_matrices_gathered(program, d):
    return max(
        map(int, re.findall(rf"gather.* -> tensor<(\d+)x(?:1x)?{d}x{d}xf32>", program)), default=0
    )


def test_a_gpu_looks_up_small_models_for_a_block_of_rows_at_a_time():
    program = _on_a_gpu(mv.gaussian.logpdf, 16)
    assert 2**18 <= _most_matrices_gathered(program, 16) <= GPU.block_entries // 16**2


@pytest.mark.parametrize(
    ("score", "d"),
    [
        (mv.gaussian.logpdf, 64),
        (lambda g, X: jnp.linalg.solve(g.covariance, X.T).T, 8),
        (lambda g, X: X @ (g.covariance @ g.covariance), 8),
    ],
    ids=["large", "solver", "product of matrices"],
)
def test_a_gpu_takes_tiles_where_each_row_would_repeat_a_models_work(score, d):
    program = _on_a_gpu(score, d)
    assert "stablehlo.sort" in program
    assert _most_matrices_gathered(program, d) < 2**16


def test_a_gpus_gradient_adds_into_no_model_for_each_row():
    def gradient(job):
        return jax.grad(lambda *args: job(*args).sum(), allow_int=True)

    program = _on_a_gpu(mv.gaussian.logpdf, 16, gradient)
    added = re.findall(r"\}\) : \(tensor<4000x\S*f32>, tensor<(\S+)x1xi32>", program)
    assert added
    assert max(math.prod(map(int, shape.split("x"))) for shape in added) < 2**16


def test_no_rows_give_no_scores():
    assert mv.per_group(mv.gaussian.logpdf, normals(), IRIS[:0], GROUPS[:0]).shape == (0,)


def test_errors():
    with pytest.raises(ValueError, match="must be a stack"):
        mv.per_group(mv.gaussian.logpdf, mv.gaussian.fit(IRIS), IRIS, GROUPS)
    with pytest.raises(ValueError, match="groups must hold one value a row"):
        mv.per_group(mv.gaussian.logpdf, normals(), IRIS, GROUPS[1:])
    with pytest.raises(ValueError, match="an entry for each row"):
        mv.per_group(lambda model, X: X.sum(), normals(), IRIS, GROUPS)


@pytest.mark.usefixtures("either_route")
def test_a_tuple_of_stacks_gives_each_group_its_own_settings():
    def tail(own, X):
        return mv.gaussian.tail_probability(own[0], X, n_fitted=own[1])

    stack = normals(), SHARES.sum(1)
    every = jax.vmap(tail, (0, None))(stack, IRIS)
    close(mv.per_group(tail, stack, IRIS, GROUPS), np.asarray(every)[GROUPS, np.arange(150)])


@pytest.mark.usefixtures("either_route")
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
