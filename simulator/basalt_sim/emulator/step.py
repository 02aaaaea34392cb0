"""The emulated device that runs the plans of ``basalt_sim.planner``."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from basalt_sim import _emulator
from basalt_sim.common.scalars import integer
from basalt_sim.emulator._stats import Stats
from basalt_sim.planner import MAX_CORES, Launch

# An address and a size in bytes.
Span = tuple[int, int]


class Memory(NamedTuple):
    """All that a step may touch.

    Attributes:
        inputs: The gradients' addresses and the numbers. Even a device that only counts reads
            these, as it does the table.
        written: The weights, their state and the counts.
    """

    table: Span
    workspace: Span
    inputs: Iterable[Span]
    gradients: Iterable[Span]
    written: Iterable[Span]


def core_count(soc: str, cores: int | None = None) -> int:
    """Check a chip's name and a number of cores for it. None stands for the chip's own number."""
    own: int = _emulator.chip(soc)["cores"]
    return own if cores is None else integer("cores", cores, 1, MAX_CORES)


class Device:
    """An emulated chip for one step, which may touch only the host memory that it is given.

    Unless it ``computes``, it touches no tensor, and only counts.
    """

    def __init__(self, soc: str, cores: int, memory: Memory, *, computes: bool = True) -> None:
        self._cores, self._table, self._entry = cores, memory.table[0], _emulator.step_entry(soc)
        self._device = _emulator.Device(soc, cores, _emulator.chip(soc)["ub_bytes"], computes)
        for name, spans, use in (
            ("the table", [memory.table], "table"),
            ("the workspace", [memory.workspace], "workspace"),
            ("an input of the step", memory.inputs, "table"),
            ("a gradient", memory.gradients, "input"),
            ("a parameter or its state", memory.written, "in place"),
        ):
            for span in spans:
                self._device.add(name, *span, use)

    def launch(self, launches: Iterable[Launch]) -> None:
        """Run the launches in order. A fault of the kernel raises ``KernelError``."""
        for launch in launches:
            arguments = struct.pack("3q", self._table, launch.work, launch.lists)
            self._device.launch(min(launch.lists, self._cores), self._entry, arguments)

    @property
    def stats(self) -> Stats:
        """The totals of all launches so far."""
        return Stats(**self._device.stats())
