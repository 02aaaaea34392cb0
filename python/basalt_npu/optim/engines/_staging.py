"""Runs any engine on contiguous copies of the tensors that it cannot take as they are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_own_dispatch
from basalt_npu.optim._options import Numbers
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._slot import Format, Slot, Tensors
from basalt_npu.optim.engines._protocol import Counts, Engine, Gradients, Program

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Whole tensors are staged in batches of about this many elements, so that few copies coexist.
_BATCH_ELEMENTS = 2**23


def needs_copies(engine: Engine, slot: Slot) -> bool:
    return not (_takes(engine, slot, Format.of(slot.param)) and _takes(engine, slot, slot.grad))


def _takes(engine: Engine, slot: Slot, form: Format) -> bool:
    if not form.is_plain or form.dtype not in _DTYPES:
        return False
    return form.is_contiguous(slot.layout.shape) or engine.takes_strides(slot, form.strides)


def batches(slots: Mapping[int, Slot]) -> Iterator[list[int]]:
    """The keys of the slots that are staged together."""
    batch: list[int] = []
    elements = 0
    for key, slot in slots.items():
        elements += slot.layout.size
        if batch and elements > _BATCH_ELEMENTS:
            yield batch
            batch, elements = [], slot.layout.size
        batch.append(key)
    yield batch


def _narrowed(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in _DTYPES else torch.float32


class _Copy(NamedTuple):
    """The stand-in for a slot's weights.

    A float64 weight keeps its digits: its stand-in starts at zero, and so takes just the change.

    Attributes:
        own_state: For a tensor subclass, a copy of the state. Writing to a subclass runs code that
            is not ours, and if that fails, the real state must be as it was.
        wide_change: For float64 weights, room for the change, so that storing takes no memory.
    """

    original: Tensors
    param: Tensor
    own_state: dict[str, Tensor] | None
    wide_change: Tensor | None

    @property
    def state(self) -> Mapping[str, Any]:
        return self.own_state or self.original.state

    @classmethod
    def of(cls, slot: Slot) -> "_Copy":
        param, state, wide_change = slot.param, None, None
        with torch.inference_mode(False):  # Or a kept copy could not be written outside that mode.
            copy = torch.zeros(param.shape, dtype=_narrowed(param.dtype), device=param.device)
        if copy.dtype != param.dtype:
            wide_change = torch.empty(param.shape, dtype=param.dtype, device=param.device)
        if has_own_dispatch(param):
            state = {entry.key: slot.state[entry.key].clone() for entry in slot.layout.state}
        return cls(slot.tensors, copy, state, wide_change)

    def store(self, keep: float | Tensor) -> None:
        """Write the result back. ``keep`` is the share that weight decay leaves."""
        if self.wide_change is None:
            self.original.param.copy_(self.param)
        else:
            self.original.param.mul_(keep).add_(self.wide_change.copy_(self.param))
        for key, value in (self.own_state or {}).items():
            self.original.state[key].copy_(value)


class Staged:
    """A program that steps copies, and writes the results back.

    Attributes:
        has_table: Whether the copies and the engine's program are kept, as a device's table needs.
            Otherwise both are made for one step, and take no memory between steps.
    """

    def __init__(self, engine: Engine, slots: Sequence[Slot], steps: Sequence[int]) -> None:
        self._engine, self._slots = engine, slots
        self._counts = Counts(np.array(steps, np.int64), np.zeros(len(slots), np.int64))
        self._copies: dict[int, _Copy] = {}
        self._keep: dict[int, float | Tensor] = {}  # For each copy that takes this step.
        self._bound: list[int] = []
        self.has_table = engine.has_table and all(slot.param.dtype in _DTYPES for slot in slots)
        self._program = self._bind(list(range(len(slots)))) if self.has_table else None

    def _bind(self, positions: list[int]) -> Program:
        staged, self._bound = [], positions
        for position in positions:
            slot = self._slots[position]
            if not _takes(self._engine, slot, Format.of(slot.param)):
                self._copies[position] = _Copy.of(slot)
            grad = slot.grad
            if not _takes(self._engine, slot, grad):
                grad = Format.contiguous(_narrowed(grad.dtype), slot.layout.shape)
            staged.append(
                slot._replace(tensors=self._copies.get(position, slot.tensors), grad=grad)
            )
        return self._engine.bind(staged, self._counts.steps[positions].tolist())

    def load(self, gradients: Gradients, numbers: Sequence[Numbers]) -> None:
        if self._program is None:
            self._program = self._bind(np.flatnonzero(gradients.addresses).tolist())
        grads, self._keep = list(gradients.tensors), {}
        for position, (slot, grad) in enumerate(zip(self._slots, gradients.tensors, strict=True)):
            if grad is None:
                continue
            if not _takes(self._engine, slot, slot.grad):
                dense = torch.empty(grad.shape, dtype=_narrowed(grad.dtype), device=grad.device)
                grads[position] = dense.copy_(grad)
            if (copy := self._copies.get(position)) is None:
                continue
            self._keep[position] = 1.0
            if copy.wide_change is not None:
                lr, weight_decay = numbers[slot.group][:2]
                lr = lr.to(copy.param.device, torch.float64) if isinstance(lr, Tensor) else lr
                self._keep[position] = 1 - lr * weight_decay
            else:
                copy.param.copy_(slot.param)
        self._program.load(Gradients.of([grads[position] for position in self._bound]), numbers)

    def run(self, first: Phase, last: Phase) -> None:
        assert self._program is not None
        if self.has_table:
            self._program.run(first, last)
            if last == Phase.PARAMETER:  # The copy of a skipped tensor still has its old values.
                for position, keep in self._keep.items():
                    self._copies[position].store(keep)
            return
        try:
            self._program.run(first, last)
        except BaseException:
            self._finish(self._program)
            raise
        if last == Phase.PARAMETER:
            self._finish(self._program)

    def _finish(self, program: Program) -> None:
        """Store and count the steps that were taken, and let go of the copies."""
        copies, self._copies, self._program = self._copies, {}, None
        steps, skips = program.counts(wait=True)
        self._counts.skips[self._bound] += skips
        stepped = np.compress(steps != self._counts.steps[self._bound], self._bound).tolist()
        # Those with a state of their own come last, since storing them may fail.
        for position in sorted(stepped, key=lambda at: at in copies and bool(copies[at].own_state)):
            if position in copies:
                copies[position].store(self._keep[position])
            self._counts.steps[position] += 1

    def counts(self, wait: bool) -> Counts:
        if self.has_table and self._program is not None:
            return self._program.counts(wait)
        return Counts(self._counts.steps.copy(), self._counts.skips.copy())
