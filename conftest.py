"""Settings for the tests, and the names that docstring examples may use."""

import os
from fnmatch import fnmatchcase

import jax
import jax.numpy as jnp
import pytest
from hypothesis import settings
from sklearn.datasets import load_iris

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

settings.register_profile("quick", max_examples=10, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# Patterns of "file::test" that get each marker, besides the tests that carry it themselves.
MARKED = {
    "quick": [
        "test_imports.py::*",
        "test_passes.py::test_the_cases_cover_*",
        "test_passes.py::test_xla_form?distances-full-*",
        "test_passes.py::test_xla_form?class_sums-masked-*",
        "test_passes.py::test_xla_form?look_up-categorical-*",
        "test_moments.py::test_covariance_*",
        "test_gaussian.py::test_density_*",
        "test_fisher.py::*",
        "test_regression.py::test_from_moments_*",
        "test_stream.py::test_errors",
        "test_transformations.py::test_a_grid_*",
    ],
    "slow": [
        "test_estimator_checks.py::test_scikit_learns_checks*",
        "test_notebooks.py::test_notebook_runs_*",
        "test_gpu_report.py::*",
        "test_tune.py::test_the_command_*",
        "test_transformations.py::test_derivatives_*",
    ],
    "rounding": [
        "test_passes.py::test_xla_form*far*",
        "test_passes.py::test_xla_form?distances-diagonal-*",
        "test_scoring_kernel.py::TestTruncation::*",
        "test_hard_inputs.py::*float32*",
        "test_hard_inputs.py::test_a_column_that_is_constant_*",
        "test_hard_inputs.py::test_close_classes_*",
        "test_hard_inputs.py::test_a_far_class_*",
        "test_moments.py::test_a_misleading_sample_*",
        "test_moments.py::test_repeated_values_*",
        "test_moments.py::test_a_constant_column_*",
        "test_regression.py::test_refinement_*",
        "test_regression.py::test_past_the_normal_equations_*",
    ],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        for marker, patterns in MARKED.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns):
                item.add_marker(marker)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of live executables would exhaust a process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        X, y = map(jnp.asarray, load_iris(return_X_y=True))
        folder = request.getfixturevalue("tmp_path")
        doctest_namespace.update(mv=mv, jax=jax, jnp=jnp, X=X, y=y, folder=folder)
