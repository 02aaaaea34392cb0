"""The engine for tensors on the host: the fused C++ kernels of csrc/came."""

from typing import NamedTuple

import torch

from basalt_npu import _cpu
from basalt_npu._common.torch_private import has_own_dispatch, is_faking
from basalt_npu.optim._phases import PHASES_WITH_SUMS
from basalt_npu.optim._task import Task
from basalt_npu.optim.engines.protocol import Batch, Run
from basalt_npu.optim.engines.staged_batch import StagedBatch


class _NativeBatch(NamedTuple):
    tasks: list[Task]
    step: _cpu.Step | _cpu.ShardedStep

    def run(self) -> Run:
        for phase in PHASES_WITH_SUMS if self.tasks[0].shard else ():
            self.step.run()
            yield phase
        self.step.run()
        return self.step.skipped()


def take_as_they_are(tasks: list[Task]) -> tuple[list[Batch], list[Task]]:
    """Like ``prepare``, for tasks that need no copy. The extension makes all checks of its own."""
    if not tasks or is_faking():
        return [], tasks
    kind = _cpu.ShardedStep if tasks[0].shard else _cpu.Step
    step = kind(tasks, torch.get_num_threads())
    declined = [tasks[index] for index in step.declined]
    if declined:
        left_out = set(step.declined)
        tasks = [task for index, task in enumerate(tasks) if index not in left_out]
    return [_NativeBatch(tasks, step)] if tasks else [], declined


class _Engine:
    def prepare(self, tasks: list[Task]) -> tuple[list[Batch], list[Task]]:
        batches, rest = take_as_they_are(tasks)
        declined = []
        for task in rest:
            subclassed = has_own_dispatch(task.param) or has_own_dispatch(task.grad)
            if task.param.is_cpu and not subclassed and not is_faking():
                batches.append(StagedBatch([task], take_as_they_are))
            else:
                declined.append(task)
        return batches, declined


ENGINE = _Engine()
