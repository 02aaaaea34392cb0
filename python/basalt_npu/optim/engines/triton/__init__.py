"""The step as a few launches of Triton kernels, for GPUs. docs/optimizer/gpu.md describes it.

Triton is imported only when a tensor is offered to the engine.
"""

from basalt_npu.optim.engines.triton._engine import CheckedEngine, TritonEngine
from basalt_npu.optim.engines.triton._self_check import TRIALS

# ``basalt-npu verify`` takes the engine without its self-check, to show each case that fails.
UNCHECKED = TritonEngine()
ENGINE = CheckedEngine()

__all__ = ["ENGINE", "TRIALS", "UNCHECKED"]
