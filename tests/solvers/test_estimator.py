"""The one estimator: its closed-form derivative, its option not to refine, and its weight."""

import functools

import awkward
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from awkward import FAMILIES, K
from jax.interpreters.partial_eval import dce_jaxpr
from support import IRIS, SPECIES, blobs, check_derivatives, close, operations, with_gaps

import mvjax as mv
from benchmarks.losses import STEPS
from mvjax import Status, discriminant, fisher, gaussian, mixture, regression

WIDE, WIDE_LABELS = blobs(12, 64, 3)


def log_proba(kind, X, y, **options):
    model = discriminant.fit(X, y, K, kind=kind, **options)
    return model, discriminant.predict_log_proba(model, X)


def log_density(X, y, **options):
    g = gaussian.fit(X, allow_singular=True, **options)
    return g, gaussian.logpdf(g, X)


def predictions(X, y, **options):
    model = regression.fit(X, y.astype(X.dtype), **options)
    return model, regression.predict(model, X)


HEADS = {
    "linear": functools.partial(log_proba, "linear"),
    "quadratic": functools.partial(log_proba, "quadratic"),
    "normal": log_density,
    "regression": predictions,
}
each_head = pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)


@pytest.mark.rounding
@each_head
def test_float32_gradients_on_nearly_singular_rows_keep_their_digits(head):
    """Squaring rows whose variances span 1e8 would leave the gradient in weights and units none."""
    X, y = awkward.rotated(np.geomspace(1, 1e-8, 8), n=240)
    X, probe = X.astype(np.float32), np.random.default_rng(0).standard_normal(len(X))

    def loss(X, weights):
        scores = head(X, y, weights=weights)[1]
        own = scores if scores.ndim == 1 else scores[np.arange(len(y)), y]
        return (own * probe.astype(X.dtype)).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    single, double = (gradient(X.astype(t), np.ones(len(X), t)) for t in (np.float32, np.float64))
    for found, expected in zip(single, double, strict=True):
        close(found, expected, 1e-2)


@each_head
@pytest.mark.parametrize("rows", ["nearly singular", "redundant", "wide"])
def test_second_derivatives(head, rows):
    X, y = (WIDE, WIDE_LABELS) if rows == "wide" else blobs(30, 3)
    mixing = {
        "nearly singular": np.array([[1, 1, 1], [0, 1e-3, 0], [0, 0, 1e-6]]),
        "redundant": np.c_[np.eye(3), [1, -1, 0]],
        "wide": np.eye(64),
    }[rows]

    def slopes(X, weights):
        def loss(X, weights):
            options = {"ridge": weights[0]} if rows == "wide" else {}
            return jnp.sin(head(X @ mixing, y, weights=weights, **options)[1] / 10).sum()

        return jnp.append(*jax.grad(loss, (0, 1))(X, weights))

    check_derivatives(slopes, X, np.linspace(1, 2, len(X)), tol=1e-3 if "near" in rows else 1e-6)


@pytest.mark.parametrize("options", [{"target": "diagonal"}, {"smoothing": 0.2}, {}], ids=str)
def test_derivatives_of_wide_densities_in_every_option(options):
    def function(X, weights, s):
        shared = {"weights": weights, "pooling": s, "shrinkage": s, "ridge": s * np.arange(1.0, 4)}
        model = discriminant.fit(X, WIDE_LABELS, 3, **shared, **options)
        return discriminant.log_joint(model, X[:, ::-1])

    check_derivatives(function, WIDE, np.linspace(1, 2, 12), 0.3)


def test_derivatives_of_a_regressions_sums_of_squares():
    def function(X, weights, ridge):
        rows = X[:, :2] @ np.array([[1, 1], [0, 1e-2]])
        model = regression.fit(rows, X[:, 2:], weights=weights, ridge=ridge)
        return jnp.stack([model.residual_ss, model.total_ss, model.intercept])

    check_derivatives(function, IRIS, np.linspace(1, 2, 150), 0.01)


@each_head
@pytest.mark.parametrize("family", FAMILIES)
def test_without_refining_a_fit_is_right_or_names_the_option(head, family):
    X, y = FAMILIES[family](0)
    with mv.options(refine=False):
        model, scores = head(X.astype(np.float32), y)
    if family == "flat":
        close(scores, head(X.astype(np.float32).astype(float), y)[1], 1e-4)
        return
    assert model.status == Status.UNRESOLVED
    assert np.isnan(scores).all()
    with pytest.raises(ValueError, match="refine=False"):
        mv.check(model)


@pytest.mark.parametrize("kind", ["linear", "quadratic"])
def test_without_refining_a_fit_is_the_one_from_moments(kind):
    X, y = awkward.rotated(np.geomspace(1, 1e-4, awkward.D))
    X = X.astype(np.float32)
    moments = mv.moments.by_class(X, y, K, pooled=kind == "linear")
    with mv.options(refine=False):
        model = discriminant.fit(X, y, K, kind=kind)
    close(model.whiteners, discriminant.from_moments(moments, kind=kind).whiteners, 1e-3)
    close(discriminant.predict_proba(model, X), awkward.posteriors(X, y, kind, X), 1e-2)


