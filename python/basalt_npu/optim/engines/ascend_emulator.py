"""Runs the Ascend step on host tensors, through the emulator."""

from torch import Tensor

from basalt_npu.optim.engines.ascend import AscendEngine, Memory
from basalt_sim.contract import Array
from basalt_sim.emulator import step


class EmulatorLauncher:
    """An emulated chip: ``soc`` is "950" or "a2", with its own number of cores unless given."""

    def __init__(self, soc: str = "950", cores: int | None = None) -> None:
        self.soc = soc
        self.cores = step.core_count(soc, cores)

    def takes(self, tensor: Tensor) -> bool:
        """The emulator's global memory is the host's."""
        return tensor.is_cpu

    def load(self, table: Array, memory: Memory) -> step.Device:
        """Return a device that may touch this memory and no other."""
        read, written = list(map(_span, memory.read)), list(map(_span, memory.written))
        return step.Device(self.soc, self.cores, table, read, written, _span(memory.workspace))


def _span(tensor: Tensor) -> step.Span:
    return tensor.data_ptr(), tensor.nbytes


ASCEND_950 = AscendEngine(EmulatorLauncher("950"))
ASCEND_A2 = AscendEngine(EmulatorLauncher("a2"))
