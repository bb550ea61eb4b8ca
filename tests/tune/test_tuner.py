"""The tuner, its records, and the dispatcher's trust in them. The chips here are only names."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mvjax as mv
from mvjax._src.core.compiled import compiled
from mvjax._src.core.options import Choice, pinned
from mvjax._src.io import staging
from mvjax._src.ops.affine import Affine
from mvjax._src.ops.class_sums import Preconditioner, SumsAbout
from mvjax._src.ops.runtime import tuning_records
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.config import GPU
from mvjax._src.ops.runtime.kernel import Kernel
from mvjax.bench import machine
from mvjax.tune import __main__ as command
from mvjax.tune import search, trials
from mvjax.tune.worker import CallFailedError, OutOfTimeError
from mvjax.tune.workloads import PASSES, WORKLOADS

CHIP = "Imaginary GPU"
PROBLEM = "affine(values, 2-64 columns, 17-64 features, float32)"


class Tiles(NamedTuple):
    rows: int
    interpret: object = None


def marked(operands, rows, config):
    """A kernel that shows in a program's text."""
    return jnp.tanh(rows[:, :3])


KERNEL = Kernel(
    name="mosaic",
    needs="an even width",
    supports=lambda operands, X: X.shape[1] % 2 == 0,
    runs_on=lambda chip: chip == CHIP,
    configs=(Tiles(64), Tiles(128)),
    run=marked,
)
PROBE = dataclasses.replace(PASSES["affine"], kernels=(KERNEL,))


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("MVJAX_CACHE_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(tuning_records, "SHIPPED", tmp_path / "shipped")


@contextlib.contextmanager
def on(chip):
    device = jax.sharding.AbstractDevice(chip, None, "cpu" if chip == "cpu" else "gpu")
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    ):
        yield


def call(n=2**16, d=32, dtype="float32", output="values"):
    operands = Affine(centre=jnp.zeros(d, dtype), matrix=jnp.ones((d, 3), dtype), output=output)
    return PROBE(operands, jnp.zeros((n, d), dtype))


def plan(chip=CHIP, **problem):
    with on(chip):
        (only,) = mv.explain(call, **problem)
    return only


def record_a_winner(config=KERNEL.configs[1]):
    record = tuning_records.new_record(CHIP)
    record.winners[PROBLEM] = tuning_records.Winner("job", "mosaic", repr(config), 1.0, 4.0)
    tuning_records.save(record)
    return tuning_records.user_path(CHIP)


