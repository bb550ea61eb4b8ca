"""One call of mvjax beside its peers, as lines of a table."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from mvjax.bench.comparison import TOLERANCE, difference
from mvjax.bench.text import ms, small, speed_up, table
from mvjax.bench.timing import Run, measure

HEADER = ["job", "mvjax, ms", "compile, s", "peer", "speed-up", "results differ by"]


def agreement(ours: Any, theirs: Any, tolerance: float = TOLERANCE) -> str:
    """How far two results differ. It raises if they are not the same answer."""
    if not (differs := difference(ours, theirs)) < tolerance:
        raise RuntimeError(f"The results differ by {differs}.")
    return small(differs)


class Race(NamedTuple):
    """A job, the calls that do it, and how to compare mvjax's result with a peer's."""

    job: str
    ours: Run
    peers: dict[str, Run]
    compare: Callable[[Any, Any], str] = agreement

    def lines(self) -> Iterator[list[str]]:
        """Time the calls in turns, and give a line for each peer."""
        ours, *others = measure([self.ours, *self.peers.values()])
        for peer, theirs in zip(self.peers, others, strict=True):
            ratio, differs = theirs.best / ours.best, self.compare(ours.result, theirs.result)
            yield [self.job, ms(ours.best), f"{ours.compile:.1f}", peer, speed_up(ratio), differs]


def section(races: Callable[[], Iterable[Race]]) -> Callable[[], str]:
    """The section of the manual that holds these races' table."""
    return lambda: table(HEADER, (line for race in races() for line in race.lines()))
