"""Plant faults, one at a time in a copy of the tree, and see whether the tests catch each.

Run ``make mutations``, or ``python tests/mutations.py WORD`` for the faults with WORD in their
names. The exit status is 0 only if every fault was caught whose test this JAX can run.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]

# An editable install has an import hook, which would find the checkout in place of the copy.
PYTEST_ON_THE_COPY = """
import sys, pytest
sys.meta_path[:] = [hook for hook in sys.meta_path if "mvjax" not in type(hook).__module__]
sys.exit(pytest.main())
"""


class Fault(NamedTuple):
    """Text that occurs once in a file of mvjax, its replacement, and the test that should fail."""

    name: str
    file: str
    right: str
    wrong: str
    test: str


def xla_form(case):
    return f"tests/ops/test_implementations.py::test_xla[{case}]"


FAULTS = [
    Fault(
        "the kernel's result is negated",
        "ops/runtime/hopper/scoring_weights.py",
        "-jnp.square(scales) / 2",
        "jnp.square(scales) / 2",
        "tests/ops/test_implementations.py::test_kernel_in_the_interpreter[distances-full-mosaic-0]",
    ),
    Fault(
        "the lookup of all features at once is zeroed",
        "ops/look_up/xla.py",
        "entries.at[columns]",
        "(0 * entries).at[columns]",
        xla_form("look_up-categorical-GPU"),
    ),
    Fault(
        "sums are not compensated between blocks",
        "ops/runtime/blocks.py",
        "two_sum(a, b).error",
        "0 * a",
        "tests/ops/test_implementations.py::test_sums_are_compensated_between_blocks",
    ),
    Fault(
        "the last, partial block is not mapped",
        "ops/runtime/blocks.py",
        "(n + size - 1) // size",
        "n // size",
        xla_form("affine-tiny-CPU"),
    ),
    Fault(
        "a sum's gradient leaves out the last, partial block",
        "ops/runtime/blocks.py",
        "tail, start = jax.checkpoint(function)(operands, _tail(rows, count * size))",
        "tail, start = function(*lax.stop_gradient((operands, _tail(rows, count * size))))",
        xla_form("fourth_powers-classes-CPU"),
    ),
    Fault(
        "NaN is kept in rows of zero weight",
        "ops/runtime/batch.py",
        "weighted | is_safe_to_square(x)",
        "weighted | True",
        xla_form("class_sums-masked-SMALL"),
    ),
    Fault(
        "ranking by sorting does not restart at each label",
        "ops/runtime/tiling.py",
        "row - starts[ordered]",
        "row",
        xla_form("class_sums-frames-GPU"),
    ),
    Fault(
        "rows after the last whole panel are left out of a product",
        "ops/runtime/panels.py",
        "total if body == len(a) else",
        "total if True else",
        xla_form("class_sums-targets-CPU"),
    ),
    Fault(
        "sorted class products ignore the weights",
        "ops/class_sums/xla.py",
        "None if w is None else tiles.gather(w)",
        "None",
        xla_form("class_sums-sorted-GPU"),
    ),
    Fault(
        "a posterior's derivative leaves out its normaliser",
        "ops/runtime/outputs.py",
        "scores - (proba * scores).sum(1, keepdims=True)",
        "scores",
        xla_form("linear_decisions-near-CPU"),
    ),
    Fault(
        "distances are expanded however far away a class is",
        "ops/distances/xla.py",
        "32 * d)",
        "jnp.inf)",
        xla_form("distances-far-CPU"),
    ),
    Fault(
        "rows sorted by their gaps are not put back",
        "ops/runtime/gaps.py",
        "lambda a: a[place]",
        "lambda a: a",
        xla_form("fill_gaps-many_gaps-CPU"),
    ),
    Fault(
        "the gaps' conditional covariance ignores the weights",
        "ops/expected_sums/xla.py",
        "w[None, None] * given.covariance",
        "given.covariance",
        xla_form("expected_sums-gaps-GPU"),
    ),
    Fault(
        "the estimator's log-determinant has half its derivative",
        "solvers/estimator.py",
        "diagonal(change).sum(1)",
        "diagonal(change).sum(1) / 2",
        "tests/linalg/test_rank.py::test_derivatives_with_a_redundant_column",
    ),
    Fault(
        "the estimator reports nothing when it may not refine",
        "solvers/estimator.py",
        "[] if refine else",
        "[] if True else",
        "tests/solvers/test_estimator.py::test_without_refining_a_fit_is_right_or_names_the_option[deficient-normal]",
    ),
    Fault(
        "the estimator accepts any first pass that it can factor",
        "solvers/factoring.py",
        "(noise + margin, noise)",
        "(0 * margin, noise)",
        "tests/linalg/test_rank.py::test_normals_match_an_svd_in_any_column_order"
        "[float32-one huge row]",
    ),
    Fault(
        "the rank rule takes a second pass for no better than the first",
        "linalg/rank.py",
        "resolution(variance) ** passes * variance",
        "resolution(variance) * variance",
        "tests/linalg/test_rank.py::test_classifiers_match_an_svd_in_any_column_order[linear-float32-decaying]",
    ),
    Fault(
        "the rank rule sees no swamped column",
        "solvers/refinement.py",
        "involved & (second.hidden_steps > 0)",
        "involved & False",
        "tests/linalg/test_rank.py::test_a_row_too_huge_to_see_past_is_named[-1000000000.0]",
    ),
    Fault(
        "regression's guard on the dual solution is gone",
        "models/regression/dual.py",
        "~(unmet <= slack)",
        "False",
        "tests/models/regression/test_fitting.py::test_a_dual_solution_that_misses_the_normal_equations_has_a_status",
    ),
    Fault(
        "regression's guard on null directions is gone",
        "models/regression/normal_equations.py",
        "return (null & (explained",
        "return (False & (explained",
        "tests/models/regression/test_fitting.py::test_moments_of_a_small_direction_that_the_target_follows_have_a_status",
    ),
    Fault(
        "the mixture's floor follows the farthest rows",
        "solvers/regularisation.py",
        "jnp.square(extents))",
        "jnp.inf)",
        "tests/models/mixture/test_em.py::test_a_far_component_does_not_widen_the_others[naive_bayes-999999999-0]",
    ),
    Fault(
        "the loader takes format 2's row scales for shares",
        "io/save/migration.py",
        "jnp.square(old.row_scales)",
        "old.row_scales",
        "tests/io/save/test_archive.py::test_low_rank_files_hold_the_densities_of_their_rows[normal-format-2-low-rank]",
    ),
]


def run_tests(tree, tests):
    """Run ``tests`` on the copy at ``tree``. Returns pytest's counts of them, and its output."""
    report = tree / "report.xml"
    report.unlink(missing_ok=True)
    run = subprocess.run(
        [sys.executable, "-c", PYTEST_ON_THE_COPY, "-q", "-rs", f"--junitxml={report}", *tests],
        cwd=tree,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # stale bytecode could hide an edit
        capture_output=True,
        text=True,
    )
    counts = ElementTree.parse(report).find("testsuite").attrib if report.exists() else {}
    kinds = ("tests", "failures", "errors", "skipped")
    return {kind: int(counts.get(kind, 0)) for kind in kinds}, run.stdout + run.stderr


