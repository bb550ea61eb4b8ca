import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu import run_all
from benchmarks.gpu_variants import FITTING, SCORING, Variant


def test_the_rehearsal_checks_every_job(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--out", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    lines = json.loads((tmp_path / "gpu.json").read_text())
    assert [line for line in lines if "failed" in line] == []
    for by in "mvjax, XLA", "plain JAX":
        assert {line["job"] for line in lines if line["by"] == by and line["accurate"]} >= {
            *FITTING,
            *SCORING,
        }
    assert len((tmp_path / "gpu.md").read_text().splitlines()) == len(lines) + 2


def test_a_variant_that_raises_dies_or_hangs_costs_only_its_line():
    variants = [
        Variant("raises", "", int, ("x",)),
        Variant("dies", "", os._exit, (1,)),
        Variant("works", "", dict, ([("note", "fine")],)),
    ]
    raises, dies, works = run_all(variants)
    (hangs,) = run_all([Variant("hangs", "", time.sleep, (60,))], patience=0.1)
    assert raises["failed"].startswith("ValueError")
    assert (dies["failed"], hangs["failed"], works["note"]) == (
        "the process died",
        "timed out",
        "fine",
    )
