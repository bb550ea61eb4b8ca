"""What the compiler plans at full size. Nothing here runs on the rows."""

import re

import jax
import numpy as np
import pytest
from support import for_gpu

import mvjax as mv
from mvjax import discriminant
from mvjax._src.ops.runtime.hopper import MIN_JAX

N, D, K = 4_000_003, 64, 16
X, y = jax.ShapeDtypeStruct((N, D), np.float32), jax.ShapeDtypeStruct((N,), np.int32)
ON_CPU = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:1], "cpu"), jax.P())


def temporaries(function, *args):
    compiled = jax.jit(function, in_shardings=ON_CPU).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def fitted(kind="quadratic", X=X):
    return jax.eval_shape(lambda X, y: discriminant.fit(X, y, K, kind=kind), X, y)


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


def classifier(kind, k, *covariances):
    means, covariances = (
        jax.ShapeDtypeStruct(s, np.float32) for s in [(k, covariances[-1]), covariances]
    )
    return jax.eval_shape(
        lambda *given: discriminant.from_parameters(*given, kind=kind), means, covariances
    )


def test_a_gpu_scores_naive_bayes_by_subtraction_alone():
    model = classifier("naive_bayes", K, K, D)
    assert "dot_general" not in for_gpu(discriminant.predict, model, X)


@pytest.mark.parametrize("k", [16, 300, 1000, 3000])
def test_a_gpu_ranks_classes_with_no_sort(k):
    """XLA has a kernel for top_k from 1,024 columns, and sorts shorter rows."""
    program = for_gpu(
        lambda m, X: discriminant.top_k(m, X, 5), classifier("naive_bayes", k, k, D), X
    )
    widths = [int(width) for width in re.findall(r"top_k.*: tensor<\d+x(\d+)xf32> ->", program)]
    assert min(widths) >= 1024 if k >= 1000 else not widths
    assert "stablehlo.sort" not in program


def test_a_gpu_slices_a_few_wide_blocks_with_no_loop():
    rows, model = (
        jax.ShapeDtypeStruct((2**20 - 1, 768), np.float32),
        classifier("linear", 1000, 768, 768),
    )
    program = for_gpu(discriminant.scores, model, rows)
    assert "stablehlo.while" not in program
    assert program.count("stablehlo.optimization_barrier") == 3


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes"])
def test_fits_and_scores_lower_for_a_tpu(kind):
    def job(X, y):
        model = discriminant.fit(X, y, K, kind=kind)
        return discriminant.top_k(model, X, 3), discriminant.nearest(model, X)

    program = jax.jit(job).trace(X, y).lower(lowering_platforms=("tpu",)).as_text()
    assert not re.search("mvjax_|lapack|cusolver", program)
