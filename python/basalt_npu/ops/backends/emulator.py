"""The ``"emulator"`` back end: the Ascend C kernel on a model of the device."""

import basalt_sim
from basalt_npu.ops.backends.base import ArrayBackend
from basalt_sim.contract import Array, Operands


class EmulatorBackend(ArrayBackend):
    """Loads the emulator on its first call."""

    rounds_subnormal_quotients_twice = True

    def compute(self, x: Operands) -> tuple[Array, Array, Array]:
        """Return the outputs of the Ascend C kernel on the emulated 950."""
        return basalt_sim.emulator.run(*x).outputs
