"""The CAME optimizer."""

from basalt_npu.optim._came import CAME
from basalt_npu.optim._hooks import step_during_backward
from basalt_npu.optim._trainer import came_for_trainer

__all__ = ["CAME", "came_for_trainer", "step_during_backward"]
