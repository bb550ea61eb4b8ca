"""Tuning records: which forms one chip has shown to be right and fastest, under one JAX.

``python -m mvjax.tune`` writes the user's record, and the dispatcher reads it. A record only names
forms and configs that the package already has, so nothing in one is ever run or evaluated.
"""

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

MIN_ROWS, MIN_ENTRIES = 2**15, 2**21
"""Forms are timed on large batches, which say nothing about fewer rows a device than this."""

SHIPPED = Path(__file__).with_name("records")
"""The folder for records that come with the package."""

_TUNED_CODE = "_passes", "_rows", "_linalg"


class Winner(NamedTuple):
    """The fastest form that passed its checks on a kind of problem.

    Attributes:
        job: The tuner's name for the call that stood for this kind of problem.
        form, config: The form's name, and the ``repr`` of its config.
        seconds, default_seconds: What that call took in this form, and in the default one.
    """

    job: str
    form: str
    config: str
    seconds: float
    default_seconds: float


class TuningRecord(NamedTuple):
    """What tuning found.

    Attributes:
        chip, jax, code: The chip's name, JAX's version and mvjax's fingerprint when it was made.
        winners: The winner for each kind of problem, which may be the default form.
        tried: The outcome of each finished trial, so that a later run can go on from there.
    """

    chip: str
    jax: str
    code: str
    winners: dict[str, Winner]
    tried: dict[str, str]


def new_record(chip: str) -> TuningRecord:
    """An empty record for this chip, this JAX and this mvjax."""
    return TuningRecord(chip, jax.__version__, fingerprint(), {}, {})


@functools.cache
def fingerprint() -> str:
    """A digest of the source of every form, so that evidence lapses when the code changes."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder in _TUNED_CODE:
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_text("utf-8").encode())
    return digest.hexdigest()[:16]


def user_path(chip: str) -> Path:
    """Where the user's record for this chip and JAX lies. MVJAX_CACHE_DIR overrides the folder."""
    folder = os.environ.get("MVJAX_CACHE_DIR") or platformdirs.user_cache_dir("mvjax")
    return Path(folder) / f"{re.sub(r'[^a-z0-9]+', '-', chip.lower())}-jax-{jax.__version__}.json"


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


def load(path: Path, chip: str) -> TuningRecord | None:
    """The record at ``path``; None if there is none or, with a warning, if it is of no use here."""
    try:
        record = _parse(path.read_text("utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        warn_ignored(f"the tuning record {path}", f"it is damaged ({error})")
        return None
    if (record.chip, record.jax, record.code) != (chip, jax.__version__, fingerprint()):
        made_for = f"{record.chip}, JAX {record.jax} and mvjax code {record.code}"
        warn_ignored(f"the tuning record {path}", f"it was made for {made_for}")
        return None
    return record


def winners(chip: str) -> dict[str, Winner]:
    """The winners for this chip by kind of problem. The user's take the place of shipped ones."""
    path = user_path(chip)
    return winners_at(SHIPPED / path.name, chip) | winners_at(path, chip)


@functools.cache
def winners_at(path: Path, chip: str) -> dict[str, Winner]:
    """The winners in one file, which a process reads once."""
    record = load(path, chip)
    return record.winners if record else {}


def warn_ignored(what: str, why: str) -> None:
    """Tell the user that some evidence is not being used, and how to replace it."""
    remedy = "`python -m mvjax.tune --fresh` makes a new record."
    warnings.warn(f"mvjax is ignoring {what}: {why}. {remedy}", stacklevel=2)


def _parse(text: str) -> TuningRecord:
    record = TuningRecord(**json.loads(text))
    found = {problem: Winner(**fields) for problem, fields in record.winners.items()}  # type: ignore[arg-type]
    words = [*record.tried.values(), *(word for winner in found.values() for word in winner[:3])]
    if not all(isinstance(word, str) for word in words):
        raise TypeError("a name is not a string")
    if not all(0 < winner.seconds <= winner.default_seconds for winner in found.values()):
        raise ValueError("a winner's time is not between zero and the default's")
    return record._replace(winners=found)
