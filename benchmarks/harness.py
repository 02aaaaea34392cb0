"""Times rivals in turns within one run, so that a noisy machine slows all of them alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

THREADS = 2
Timings = dict[str, list[float]]


def interleave(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 15, calls: int = 1, warmup: int = 2
) -> Timings:
    """Seconds per call of each rival, one figure a round. The order rotates between rounds."""
    names = list(rivals)
    timings: Timings = {name: [] for name in names}
    for turn in range(-warmup, rounds):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            start = time.perf_counter()
            for _ in range(calls):
                rivals[name]()
            if turn >= 0:
                timings[name].append((time.perf_counter() - start) / calls)
    return timings


@dataclass(frozen=True)
class Comparison:
    """Our time against one peer's."""

    case: str
    peer: str
    ours_seconds: list[float]
    peer_seconds: list[float]

    def quartiles(self) -> list[float]:
        """First quartile, median and third quartile of the peer's time over ours, by round."""
        ratios = [a / b for a, b in zip(self.peer_seconds, self.ours_seconds, strict=True)]
        return statistics.quantiles(ratios, n=4, method="inclusive")

    @property
    def speed(self) -> float:
        return self.quartiles()[1]

    def row(self) -> tuple[str, ...]:
        low, median, high = map(rounded, self.quartiles())
        times = (_duration(self.ours_seconds), _duration(self.peer_seconds))
        return (self.case, self.peer, *times, f"{median}×", f"{low} to {high}")


def compare(case: str, timings: Timings, peer: str, ours: str = "ours") -> Comparison:
    return Comparison(case, peer, timings[ours], timings[peer])


def table(comparisons: Iterable[Comparison]) -> str:
    head = ("Case", "Peer", "Our time", "Peer's time", "Our speed", "Quartiles")
    return markdown(head, (comparison.row() for comparison in comparisons))


def markdown(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def rounded(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}"


def _duration(seconds: list[float]) -> str:
    median = statistics.median(seconds)
    if median >= 1:
        return f"{median:.2f} s"
    return f"{median * 1e3:.3g} ms" if median >= 1e-3 else f"{median * 1e6:.3g} µs"
