"""The CAME optimizer and its last stage, the operator ApplyCamePart4.

Importing this package registers ``torch.ops.basalt_npu.apply_came_part4`` and its in-place form.
"""

# torch comes first, so that our extensions bind to its OpenMP runtime and share its threads.
import torch as _torch  # noqa: F401

from basalt_npu._common import host as _host  # noqa: F401
from basalt_npu.ops import apply_came_part4, apply_came_part4_
from basalt_npu.optim import CAME, came_for_trainer, step_during_backward
from basalt_sim import __version__ as __version__

__all__ = [
    "CAME",
    "apply_came_part4",
    "apply_came_part4_",
    "came_for_trainer",
    "step_during_backward",
]
