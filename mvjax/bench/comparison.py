"""Run jobs by every contender, and compare their results and their times."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from sklearn.utils import assert_all_finite, check_array, check_consistent_length, column_or_1d

from mvjax._src.io.arrays import as_numbers, labels_in_standard_types
from mvjax._src.io.host_types import LabelsLike, RowsLike
from mvjax.bench import machine, samples
from mvjax.bench.contenders import MVJAX, WRAPPER, Entry, entries
from mvjax.bench.jobs import JOBS
from mvjax.bench.report import Report, Row
from mvjax.bench.samples import Case, Sample
from mvjax.bench.timing import Timing, first_call, measure

TOLERANCE = 1e-3
"""The :func:`difference` from which two results are not the same answer."""


def compare(
    X: RowsLike,
    y: LabelsLike | None = None,
    *,
    jobs: str | Sequence[str] | None = None,
    dtype: DTypeLike | None = None,
    seconds: float = 0.6,
    progress: bool = True,
) -> Report:
    """Time mvjax on your own rows, beside plain JAX and each installed peer.

    Fits are of these rows. Scoring jobs give every contender one model, made from them. If a
    contender fails or disagrees with mvjax, its row says so, and has no speed-up.

    Args:
        X: n × d finite rows, as an array or a data frame.
        y: Each row's label, of any type. Numbers that are not whole, or that come under five times
            each on average, are only a target for ``"least-squares"``. ``"covariance"`` and
            ``"log-density"`` need no ``y``.
        jobs: Names such as ``"linear-predict"``; by default, every job that ``y`` allows.
        dtype: float32 or float64. By default floats keep their type, and integers are float64.
        seconds: About how long to spend on each contender's warm calls.
        progress: Whether to print to stderr as each job goes on.

    Returns:
        A :class:`Report`.

    Raises:
        ValueError: If a job is unknown or needs another ``y``, or a value is not finite.
        MemoryError: If the contenders' copies of the rows cannot fit.
    """
    rows = check_array(np.asarray(as_numbers(labels_in_standard_types(X))), input_name="X")
    is_single = rows.dtype.kind == "f" and rows.itemsize <= 4
    dtype = np.dtype(("float32" if is_single else "float64") if dtype is None else dtype).name
    codes, targets = _labels_and_targets(y, len(rows))
    case = Case(len(rows), rows.shape[1], int(codes.max()) + 1, dtype)
    names, case = plan(case, jobs, seconds, has_targets=y is not None)
    return run(names, case, samples.of_rows(case, rows, codes, targets), seconds, progress)


def _labels_and_targets(y: LabelsLike | None, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Classes numbered in sorted order, or one class if there are none; and numbers to regress."""
    one_class = np.zeros(n, int)
    values = one_class if y is None else column_or_1d(labels_in_standard_types(y))
    check_consistent_length(one_class, values)
    try:
        assert_all_finite(values, input_name="y")
        codes = np.unique(values, return_inverse=True)[1]
    except TypeError as error:
        raise ValueError("y mixes types of label, or has missing ones.") from error
    if values.dtype.kind not in "fiub":
        return codes, codes
    is_target = (values % 1).any() or 5 * (codes.max() + 1) > n
    return one_class if is_target else codes, values


def plan(
    case: Case, jobs: str | Sequence[str] | None, seconds: float, has_targets: bool = True
) -> tuple[list[str], Case]:
    """Check a request before any work. Returns the jobs' names, and the case that they need."""
    if case.dtype not in ("float32", "float64"):
        raise ValueError(f"dtype must be float32 or float64; got {case.dtype}.")
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be finite, and 0 or more; got {seconds}.")
    if min(case.d, case.k) < 1 or case.n < max(case.k, 2):
        raise ValueError(f"It takes a feature, a class, two rows and a row a class; got {case}.")
    serves = {"normal": True, "least_squares": has_targets}
    allowed = [name for name, job in JOBS.items() if serves.get(job.kind, case.k > 1)]
    names = [jobs] if isinstance(jobs, str) else list(dict.fromkeys(jobs or allowed))
    for name in names:
        if name not in JOBS:
            raise ValueError(f"There is no job {name!r}. The jobs are {', '.join(JOBS)}.")
        if name not in allowed:
            needs = "a target" if name == "least-squares" else "labels of two classes or more"
            raise ValueError(f"{name} needs {needs}. These rows allow {', '.join(allowed)}.")
    # mvjax and plain JAX each hold the rows. A peer makes up to three float64 copies of them and
    # of the scores, and several of the covariances.
    n, d, k = case[:3]
    matrices = k if any(JOBS[name].kind == "quadratic" for name in names) else 1
    scores = k * any(JOBS[name].output == "labels" for name in names)
    rows = n * d * np.dtype(case.dtype).itemsize
    on_host = rows + 8 * (3 * n * (d + scores) + 6 * matrices * d * d)
    machine.require_memory(f"A comparison at {case}", on_device=3 * rows, on_host=on_host)
    return names, case._replace(shared="quadratic-predict" not in names)


