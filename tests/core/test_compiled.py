"""A caller's buffers may be refilled, and its arrays are freed."""

import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import IRIS, ROOT, SPECIES, close

import mvjax as mv
from mvjax import stream
from mvjax._src.core.compiled import staged


def aligned(*shape):
    raw = np.zeros(8 * np.prod(shape) + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: len(raw) - 64].view(float).reshape(shape)


@pytest.mark.parametrize("n", [150, 50_000])
def test_a_refilled_buffer_leaves_earlier_results_alone(n):
    buffer, means = aligned(n, 4), []
    for value in range(8):
        buffer[:] = value
        means.append(mv.moments.compute(buffer).mean)
    buffer[:] = -1
    close(np.array(means)[:, 0], np.arange(8.0))


@pytest.mark.parametrize("n", [8, 50_000])
def test_no_result_shares_an_arguments_memory(n):
    buffer, keep = aligned(n), staged()(lambda x, scale: (jax.device_put(x), x, scale * x))
    results = [*keep(buffer, 1.0), jax.vmap(lambda s: keep(buffer, s)[2])(jnp.ones(2))]
    buffer[:] = 1
    assert not any(np.asarray(result).any() for result in results)


def test_a_mixture_step_sees_its_own_rows():
    buffer, rows = aligned(15_000, 4), np.tile(IRIS, (100, 1))
    model = mv.mixture.from_parameters(np.ones(2) / 2, IRIS[:2], np.stack([np.eye(4)] * 2))
    expected = jax.device_get(mv.mixture.step(model, rows)[1])
    buffer[:] = rows
    found = mv.mixture.step(model, buffer)[1]
    buffer[:] = 0
    close(found, expected)


def test_refilled_weights_beside_jax_rows():
    def batches(weights, X):
        for value in range(1, 9):
            weights[:] = value
            yield X, weights

    source = batches(aligned(150), jnp.asarray(IRIS))
    assert stream.reduce(jax.jit(mv.moments.compute), source, weighted=True).weight == 150 * 36


@pytest.mark.parametrize(
    "job",
    [
        lambda X: mv.discriminant.predict(mv.discriminant.fit(X, SPECIES, 3), X),
        lambda X: mv.stream.reduce(mv.moments.by_class, [(X, SPECIES)] * 3, n_classes=3),
        lambda X: mv.estimators.QuadraticDiscriminantAnalysis().fit(X, SPECIES).predict(X),
    ],
    ids=["functions", "stream", "wrapper"],
)
def test_arrays_are_freed_without_the_cycle_collector(job):
    job(jnp.asarray(IRIS))  # tracing makes cycles of its own
    gc.collect()
    gc.disable()
    try:
        before = len(jax.live_arrays())
        job(jnp.asarray(IRIS))
        assert len(jax.live_arrays()) <= before
    finally:
        gc.enable()


OUT_OF_MEMORY = """
import pathlib, resource
import jax, jax.numpy as jnp, numpy as np
import mvjax as mv
from mvjax.estimators import EmpiricalCovariance

X = np.random.default_rng(0).standard_normal((1_000_000, 2), np.float32)
model, wide = mv.discriminant.from_parameters(X[:4000], kind="nearest_mean"), X.reshape(100, -1)
mv.discriminant.scores(model, X[:9]).block_until_ready()
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
for call in [
    lambda: mv.discriminant.scores(model, X),
    lambda: mv.stream.apply(mv.discriminant.scores, model, X),
    lambda: mv.gaussian.fit(jnp.asarray(wide)),
    lambda: mv.check(mv.moments.compute(jnp.asarray(wide))),
    lambda: EmpiricalCovariance().fit(wide),
]:
    try:
        call()
    except jax.errors.JaxRuntimeError as error:
        print("Out of memory" in str(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads its size from /proc")
def test_a_result_that_does_not_fit_raises():
    command = [sys.executable, "-c", OUT_OF_MEMORY]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 5, done.stderr
