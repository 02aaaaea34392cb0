"""The step as launches of the Ascend C kernel in op_kernel/came_step.cpp.

This module plans from the tensors' addresses. A launcher runs the plan, on an NPU or emulated.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_own_dispatch, is_faking
from basalt_npu.optim._layout import FACTORS
from basalt_npu.optim._options import Options
from basalt_npu.optim._phases import PHASES_WITH_SUMS, Phase
from basalt_npu.optim._task import Task
from basalt_npu.optim.engines.protocol import Batch, Run
from basalt_npu.optim.engines.staged_batch import StagedBatch
from basalt_npu.optim.engines.staging import DTYPES, is_dense
from basalt_sim.contract import Array
from basalt_sim.emulator import step

_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in DTYPES}
_NO_SUMS = step.Sums()


class Memory(NamedTuple):
    """All that a table points at. It must stay alive until the last launch has run."""

    read: list[Tensor]
    written: list[Tensor]
    workspace: Tensor


class Program(Protocol):
    """The kernel with one step's table."""

    def launch(self, launches: Sequence[step.Launch]) -> None:
        """Start the launches in order, after all earlier work on the tensors."""


class Launcher(Protocol):
    """A chip that can run the kernel."""

    @property
    def cores(self) -> int:
        """The number of vector cores."""

    def takes(self, tensor: Tensor) -> bool:
        """Whether the kernel can reach a tensor, and its memory is laid out as its strides say."""

    def load(self, table: Array, memory: Memory) -> Program:
        """Put a table, which is a host array of int64, where the kernel can read it."""


class AscendEngine:
    """Steps all tensors of a device together, in a few launches."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher

    def prepare(self, tasks: list[Task]) -> tuple[list[Batch], list[Task]]:
        """Return the batches, and the tasks that the kernel does not take.

        A strided or float64 tensor steps as a dense copy, in a batch of its own.
        """
        if is_faking():
            return [], tasks
        batches, others = self._take_as_they_are(tasks)
        declined = []
        for task in others:
            if self._can_take(task):
                batches.append(StagedBatch([task], self._take_as_they_are))
            else:
                declined.append(task)
        return batches, declined

    def _take_as_they_are(self, tasks: list[Task]) -> tuple[list[Batch], list[Task]]:
        by_device: dict[torch.device, list[Task]] = {}
        others = []
        for task in tasks:
            if is_dense(task.param) and is_dense(task.grad) and self._can_take(task):
                by_device.setdefault(task.param.device, []).append(task)
            else:
                others.append(task)
        return [_AscendBatch(self.launcher, each) for each in by_device.values()], others

    def _can_take(self, task: Task) -> bool:
        """The whole parameter's sizes decide, so that all of its shards take the same engine."""
        layout, (rows, cols, size) = task.layout, _whole_sizes(task)
        if layout.momentum_dtype == torch.int8:
            return False
        if layout.factored and not step.takes_matrices(size // (rows * cols), rows, cols):
            return False
        tensors = [task.grad, *_written(task)]
        return not any(map(has_own_dispatch, tensors)) and all(map(self.launcher.takes, tensors))


class _AscendBatch:
    """The planned step of tasks on one device."""

    def __init__(self, launcher: Launcher, tasks: list[Task]) -> None:
        self.tasks = tasks
        self._launcher = launcher
        self._plan = step.Plan(_describe(tasks), launcher.cores)

    def run(self) -> Run:
        """Take the step. Shards stop after each phase whose sums must be added up."""
        plan, tasks = self._plan, self.tasks
        workspace = torch.empty(
            plan.workspace_bytes // 4, dtype=torch.int32, device=tasks[0].param.device
        )
        written = [tensor for task in tasks for tensor in _written(task)]
        memory = Memory([task.grad for task in tasks], written, workspace)
        program = self._launcher.load(plan.table(workspace.data_ptr()), memory)
        if tasks[0].shard is None:
            program.launch(plan.launches)
        else:
            for phase in Phase:
                program.launch([launch for launch in plan.launches if launch.phase == phase])
                if phase in PHASES_WITH_SUMS:
                    yield phase

        # Reading the decisions waits for the device, so it is done only where they can matter.
        if not any(task.options.skip_nonfinite for task in tasks):
            return []
        skipped = workspace[1 : 2 * len(tasks) : 2].tolist()
        return [index for index, flag in enumerate(skipped) if flag]


def _whole_sizes(task: Task) -> tuple[int, int, int]:
    """The rows, columns and elements of the parameter, of which the task may be a shard."""
    if shard := task.shard:
        return shard.global_rows, shard.global_cols, shard.global_size
    return task.layout.rows, task.layout.cols, task.layout.size


def _describe(tasks: list[Task]) -> list[step.StepTensor]:
    """What many tasks share is converted once. Reading a rate that is a tensor can take long."""
    distinct = {id(task.options): task.options for task in tasks}
    options = {key: _options_of(each) for key, each in distinct.items()}
    return [
        step.StepTensor(
            _shape_of(task), options[id(task.options)], _addresses_of(task), _sums_of(task),
            task.noise_key, task.state["step"],
        )
        for task in tasks
    ]  # fmt: skip


def _shape_of(task: Task) -> step.Shape:
    layout = task.layout
    return step.Shape(
        layout.factored, layout.batch, layout.rows, layout.cols, *_whole_sizes(task),
        _NAMES[task.param.dtype], _NAMES[task.grad.dtype], _NAMES[layout.momentum_dtype],
    )  # fmt: skip


def _options_of(o: Options) -> step.Options:
    return step.Options(
        float(o.lr), o.weight_decay, o.clip_threshold, o.beta1, o.beta2, o.beta3, o.grad_eps,
        o.residual_eps, o.maximize, o.stochastic_rounding, o.skip_nonfinite,
    )  # fmt: skip


def _addresses_of(task: Task) -> step.Addresses:
    state = task.state
    factors = (
        [state[name].data_ptr() for name in FACTORS]
        if task.layout.factored
        else [0, state["exp_avg_sq"].data_ptr(), 0, 0]
    )
    return step.Addresses(
        task.param.data_ptr(), task.grad.data_ptr(), state["exp_avg"].data_ptr(), *factors
    )


def _sums_of(task: Task) -> step.Sums:
    if task.shard is None:
        return _NO_SUMS
    return step.Sums(**{name: tensor.data_ptr() for name, tensor in task.shard.sums.items()})


def _written(task: Task) -> list[Tensor]:
    state = [task.state[entry.key] for entry in task.layout.state]
    return [task.param, *state, *(task.shard.sums.values() if task.shard else ())]
