"""Time mvjax beside plain JAX and each installed peer, on generated rows.

It uses the device that JAX finds. Run nothing else meanwhile. For your own rows, there is
mvjax.bench.compare(X, y).
"""

import argparse
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from mvjax.bench import comparison, samples
from mvjax.bench.jobs import JOBS
from mvjax.bench.samples import STANDARD, Case


def _output_path(name: str) -> Path:
    path = Path(name)
    exists = os.path.exists(path)
    is_in_place = not os.path.isdir(path) and os.path.isdir(path.parent)
    if not (is_in_place and os.access(path if exists else path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{name!r} is not a file that can be written")
    return path


def _chart_path(name: str) -> Path:
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("a chart needs Matplotlib: pip install matplotlib")
    if Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{name!r} must end in .png, .svg or .pdf")
    return _output_path(name)


def main(command_line: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser("python -m mvjax.bench", description=__doc__)
    add, default = parser.add_argument, "(default: %(default)s)"
    add("jobs", nargs="*", metavar="JOB", help=f"all by default: {', '.join(JOBS)}")
    add("--rows", type=int, default=STANDARD.n, metavar="N", help=default)
    add("--features", type=int, default=STANDARD.d, metavar="D", help=default)
    add("--classes", type=int, default=STANDARD.k, metavar="K", help=default)
    add("--dtype", choices=["float32", "float64"], default="float32", help=default)
    add("--seconds", type=float, default=0.6, help=f"of warm calls by each contender {default}")
    add("--json", type=_output_path, metavar="FILE", help="write the results, machine and versions")
    add("--plot", type=_chart_path, metavar="FILE", help="write a chart of the speed-ups")
    asked = parser.parse_intermixed_args(command_line)
    case = Case(asked.rows, asked.features, asked.classes, asked.dtype)
    try:
        names, case = comparison.plan(case, asked.jobs, asked.seconds)
    except (ValueError, MemoryError) as error:
        parser.error(str(error))
    report = comparison.run(names, case, samples.draw(case), asked.seconds, progress=True)
    print(report)
    if asked.json:
        asked.json.write_text(report.to_json() + "\n", "utf-8")
    if asked.plot:
        report.chart().savefig(asked.plot)


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need memory too
    main()