class TestTrust:
    def test_without_a_record_the_default_runs(self):
        assert plan()[1:3] == ("xla", GPU)
        assert "python -m mvjax.tune" in plan().reason

    def test_a_tpu_is_not_sent_to_the_tuner(self):
        assert plan("TPU v5 lite").reason == "it is the only one for a TPU"

    def test_a_record_turns_its_winner_on(self):
        record_a_winner()
        assert plan()[1:3] == ("mosaic", Tiles(128))
        assert "4.0 times as fast" in plan().reason

    def test_a_record_that_another_process_writes_or_deletes_reaches_compiled_functions(self):
        path, traced = record_a_winner(), compiled()(lambda X: call())
        written = path.read_text("utf-8")
        for text, form in (written, "mosaic"), (None, "xla"), (written, "mosaic"):
            path.write_text(text, "utf-8") if text else path.unlink()
            with on(CHIP):
                assert [plan.form for plan in mv.explain(traced, 0.0)] == [form]

    def test_a_record_covers_a_chunk_of_wide_host_rows(self):
        n = staging.chunk_rows(np.empty((10**6, 128), np.float32))
        assert n < tuning_records.MIN_ROWS
        assert "rows or more" not in plan(n=n, d=128).reason

    def test_a_shipped_record_serves_until_the_user_has_one(self):
        record_a_winner().parent.rename(tuning_records.SHIPPED)
        assert plan().config == Tiles(128)
        record_a_winner(Tiles(64))
        assert plan().config == Tiles(64)

    @pytest.mark.parametrize(
        ("problem", "reason"),
        [
            ({"chip": "Another GPU"}, "no tuning record covers Another GPU"),
            ({"d": 200}, "does not cover"),
            ({"output": "labels"}, "does not cover"),
            ({"dtype": "float64"}, "does not cover"),
            ({"n": 10_000}, "rows or more"),
            ({"d": 33}, "an even width"),
        ],
    )
    def test_a_record_covers_only_its_own_kind_of_problem(self, problem, reason):
        record_a_winner()
        assert plan(**problem).form == "xla"
        assert reason in plan(**problem).reason

    @pytest.mark.parametrize("options", [{"kernels": "xla"}, {"products": "tf32"}])
    def test_options_come_before_a_record(self, options):
        record_a_winner()
        with mv.options(**options):
            assert plan().form == "xla"

    @pytest.mark.parametrize(
        "change",
        [
            b"",
            b"[]",
            b"\xff\xfe",
            {"chip": "Another GPU"},
            {"kernels": {"affine mosaic": "0"}},
            {"kernels": "0"},
            {"winners": []},
            {"tried": 3},
            {"winners": {PROBLEM: {"form": "mosaic"}}},
            {"winners": {PROBLEM: tuning_records.Winner("", "mosaic", "Tiles(7)", 1, 2)._asdict()}},
            {"winners": {PROBLEM: tuning_records.Winner("", "mosaic", "", 0, 2)._asdict()}},
            {"winners": {PROBLEM: tuning_records.Winner("", [], "", 1, 2)._asdict()}},
        ],
    )
    def test_a_damaged_or_foreign_record_is_ignored_with_a_warning(self, change):
        path = record_a_winner()
        if isinstance(change, dict):
            change = json.dumps(json.loads(path.read_text()) | change).encode()
        path.write_bytes(change)
        with pytest.warns(UserWarning, match="mvjax is ignoring"):
            assert plan()[1:3] == ("xla", GPU)

    def test_a_cpu_reads_no_record(self, monkeypatch):
        monkeypatch.setattr(tuning_records, "winners", pytest.fail)
        assert plan("cpu").reason == "the pass has no native kernel"

    @pytest.mark.parametrize("platform", ["cuda", "rocm", "cpu"])
    def test_only_cuda_gets_a_cuda_kernel(self, platform):
        record_a_winner()
        with on(CHIP):
            program = jax.jit(lambda: call()).trace().lower(lowering_platforms=(platform,))
        assert ("tanh" in program.as_text()) == (platform == "cuda")


class TestAskingForAKernel:
    def test_fused_needs_no_record_and_gives_way(self):
        with mv.options(fused=True):
            assert (plan().form, plan(d=33).form) == ("mosaic", "xla")
            assert "an even width" in plan(d=33).reason

    def test_a_named_kernel_that_cannot_serve_raises(self):
        with mv.options(kernels="mosaic"), pytest.raises(ValueError, match="an even width"):
            plan(d=33)

    def test_a_pinned_kernel_gives_way(self):
        with pinned(Choice("affine", "mosaic", Tiles(128))):
            assert (plan().form, plan(d=33).form) == ("mosaic", "xla")

    @pytest.mark.parametrize(
        ("options", "second_pass", "form"),
        [
            ({"kernels": "mosaic"}, False, "mosaic"),
            ({"kernels": "mosaic"}, True, "xla"),
            ({"fused": True}, False, "xla"),
        ],
    )
    def test_fits(self, options, second_pass, form):
        kernel = dataclasses.replace(
            KERNEL,
            supports=lambda about, _: about.preconditioner is None,
            run=lambda about, batch, config: PASSES["class_sums"].xla(about, batch, GPU),
        )
        sums = dataclasses.replace(PASSES["class_sums"], kernels=(kernel,))
        preconditioner = Preconditioner(bases=jnp.eye(2)[None]) if second_pass else None
        about = SumsAbout(centres=jnp.zeros((1, 2)), preconditioner=preconditioner)
        with mv.options(**options), on(CHIP):
            (only,) = mv.explain(lambda: sums(about, Batch(jnp.zeros((300, 2)))))
        assert only.form == form


class ScriptedWorker:
    """Answers each trial from a list: seconds, None for a wrong result, or an error to raise."""

    def __init__(self, *script):
        self.script, self.asked = list(script), []

    def call(self, function, *args):
        if function is machine.describe:
            return machine.describe()._replace(platform="gpu", device=CHIP)
        _, choice, to_beat, _ = args
        self.asked.append(choice.config)
        if isinstance(step := self.script.pop(0) if self.script else 9.0, Exception):
            raise step
        if step is None or step > (to_beat or step):
            return trials.Outcome("no faster" if step else "WRONG")
        return trials.Outcome("right", PROBLEM, step)


