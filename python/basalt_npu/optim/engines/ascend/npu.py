"""The engine for Ascend NPUs: our step kernel, once it has been built and has passed a self-check.

If it does not, the engine warns once and declines everything, and the ``torch`` engine takes over.
"""

import threading
import warnings
from collections.abc import Sequence

import torch

from basalt_npu._common.torch_private import is_recording
from basalt_npu._npu import soc
from basalt_npu.optim._slot import Slot
from basalt_npu.optim.engines._protocol import Program
from basalt_npu.optim.engines.ascend import self_check
from basalt_npu.optim.engines.ascend.device import DeviceEngine
from basalt_npu.optim.engines.ascend.table import KernelRules

DEVICE_TYPE = "npu"


class NpuEngine(KernelRules):
    """Hands slots to the engine of their device, which is made and checked on first use."""

    def __init__(self) -> None:
        self._engines: dict[torch.device, DeviceEngine] = {}
        self._failure: str | None = None
        # Under step_during_backward, each device's steps come from an autograd thread of its own.
        self._lock = threading.Lock()

    def unavailable_reason(self) -> str | None:
        return soc.unavailable_reason()

    def device(self) -> torch.device:
        """The current one, with its index."""
        return torch.empty(0, device=DEVICE_TYPE).device

    def declines(self, slot: Slot) -> str | None:
        if is_recording():  # It could also falsify the self-check.
            return "a dispatch mode would not see the kernel's work"
        engine = self._engine_of(slot.param.device)
        return self._failure if engine is None else engine.declines(slot)

    def bind(self, slots: Sequence[Slot], steps: Sequence[int]) -> Program:
        return self._engines[slots[0].param.device].bind(slots, steps)

    def _engine_of(self, device: torch.device) -> DeviceEngine | None:
        with self._lock:
            if device not in self._engines and self._failure is None:
                try:
                    engine = DeviceEngine.compiled_for(device)
                    self_check.check(engine)
                except Exception as error:  # Whatever the cause, training can go on without us.
                    self._failure = f"{type(error).__name__}: {error}"
                    warnings.warn(
                        f"CAME: the fused Ascend step cannot run on {device}, so the slower torch "
                        f"engine takes over. {self._failure}",
                        stacklevel=1,
                    )
                else:
                    self._engines[device] = engine
            return self._engines.get(device)
