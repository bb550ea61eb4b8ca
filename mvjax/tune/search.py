"""The order in which implementations are tried, and the rule by which one becomes the winner."""

import math
from collections.abc import Callable, Iterator

from mvjax._src.core.options import Choice
from mvjax._src.ops.runtime.tuning_records import TuningRecord, Winner, trial_label
from mvjax.tune.trials import WRONG, Outcome
from mvjax.tune.workloads import PASSES, Workload

MARGIN = 0.97
"""A challenger may take at most this share of the winner's time, so that noise decides nothing."""


def schedule(jobs: dict[str, Workload], chip: str, every_config: bool) -> list[tuple[str, Choice]]:
    """Each job's name with each choice to try on it.

    A better implementation gains far more than a better config. So each implementation's default
    comes first, on every job; then each implementation's second config, and so on.
    """
    ranked = []
    for name, (job, _) in jobs.items():
        choices = PASSES[job.pass_name].planner.choices(chip)
        for index, choice in enumerate(choices):
            rank = sum(earlier.form == choice.form for earlier in choices[:index])
            # A job that has no kernel needs its default's time only when its configs are tried.
            if index == 0 and all(other.form == choice.form for other in choices):
                rank = 1
            if every_config or rank <= (choice.form == "xla"):
                ranked.append((rank, name, choice))
    return [(name, choice) for _, name, choice in sorted(ranked, key=lambda entry: entry[0])]


def search(
    record: TuningRecord,
    trials: list[tuple[str, Choice]],
    run: Callable[[str, Choice, float | None], Outcome],
) -> Iterator[str]:
    """Make the trials that ``record`` lacks, updating it in place. Yields a line for each.

    Args:
        record: What is known so far.
        trials: As :func:`schedule` gives them.
        run: ``run(job's name, choice, seconds to beat)``; the seconds are None for the default.
    """
    for name, choice in trials:
        choices = PASSES[choice.pass_name].planner.choices()
        own = [other for other in choices if other.form == choice.form]
        label = trial_label(name, choice.form, own.index(choice))
        winner = next((each for each in record.winners.values() if each.job == name), None)
        is_default = choice == choices[0]
        # Nothing is shown faster without the default's time, but a wrong default loses to any.
        open_to_all = record.tried.get(trial_label(name, "xla", 0), "").startswith(WRONG)
        has_yardstick = winner is not None or open_to_all
        if has_yardstick if is_default else (not has_yardstick or label in record.tried):
            continue
        to_beat = MARGIN * winner.seconds if winner else None if is_default else math.inf
        outcome = run(name, choice, to_beat)
        record.tried[label] = outcome.note
        if outcome.seconds is not None:
            default_seconds = winner.default_seconds if winner else outcome.seconds
            record.winners[outcome.problem] = Winner(
                name, choice.form, repr(choice.config), outcome.seconds, default_seconds
            )
        yield f"{label}: {outcome.note}"
