"""Where the kernels run, and where XLA takes their place."""

import jax
import numpy as np
import pytest
from support import blobs, class_parameters, close, log_posterior

import mvjax as mv
from mvjax import discriminant
from mvjax._src.native.library import instruction_sets
from mvjax._src.ops.runtime import cpu_kernels

X, Y = blobs()
EXPECTED = log_posterior(X, *class_parameters(X, Y))

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the kernels were not built")


@pytest.fixture(autouse=True)
def _on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def fit_and_score(X):
    return discriminant.predict_log_proba(discriminant.fit(X, Y, 3), X)


def kernels_in(function, *args, platform="cpu"):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return {name for name in ("score", "class_moments") if f"@mvjax_{name}" in text}


def test_they_are_the_default_on_a_cpu_alone():
    assert kernels_in(fit_and_score, X) == {"score", "class_moments"}
    assert not kernels_in(fit_and_score, X, platform="tpu")
    with mv.options(kernels="xla"):
        assert not kernels_in(fit_and_score, X)


def test_a_derivative_takes_its_value_from_them():
    def loss(X):
        return fit_and_score(X)[:, 0].sum()

    assert kernels_in(jax.value_and_grad(loss), X) == {"score", "class_moments"}
    with mv.options(kernels="xla"):
        expected = jax.jit(jax.grad(loss))(X)
    close(jax.jit(jax.grad(loss))(X), expected)


def test_an_exported_program_does_without_them():
    exported = jax.export.export(jax.jit(fit_and_score))(X)
    assert "@mvjax_" not in exported.mlir_module()
    close(exported.call(X), EXPECTED)


def test_vmap_gives_them_problems_of_many_rows_in_turn():
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(5000, 3)), rng.random((2, 3, 5000))
    covariances = jax.vmap(lambda w: mv.covariance(rows, weights=w))
    expected = np.array([[np.cov(rows.T, aweights=w, ddof=0) for w in each] for each in weights])
    assert kernels_in(covariances, weights[0]) == {"class_moments"}
    close(covariances(weights[0]), expected[0])
    close(jax.export.export(jax.jit(covariances))(weights[0]).call(weights[0]), expected[0])
    close(jax.vmap(covariances)(weights), expected)
    assert not kernels_in(jax.vmap(fit_and_score), X[None])
    assert not kernels_in(mv.covariance, jax.ShapeDtypeStruct((2, 10**6, 3), float))


def test_they_run_eagerly_and_inside_a_users_shard_map():
    model = discriminant.fit(X, Y, 3)
    with jax.disable_jit():
        close(discriminant.predict_log_proba(model, X), EXPECTED)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:3], "rows")
    specs = {"in_specs": (jax.P(), jax.P("rows")), "out_specs": jax.P("rows")}
    sharded = jax.shard_map(discriminant.predict_log_proba, mesh=mesh, **specs)
    assert kernels_in(sharded, model, X) == {"score"}
    close(jax.jit(sharded)(model, X), EXPECTED)


def test_explain_says_which_form_runs_and_why(monkeypatch):
    model = discriminant.fit(X, Y, 3)

    def plan(X):
        (only,) = mv.explain(discriminant.predict, model, X)
        return str(only)

    assert plan(X).startswith("distances: the native implementation")
    assert instruction_sets()[0] in plan(X)
    assert "since the native kernel needs rows of float32" in plan(X.astype("f2"))
    monkeypatch.setattr(cpu_kernels, "instruction_sets", tuple)
    unseen = X[:7]  # a shape that is traced afresh
    assert "the xla implementation, since the native kernels were not built" in plan(unseen)
    with mv.options(kernels="native"), pytest.raises(ValueError, match=r"with a C\+\+ compiler"):
        plan(unseen)
