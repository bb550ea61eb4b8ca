"""jit, vmap and grad, through every model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import WEIGHTS, blobs, check_derivatives, close, with_gaps

import mvjax as mv
from mvjax import discrete, discriminant, fisher, gaussian, impute, regression

X, y = blobs()
w, GAPS = WEIGHTS + 0.5, np.isnan(with_gaps(X))
FOLDS = np.arange(150).reshape(-1, 3).T


def classify(kind, missing="error"):
    def function(X, w, s):
        model = discriminant.fit(
            X, y, 3, kind=kind, weights=w, pooling=s, shrinkage=s, ridge=s, priors=[s, 0.3, 0.4]
        )
        rows = X if missing == "error" else jnp.where(GAPS, jnp.nan, X)
        return discriminant.predict_log_proba(model, rows, missing=missing)

    return function


def explanation(X, w, s):
    model = discriminant.fit(X, y, 3, weights=w, pooling=s)
    return discriminant.evidence(model, X, y, 0) + discriminant.contributions(model, X, y)


def projection(X, w, s):
    model = fisher.fit(X, y, 3, weights=w, shrinkage=s)
    return fisher.transform(model, X) * model.eigenvalues[None]


def inference(X, w, s):
    model = regression.fit(X[:, 1:], X[:, 0], weights=w)
    return regression.interval(model, X[:, 1:], level=s).upper + regression.summary(model).p.sum()


def path(X, w, s):
    result = regression.ridge_path(X[:, 1:], X[:, 0], jnp.array([s, 10 * s]), weights=w)
    return result.coef + result.loo_error[:, None]


def wide(function):
    return lambda X, w, s: function(X.reshape(12, 50), w[:12], s)


def ridge(X, w, s):
    return regression.predict(
        regression.fit(X[:, 1:], X[:, 0], weights=w, ridge=s), X[::-1, 1:] ** 2
    )


JOBS = {
    "correlation": lambda X, w, s: mv.correlation(X, weights=w) * s,
    "density": lambda X, w, s: gaussian.logpdf(
        gaussian.fit(X, weights=w, ridge=s, shrinkage="auto"), X
    ),
    "quadratic": classify("quadratic"),
    "linear": classify("linear"),
    "naive_bayes": classify("naive_bayes"),
    "marginalised": classify("quadratic", "marginalize"),
    "explanation": explanation,
    "leave_one_out": lambda X, w, s: discriminant.leave_one_out(X, y, 3, kind="linear", weights=w),
    "cross_validate": lambda X, w, s: (
        discriminant.cross_validate(X, y, 3, FOLDS, weights=w, pooling=s).log_loss
    ),
    "fisher": projection,
    "inference": inference,
    "dual": wide(ridge),
    "wide_path": wide(path),
    "bernoulli": lambda X, w, s: discrete.scores(
        discrete.fit_bernoulli(jax.nn.sigmoid(X), y, 3, weights=w, alpha=s), jax.nn.sigmoid(X)
    ),
    "imputation": lambda X, w, s: impute.transform(
        impute.from_moments(mv.moments.compute(X, weights=w)), jnp.where(GAPS, jnp.nan, X)
    ),
}
each_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


@pytest.mark.slow
@each_job
def test_derivatives_match_finite_differences(job):
    check_derivatives(job, X, w, 0.3)


@each_job
def test_vmap_in_float32_equals_a_loop_in_float64(job):
    batch = np.stack([X, blobs(seed=1)[0]]), np.stack([w, w[::-1]]), np.array([0.3, 0.6])
    result = jax.jit(jax.vmap(job))(*(a.astype(np.float32) for a in batch))
    assert result.dtype == np.float32
    close(result, list(map(jax.jit(job), *batch)), 2e-5)


@each_job
def test_every_product_states_its_precision(job):
    program = jax.jit(jax.grad(lambda *args: job(*args).sum(), (0, 1, 2))).trace(X, w, 0.3)
    lines = program.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["quadratic", "naive_bayes"])
def test_derivatives_through_blocks(kind):
    rows, labels = blobs(17_003, 64, 3)

    def function(rows, weights):
        model = discriminant.fit(rows, labels, 3, kind=kind, weights=weights)
        return discriminant.scores(model, rows).mean(0)

    check_derivatives(function, rows, np.ones(len(rows)))


@pytest.mark.slow
def test_derivatives_through_refinement_and_qr():
    def function(X, s):
        return regression.fit(
            X[:, 1:].cumsum(1) * 0.01 + X[:, 1:2], X[:, 0], ridge=s, solver="qr"
        ).coef

    check_derivatives(function, X, 0.01)


def test_second_derivatives():
    def slope(X):
        return jax.grad(lambda X: gaussian.logpdf(gaussian.fit(X), X**2).sum())(X)

    check_derivatives(slope, X)


def test_a_class_with_no_rows_leaves_gradients_finite():
    def function(X):
        return discriminant.predict_log_proba(discriminant.fit(X, y, 4), X)[:, :3]

    check_derivatives(function, X)


def test_numpy_arrays_can_be_mapped_inside_jit():
    def log_det(rows, shrinkage):
        return discriminant.fit(rows, y, 3, shrinkage=shrinkage).structure.log_det

    stacks = np.stack([X, 2 * X]), np.array([0.1, 0.2])
    found = jax.jit(lambda: jax.vmap(log_det)(*stacks))()
    close(found, list(map(log_det, *stacks)))


@pytest.mark.quick
def test_a_grid_of_options_is_compiled_once():
    compiled = []

    def record(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(details)

    def scores(pooling, shrinkage):
        model = discriminant.fit(X, y, 3, pooling=pooling, shrinkage=shrinkage)
        return np.asarray(discriminant.scores(model, X))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        first = scores(0.1, 0.2)
        assert len(compiled) == 3  # the fit's two stages, and the scores
        second = scores(0.7, 0.0)
        assert len(compiled) == 3
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert not np.allclose(first, second)
