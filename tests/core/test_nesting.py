"""The functions inside a user's own shard_map, over a sharded batch, and exported for any size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import IRIS, blobs, close

import mvjax as mv
from mvjax import discrete, discriminant, fisher, gaussian, impute, mixture, regression

X, y = blobs(4 * 2000, 12)
y = y.astype(np.int32)


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("x",), axis_types=(axis_type,), devices=jax.devices("cpu"))


def with_a_gap(X):
    return jnp.where(X > 2, jnp.nan, X)


JOBS = {
    "regression": lambda X, y: regression.fit(X[:, 1:], X[:, 0]).coef,
    "imputation": lambda X, y: impute.fit(with_a_gap(X[:, :2])).mean,
    "quadratic": lambda X, y: discriminant.scores(discriminant.fit(X, y, 3), X),
    "marginalised": lambda X, y: discriminant.scores(
        discriminant.from_parameters(X[:2, :2], np.eye(2)),
        with_a_gap(X[:, :2]),
        missing="marginalize",
    ),
}
OTHERS = {
    "density": lambda X, y: gaussian.logpdf(gaussian.fit(X, shrinkage="auto"), X),
    "fisher": lambda X, y: fisher.fit(X, y, 3).directions,
    "linear": lambda X, y: discriminant.predict(discriminant.fit(X, y, 3, kind="linear"), X),
    "many_classes": lambda X, y: discriminant.nearest(
        discriminant.from_parameters(X[:40], np.eye(12)), X
    )[1],
    "wide": lambda X, y: discriminant.fit(X[:60].reshape(10, 72), y[:10], 3, ridge=1.0).means,
    "path": lambda X, y: regression.ridge_path(X, y, [1.0]).loo_error,
    "leave_one_out": lambda X, y: discriminant.leave_one_out(X, y, 3),
    "folds": lambda X, y: (
        discriminant.cross_validate(X, y, 3, np.arange(2000).reshape(2, -1)).log_loss
    ),
    "categorical": lambda X, y: discrete.scores(discrete.fit_categorical(X > 0, y, 3, 2), X > 0),
    "mixture": lambda X, y: mixture.fit(jax.random.key(0), X, 2, kind="naive_bayes").means,
    "gradient": lambda X, y: jax.grad(lambda X: gaussian.logpdf(gaussian.fit(X), X**2).sum())(X),
}


def on_each_shard(job):
    mesh = mesh_of(AxisType.Auto)
    return jax.shard_map(lambda *own: job(*own)[None], mesh=mesh, in_specs=P("x"), out_specs=P("x"))


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_inside_a_default_shard_map(job):
    close(jax.jit(on_each_shard(job))(X, y)[1], job(X[2000:4000], y[2000:4000]))


@pytest.mark.parametrize("job", OTHERS.values(), ids=OTHERS)
def test_every_model_traces_inside_a_default_shard_map(job):
    alone = jax.eval_shape(job, X[:2000], y[:2000])
    assert jax.eval_shape(on_each_shard(job), X, y).shape == (4, *alone.shape)


@pytest.mark.parametrize("name", ["regression", "quadratic"])
def test_a_batch_of_fits_over_a_sharded_axis(name):
    by_problem = NamedSharding(mesh_of(AxisType.Explicit), P("x"))
    stacks = jax.device_put((X.reshape(4, 2000, 12), y.reshape(4, 2000)), by_problem)
    result = jax.jit(jax.vmap(JOBS[name]))(*stacks)
    assert result.sharding.spec[0] == "x"
    close(np.asarray(result)[1], JOBS[name](X[2000:4000], y[2000:4000]))


def test_exports_for_any_batch_size():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), float)
    expand = jax.jit(lambda X: regression.polynomial_features(X, 2))
    close(jax.export.export(expand)(rows).call(IRIS), expand(IRIS))

    @jax.jit
    @jax.vmap
    def densities(x):
        return gaussian.logpdf(gaussian.from_covariance(0 * x, jnp.diag(x)), x)

    close(
        jax.export.export(densities)(rows).call(IRIS), -(IRIS + np.log(2 * np.pi * IRIS)).sum(1) / 2
    )


def test_an_empty_batch_of_fits():
    models = jax.vmap(lambda X: discriminant.fit(X, y[:150], 3, kind="linear"))(
        np.zeros((0, 150, 4))
    )
    assert models.means.shape == (0, 3, 4)


def test_a_batch_of_covariances_too_large_to_hold_is_refused():
    with pytest.raises(ValueError, match=r"would need 1,000 × 4,096 × 4,096"):
        jax.eval_shape(mv.covariance, jax.ShapeDtypeStruct((1000, 8, 4096), np.float32))


def test_an_option_that_is_not_a_boolean_is_refused():
    with pytest.raises(ValueError, match="fused must be"), mv.options(fused="no"):
        pass


@pytest.mark.parametrize("wrap", ["jit", "checkpoint", "scan", "vmap"])
def test_options_set_inside_a_loss_hold_when_it_is_transformed_later(wrap):
    rows, labels = blobs()

    def loss(rows):
        with mv.options(refine=False):
            model = mv.discriminant.fit(rows, labels, 3, kind="linear", ridge=0.1)
            return mv.discriminant.predict_log_proba(model, rows)[:, 0].mean()

    wrapped = {
        "jit": jax.jit(loss),
        "checkpoint": jax.checkpoint(loss),
        "scan": lambda rows: jax.lax.map(loss, rows[None])[0],
        "vmap": lambda rows: jax.vmap(jax.jit(loss))(rows[None])[0],
    }[wrap]
    gradient = jax.jit(jax.grad(wrapped))
    close(gradient(rows), jax.jit(jax.grad(loss))(rows))
    assert "stablehlo.case" not in gradient.lower(rows).as_text()
