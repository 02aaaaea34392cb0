"""The step as launches of the Ascend C kernel in op_kernel/came_step.cpp, on an NPU or emulated."""

from basalt_npu.optim.engines.ascend.emulated import EmulatedEngine
from basalt_npu.optim.engines.ascend.npu import NpuEngine
from basalt_npu.optim.engines.ascend.trials import TRIALS as TRIALS  # For `basalt-npu verify`.

NPU = NpuEngine()
EMULATOR = EmulatedEngine("950")
EMULATOR_A2 = EmulatedEngine("a2")
