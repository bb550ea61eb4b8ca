"""What could corrupt memory or end the process: wrong shapes, huge offsets, failed allocations."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from mvjax._src.native import calls
from mvjax._src.native.library import instruction_sets

needs_kernels = pytest.mark.skipif(not instruction_sets(), reason="the kernels were not built")
FULL = {"dtype": np.float32, "diagonal": False, "pooled": False}


def test_the_kernels_are_built_where_they_must_be():
    if not os.environ.get("MVJAX_STRICT"):
        pytest.skip("an install without a compiler is allowed unless MVJAX_STRICT is set")
    assert "portable" in instruction_sets()


def test_arrays_that_do_not_fit_each_other_are_refused(build):
    X, ones = np.ones((5, 3), "f"), np.ones(2, "f")
    good = calls.Model(np.ones((2, 3)), np.ones((2, 3, 3)), ones)
    assert calls.score(build, X, good, "scores")[0].shape == (5, 2)
    for call in [
        lambda: calls.score(build, X[:, :2], good, "scores"),
        lambda: calls.score(build, X.astype("f2"), good, "scores"),
        lambda: calls.score(build, X, good._replace(whiteners=np.ones((3, 3, 3))), "scores"),
        lambda: calls.score(build, X, good._replace(whiteners=None), "scores"),
        lambda: calls.score(build, X, good._replace(slopes=good.means), "scores"),
        lambda: calls.score(build, X, good, "top", top=3),
        lambda: calls.class_moments(build, X, np.zeros(4), None, None, k=2, **FULL),
        lambda: calls.class_moments(build, X, np.zeros((5, 3)), None, None, k=2, **FULL),
        lambda: calls.class_moments(build, X, None, ones, None, k=1, **FULL),
        lambda: calls.class_moments(build, X, None, None, X[:4], k=1, **FULL),
    ]:
        with pytest.raises((ValueError, RuntimeError), match="A CPU kernel of mvjax failed"):
            jax.block_until_ready(call())


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize("d", [1, 64])
def test_entries_and_rows_past_2_to_the_31(d):
    n, build = 2**31 // d + 5, instruction_sets()[0]
    memory = np.zeros(n * d + 64, np.uint8)  # never written, so it costs nothing
    X = np.ndarray((n, d), np.uint8, memory, -memory.ctypes.data % 64)
    X[-2] = 200
    with jax.default_device(jax.devices("cpu")[0]):
        count, _, mean, _, squares = calls.class_moments(
            build, X, None, None, None, k=1, dtype=np.float64, diagonal=True, pooled=False
        )
        assert count.tolist() == [n]
        np.testing.assert_allclose(mean, np.full((1, d), 200 / n), rtol=1e-9)
        np.testing.assert_allclose(squares, np.full((1, d), 200**2 * (1 - 1 / n)), rtol=1e-12)
        if d > 1:
            planes = calls.Model(
                centre=np.zeros(d), slopes=np.eye(2, d, d - 1), intercepts=np.r_[0, 1.0]
            )
            _, labels = calls.score(build, X, planes, "labels")
            assert np.flatnonzero(labels == 0).tolist() == [n - 2]


SCRIPT = """
import resource, jax, numpy as np
from mvjax._src.native import calls, library

def label(k):
    model = calls.Model(np.zeros((k, 1), "f"), np.ones((1, 1), "f"), np.arange(k, dtype="f"))
    build, X = library.instruction_sets()[0], np.ones((1, 1), "f")
    return int(calls.score(build, X, model, "labels")[1][0, 0])

assert label(3) == 2
{}
"""


def run_script(ending, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    command = [sys.executable, "-c", SCRIPT.format(ending)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


@needs_kernels
@pytest.mark.skipif(sys.platform != "linux" or "ASAN_OPTIONS" in os.environ, reason="limits memory")
def test_a_failed_allocation_is_an_error():
    ending = """
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 3 * 2**29, -1))
try:
    label(2**25)
except Exception as error:
    print(error, label(3))
"""
    assert run_script(ending).endswith("A CPU kernel of mvjax ran out of memory. 2\n")


@needs_kernels
def test_a_pool_of_one_thread_does_not_deadlock():
    ending = """
import mvjax as mv
X = np.ones((200_000, 8), "f")
print(*jax.jit(lambda X: [mv.moments.compute(X + i).mean[0] for i in range(3)])(X))
"""
    flags = "--xla_cpu_multi_thread_eigen=false"
    assert run_script(ending, PJRT_NPROC="1", XLA_FLAGS=flags) == "1.0 2.0 3.0\n"
