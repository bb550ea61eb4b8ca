import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from sklearn.linear_model import Ridge
from support import TESTS, blobs, class_parameters, close, log_posterior

import mvjax as mv
from mvjax import discriminant
from mvjax.estimators import LinearDiscriminantAnalysis

N = 80_004  # several blocks a device, and a remainder
X, y = blobs(N, 32, 3)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def shard(request):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(request.param,), devices=jax.devices("cpu"))
    return lambda a: jax.device_put(a, NamedSharding(mesh, PartitionSpec("rows")))


def run(function, *args):
    """The result, once the compiled program is seen to move nothing as large as a label a row."""
    program = jax.jit(function).lower(*args).compile()
    collectives = re.findall(
        r"= (.*?) (?:all-|collective-|reduce-scatter)[\w-]*\(", program.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(collectives))
    assert 0 < max(np.prod([int(size) for size in shape.split(",")]) for shape in shapes) < N // 4
    return program(*args)


def stays_sharded(result):
    return {part.data.shape[0] for part in result.addressable_shards} == {N // 4}


@pytest.mark.parametrize("kind", ["quadratic", "linear"])
def test_only_moments_cross_and_scores_stay_sharded(shard, kind):
    def job(X, y):
        return discriminant.predict_log_proba(discriminant.fit(X, y, 3, kind=kind), X)

    result = run(job, shard(X), shard(y))
    assert stays_sharded(result)
    close(result, log_posterior(X, *class_parameters(X, y, kind)))


def test_regression_with_targets_on_the_host(shard):
    model = run(lambda X: mv.regression.fit(X, y.astype(float)), shard(X))
    close(model.coef, np.linalg.lstsq(X - X.mean(0), y)[0])
    assert stays_sharded(mv.regression.predict(model, shard(X)))


def test_gradients(shard):
    gradient = run(jax.grad(lambda X: (mv.covariance(X) ** 2).sum()), shard(X))
    assert stays_sharded(gradient)
    close(gradient, 4 / N * (X - X.mean(0)) @ np.cov(X.T, ddof=0))


def test_a_sharded_fit_scores_rows_that_are_not_sharded(shard):
    result = mv.gaussian.mahalanobis_sq(mv.gaussian.fit(shard(X)), X)
    close(np.mean(result), 32.0)


def test_wrappers(shard):
    labels = LinearDiscriminantAnalysis().fit(shard(X), y + 5).predict(shard(X))
    assert stays_sharded(labels)
    np.testing.assert_array_equal(
        labels, log_posterior(X, *class_parameters(X, y, "linear")).argmax(1) + 5
    )


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    script = TESTS / "distributed_worker.py"
    workers = [
        subprocess.Popen([sys.executable, script, address, str(i), tmp_path]) for i in range(2)
    ]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    rows, labels = blobs(4000)
    expected = log_posterior(rows, *class_parameters(rows, labels))
    close(np.concatenate([np.load(tmp_path / f"{i}.npy") for i in range(2)]), expected)


def test_regression_with_many_targets(shard):
    rows, targets, ridges = X[:, :8], X[:, 8:] + X[:, :1], np.geomspace(1, 1e5, 24)
    model = run(lambda *a: mv.regression.fit(*a, ridge=ridges), shard(rows), shard(targets))
    close(model.coef.T, Ridge(ridges).fit(rows, targets).coef_)
