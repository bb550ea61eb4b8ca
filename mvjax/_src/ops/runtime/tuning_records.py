"""Tuning records: which implementations one chip has shown to be right and fastest.

``python -m mvjax.tune`` writes the user's record, and the dispatcher reads it. A record only names
implementations and configs that the package already has, so nothing in one is ever run or
evaluated.

The verdict on a kernel lapses when that kernel's own source changes, and leaves the others alone.
"""

import ast
import functools
import hashlib
import json
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import platformdirs

from mvjax._src.core import watched_files
from mvjax._src.ops.runtime import hopper

MIN_ROWS, MIN_ENTRIES = 2**15, 2**21
"""The tuner times large batches, which say nothing about fewer rows a device than this."""

SHIPPED = Path(__file__).with_name("records")
"""The folder for records that come with the package."""

PACKAGE = Path(__file__).parents[2]

_SPLIT = "ops/runtime/split.py", "linalg/halves.py"
_SCORING = "ops/runtime/hopper/scoring*.py", "linalg/halves.py"
_AFFINE = *_SCORING, "ops/affine/hopper.py"

SOURCES: dict[str, tuple[str, ...]] = {
    "affine mosaic": _AFFINE,
    "class_sums mosaic": ("ops/class_sums/hopper*.py",),
    "distances mosaic": (*_SCORING, "ops/distances/hopper.py"),
    "distances split": _SPLIT,
    "linear_decisions mosaic": (*_AFFINE, "ops/linear_decisions/hopper.py"),
    "linear_decisions split": _SPLIT,
}
"""Each GPU kernel's files in :data:`PACKAGE`, by its pass's name and its own."""


class Winner(NamedTuple):
    """The fastest implementation that passed its checks on a kind of problem.

    Attributes:
        job: The tuner's name for the call that stood for this kind of problem.
        form, config: The implementation's name, and the ``repr`` of its config.
        seconds, default_seconds: What that call took in this implementation, and in the default
            one.
    """

    job: str
    form: str
    config: str
    seconds: float
    default_seconds: float


class TuningRecord(NamedTuple):
    """What tuning found.

    Attributes:
        chip, jax: The chip's name, and the version of JAX that last added to the record.
        kernels: The :func:`fingerprint` that each kernel had when it was tried.
        winners: The winner for each kind of problem, which may be the default implementation.
        tried: The outcome of each finished trial, so that a later run can go on from there.
    """

    chip: str
    jax: str
    kernels: dict[str, str]
    winners: dict[str, Winner]
    tried: dict[str, str]


def new_record(chip: str) -> TuningRecord:
    """An empty record for this chip, this JAX and this mvjax."""
    return TuningRecord(chip, jax.__version__, {k: fingerprint(k) for k in SOURCES}, {}, {})


def fingerprint(kernel: str) -> str:
    """What a verdict on one of :data:`SOURCES` depends on.

    That is its source. Pallas's interface is unstable, so a verdict on a Hopper kernel passes
    only between the releases of JAX that are known to build it.
    """
    digest = source_digest(PACKAGE, SOURCES[kernel])
    if kernel.endswith(" mosaic") and not hopper.is_known_to_build():
        return f"{digest} under JAX {jax.__version__}"
    return digest


@functools.cache
def source_digest(package: Path, patterns: tuple[str, ...]) -> str:
    """A digest of these files, less their comments, docstrings, imports and layout."""
    paths = [path for pattern in patterns for path in sorted(package.glob(pattern))]
    code = [_code_in(ast.parse(path.read_text("utf-8"))) for path in paths]
    return hashlib.sha256(ascii(code).encode()).hexdigest()[:16]


def _code_in(node: object) -> object:
    """A syntax tree as lists. Empty fields are left out, since each Python adds some."""
    if isinstance(node, list):
        return [_code_in(each) for each in node if not _is_import_or_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return [type(node).__name__, *([name, _code_in(value)] for name, value in fields)]


def _is_import_or_docstring(node: object) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Import | ast.ImportFrom)