class TestSearch:
    @pytest.fixture(autouse=True)
    def _probe(self, monkeypatch):
        monkeypatch.setitem(PASSES, "affine", PROBE)

    def tune(self, worker, rehearsal=False):
        return command.tune(worker, ["linear-scores"], fresh=False, rehearsal=rehearsal)

    @pytest.mark.parametrize(
        ("result", "form", "clean"),
        [
            (1.0, "mosaic", True),
            (3.99, "xla", True),
            (None, "xla", False),
            (CallFailedError("the process died"), "xla", False),
        ],
    )
    def test_only_a_right_and_faster_form_wins(self, result, form, clean):
        assert self.tune(ScriptedWorker(4.0, result)) == clean
        assert plan().form == form

    def test_any_right_form_beats_a_wrong_default(self):
        assert not self.tune(ScriptedWorker(None, 5.0))
        assert plan().form == "mosaic"

    def test_nothing_wins_without_the_defaults_time(self):
        worker = ScriptedWorker(CallFailedError("timed out"), 1.0)
        self.tune(worker)
        assert (worker.asked, tuning_records.winners(CHIP)) == ([GPU], {})

    def test_a_second_run_goes_on_from_the_first(self):
        first, second = ScriptedWorker(4.0, 2.0, OutOfTimeError()), ScriptedWorker()
        self.tune(first)
        assert plan().config == Tiles(64)
        self.tune(second)
        assert second.asked[0] == first.asked[-1]
        assert {*first.asked, *second.asked} == {
            choice.config for choice in PROBE.planner.choices()
        }

    def test_a_changed_kernel_is_tried_again(self, monkeypatch):
        self.tune(ScriptedWorker(4.0, 1.0))
        monkeypatch.setitem(tuning_records.SOURCES, "affine mosaic", ("ops/runtime/split.py",))
        with pytest.warns(UserWarning, match="have changed"):
            self.tune(ScriptedWorker(4.0, 2.0))
        assert "2.0 times as fast" in plan().reason

    def test_a_rehearsal_records_nothing_even_on_a_gpu(self, tmp_path):
        assert self.tune(ScriptedWorker(4.0, 1.0), rehearsal=True)
        assert list(tmp_path.iterdir()) == []

    def test_every_form_is_tried_before_any_second_config(self):
        jobs = dict.fromkeys("ab", WORKLOADS["linear-scores"])
        order = [(name, choice.form) for name, choice in search.schedule(jobs, CHIP, True)]
        assert order[:4] == [("a", "xla"), ("a", "mosaic"), ("b", "xla"), ("b", "mosaic")]


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda X: X, "right"),
        (lambda X: jax.lax.reduce_precision(X, 8, 10), "WRONG"),
        (jnp.nan_to_num, "WRONG"),
    ],
    ids=["none", "tf32", "hides NaN"],
)
def test_a_trial_catches_a_faulty_form(monkeypatch, fault, verdict):
    kernel = dataclasses.replace(
        KERNEL,
        supports=lambda *_: True,
        configs=(fault,),
        run=lambda operands, X, config: PROBE.reference(operands, config(X)),
    )
    probe = dataclasses.replace(PROBE, kernels=(kernel,))
    monkeypatch.setattr("mvjax._src.models.discriminant.scores.affine", probe)
    job, choice = WORKLOADS["linear-scores"].in_miniature(), Choice("affine", "mosaic", fault)
    outcome = trials.trial(job, choice, seconds_to_beat=60, rehearsal=False)
    assert outcome.note.startswith(verdict)
    assert (outcome.seconds is not None) == (verdict == "right")


def test_a_trial_catches_a_faulty_default(monkeypatch):
    def rough(operands, X, config):
        return PROBE.reference(operands, jax.lax.reduce_precision(X, 8, 10))

    monkeypatch.setattr(
        "mvjax._src.models.discriminant.scores.affine", dataclasses.replace(PROBE, xla=rough)
    )
    job, choice = WORKLOADS["linear-scores"].in_miniature(), Choice("affine", "xla", GPU)
    outcome = trials.trial(job, choice, seconds_to_beat=None, rehearsal=False)
    assert (outcome.note[:5], outcome.seconds) == ("WRONG", None)


def run_command(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    line = [sys.executable, "-m", "mvjax.tune", *arguments]
    return subprocess.run(line, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_command_rehearses_and_records_nothing(tmp_path):
    done = run_command("--rehearse", "naive-bayes-fit")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "xla config 1: right: not timed" in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_command_refuses_to_tune_a_cpu(tmp_path):
    done = run_command()
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "JAX sees no GPU" in done.stderr
