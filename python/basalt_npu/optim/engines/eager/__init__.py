"""The ``torch`` engine: CAME in tensor calls, for any device. It declines nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_values
from basalt_npu.optim._options import Numbers
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._slot import Slot
from basalt_npu.optim.engines._protocol import Counts, Gradients
from basalt_npu.optim.engines.eager import pieces
from basalt_npu.optim.engines.eager.batch import Batch
from basalt_npu.optim.engines.eager.operands import SMALL, padded_size
from basalt_npu.optim.engines.eager.pieces import Task, temporary_floats

# Momentum without gradients would stay subnormal, and slow, for good; it is cleared this often.
_FLUSH_PERIOD = 64
# Below this squared norm of the clipped update, the sums of the squared residual cannot overflow.
_LARGEST_NORM = 2.0**120
# The most row and column values whose sums are kept while the host decides what to skip.
_MOST_KEPT_FACTORS = 2**20


class _Program:
    def __init__(self, slots: Sequence[Slot], steps: Sequence[int]) -> None:
        self._slots, self._like_slots = slots, list(_like_slots(slots))
        self._counts = Counts(np.array(steps, np.int64), np.zeros(len(slots), np.int64))
        self._empty = np.array([not slot.whole_sizes[2] for slot in slots])
        self._batches: list[Batch] = []

    def load(self, gradients: Gradients, numbers: Sequence[Numbers]) -> None:
        self._batches, self._numbers, factors = [], numbers, 0
        self._empty_and_stepping = self._empty & (gradients.addresses != 0)
        steps = self._counts.steps.tolist()
        for positions in self._like_slots:
            tasks = [
                _task(slot, grad, steps[at], at)
                for at in positions
                for slot, grad in [(self._slots[at], gradients.tensors[at])]
                if grad is not None
            ]
            if tasks:
                layout = tasks[0].slot.layout
                more = len(tasks) * layout.batch * (layout.rows + layout.cols) * layout.factored
                keeps_sums = factors + more <= _MOST_KEPT_FACTORS
                factors += more * keeps_sums
                self._batches.append(Batch(tasks, numbers[tasks[0].slot.group], keeps_sums))

    def run(self, first: Phase, last: Phase) -> None:
        is_sharded = self._slots[0].shard is not None
        for phase in list(Phase)[first : last + 1]:
            if phase == Phase.MOMENTUM:
                self._leave_out_nonfinite()
            for batch in self._batches if is_sharded or phase < Phase.MOMENTUM else ():
                batch.run(phase)
        if last == Phase.PARAMETER:
            self._counts.steps[self._empty_and_stepping] += 1
            self._batches.reverse()
            while self._batches:  # Each is counted, and freed, as soon as it is done.
                batch = self._batches.pop()
                if not is_sharded:
                    batch.finish()
                self._count(batch.tasks)

    def _leave_out_nonfinite(self) -> None:
        """Skip the tasks whose step would not be finite. This is the one wait for the device."""
        batches = [each for each in self._batches if each.tasks[0].slot.settings.skips_nonfinite]
        if not batches or not has_values(batches[0].tasks[0].param):
            return
        for batch in batches:
            batch.read_shared_sums()
        norms = torch.cat([batch.totals["norm"] for batch in batches])[:, 0, 0, 1].tolist()
        skipped = set()
        for task, scaled in zip((t for batch in batches for t in batch.tasks), norms, strict=True):
            clip = self._numbers[task.slot.group].clip_threshold
            norm, clipped = scaled * 2.0**128, clip * clip * task.slot.whole_sizes[2]
            if not (np.isfinite(norm) and min(norm, clipped) < _LARGEST_NORM):
                skipped.add(task.position)
        if skipped:
            self._batches = [rest for batch in self._batches if (rest := batch.without(skipped))]
            self._counts.skips[list(skipped)] += 1

    def _count(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._counts.steps[task.position] += 1
            if task.steps % _FLUSH_PERIOD == _FLUSH_PERIOD - 1:
                is_int8 = task.slot.layout.momentum_dtype == torch.int8
                values = task.state["exp_avg_scale" if is_int8 else "exp_avg"]
                torch.hardshrink(values, 2.0**-126, out=values)

    def counts(self, wait: bool) -> Counts:
        return Counts(self._counts.steps.copy(), self._counts.skips.copy())


def _task(slot: Slot, grad: Tensor, steps: int, position: int) -> Task:
    if not slot.layout.size:  # An empty part of a gradient can have other sizes than the weights'.
        grad = grad.reshape(slot.layout.shape)
    return Task(slot, slot.param, grad, slot.state, steps, position)


def _like_slots(slots: Sequence[Slot]) -> Iterator[list[int]]:
    """The positions of slots that can step as one tensor."""
    kinds: dict[tuple[Any, ...], list[int]] = {}
    for position, slot in enumerate(slots):
        layout = slot.layout
        if layout.size > SMALL:
            yield [position]
        elif slot.whole_sizes[2]:
            kind: tuple[Any, ...] = (slot.group, slot.param.dtype, slot.grad.dtype)
            if layout.factored:
                kind += (layout, slot.whole_sizes[:2], len(slot.shard.sums) if slot.shard else 0)
            else:
                kind += (padded_size(layout), layout.momentum_dtype)
            kinds.setdefault(kind, []).append(position)
    for like in kinds.values():
        layout = slots[like[0]].layout
        if not layout.factored:
            layout = layout.of_shard((padded_size(layout),))
        # The batch holds copies of its parameters, gradients and states, beside the temporaries.
        floats = 2 * layout.size + layout.state_bytes // 4 + temporary_floats(layout)
        most = max(1, pieces.MOST_FLOATS // max(floats, 1))
        yield from (like[start : start + most] for start in range(0, len(like), most))


class _Engine:
    has_table = False

    def unavailable_reason(self) -> None:
        return None

    def device(self) -> torch.device:
        return torch.device("cpu")

    def declines(self, slot: Slot) -> None:
        return None

    def takes_strides(self, slot: Slot, strides: Sequence[int]) -> bool:
        return True

    def bind(self, slots: Sequence[Slot], steps: Sequence[int]) -> _Program:
        return _Program(slots, steps)


ENGINE = _Engine()
