"""What the compiler plans at full size. Nothing here runs on the rows."""

import jax
import numpy as np
import pytest

import mvjax as mv
from mvjax import discriminant
from mvjax._passes.mosaic import MIN_JAX

N, D, K = 4_000_003, 64, 16
X, y = jax.ShapeDtypeStruct((N, D), np.float32), jax.ShapeDtypeStruct((N,), np.int32)
ON_CPU = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:1], "cpu"), jax.P())


def temporaries(function, *args):
    compiled = jax.jit(function, in_shardings=ON_CPU).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def fitted(kind="quadratic", X=X):
    return jax.eval_shape(lambda X, y: discriminant.fit(X, y, K, kind=kind), X, y)


def for_gpu(function, *args, chip="NVIDIA H100"):
    device = jax.sharding.AbstractDevice(chip, None, "gpu")
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    ):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes"])
def test_fit_and_predict_copy_no_rows(kind):
    def job(X, y):
        return discriminant.predict(discriminant.fit(X, y, K, kind=kind), X)

    assert temporaries(job, X, y) < 64e6 + 32 * N


def test_regression_copies_no_rows():
    assert temporaries(mv.regression.fit, X, jax.ShapeDtypeStruct((N,), np.float32)) < 64e6 + 32 * N


def test_gradients_keep_nothing_of_size_n_k_d():
    def loss(X, y):
        return discriminant.predict_log_proba(discriminant.fit(X, y, K), X)[:, 0].sum()

    assert temporaries(jax.grad(loss), X, y) < 5 * 4 * N * D


def test_class_scatter_does_not_cost_k_times_more():
    def flops(k):
        rows = jax.ShapeDtypeStruct((8192, D), np.float32), jax.ShapeDtypeStruct((8192,), np.int32)
        job = jax.jit(
            lambda X, y: mv.moments.by_class(X, y, k),
            in_shardings=ON_CPU,
        )
        with mv.options(kernels="xla"):  # XLA cannot count what a kernel does
            return job.lower(*rows).compile().cost_analysis()["flops"]

    assert flops(16) < 1.5 * flops(2)


def test_small_inputs_are_not_blocked_or_sorted():
    rows = np.zeros((100, 8), np.float32), np.zeros(100, np.int32)
    model = jax.eval_shape(lambda X, y: discriminant.fit(X, y, K), *rows)

    def passes(model, X, y):
        return mv.moments.by_class(X, y, K), discriminant.predict(model, X)

    program = jax.jit(passes).lower(model, *rows).as_text()
    assert not any(
        op in program for op in ("stablehlo.while", "stablehlo.sort", "stablehlo.scatter")
    )


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes"])
def test_a_gpu_adds_into_few_bins_by_products(kind):
    program = for_gpu(lambda X, y: discriminant.fit(X, y, K, kind=kind), X, y)
    assert all(
        "unique_indices = true" in line
        for line in program.splitlines()
        if 'stablehlo.scatter"' in line
    )
    assert "dot_general" in program


@pytest.mark.parametrize(
    ("products", "mark"), [("float32", "HIGHEST"), ("tf32", "[HIGH, HIGH]"), ("bf16x6", "= bf16")]
)
def test_the_products_option_reaches_float32_scoring_only(products, mark):
    wide = jax.ShapeDtypeStruct((N, D), np.float64)
    with mv.options(products=products):
        assert mark in for_gpu(discriminant.scores, fitted(), X)
        program = for_gpu(discriminant.scores, fitted(X=wide), wide)
    assert all("HIGHEST" in line for line in program.splitlines() if "dot_general" in line)


@pytest.mark.skipif(jax.__version_info__ < MIN_JAX, reason=f"needs JAX {MIN_JAX} or later")
def test_the_fused_kernel_is_used_only_where_it_serves():
    model, stack = fitted(), jax.ShapeDtypeStruct((2, N, D), np.float32)
    assert "mosaic" not in for_gpu(discriminant.scores, model, X)
    with mv.options(fused=True):
        assert "mosaic" in for_gpu(discriminant.scores, model, X)
        assert "mosaic" in for_gpu(discriminant.scores, fitted("linear"), X)
        assert "mosaic" in for_gpu(discriminant.predict, fitted("linear"), X)
        assert "mosaic" not in for_gpu(discriminant.predict, fitted("naive_bayes"), X)
        assert "mosaic" in for_gpu(mv.gaussian.logpdf, jax.eval_shape(mv.gaussian.fit, X), X)
        assert "mosaic" in for_gpu(
            jax.value_and_grad(lambda m, X: discriminant.scores(m, X).sum(), 1), model, X
        )
        assert "mosaic" not in for_gpu(jax.vmap(discriminant.scores, (None, 0)), model, stack)
        assert "mosaic" not in for_gpu(discriminant.scores, model, X, chip="NVIDIA A100")
        for rows in (
            jax.ShapeDtypeStruct((N, D), np.float64),
            jax.ShapeDtypeStruct((N, 200), np.float32),
        ):
            assert "mosaic" not in for_gpu(discriminant.scores, fitted(X=rows), rows)


@pytest.mark.parametrize("job", ["covariance", "density", "quadratic"])
def test_a_gpu_gets_few_distinct_products_to_tune(job):
    program = {
        "covariance": lambda: for_gpu(mv.covariance, X),
        "density": lambda: for_gpu(mv.gaussian.logpdf, jax.eval_shape(mv.gaussian.fit, X), X),
        "quadratic": lambda: for_gpu(discriminant.scores, fitted(), X),
    }[job]()
    shapes = {line.rpartition(" : ")[2] for line in program.splitlines() if "dot_general" in line}
    assert 1 <= len(shapes) <= (2 if job == "quadratic" else 1)  # the second is for far classes