def run(
    names: list[str], case: Case, sample: Sample, seconds: float, progress: bool, *only: str
) -> Report:
    """Compare all contenders, or ``only`` some, at each named job on a sample in NumPy."""

    def say(message: str) -> None:
        print(message * progress, end="", file=sys.stderr, flush=True)

    rows: list[Row] = []
    with jax.enable_x64(case.dtype == "float64"), warnings.catch_warnings(action="ignore"):
        say("Measuring the ceiling")
        ceiling = machine.ceiling(case.dtype, seconds)
        for number, name in enumerate(names, 1):
            say(f"\n[{number}/{len(names)}] {name}:")
            entered = {by: e for by, e in entries(JOBS[name]).items() if by in only or not only}
            timings, notes = _time(entered, sample, seconds, say)
            rows += _compared(name, timings, notes, ceiling.seconds(JOBS[name], case))
    say("\n")
    return Report(case, machine.describe(), ceiling, rows)


def _time(
    entered: dict[str, Entry], sample: Sample, seconds: float, say: Callable[[str], None]
) -> tuple[dict[str, Timing], dict[str, str]]:
    """The timings, with their answers, of those that work; and a note for every contender."""
    runs, timings, notes = [], {}, dict.fromkeys(entered, "")
    for by, entry in entered.items():
        say(f" {by};")
        try:
            contender = entry(sample)
            timing = first_call(contender.run)
            answer = np.asarray(contender.answer(timing.result))
        except Exception as error:  # each library has its own, and one must not end the run
            status = getattr(error, "status", None)
            notes[by] = f"{f'status {status.name}' if status else 'failed'}: {error}"
            continue
        if not np.isfinite(answer).all():
            notes[by] = "failed: its result holds NaN or infinity"
            continue
        runs.append(contender.run)
        timings[by] = timing._replace(result=answer)
    say(" warm calls")
    measure(runs, seconds, started=list(timings.values()))
    return timings, notes


def _compared(
    job: str, timings: dict[str, Timing], notes: dict[str, str], least_seconds: float
) -> Iterator[Row]:
    """Each contender's row. Only a result that agrees with mvjax's is given a ratio."""
    ours, wrapper = timings.get(MVJAX), None
    for by, note in notes.items():
        if (timing := timings.get(by)) is None:
            yield Row(job, by, note=note)
            continue
        quartiles = np.percentile(timing.calls, [25, 50, 75]).tolist()
        row = Row(job, by, timing.first, timing.best, quartiles)
        if ours is None:
            yield row._replace(note="not compared, since mvjax has no result")
            continue
        if by != MVJAX:
            differs = difference(timing.result, ours.result)
            row = row._replace(difference=differs if math.isfinite(differs) else None)
            if not differs < TOLERANCE:
                yield row._replace(note="its result differs from mvjax's")
                continue
        if by == WRAPPER:
            wrapper = timing
        elif by != MVJAX:
            row = row._replace(
                speed_up=timing.best / ours.best,
                wrapper_speed_up=timing.best / wrapper.best if wrapper else None,
                calls_to_repay=calls_to_repay(ours, timing),
                note="mvjax is slower" * (timing.best < ours.best),
            )
        yield row._replace(share_of_ceiling=least_seconds / timing.best)


def calls_to_repay(ours: Timing, theirs: Timing) -> int | None:
    """The calls from which ours have taken no longer in all; None if each of ours is slower."""
    if theirs.best <= ours.best:
        return None
    return 1 + math.ceil(max(ours.first - theirs.first, 0) / (theirs.best - ours.best))


def difference(actual: Any, expected: Any) -> float:
    """The share of labels that differ, or the relative error in norm."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.size != expected.size:
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.mean(actual.ravel() != expected.ravel()))
    exact = expected.astype(float).ravel()
    error = np.linalg.norm(actual.ravel() - exact)
    return float(error and error / np.linalg.norm(exact))