def test_without_refining_a_class_that_a_sample_would_miss_keeps_its_digits():
    X, y = blobs(40_001, 8, 2, dtype=np.float32)
    y[1:31] = 2
    X[y == 2] += 1e4
    with mv.options(refine=False):
        model = discriminant.fit(X, y, 3)
        distances = discriminant.mahalanobis_sq(model, X)
    close(model.covariances[2], np.cov(X[y == 2].T, ddof=0), 1e-5)
    close(distances[y == 2, 2].mean(), 8.0, 1e-4)


def test_a_faulty_normal_has_no_plausible_gradient():
    g = gaussian.fit(IRIS, ridge=-1.0)
    assert np.isnan(jax.grad(lambda x: gaussian.logpdf(g, x))(IRIS[0])).all()


def test_without_refining_few_rows_need_no_table_of_many_classes():
    means = np.random.default_rng(0).standard_normal((8000, 4))
    with mv.options(refine=False):
        model, rows = discriminant.from_parameters(means, np.eye(4)), means[:8]
        predict = jax.jit(discriminant.predict).lower(model, rows).compile()
        np.testing.assert_array_equal(predict(model, rows), np.arange(8))
    assert predict.memory_analysis().temp_size_in_bytes < 1e7


def live_operations(function, *args):
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return list(operations(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))


def waits_for_a_value(equation):
    """Whether it is a loop on a value, or a branch on anything but the platform."""
    name = equation.primitive.name
    return name == "while" or (name == "cond" and not equation.params.get("branches_platforms"))


LABELS = np.arange(30_000) % 40
UNBRANCHED = {
    **{
        kind: lambda X, kind=kind: discriminant.predict_proba(
            discriminant.fit(X, LABELS, 40, kind=kind), X
        )
        for kind in discriminant.KINDS
    },
    "nearest": lambda X: discriminant.nearest(discriminant.fit(X, LABELS, 40, kind="linear"), X)[1],
    "automatic": lambda X: gaussian.logpdf(gaussian.fit(X, shrinkage="auto"), X),
    "given": lambda X: gaussian.from_covariance(X[0], X[:32]).status + X.sum(),
    "gaps": lambda X: gaussian.logpdf(gaussian.fit(X), X[:9], missing="marginalize"),
    "fisher": lambda X: fisher.transform(fisher.fit(X, LABELS, 40), X),
    "regression": lambda X: predictions(X, LABELS)[1],
    "dual": lambda X: predictions(X[:9], LABELS[:9])[1],
    "path": lambda X: regression.ridge_path(X, X[:, 0], [1.0]).loo_error,
    "wide": lambda X: log_proba("quadratic", X[:90].reshape(9, -1), LABELS[:9], ridge=1.0)[1],
    "integers": lambda X: mv.covariance(X.astype(np.int64)) + X.sum(),
    "folds": lambda X: (
        discriminant.cross_validate(
            X, LABELS, 40, np.arange(30_000).reshape(2, -1), shrinkage=np.linspace(0, 1, 4)
        ).log_loss
    ),
    "mixture": lambda X: mixture.fit(jax.random.key(0), X, 2, max_iter=3).means,
}


@pytest.mark.parametrize("job", UNBRANCHED.values(), ids=UNBRANCHED)
def test_without_refining_nothing_waits_for_a_value(job):
    with mv.options(refine=False), jax.numpy_dtype_promotion("standard"):
        step = jax.value_and_grad(lambda X: job(X).sum())
        program = live_operations(step, jax.ShapeDtypeStruct((30_000, 32), np.float32))
    assert not any(map(waits_for_a_value, program))


def test_without_refining_scores_with_gaps_are_the_same():
    model, rows = discriminant.fit(IRIS, SPECIES, 3), with_gaps(IRIS)
    with mv.options(refine=False):
        found = discriminant.scores(model, rows, missing="marginalize")
    close(found, discriminant.scores(model, rows, missing="marginalize"))


# The most equations that a training step may hold: by default, and with refine=False.
SIZES = {
    "linear": (1850, 950),
    "quadratic": (2500, 1150),
    "normal": (1500, 650),
    "fisher": (1700, 950),
    "ridge": (1550, 650),
    "small linear heads": (2200, 1150),
    "linear episodes": (2850, 2100),
    "quadratic episodes": (2450, 1700),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_training_step_stays_small_and_has_one_branch(name):
    with jax.enable_x64(False):
        refining, lean = (
            live_operations(STEPS[name].function(way), STEPS[name].task())
            for way in ("default", "refine=False")
        )
    branch, *others = filter(waits_for_a_value, refining)
    rare = operations(branch.params["branches"][1].jaxpr)
    assert len(others) == sum(map(waits_for_a_value, rare))
    assert not any(map(waits_for_a_value, lean))
    assert len(refining) <= SIZES[name][0]
    assert len(lean) <= SIZES[name][1]


@pytest.mark.parametrize("kind", ["linear", "quadratic"])
def test_wide_scores_and_their_gradient_make_nothing_of_size_k_n_d(kind):
    k, n, d = 8, 200, 1024

    def loss(X, queries):
        model = discriminant.fit(X, np.arange(16) % k, k, kind=kind, shrinkage=0.5)
        return discriminant.mahalanobis_sq(model, queries).sum()

    shapes = (jax.ShapeDtypeStruct((rows, d), np.float32) for rows in (16, n))
    program = operations(jax.make_jaxpr(jax.value_and_grad(loss, (0, 1)))(*shapes).jaxpr)
    assert max(out.aval.size for equation in program for out in equation.outvars) < 2 * n * d
