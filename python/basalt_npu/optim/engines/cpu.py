"""The engine for tensors on the host: the fused C++ kernels of csrc/came."""

from collections.abc import Sequence

import torch

from basalt_npu import _cpu
from basalt_npu.optim._options import Numbers
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._slot import Format, Slot
from basalt_npu.optim.engines._protocol import Counts, Gradients


class _Program:
    def __init__(self, slots: Sequence[Slot], steps: Sequence[int]) -> None:
        self._native = (_cpu.ShardedStep if slots[0].shard else _cpu.Step)(slots, steps)

    def load(self, gradients: Gradients, numbers: Sequence[Numbers]) -> None:
        self._native.load(gradients.tensors, numbers, torch.get_num_threads())

    def run(self, first: Phase, last: Phase) -> None:
        self._native.run(first, last)

    def counts(self, wait: bool) -> Counts:
        return Counts(*self._native.counts())


class _Engine:
    has_table = False

    def unavailable_reason(self) -> None:
        return None

    def device(self) -> torch.device:
        return torch.device("cpu")

    def declines(self, slot: Slot) -> None:
        return None

    def takes_strides(self, slot: Slot, strides: Sequence[int]) -> bool:
        """It takes channels-last tensors."""
        shape = slot.layout.shape
        if len(shape) < 3:
            return False
        axes = (0, *range(2, len(shape)), 1)
        moved = Format(slot.grad.dtype, tuple(strides[axis] for axis in axes))
        return moved.is_contiguous(tuple(shape[axis] for axis in axes))

    def bind(self, slots: Sequence[Slot], steps: Sequence[int]) -> _Program:
        return _Program(slots, steps)


ENGINE = _Engine()
