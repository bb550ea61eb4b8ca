"""Figures and tables as text."""

import math
from collections.abc import Iterable, Sequence


def ms(seconds: float) -> str:
    """Milliseconds, to about three digits."""
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def small(error: float) -> str:
    """An error, to one digit."""
    if not math.isfinite(error):
        return "NaN"
    digit, exponent = f"{error:.0e}".split("e")
    return f"{digit}e{int(exponent)}" if int(exponent) else digit


def times(ratio: float) -> str:
    """A ratio, such as "4.3×"."""
    return f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.{2 if ratio < 1 else 1}f}×"


def speed_up(ratio: float) -> str:
    """A peer's time over mvjax's, in bold if mvjax is the slower."""
    return f"**{times(ratio)}**" if ratio < 1 else times(ratio)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, aligned: bool = False) -> str:
    """A Markdown table. ``aligned`` pads every column but the last, for a terminal."""
    lines = [header, ["---"] * len(header), *rows]
    cells = [[" ".join(str(cell).split()).replace("|", r"\|") for cell in line] for line in lines]
    widths = [max(map(len, column)) * aligned for column in zip(*cells, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, [*widths[:-1], 0]))} |" for line in cells)
