"""Run scikit-learn's own tests, from the installed package, on mvjax's classes.

    python tests/sklearn_suite.py [FILE ...] [pytest options]

FILE is a key of ``FILES``; by default all run. Tests that name none of the classes are left out, as
are the cases for sparse input, the array API and ridge's iterative solvers. A test that
sklearn_failures.toml lists may fail. Any other failure fails the run.
"""

import importlib
import inspect
import os
import re
import runpy
import sys
import tomllib
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import sklearn

ROOT = Path(__file__).parents[1]
LISTED = "sklearn_failures.toml"
# Each file, and the public module whose classes are swapped for it.
FILES = {
    "discriminant_analysis": ("tests/test_discriminant_analysis.py", "discriminant_analysis"),
    "naive_bayes": ("tests/test_naive_bayes.py", "naive_bayes"),
    "nearest_centroid": ("neighbors/tests/test_nearest_centroid.py", "neighbors"),
    "covariance": ("covariance/tests/test_covariance.py", "covariance"),
    "gaussian_mixture": ("mixture/tests/test_gaussian_mixture.py", "mixture"),
    "mixture": ("mixture/tests/test_mixture.py", "mixture"),
    "base": ("linear_model/tests/test_base.py", "linear_model"),
    "ridge": ("linear_model/tests/test_ridge.py", "linear_model"),
}
ITERATIVE_SOLVERS = {"sparse_cg", "lsqr", "sag", "saga", "lbfgs"}


def file_of(nodeid: str) -> str:
    return Path(nodeid.partition("::")[0]).stem.removeprefix("test_")


def listed_failures() -> list[str]:
    """The patterns of "file::test" that may fail."""
    by_reason = tomllib.loads(Path(__file__).with_name(LISTED).read_text())
    return [pattern for patterns in by_reason.values() for pattern in patterns]


class Swap:
    """The pytest plugin: it swaps the classes, selects their tests, and counts the outcomes."""

    def __init__(self) -> None:
        self.classes: dict[str, type] = {}
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)

    def pytest_sessionstart(self) -> None:
        estimators = importlib.import_module("mvjax.estimators")
        modules = [importlib.import_module(f"sklearn.{name}") for _, name in FILES.values()]
        for module in modules:
            for name in set(estimators.__all__) & set(vars(module)):
                self.classes[name] = getattr(estimators, name)
                setattr(module, name, self.classes[name])

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list) -> None:
        kept = [item for item in items if self._uses_ours(item) and not _is_left_out(item)]
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept
        listed = listed_failures()
        for item in items:
            name = f"{file_of(item.nodeid)}::{item.originalname.removeprefix('test_')}"
            if any(fnmatchcase(name, pattern) for pattern in listed):
                item.add_marker(pytest.mark.xfail(reason=LISTED, strict=False))

    @pytest.fixture(autouse=True, scope="module")
    def _release_compiled_code(self):
        yield
        importlib.import_module("jax").clear_caches()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped and getattr(report, "wasxfail", "") == LISTED:
            self.counts[file_of(report.nodeid)]["listed"] += 1
        elif report.when == "call" or not report.passed:
            self.counts[file_of(report.nodeid)][report.outcome] += 1

    def pytest_terminal_summary(self, terminalreporter) -> None:
        for name, counts in self.counts.items():
            terminalreporter.line(f"{name}: " + ", ".join(f"{n} {k}" for k, n in counts.items()))

    def _uses_ours(self, item: pytest.Function) -> bool:
        """Whether a test names a swapped class, or is given one or its instance."""
        source = inspect.getsource(item.function)
        body = source[source.index("def test_") :]
        given = (v if isinstance(v, type) else type(v) for v in _parameters(item).values())
        helpers = (getattr(v, "__code__", None) for v in _parameters(item).values())
        names = set(re.findall(r"\w+", body)).union(*(c.co_names for c in helpers if c))
        return bool(names & set(self.classes) or set(given) & set(self.classes.values()))


def _parameters(item: pytest.Function) -> dict[str, object]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_left_out(item: pytest.Function) -> bool:
    """Sparse input is refused, and ridge's iterative solvers would repeat the direct one."""
    given = _parameters(item)
    sparse = any(getattr(v, "__module__", "").startswith("scipy.sparse") for v in given.values())
    if file_of(item.nodeid) == "nearest_centroid":
        return False  # its tests check dense rows first
    iterative = file_of(item.nodeid) == "ridge" and given.get("solver") in ITERATIVE_SOLVERS
    return sparse or iterative or "array_api" in item.originalname


def main(arguments: list[str]) -> int:
    import jax

    before = dict(jax.config.values)
    runpy.run_path(str(ROOT / "conftest.py"))  # for its quick compilation; the rest is undone
    for name in "jax_enable_x64", "jax_numpy_rank_promotion", "jax_numpy_dtype_promotion":
        jax.config.update(name, before[name])
    package = Path(sklearn.__file__).parent
    paths = [
        str(package / FILES[name][0]) for name in [a for a in arguments if a in FILES] or FILES
    ]
    options = ["-c", os.devnull, f"--rootdir={package}", "-p", "no:cacheprovider"]
    return pytest.main([*paths, *options, *(a for a in arguments if a not in FILES)], [Swap()])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
