"""ApplyCamePart4 in NumPy: the reference that every back end is held to. Never imports torch.

``basalt_sim.emulator`` is loaded when it is first used.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from basalt_sim._reference import apply_came_part4

if TYPE_CHECKING:
    from basalt_sim import emulator

# The version of basalt-npu too. Both pyproject.toml files read it from this line.
__version__ = "0.1.0"
__all__ = ["apply_came_part4", "emulator"]


def __getattr__(name: str) -> ModuleType:
    if name == "emulator":
        return importlib.import_module("basalt_sim.emulator")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
