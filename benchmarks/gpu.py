"""Check and time every path on a GPU, in one run of under 8 minutes and with no network.

    python -m benchmarks.gpu [--out FOLDER] [--seconds LIMIT] [--small]

Writes gpu.json and gpu.md. Variants run in a worker process, so one that fails, crashes or hangs
costs only its own line. ``--small`` rehearses at a small size, on any device.
"Queued" is the mean of ten calls in flight, and "alone" waits for each call.
"""

import argparse
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import gpu_variants
from benchmarks.gpu_variants import Variant
from benchmarks.harness import ms, table
from mvjax.tune.worker import CallFailedError, OutOfTimeError, Worker

SECONDS = 450
SECONDS_A_VARIANT = 60


def run_all(
    variants: Iterable[Variant], patience: float = SECONDS_A_VARIANT, seconds: float = SECONDS
) -> Iterator[dict[str, Any]]:
    """Each variant's line of the report."""
    with Worker(seconds, patience) as worker:
        for variant in variants:
            line = {"job": variant.job, "by": variant.by}
            try:
                yield line | worker.call(variant.function, *variant.args)
            except CallFailedError as failure:
                yield line | {"failed": str(failure)}
            except OutOfTimeError:
                yield line | {"skipped": "out of time"}


def report(lines: list[dict[str, Any]]) -> str:
    """The table. Speed-ups are queued, over the fastest peer that has float32's accuracy."""
    rows = []
    for line in sorted(
        lines, key=lambda line: [other["job"] for other in lines].index(line["job"])
    ):
        peers = [
            other["queued"]
            for other in lines
            if other["job"] == line["job"] and other.get("accurate") and "mvjax" not in other["by"]
        ]
        cells = [*[""] * 5, line.get("failed") or line.get("skipped") or line.get("note", "")]
        if "queued" in line:
            speed_up = f"{min(peers) / line['queued']:.2f}×" if peers else ""
            cells = [
                ms(line["queued"]),
                ms(line["alone"]),
                speed_up,
                f"{line['error']:.0e}",
                f"{line['compile']:.1f}",
                line.get("form", "") if line["accurate"] else "NOT float32-accurate",
            ]
        rows.append([line["job"], line["by"], *(" ".join(cell.split()) for cell in cells)])
    times = ["queued, ms", "alone, ms", "over best peer"]
    return table(["job", "by", *times, "error", "compile, s", "note"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"))
    parser.add_argument("--seconds", type=float, default=SECONDS)
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peers need memory too
    lines = []
    for line in run_all(gpu_variants.variants(arguments.small), seconds=arguments.seconds):
        if line["job"] == "device" and "failed" in line:
            raise SystemExit(line["failed"])
        lines.append(line)
        (arguments.out / "gpu.json").write_text(json.dumps(lines, indent=1))
        (arguments.out / "gpu.md").write_text(report(lines) + "\n")
    print(report(lines))


if __name__ == "__main__":
    main()
