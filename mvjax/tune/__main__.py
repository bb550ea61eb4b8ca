"""Check each implementation against float64 on this GPU, time it, and record the winners.

`kernels="auto"` then uses the winners. A run needs no network, and
stops itself within 3 minutes. The next run goes on from where it stopped.
"""

import argparse
import os
import sys

from mvjax._src.core.options import Choice
from mvjax._src.ops.runtime import tuning_records
from mvjax.bench import machine
from mvjax.tune import search, trials
from mvjax.tune.worker import CallFailedError, OutOfTimeError, Worker
from mvjax.tune.workloads import WORKLOADS

SECONDS = 165
SECONDS_A_TRIAL = 75
REHEARSED_CHIP = "NVIDIA H100"


def parse_arguments() -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser("python -m mvjax.tune", description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", default=[*WORKLOADS], help=f"all by default: {', '.join(WORKLOADS)}")
    add("--seconds", type=float, default=SECONDS, help="when to stop (default: %(default)s)")
    add("--fresh", action="store_true", help="discard what earlier runs found")
    add("--rehearse", action="store_true", help="check tiny sizes on the CPU, and record nothing")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.jobs if name not in WORKLOADS]:
        parser.error(f"there is no job {unknown[0]!r}; the jobs are {', '.join(WORKLOADS)}")
    return arguments


def tune(worker: Worker, names: list[str], fresh: bool, rehearsal: bool) -> bool:
    """Make the trials, printing and saving each. Returns whether none was wrong or failed."""
    jobs = {n: WORKLOADS[n].in_miniature() if rehearsal else WORKLOADS[n] for n in names}
    found = worker.call(machine.describe)
    chip = found.device
    if found.platform != "gpu" and not rehearsal:
        sys.exit("JAX sees no GPU. Install mvjax[cuda13], or try the command with --rehearse.")
    path = tuning_records.user_path(chip)
    record = (
        None if fresh or rehearsal else tuning_records.load(path, chip)
    ) or tuning_records.new_record(chip)

    def run(name: str, choice: Choice, seconds_to_beat: float | None) -> trials.Outcome:
        try:
            return worker.call(trials.trial, jobs[name], choice, seconds_to_beat, rehearsal)
        except CallFailedError as failure:
            return trials.Outcome(f"FAILED: {failure}")

    print("A rehearsal on the CPU: it records nothing." if rehearsal else f"Tuning {chip}: {path}")
    planned = search.schedule(jobs, REHEARSED_CHIP if rehearsal else chip, not rehearsal)
    try:
        for line in search.search(record, planned, run):
            print(line, flush=True)
            if not rehearsal:
                tuning_records.save(record)
        print("No trial is left.")
    except OutOfTimeError:
        print("Out of time." + " Run the command again to go on from here." * (not rehearsal))
    if not rehearsal:
        for problem, winner in record.winners.items():
            gain = winner.default_seconds / winner.seconds
            print(f"{problem}: {winner.form}, {gain:.1f} times as fast as the default")
    return not any(note.startswith(("WRONG", "FAILED")) for note in record.tried.values())


def main() -> None:
    """Run the command. Its status is 1 if any implementation was wrong or failed."""
    arguments = parse_arguments()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if arguments.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    patience = arguments.seconds if arguments.rehearse else SECONDS_A_TRIAL
    try:
        with Worker(arguments.seconds, patience) as worker:
            clean = tune(worker, arguments.jobs, arguments.fresh, arguments.rehearse)
    except (CallFailedError, OutOfTimeError) as error:
        sys.exit(f"JAX did not find its devices: {str(error) or 'out of time'}")
    except OSError as error:
        sys.exit(f"The record cannot be written: {error}. MVJAX_CACHE_DIR names another folder.")
    sys.exit(0 if clean else 1)


if __name__ == "__main__":
    main()
