import json
import os
import subprocess
import sys
import time

import pytest
from support import ROOT

from benchmarks.gpu import JOBS, Variant, run_all, variants


@pytest.mark.slow
def test_the_rehearsal_checks_every_job(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    lines = json.loads((tmp_path / "gpu.json").read_text())
    assert [line for line in lines if "failed" in line] == []
    for by in "mvjax, xla", "plain JAX":
        assert {line["job"] for line in lines if line["by"] == by and line["accurate"]} >= {*JOBS}
    timed = [line for line in lines if "error" in line]
    assert all(line["queued"] > 0 and line["alone"] > 0 for line in timed)
    assert any("K = 100" in line["job"] and line["accurate"] for line in timed)
    assert "a rehearsal, not a measurement" in lines[0]["note"]
    assert len((tmp_path / "gpu.md").read_text().splitlines()) == len(lines) + 2


@pytest.mark.slow
def test_a_variant_that_raises_dies_or_hangs_costs_only_its_line():
    calls = [
        Variant("raises", "", int, ("x",)),
        Variant("dies", "", os._exit, (1,)),
        Variant("works", "", dict, ([("note", "fine")],)),
    ]
    raises, dies, works = run_all(calls)
    (hangs,) = run_all([Variant("hangs", "", time.sleep, (60,))], patience=0.1)
    assert raises["failed"].startswith("ValueError")
    assert (dies["failed"], hangs["failed"], works["note"]) == (
        "the process died",
        "timed out",
        "fine",
    )


@pytest.mark.slow
def test_the_full_report_has_the_wide_shapes():
    sizes = {variant.job.partition(" × ")[2] for variant in variants(small=False)}
    assert sizes >= {"512, K = 16", "768, K = 1,000"}


@pytest.mark.slow
def test_variants_past_the_deadline_are_skipped():
    lines = run_all([Variant("slow", "", time.sleep, (60,))] * 2, seconds=0.1)
    assert [line["skipped"] for line in lines] == ["out of time"] * 2
