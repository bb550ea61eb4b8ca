"""Settings for the tests, and the names that docstring examples may use."""

import gc
import os

import jax
import jax.numpy as jnp
import pytest
from hypothesis import settings
from jax.extend.backend import get_backend
from sklearn.datasets import load_iris
from threadpoolctl import threadpool_limits

import mvjax as mv

# Compiling is nearly all of the tests' time. Set XLA_FLAGS, even to nothing, for optimised code.
QUICK = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
if jax.__version_info__ < (0, 11):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 50, 100)  # at the default, a tenth of the time goes on collections
threadpool_limits(1)  # the idle BLAS threads of one worker would spin on the core of another

settings.register_profile("quick", max_examples=10, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Workers and later runs share compiled code. ``pytest --cache-clear`` starts afresh."""
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of live executables would exhaust a process's memory maps."""
    yield
    if len(get_backend().live_executables()) > 500:
        jax.clear_caches()


@pytest.fixture(params=["auto", "xla"])
def _each_form(request):
    """Run a test with the default kernels, and again in the XLA forms that stand in for them."""
    with mv.options(kernels=request.param):
        yield


@pytest.fixture(autouse=True)
def _examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        X, y = map(jnp.asarray, load_iris(return_X_y=True))
        folder = request.getfixturevalue("tmp_path")
        doctest_namespace.update(mv=mv, jax=jax, jnp=jnp, X=X, y=y, folder=folder)