def verdict(fault, tree):
    """Plant ``fault``, run its test, and mend the file. Only a failed assertion is a catch."""
    file = tree / "mvjax" / "_src" / fault.file
    source = file.read_text("utf-8")
    if source.count(fault.right) != 1:
        return "outdated"
    file.write_text(source.replace(fault.right, fault.wrong), "utf-8")
    counts, output = run_tests(tree, [fault.test])
    file.write_text(source, "utf-8")
    if counts["skipped"]:
        return "skipped"
    if counts["failures"] and ("AssertionError" in output or "DID NOT RAISE" in output):
        return "caught"
    return "crashed" if counts["failures"] or counts["errors"] or not counts["tests"] else "missed"


def main(word=""):
    faults = [fault for fault in FAULTS if word in fault.name]
    if not faults:
        sys.exit(f"No fault has {word!r} in its name.")
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        for name in ("mvjax", "tests", "benchmarks"):
            shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("conftest.py", "pyproject.toml"):
            shutil.copy(ROOT / name, tree)
        counts, output = run_tests(tree, sorted({fault.test for fault in faults}))
        if counts["failures"] or counts["errors"] or not counts["tests"]:
            sys.exit(f"{output}\nThe tests must pass before any fault is planted.")
        outcomes = []
        for fault in faults:
            outcome = verdict(fault, tree)
            outcomes.append(outcome)
            print(f"{outcome:9}{fault.file}: {fault.name}", flush=True)
    caught, skipped = outcomes.count("caught"), outcomes.count("skipped")
    print(f"Of {len(faults)} faults, {caught} were caught, and {skipped} need a newer JAX.")
    sys.exit(caught + skipped < len(faults))


if __name__ == "__main__":
    main(*sys.argv[1:])
