"""The three event types, and who listens to them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

# The size of one command in the Java runtime's queue.
COMMAND_BYTES = 128

Callback = Callable[[Any], object]


class Subscription:
    """Stops the calls when it is closed, or at the end of a ``with`` block."""

    def __init__(self, kind: "type[Event]", callback: Callback) -> None:
        if not callable(callback):
            raise TypeError(f"callback must be callable, got {type(callback).__name__}")
        self._kind = kind
        with _lock:
            _set_listeners(kind, {**_listeners.get(kind, {}), self: callback})

    def close(self) -> None:
        """Stop the calls. Closing twice does no harm."""
        with _lock:
            listeners = dict(_listeners[self._kind])
            listeners.pop(self, None)
            _set_listeners(self._kind, listeners)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Event:
    """What the event types share."""

    @classmethod
    def subscribe(cls, callback: Callable[[Self], object]) -> Subscription:
        """Call ``callback`` with every event of this type, on the thread that causes it."""
        return Subscription(cls, callback)


@dataclass(frozen=True)
class NativeMemoryEvent(Event):
    """A context's memory at one ``BasaltMetrics.snapshot``.

    ``heap_used_bytes`` is the resident size of the process, and 0 where the system has no /proc.
    """

    live_tensors: int
    live_bytes: int
    graph_nodes: int
    heap_used_bytes: int


@dataclass(frozen=True)
class NativeQueueEvent(Event):
    """One call into torch by a tensor operator: always one command, counted as 128 bytes."""

    commands: int
    threads: int
    bytes: int
    duration_nanos: int


@dataclass(frozen=True)
class OperatorExecutionEvent(Event):
    """One tensor operator and the size of its result, or one ``BasaltMetrics.record_operator``."""

    operator: str
    elements: int
    bytes: int
    duration_nanos: int


class _Publishing(threading.local):
    active = False


# The inner dicts are replaced, never changed, so publishing takes no lock.
_listeners: dict[type[Event], dict[Subscription, Callback]] = {}
_lock = threading.Lock()
_publishing = _Publishing()
# All that a tensor operator reads while no one listens.
timing = False


def _set_listeners(kind: type[Event], listeners: dict[Subscription, Callback]) -> None:
    global timing
    _listeners[kind] = listeners
    timing = bool(_listeners.get(OperatorExecutionEvent) or _listeners.get(NativeQueueEvent))


def publish(event: Event) -> None:
    """Call the subscribers, unless one of them is the cause: that would never end."""
    if _publishing.active:
        return
    _publishing.active = True
    try:
        for callback in _listeners.get(type(event), {}).values():
            callback(event)
    finally:
        _publishing.active = False
