"""Which slots the engine takes, and what happens where its kernels cannot be trusted."""

import importlib.util
import os
import threading
import warnings
from collections.abc import Sequence

import torch

from basalt_npu._common.torch_private import is_recording
from basalt_npu.optim._slot import Slot
from basalt_npu.optim.engines._protocol import Program
from basalt_npu.optim.engines.triton import _self_check
from basalt_npu.optim.engines.triton._cuts import order_of
from basalt_npu.optim.engines.triton._self_check import Variant, variants_of


def _gpu_type() -> str | None:
    """torch calls AMD's GPUs "cuda" too."""
    return "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else None


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class TritonEngine:
    """See ``Engine``. It takes every slot."""

    has_table = True

    def unavailable_reason(self) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        if not (_is_interpreted() or _gpu_type()):
            return "torch finds no GPU, and TRITON_INTERPRET=1 is not set"
        return None

    def device(self) -> torch.device:
        """The current GPU, with its index; or the host, for Triton's interpreter."""
        return torch.empty(0, device="cpu" if _is_interpreted() else _gpu_type()).device

    def declines(self, slot: Slot) -> str | None:
        return None

    def takes_strides(self, slot: Slot, strides: Sequence[int]) -> bool:
        return order_of(slot.layout.shape, tuple(strides)) is not None

    def bind(self, slots: Sequence[Slot], steps: Sequence[int]) -> Program:
        from basalt_npu.optim.engines.triton._program import TritonProgram

        return TritonProgram(slots, steps)


class CheckedEngine(TritonEngine):
    """Takes a slot once the kernels that it needs have passed their self-check on its device.

    After a failure it warns, and declines all further slots of that device.
    """

    def __init__(self) -> None:
        self._passed: set[tuple[torch.device, Variant]] = set()
        self._failures: dict[torch.device, str] = {}
        # Under step_during_backward, each device's steps come from an autograd thread of its own.
        self._lock = threading.Lock()

    def declines(self, slot: Slot) -> str | None:
        device = slot.param.device
        if device.type != "cpu" and is_recording():  # It could also falsify the self-check.
            return "a dispatch mode would not see the kernels' work"
        with self._lock:
            for variant in variants_of(slot):
                if device not in self._failures and (device, variant) not in self._passed:
                    self._check(device, variant)
        return self._failures.get(device)

    def _check(self, device: torch.device, variant: Variant) -> None:
        try:
            _self_check.check(TritonEngine(), device, variant)
        except torch.OutOfMemoryError:  # That says nothing about the kernels.
            raise
        except Exception as error:  # Whatever the cause, training can go on without us.
            reason = self.unavailable_reason() or f"{type(error).__name__}: {error}"
            is_new = reason not in self._failures.values()
            self._failures[device] = reason
            if is_new:
                warnings.warn(
                    f"CAME: the fused GPU step cannot run on {device}, so the slower torch engine "
                    f"takes over. {reason}",
                    stacklevel=1,
                )
        else:
            self._passed.add((device, variant))
