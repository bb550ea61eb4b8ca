"""When a tuning record's verdicts lapse, and that those of the shipped records have not."""

import json
import shutil

import jax
import pytest

from mvjax._src.ops.runtime import hopper, tuning_records
from mvjax.tune.workloads import PASSES

CHIP = "Imaginary GPU"
FITS, SCORES, SPLIT = "class_sums(a)", "distances(a)", "distances(b)"
WINNERS = {
    FITS: tuning_records.Winner("fit", "mosaic", "", 1, 2),
    SCORES: tuning_records.Winner("scores", "mosaic", "", 1, 2),
    SPLIT: tuning_records.Winner("wide scores", "split", "", 1, 2),
    "affine(a)": tuning_records.Winner("planes", "xla", "", 1, 2),
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the source to edit, with a shipped record that was made from it."""
    for folder in "ops", "linalg":
        shutil.copytree(tuning_records.PACKAGE / folder, tmp_path / folder)
    monkeypatch.setattr(tuning_records, "PACKAGE", tmp_path)
    monkeypatch.setattr(tuning_records, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setenv("MVJAX_CACHE_DIR", str(tmp_path / "shipped"))
    use_jax(monkeypatch, hopper.MIN_JAX)
    tried = {tuning_records.trial_label(winner.job, "xla", 0): "" for winner in WINNERS.values()}
    tuning_records.save(tuning_records.new_record(CHIP)._replace(winners=WINNERS, tried=tried))
    return tmp_path


def use_jax(monkeypatch, version):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(jax, "__version__", ".".join(map(str, version)))


def reloaded():
    tuning_records.source_digest.cache_clear()
    return tuning_records.load(tuning_records.user_path(CHIP), CHIP)


def edit(path, old, new):
    source = path.read_text("utf-8")
    assert old in source
    path.write_text(source.replace(old, new, 1), "utf-8")


@pytest.mark.filterwarnings("error")  # a shipped record lapses in silence
class TestLapsing:
    @pytest.mark.parametrize(
        ("file", "lapsed"),
        [
            ("ops/class_sums/hopper_kernel.py", {FITS}),
            ("ops/runtime/hopper/scoring_weights.py", {SCORES}),
            ("ops/runtime/split.py", {SPLIT}),
            ("linalg/halves.py", {SCORES, SPLIT}),
            ("ops/runtime/dispatch.py", set()),
            ("ops/distances/xla.py", set()),
        ],
    )
    def test_an_edit_costs_only_the_kernels_that_it_touches(self, package, file, lapsed):
        edit(package / file, "\ndef ", "\nchanged = True\ndef ")
        record = reloaded()
        assert WINNERS.keys() - record.winners.keys() == lapsed
        assert len(record.tried) == len(record.winners)

    @pytest.mark.parametrize(("old", "new"), [("GROUP = 32", "GROUP = 33"), ("else 0", "else 0.0")])
    def test_a_constant_counts(self, package, old, new):
        edit(package / "ops/class_sums/hopper_tiles.py", old, new)
        assert FITS not in reloaded().winners

    def test_words_imports_and_layout_do_not_count(self, package):
        path = package / "ops/class_sums/hopper_tiles.py"
        edit(path, '"""', '"""Other words. ')
        edit(path, "\nTILE = 64", "\nimport os\n\nTILE = (\n    64  # a comment\n)")
        assert reloaded().winners == WINNERS

    @pytest.mark.parametrize(
        ("version", "lapsed"),
        [
            ((0, 10, 2), {FITS, SCORES}),
            ((*hopper.NEWEST_CHECKED_JAX, 9), set()),
            ((9, 0, 0), {FITS, SCORES}),
        ],
    )
    @pytest.mark.usefixtures("package")
    def test_hopper_kernels_need_a_jax_that_builds_them(self, monkeypatch, version, lapsed):
        use_jax(monkeypatch, version)
        assert WINNERS.keys() - reloaded().winners.keys() == lapsed

    @pytest.mark.usefixtures("package")
    def test_a_record_made_under_a_later_jax_holds_there(self, monkeypatch):
        use_jax(monkeypatch, (9, 0, 0))
        tuning_records.save(tuning_records.new_record(CHIP)._replace(winners=WINNERS))
        assert reloaded().winners == WINNERS


@pytest.mark.quick
def test_every_gpu_kernel_and_kernel_file_is_listed(monkeypatch):
    use_jax(monkeypatch, hopper.MIN_JAX)
    choices = [choice for each in PASSES.values() for choice in each.planner.choices("NVIDIA H100")]
    assert {f"{c.pass_name} {c.form}" for c in choices if c.form != "xla"} == {
        *tuning_records.SOURCES
    }
    patterns = {pattern for each in tuning_records.SOURCES.values() for pattern in each}
    files = [set(tuning_records.PACKAGE.glob(pattern)) for pattern in patterns]
    assert all(files)
    assert set().union(*files) >= {
        path
        for path in tuning_records.PACKAGE.glob("ops/**/[a-z]*.py")
        if "hopper" in "".join(path.parts[-2:])
    }


@pytest.mark.quick
@pytest.mark.parametrize(
    "path", sorted(tuning_records.SHIPPED.glob("*.json")), ids=lambda p: p.stem
)
def test_a_shipped_record_is_up_to_date(path, monkeypatch):
    """If this fails, tune on that chip and ship the new record, or take its lapsed winners out."""
    use_jax(monkeypatch, hopper.MIN_JAX)
    stored = json.loads(path.read_text("utf-8"))
    chip = stored["chip"]
    assert path.name == tuning_records.user_path(chip).name
    assert stored["winners"]
    assert tuning_records.winners_at.__wrapped__(path, chip).keys() == stored["winners"].keys()
    for problem, winner in stored["winners"].items():
        choices = PASSES[problem.partition("(")[0]].planner.choices(chip)
        assert (winner["form"], winner["config"]) in [(c.form, repr(c.config)) for c in choices]
