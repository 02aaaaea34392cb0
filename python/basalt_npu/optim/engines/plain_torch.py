"""The engines for any device: the formula in tensor calls, run eagerly or compiled."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from basalt_npu._common.torch_private import compiling_for_any_shape, has_values, is_recording
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._task import Task
from basalt_npu.optim.engines import formula
from basalt_npu.optim.engines.operands import (
    SMALL,
    Operands,
    is_due_a_flush,
    padded_size,
    scalars_for,
)
from basalt_npu.optim.engines.phased import Compiler, Phases, phases_of
from basalt_npu.optim.engines.pieces import MOST_FLOATS, pieces_of, temporary_floats
from basalt_npu.optim.engines.protocol import Batch, Run
from basalt_npu.optim.engines.staging import Staged, as_dense, is_plain


class TorchEngine(NamedTuple):
    """It declines nothing. ``compile`` wraps the functions that sweep full-size tensors."""

    compile: Compiler | None

    def prepare(self, tasks: list[Task]) -> tuple[list[Batch], list[Task]]:
        groups = list(_like_tasks(tasks))
        if tasks[0].shard:
            return [_Shards(self, groups)], []
        screening = _Screening(self, groups)
        return [_Whole(self, group, screening) for group in groups], []

    def wrap(self, tasks: list[Task]) -> Compiler:
        # torch.compile does not run under a dispatch mode, such as a FLOP counter.
        if self.compile is None or not has_values(tasks[0].param) or is_recording():
            return lambda function: function
        return self.compile

    def scalars(self, tasks: list[Task]) -> formula.Scalars:
        # Compiled, a multiplication by 1 is free, and leaving it out would need another kernel.
        return scalars_for(tasks, always_decay=self.compile is not None)

    def phases(self, tasks: list[Task]) -> Phases:
        return phases_of(tasks, self.scalars(tasks), self.wrap(tasks))


def _like_tasks(tasks: list[Task]) -> Iterator[list[Task]]:
    """Sort tasks into lists that can step as one tensor."""
    kinds: dict[tuple[Any, ...], list[Task]] = {}
    for task in tasks:
        param, layout, shard = task.param, task.layout, task.shard
        if layout.size > SMALL or _needs_staging(task):
            yield [task]
            continue
        kind: tuple[Any, ...] = (id(task.options), param.device, param.dtype, task.grad.dtype)
        kind += (layout.shape if layout.factored else padded_size(task), is_due_a_flush(task))
        kind += (layout.first_col_axis, layout.momentum_dtype)
        if shard and layout.factored:
            kind += (shard.global_rows, shard.global_cols, len(shard.sums))
        kinds.setdefault(kind, []).append(task)
    for like in kinds.values():
        layout = like[0].layout
        if not layout.factored:
            layout = layout.of_shard((padded_size(like[0]),))
        # The batch holds copies of its parameters, gradients and states, beside the temporaries.
        floats = 2 * layout.size + layout.state_bytes // 4 + temporary_floats(layout)
        most = 1 if _share_memory(like) else max(1, MOST_FLOATS // max(floats, 1))
        yield from (like[start : start + most] for start in range(0, len(like), most))


def _needs_staging(task: Task) -> bool:
    return not (is_plain(task.param) and is_plain(task.grad))


def _share_memory(tasks: list[Task]) -> bool:
    """Whether parameters are views of one buffer. They must then step one after the other."""
    if not has_values(tasks[0].param):
        return False
    spans = []
    for param in (task.param for task in tasks):
        last = param.numel() - 1
        if not param.is_contiguous():
            last = sum(
                (n - 1) * stride for n, stride in zip(param.shape, param.stride(), strict=True)
            )
        spans.append((param.data_ptr(), param.data_ptr() + (last + 1) * param.element_size()))
    return any(start < end for (_, end), (start, _) in itertools.pairwise(sorted(spans)))


def _not_finite(verdicts: list[tuple[list[Task], torch.Tensor]]) -> set[tuple[int, int]]:
    """The places of the tasks that cannot step. This is the step's one wait for each device."""
    places = set()
    for device in {verdict.device for _, verdict in verdicts if has_values(verdict)}:
        here = [(tasks, verdict) for tasks, verdict in verdicts if verdict.device == device]
        answers = torch.cat([verdict for _, verdict in here]).tolist()
        tasks = (task for tasks, _ in here for task in tasks)
        places |= {_place(task) for task, ok in zip(tasks, answers, strict=True) if not ok}
    return places


