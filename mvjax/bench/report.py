"""What a comparison found, as a table, as JSON and as a chart."""

import dataclasses
import json
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from mvjax.bench import text
from mvjax.bench.machine import Ceiling, Machine
from mvjax.bench.samples import Case

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Row(NamedTuple):
    """One contender at one job. What is unknown or does not apply is None."""

    job: str
    by: str
    first_seconds: float | None = None
    best_seconds: float | None = None
    quartiles_seconds: list[float] | None = None
    difference: float | None = None
    share_of_ceiling: float | None = None
    speed_up: float | None = None
    wrapper_speed_up: float | None = None
    calls_to_repay: int | None = None
    note: str = ""


_COLUMNS: dict[str, Callable[[Any], str]] = {  # one for each of Row's fields
    "job": str,
    "by": str,
    "first, ms": text.ms,
    "best, ms": text.ms,
    "quartiles, ms": lambda quartiles: " ".join(map(text.ms, quartiles)),
    "differs by": text.small,
    "of ceiling": "{:.0%}".format,
    "speed-up": text.speed_up,
    "of wrapper": text.speed_up,
    "calls to repay": "{:,}".format,
    "note": lambda note: textwrap.shorten(note, 240),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of a comparison. Print it for a table.

    Attributes:
        case: The size and type of the rows, as ``n``, ``d``, ``k`` and ``dtype``.
        machine: The hardware, and the versions of the packages.
        ceiling: The device's measured rates of arithmetic and of reading.
        rows: A named tuple for each job and contender; ``pandas.DataFrame`` takes the list.
    """

    case: Case
    machine: Machine
    ceiling: Ceiling
    rows: list[Row]

    def __repr__(self) -> str:
        lines = (
            ["" if v is None else show(v) for show, v in zip(_COLUMNS.values(), row, strict=True)]
            for row in self.rows
        )
        return (
            f"{self.caption()}\n\n{text.table(list(_COLUMNS), lines, aligned=True)}\n\n"
            "A speed-up is the peer's best time over mvjax's, where their results agree, and "
            "**bold** marks a loss.\nCalls to repay are those after which mvjax is ahead of that "
            "peer, first calls included."
        )

    def caption(self) -> str:
        """The machine, the rows and the ceiling, in a line."""
        return f"{self.machine}. Rows: {self._rows()}. Ceilings: {self.ceiling}."

    def to_json(self) -> str:
        """Everything in the report, as strict JSON. Times are in seconds."""
        n, d, k, dtype = self.case[:4]
        contents = {
            "data": {"rows": n, "features": d, "classes": k, "dtype": dtype},
            "machine": self.machine._asdict(),
            "ceiling": self.ceiling._asdict(),
            "results": [row._asdict() for row in self.rows],
        }
        return json.dumps(contents, indent=1, allow_nan=False)

    def chart(self) -> "Figure":
        """A Matplotlib figure of each job's speed-up over the fastest peer that agrees."""
        from matplotlib.figure import Figure

        jobs = list(dict.fromkeys(row.job for row in self.rows))
        figure = Figure(figsize=(7.5, 1.2 + 0.28 * len(jobs)), dpi=120, layout="constrained")
        axis, ratios = figure.subplots(), [1.0]
        for job in jobs:
            peers = [(r.speed_up, r.by) for r in self.rows if r.job == job and r.speed_up]
            ratio, peer = min(peers, default=(1.0, ""))
            bar = axis.barh(job, ratio - 1, left=1, color="#c8553d" if ratio < 1 else "#2a6f97")
            label = f"{text.times(ratio)} {peer}" if peer else "no results agree"
            axis.bar_label(bar, [label], padding=4)
            ratios.append(ratio)
        device = self.machine.device.replace("cpu", "a CPU")
        left, right = min(ratios) / 5 if min(ratios) < 1 else 0.9, max(ratios) * 5
        axis.set(xscale="log", xlim=(left, right), xlabel="speed-up over the fastest peer")
        ticks = [t for t in (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300) if left < t < right]
        axis.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        axis.tick_params(which="minor", labelbottom=False)
        axis.set_title(f"{self._rows()}, on {device}")
        axis.axvline(1, color="black", linewidth=0.8)
        axis.invert_yaxis()
        axis.spines[["top", "right"]].set_visible(False)
        return figure

    def _rows(self) -> str:
        return f"{self.case}{', float32' * (self.case.dtype == 'float32')}"
