"""The ``"simulator"`` back end: the NumPy reference."""

import basalt_sim
from basalt_npu.ops.backends.base import ArrayBackend
from basalt_sim.contract import Array, Operands


class SimulatorBackend(ArrayBackend):
    """Defines the bits that the other back ends are held to."""

    def compute(self, x: Operands) -> tuple[Array, Array, Array]:
        """Return the outputs of ``basalt_sim.apply_came_part4``."""
        return basalt_sim.apply_came_part4(*x)
