"""Holding Ctrl-C and its like back while something must not be cut short."""

import contextlib
import importlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from basalt_npu import _cpu

# The signals with which users, job schedulers and time limits stop a program.
_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
# `signal` wraps this module, and takes longer to turn handlers into enums than a small step takes.
_handlers = importlib.import_module("_signal")


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Run the Python handlers of the signals that arrive during the block only after it.

    The process's C handlers are not touched.
    """
    handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
    arrived: list[tuple[int, FrameType | None]] = []
    deferring = True

    def receive(number: int, frame: FrameType | None) -> None:
        if deferring:
            arrived.append((number, frame))
        else:
            handlers[number](number, frame)

    try:
        # Python runs handlers in the main thread only, so no other thread can be cut short.
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := _handlers.getsignal(number)):
                    handlers[number] = handler
                    _cpu.keeping_c_handler(number, _handlers.signal, receive)
        yield
    finally:
        deferring = False
        for number, handler in handlers.items():
            _cpu.keeping_c_handler(number, _handlers.signal, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
