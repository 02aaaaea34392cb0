"""Contexts: who owns a tensor, how many threads torch uses, and the recorded graph."""

import threading
from contextvars import ContextVar
from typing import NamedTuple

import torch
from typing_extensions import Self

from basalt_sim.common import scalars

from ._autograd import count_nodes
from ._storage import owned_by


class Stats(NamedTuple):
    """What is alive in a context. The bytes are those of the tensors' values, 4 an element."""

    live_tensors: int
    live_bytes: int
    graph_nodes: int


class _ThreadRequests:
    """torch has one thread count: the latest open request sets it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: list[NativeContext] = []
        self._before = 0

    def add(self, context: "NativeContext") -> None:
        with self._lock:
            if not self._open:
                self._before = torch.get_num_threads()
            self._open.append(context)
            torch.set_num_threads(context.threads)

    def remove(self, context: "NativeContext") -> None:
        with self._lock:
            self._open.remove(context)
            torch.set_num_threads(self._open[-1].threads if self._open else self._before)


class NativeContext:
    """Owns tensors and their graph. ``Basalt`` is this with factories on top.

    Inside ``with``, new tensors belong to it; the end of its last block closes it and them.

    Args:
        threads: torch's thread count until the context is closed, up to 256. 0 leaves it alone.
    """

    def __init__(self, threads: int = 0) -> None:
        self._threads = scalars.integer("threads", threads, 0, 256)
        self._open = True
        self._blocks = 0
        if self._threads:
            _thread_requests.add(self)

    @staticmethod
    def current() -> "NativeContext":
        """The context of this thread's innermost ``with`` block, or else the default one."""
        return _entered.get()[-1]

    @property
    def threads(self) -> int:
        """The thread count as it was given."""
        return self._threads

    @property
    def is_open(self) -> bool:
        """False once the context is closed."""
        return self._open

    def stats(self) -> Stats:
        """Count the tensors and the recorded operators that are alive."""
        _require_open(self)
        storages = owned_by(self)
        sizes = [4 * value.numel() for one in storages if (value := one.value) is not None]
        return Stats(len(sizes), sum(sizes), count_nodes(one.origin for one in storages))

    def clear_graph(self) -> None:
        """Free the graph now, even if results are still held. Those stay valid, as constants."""
        _require_open(self)
        for storage in owned_by(self):
            storage.clear_graph()

    def close(self) -> None:
        """Close all tensors of this context, and give back its threads."""
        if self is _default:
            raise RuntimeError("the default context cannot be closed")
        if not self._open:
            return
        self._open = False
        for storage in owned_by(self):
            storage.close()
        if self._threads:
            _thread_requests.remove(self)

    def __enter__(self) -> Self:
        _require_open(self)
        with _blocks_lock:
            self._blocks += 1
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])
        with _blocks_lock:
            self._blocks -= 1
            last = self._blocks == 0
        if last and self is not _default:
            self.close()


def _require_open(context: NativeContext) -> None:
    if not context.is_open:
        raise RuntimeError("the context is closed")


def resolve(context: NativeContext | None) -> NativeContext:
    """The open context that a ``context=`` argument stands for."""
    if context is None:
        context = NativeContext.current()
    scalars.instance("context", context, NativeContext)
    _require_open(context)
    return context


_thread_requests = _ThreadRequests()
_default = NativeContext()
_entered: ContextVar[tuple[NativeContext, ...]] = ContextVar("basalt", default=(_default,))
_blocks_lock = threading.Lock()
