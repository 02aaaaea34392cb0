"""The Ascend step on host tensors, through the emulator, which is imported on first use."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from basalt_npu.optim._options import Numbers
from basalt_npu.optim._slot import Slot
from basalt_npu.optim.engines._protocol import Gradients
from basalt_npu.optim.engines.ascend.table import KernelRules, Spread, TableProgram, written_tensors
from basalt_sim.planner import Launch

if TYPE_CHECKING:
    from basalt_sim.emulator.step import Device, Span


@dataclass(frozen=True)
class EmulatedEngine(KernelRules):
    """An emulated chip, whose global memory is the host's. ``soc`` is "950" or "a2"."""

    soc: str
    spread: Spread = field(default_factory=Spread)

    def unavailable_reason(self) -> str | None:
        return None

    def device(self) -> torch.device:
        return torch.device("cpu")

    def bind(self, slots: Sequence[Slot], steps: Sequence[int]) -> "EmulatedProgram":
        return EmulatedProgram(self, slots, steps)


class EmulatedProgram(TableProgram):
    """Runs each step on a fresh emulated device, which may touch only the slots that step.

    Attributes:
        device: That of the latest step.
    """

    device: "Device"

    def __init__(self, engine: EmulatedEngine, slots: Sequence[Slot], steps: Sequence[int]) -> None:
        from basalt_sim.emulator import step

        super().__init__(slots, steps, step.core_count(engine.soc), engine.spread)
        self._soc = engine.soc
        self._written = [list(map(_span, written_tensors(slot).values())) for slot in slots]
        self._gradient_bytes = [slot.layout.size * slot.grad.dtype.itemsize for slot in slots]
        self._gradients: Gradients | None = None

    def load(self, gradients: Gradients, numbers: Sequence[Numbers]) -> None:
        self._gradients = gradients
        super().load(gradients, numbers)

    def launch(self, launches: list[Launch], *, starts: bool, ends: bool) -> None:
        if starts:
            self.device = self._new_device()
        self.device.launch(launches)
        if ends:
            self._gradients = None

    def _new_device(self) -> "Device":
        """As a real one, it knows the gradients only from the step arrays."""
        from basalt_sim.emulator import step

        arrays, chain = self.arrays, itertools.chain
        addresses = arrays.gradients.tolist()
        gradients = itertools.compress(zip(addresses, self._gradient_bytes, strict=True), addresses)
        written = chain(
            map(_span, (arrays.steps, arrays.skips)), *itertools.compress(self._written, addresses)
        )
        inputs = map(_span, (arrays.gradients, arrays.numbers))
        memory = step.Memory(_span(self.table), _span(self.workspace), inputs, gradients, written)
        return step.Device(self._soc, self.cores, memory)


def _span(tensor: Tensor) -> "Span":
    return tensor.data_ptr(), tensor.nbytes