def user_path(chip: str) -> Path:
    """Where the user's record for this chip lies. MVJAX_CACHE_DIR overrides the folder."""
    folder = os.environ.get("MVJAX_CACHE_DIR") or platformdirs.user_cache_dir("mvjax")
    return Path(folder) / f"{re.sub(r'[^a-z0-9]+', '-', chip.lower())}.json"


def save(record: TuningRecord) -> None:
    """Replace the user's record in one step, so that no reader sees half of it."""
    path = user_path(record.chip)
    path.parent.mkdir(parents=True, exist_ok=True)
    winners = {problem: winner._asdict() for problem, winner in record.winners.items()}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_text(json.dumps(record._asdict() | {"winners": winners}, indent=1), "utf-8")
        draft.replace(path)
    winners_at.cache_clear()
    watched_files.notice_changes()


def load(path: Path, chip: str) -> TuningRecord | None:
    """What still holds of the record at ``path``.

    It is None if there is no record or, with a warning, if it is damaged or another chip's.
    """
    try:
        record = _parse(path.read_text("utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        warn_ignored(f"the tuning record {path}", f"it is damaged ({error})")
        return None
    if record.chip != chip:
        warn_ignored(f"the tuning record {path}", f"it was made for {record.chip}")
        return None
    current = _without_lapsed_verdicts(record)
    # A shipped verdict lapses only under another JAX, which is no fault of the user's.
    if (lapsed := len(record.winners) - len(current.winners)) and path.parent != SHIPPED:
        warn_ignored(f"{lapsed} of the winners in {path}", "their kernels, or JAX, have changed")
    return current


def _without_lapsed_verdicts(record: TuningRecord) -> TuningRecord:
    """The record less the wins and trials of changed kernels, and all trials of jobs they won."""
    current = new_record(record.chip)
    changed = {name for name, now in current.kernels.items() if record.kernels.get(name) != now}
    forms_to_retry, jobs_to_retry = {name.split()[1] for name in changed}, set()
    for problem, winner in record.winners.items():
        if f"{problem.partition('(')[0]} {winner.form}" in changed:
            jobs_to_retry.add(winner.job)
        else:
            current.winners[problem] = winner
    for label, note in record.tried.items():
        job, _, trial = label.partition(", ")
        if job not in jobs_to_retry and trial.partition(" ")[0] not in forms_to_retry:
            current.tried[label] = note
    return current


def trial_label(job: str, form: str, config_number: int) -> str:
    """The key of one trial in a record's ``tried``."""
    return f"{job}, {form} config {config_number}"


def winners(chip: str) -> dict[str, Winner]:
    """The winners for this chip by kind of problem. The user's take the place of shipped ones."""
    path = user_path(chip)
    return winners_at(SHIPPED / path.name, chip) | winners_at(path, chip, watched_files.watch(path))


@functools.cache
def winners_at(path: Path, chip: str, written_at: int = 0) -> dict[str, Winner]:
    """The winners in one file, which is read once for each time that it is written."""
    record = load(path, chip)
    return record.winners if record else {}


def warn_ignored(what: str, why: str) -> None:
    """Tell the user that a tuning record is not being used, and how to replace it."""
    remedy = "`python -m mvjax.tune --fresh` makes a new record."
    warnings.warn(f"mvjax is ignoring {what}: {why}. {remedy}", stacklevel=2)


def _parse(text: str) -> TuningRecord:
    record = TuningRecord(**json.loads(text))
    found = {problem: Winner(**fields) for problem, fields in record.winners.items()}  # type: ignore[arg-type]
    words = [*record.kernels.values(), *record.tried.values()]
    words += [word for winner in found.values() for word in winner[:3]]
    if not all(isinstance(word, str) for word in words):
        raise TypeError("a name is not a string")
    if not all(0 < winner.seconds <= winner.default_seconds for winner in found.values()):
        raise ValueError("a winner's time is not between zero and the default's")
    return record._replace(winners=found)
