"""Check and time every path on a GPU, in one run of under 8 minutes and with no network.

    python -m benchmarks.gpu [--out FOLDER] [--small]

Writes gpu.json and gpu.md. Variants run in a worker process, so one that fails, crashes or hangs
costs only its own line. ``--small`` rehearses at a small size, on any device.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import gpu_variants
from benchmarks.gpu_variants import Variant
from benchmarks.harness import ms, table

SECONDS = 450
SECONDS_A_VARIANT = 60


def _serve(connection: Connection) -> None:
    while True:
        variant = connection.recv()
        try:
            connection.send(variant.function(*variant.args))
        except Exception as error:
            connection.send({"failed": f"{type(error).__name__}: {error}"[:300]})


def run_all(
    variants: Iterable[Variant], patience: float = SECONDS_A_VARIANT
) -> Iterator[dict[str, Any]]:
    """Each variant's result. A failure leaves the device's state suspect, so the worker is new."""
    context, deadline, worker = (
        multiprocessing.get_context("spawn"),
        time.monotonic() + SECONDS,
        None,
    )
    for variant in variants:
        line, left = {"job": variant.job, "by": variant.by}, deadline - time.monotonic()
        if left < 10:
            yield line | {"skipped": "out of time"}
            continue
        if worker is None:
            ours, theirs = context.Pipe()
            worker = context.Process(target=_serve, args=(theirs,), daemon=True)
            worker.start()
            theirs.close()
        ours.send(variant)
        try:
            line |= ours.recv() if ours.poll(min(left, patience)) else {"failed": "timed out"}
        except (EOFError, ConnectionError):
            line |= {"failed": "the process died"}
        if "failed" in line:
            worker.kill()
            worker.join()
            worker = None
        yield line
    if worker is not None:
        worker.kill()


def report(lines: list[dict[str, Any]]) -> str:
    """The table. Speed-ups are over the fastest peer that is as accurate as float32 should be."""
    rows = []
    for line in sorted(
        lines, key=lambda line: [other["job"] for other in lines].index(line["job"])
    ):
        peers = [
            other["seconds"]
            for other in lines
            if other["job"] == line["job"] and other.get("accurate") and "mvjax" not in other["by"]
        ]
        cells = ["", "", "", "", line.get("failed") or line.get("skipped") or line.get("note", "")]
        if "seconds" in line:
            speed_up = f"{min(peers) / line['seconds']:.2f}×" if peers else ""
            cells = [
                ms(line["seconds"]),
                speed_up,
                f"{line['error']:.0e}",
                f"{line['compile']:.1f}",
                "" if line["accurate"] else "NOT float32-accurate",
            ]
        rows.append([line["job"], line["by"], *(" ".join(cell.split()) for cell in cells)])
    return table(["job", "by", "ms", "over best peer", "error", "compile, s", "note"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"))
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peers need memory too
    lines = []
    for line in run_all(gpu_variants.variants(arguments.small)):
        if line["job"] == "device" and "failed" in line:
            raise SystemExit(line["failed"])
        lines.append(line)
        (arguments.out / "gpu.json").write_text(json.dumps(lines, indent=1))
        (arguments.out / "gpu.md").write_text(report(lines) + "\n")
    print(report(lines))


if __name__ == "__main__":
    main()
