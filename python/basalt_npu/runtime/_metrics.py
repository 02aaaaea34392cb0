"""Process-wide operator statistics, and snapshots of them."""

import json
import mmap
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import MappingProxyType

from basalt_sim.common import scalars

from . import _events
from ._context import NativeContext, Stats
from ._events import NativeMemoryEvent, NativeQueueEvent, OperatorExecutionEvent, Subscription

_WINDOW = 256


@dataclass(frozen=True)
class OperatorSummary:
    """The percentiles cover the latest 256 calls, and everything else all of them."""

    operator: str
    calls: int
    total_elements: int
    total_bytes: int
    total_millis: float
    mean_micros: float
    p50_micros: float
    p95_micros: float
    p99_micros: float
    max_micros: float
    throughput_elements_per_sec: float
    throughput_ops_per_sec: float


@dataclass(frozen=True)
class MetricsSnapshot:
    """A summary for each operator name, and one context's memory."""

    operators: Mapping[str, OperatorSummary]
    memory: NativeMemoryEvent

    def to_json(self) -> str:
        """An object with the keys and field names of this snapshot."""
        operators = {name: asdict(summary) for name, summary in self.operators.items()}
        return json.dumps({"memory": asdict(self.memory), "operators": operators})

    def to_prometheus(self) -> str:
        """Prometheus's text format."""
        calls, latency, throughput = [], [], []
        for name, summary in self.operators.items():
            escaped = name.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
            label = f'op="{escaped}"'
            calls.append(f"{{{label}}} {summary.calls}")
            latency.append(f'{{{label},quantile="0.5"}} {summary.p50_micros}')
            latency.append(f'{{{label},quantile="0.95"}} {summary.p95_micros}')
            latency.append(f'{{{label},quantile="0.99"}} {summary.p99_micros}')
            throughput.append(f"{{{label}}} {summary.throughput_elements_per_sec}")
        lines = []
        for metric, kind, samples in (
            ("native_live_tensors", "gauge", [f" {self.memory.live_tensors}"]),
            ("native_live_bytes", "gauge", [f" {self.memory.live_bytes}"]),
            ("heap_used_bytes", "gauge", [f" {self.memory.heap_used_bytes}"]),
            ("operator_calls_total", "counter", calls),
            ("operator_latency_micros", "summary", latency),
            ("operator_throughput_elements_per_sec", "gauge", throughput),
        ):
            lines.append(f"# TYPE basalt_{metric} {kind}\n")
            lines.extend(f"basalt_{metric}{sample}\n" for sample in samples)
        return "".join(lines)


@dataclass
class _Totals:
    calls: int = 0
    elements: int = 0
    bytes: int = 0
    nanos: int = 0
    longest: int = 0
    latest: deque[int] = field(default_factory=lambda: deque(maxlen=_WINDOW))

    def add(self, event: OperatorExecutionEvent) -> None:
        self.calls += 1
        self.elements += max(0, event.elements)
        self.bytes += max(0, event.bytes)
        self.nanos += event.duration_nanos
        self.longest = max(self.longest, event.duration_nanos)
        self.latest.append(event.duration_nanos)

    def summary(self, operator: str) -> OperatorSummary:
        ordered = sorted(self.latest)
        p50, p95, p99 = (ordered[share * (len(ordered) - 1) // 100] / 1e3 for share in (50, 95, 99))
        return OperatorSummary(
            operator=operator,
            calls=self.calls,
            total_elements=self.elements,
            total_bytes=self.bytes,
            total_millis=self.nanos / 1e6,
            mean_micros=self.nanos / self.calls / 1e3,
            p50_micros=p50,
            p95_micros=p95,
            p99_micros=p99,
            max_micros=self.longest / 1e3,
            throughput_elements_per_sec=self.elements * 1e9 / self.nanos,
            throughput_ops_per_sec=self.calls * 1e9 / self.nanos,
        )


_totals: dict[str, _Totals] = {}
_lock = threading.Lock()


class BasaltMetrics:
    """Operator statistics for the whole process.

    Tensor operators are timed only while someone listens: inside ``recording()``, or while
    ``OperatorExecutionEvent`` or ``NativeQueueEvent`` has a subscriber.

    Example:
        >>> from basalt_npu.runtime import BasaltMetrics, Tensor
        >>> BasaltMetrics.reset()
        >>> with BasaltMetrics.recording():
        ...     _ = Tensor.zeros(2, 3).relu()
        >>> BasaltMetrics.snapshot().operators["relu"].total_elements
        6
    """

    @staticmethod
    def recording() -> Subscription:
        """Time tensor operators until the result is closed."""
        return OperatorExecutionEvent.subscribe(lambda event: None)

    @staticmethod
    def record_operator(name: str, nanos: int, elements: int = 0, bytes: int = 0) -> None:
        """Count one call and publish it. A blank name is dropped; a call takes at least 1 ns."""
        scalars.instance("name", name, str)
        event = OperatorExecutionEvent(
            name,
            scalars.integer("elements", elements),
            scalars.integer("bytes", bytes),
            max(1, scalars.integer("nanos", nanos)),
        )
        if not name.strip():
            return
        with _lock:
            if name not in _totals:
                _totals[name] = _Totals()
            _totals[name].add(event)
        _events.publish(event)

    @staticmethod
    @contextmanager
    def time(name: str, elements: int = 0, bytes: int = 0) -> Iterator[None]:
        """Record a ``with`` block as one call, even if it raises."""
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            BasaltMetrics.record_operator(name, time.perf_counter_ns() - start, elements, bytes)

    @staticmethod
    def snapshot(context: NativeContext | None = None) -> MetricsSnapshot:
        """Summarise, and publish a ``NativeMemoryEvent``. A closed context counts as empty."""
        context = NativeContext.current() if context is None else context
        scalars.instance("context", context, NativeContext)
        stats = context.stats() if context.is_open else Stats(0, 0, 0)
        memory = NativeMemoryEvent(*stats, _resident_bytes())
        with _lock:
            operators = {name: _totals[name].summary(name) for name in sorted(_totals)}
        _events.publish(memory)
        return MetricsSnapshot(MappingProxyType(operators), memory)

    @staticmethod
    def reset() -> None:
        """Forget all calls so far."""
        with _lock:
            _totals.clear()


def report_tensor_operator(name: str, nanos: int, elements: int, threads: int) -> None:
    BasaltMetrics.record_operator(name, nanos, elements, 4 * elements)
    _events.publish(NativeQueueEvent(1, threads, _events.COMMAND_BYTES, nanos))


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