def _place(task: Task) -> tuple[int, int]:
    return task.group_index, task.position


class _Screening:
    """Finds the whole tensors to skip, for all batches at once, when the first of them runs."""

    def __init__(self, engine: TorchEngine, groups: list[list[Task]]) -> None:
        self._engine = engine
        self._groups = [group for group in groups if group[0].options.skip_nonfinite]

    @functools.cached_property
    def skipped(self) -> set[tuple[int, int]]:
        return _not_finite([(group, self._verdict(group)) for group in self._groups])

    def _verdict(self, tasks: list[Task]) -> torch.Tensor:
        if _needs_staging(tasks[0]):
            tasks = [task._replace(grad=as_dense(task.grad)) for task in tasks]
        phases = self._engine.phases(tasks)
        phases.gradient_sums()
        phases.update_norm()
        return phases.can_step()


class _Whole(NamedTuple):
    engine: TorchEngine
    tasks: list[Task]
    screening: _Screening

    def run(self) -> Run:
        yield from ()
        skipped = self.screening.skipped
        tasks = [task for task in self.tasks if _place(task) not in skipped]
        if tasks and _needs_staging(tasks[0]):
            staged = Staged(tasks[0])
            self._step([staged.task])
            staged.store()
        elif tasks:
            self._step(tasks)
        return [index for index, task in enumerate(self.tasks) if _place(task) in skipped]

    def _step(self, tasks: list[Task]) -> None:
        layout = tasks[0].layout
        if pieces_of(tasks[0]):
            phases = self.engine.phases(tasks)
            phases.gradient_sums()
            phases.update_norm()
            phases.momentum()
            phases.parameter()
            return
        x = Operands(tasks)
        step = formula.step_matrices if layout.factored else formula.step_vectors
        operands = x["param"], x["grad"], x.state(), self.engine.scalars(tasks), x.noise_keys()
        self.engine.wrap(tasks)(step)(*operands)
        x.store("param", *x.state())


class _Shards(NamedTuple):
    engine: TorchEngine
    groups: list[list[Task]]

    @property
    def tasks(self) -> list[Task]:
        return [task for group in self.groups for task in group]

    def run(self) -> Run:
        staged = {_place(task): Staged(task) for task in self.tasks if _needs_staging(task)}
        everything = [
            self.engine.phases(
                [staged[_place(group[0])].task] if _needs_staging(group[0]) else group
            )
            for group in self.groups
        ]
        for phases in everything:
            phases.gradient_sums()
        yield Phase.GRADIENT_SUMS
        for phases in everything:
            phases.update_norm()
        yield Phase.UPDATE_NORM
        skipped = _not_finite(
            [(p.tasks, p.can_step()) for p in everything if p.tasks[0].options.skip_nonfinite]
        )
        if skipped:
            left = ([task for task in p.tasks if _place(task) not in skipped] for p in everything)
            everything = [self.engine.phases(tasks) for tasks in left if tasks]
        for phases in everything:
            phases.momentum()
        yield Phase.MOMENTUM
        for phases in everything:
            phases.parameter()
        for place in staged.keys() - skipped:
            staged[place].store()
        return [index for index, task in enumerate(self.tasks) if _place(task) in skipped]


# A function is compiled anew for other dtypes, and for each set of axes that have length 1.
_MOST_VARIANTS = 1024


def compiler(backend: str = "inductor") -> Compiler:
    @functools.cache
    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)

        def call(*operands: Any) -> Any:
            with compiling_for_any_shape(_MOST_VARIANTS):
                return compiled(*operands)

        return call

    return wrap


EAGER = TorchEngine(None)
COMPILED = TorchEngine(compiler())
