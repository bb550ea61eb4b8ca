"""``compare`` on a user's rows. No test asserts a time."""

import json

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import IRIS, SPECIES

import mvjax as mv
from mvjax.bench import comparison, contenders, machine
from mvjax.bench.contenders import Contender
from mvjax.bench.jobs import JOBS
from mvjax.bench.timing import Timing

NAMES = np.array(["setosa", "versicolor", "virginica"])[SPECIES]
CONSTANT = np.c_[IRIS[:, :3], np.zeros(150)]


def compare(*args, **options):
    return mv.bench.compare(*args, **{"seconds": 0, "progress": False} | options)


def by_name(report):
    return {row.by: row for row in report.rows}


def assert_all_agree(report):
    ours, *others = report.rows
    assert (ours.by, ours.note) == ("mvjax", "")
    assert all(row.difference < 1e-7 for row in others), report
    for row in others[1:]:
        assert row.speed_up == row.best_seconds / ours.best_seconds
        assert (row.note == "mvjax is slower") == (row.speed_up < 1)


def test_a_frame_with_string_labels_is_compared_in_float64_with_no_setting_changed(capsys):
    with jax.enable_x64(False):
        report = compare(pd.DataFrame(IRIS), pd.Series(NAMES), jobs="linear-predict", progress=True)
        assert not jax.enable_x64.value
    assert report.case[:4] == (150, 4, 3, "float64")
    assert {"mvjax", "mvjax wrapper", "scikit-learn", "plain JAX"} <= {*by_name(report)}
    assert_all_agree(report)
    printed = capsys.readouterr()
    assert (printed.out, "[1/1] linear-predict" in printed.err) == ("", True)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_every_contender_agrees_at_every_job(job):
    assert_all_agree(compare(IRIS, NAMES, jobs=job))


@pytest.mark.parametrize(
    ("y", "jobs"),
    [
        (None, ["log-density", "covariance"]),
        (IRIS[:, 0], ["log-density", "covariance", "least-squares"]),
        (pl.Series(NAMES), [*JOBS]),
        (SPECIES > 0, [*JOBS]),
    ],
)
def test_the_default_jobs_are_those_that_y_allows(monkeypatch, y, jobs):
    monkeypatch.setattr(comparison, "run", lambda names, case, *_: (names, case.dtype))
    assert compare(pl.DataFrame(IRIS.astype("f")), y) == (jobs, "float32")


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((IRIS,), {"jobs": ["lineer-fit"]}, "no job 'lineer-fit'. The jobs are quadratic-predict"),
        ((IRIS,), {"jobs": "linear-fit"}, "linear-fit needs labels"),
        ((IRIS,), {"jobs": "least-squares"}, "needs a target"),
        ((IRIS, np.arange(150) % 70), {"jobs": "linear-fit"}, "needs labels"),
        ((IRIS,), {"dtype": "float16"}, "float32 or float64"),
        ((IRIS, SPECIES[1:]), {}, "inconsistent numbers of samples"),
        ((IRIS, [None, *NAMES[1:]]), {}, "missing ones"),
        ((IRIS * [1, 1, 1, np.nan],), {}, "X contains NaN"),
        ((pd.DataFrame({"name": NAMES}),), {}, "Column 'name' holds strings"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(monkeypatch, args, options, message):
    monkeypatch.setattr(comparison, "run", pytest.fail)
    with pytest.raises(ValueError, match=message):
        compare(*args, **options)


def test_a_peer_that_fails_or_disagrees_gets_a_note_and_no_speed_up(monkeypatch):
    def giving(*values):
        return lambda sample: Contender(lambda: np.array(values))

    entered = {
        "mvjax": giving(1.0, 2.0),
        "raises": lambda sample: Contender(lambda: int("a | b")),
        "NaN": giving(1.0, np.nan),
        "wrong": giving(1.0, 2.1),
        "short": giving(1.0),
        "right": giving(1.0, 2.0),
    }
    monkeypatch.setattr(comparison, "entries", lambda job: entered)
    report = compare(IRIS, jobs="covariance")
    assert [row.by for row in report.rows if row.speed_up or row.calls_to_repay] == ["right"]
    _, raises, nan, wrong, short, _ = (row.note for row in report.rows)
    assert (raises[:23], "NaN" in nan) == ("failed: invalid literal", True)
    assert wrong == short == "its result differs from mvjax's"
    assert r"'a \| b'" in str(report)
    assert len(json.loads(report.to_json(), parse_constant=pytest.fail)["results"]) == 6
    assert [text.get_text().split()[1] for text in report.chart().axes[0].texts] == ["right"]


@pytest.mark.slow
def test_a_status_is_reported_and_the_run_goes_on():
    X = np.c_[IRIS[:, :3], IRIS[:, 3] * (SPECIES > 0)]  # constant in one class
    report = compare(X, NAMES, jobs=["quadratic-fit", "quadratic-predict"])
    fits = [row for row in report.rows if row.job == "quadratic-fit"]
    assert fits[0].note.startswith("status SINGULAR_CLASS")
    assert all(row.note and row.speed_up is None for row in fits)
    assert report.rows[-1].speed_up > 0
    assert report.chart().axes[0].texts[0].get_text() == "no results agree"


@pytest.mark.slow
def test_plain_jax_fails_alone_on_a_constant_column():
    rows = by_name(compare(CONSTANT, IRIS[:, 3], jobs="least-squares"))
    assert ("NaN" in rows["plain JAX"].note, rows["plain JAX"].speed_up) == (True, None)
    assert rows["scikit-learn"].difference < 1e-6


def test_a_program_that_cannot_fit_raises_before_it_runs():
    with pytest.raises(MemoryError, match=r"needs about 4,398\.\d GB"):
        contenders.jitted(lambda a: jax.numpy.full(2**40, a), np.float32(1))()


@pytest.mark.parametrize(
    ("ours", "theirs", "calls"),
    [((10, 1), (3, 3), 5), ((9, 1), (3, 3), 4), ((2, 1), (5, 3), 1), ((1, 3), (9, 2), None)],
)
def test_calls_to_repay(ours, theirs, calls):
    timings = (Timing(first, None, [warm, warm + 1]) for first, warm in (ours, theirs))
    assert comparison.calls_to_repay(*timings) == calls


def test_the_ceiling_is_the_longer_of_arithmetic_and_reading():
    case, job = comparison.Case(10, 4, 3, "float64"), JOBS["quadratic-predict"]
    assert machine.Ceiling(1, 1e9).seconds(job, case) == 10 * 3 * 2 * (4 * 5 / 2)
    assert machine.Ceiling(1e9, 1).seconds(job, case) == 10 * 4 * 8
