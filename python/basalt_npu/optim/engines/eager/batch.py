"""Takes like tasks through the formula's phases, piece by piece."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from basalt_npu.optim._options import Numbers
from basalt_npu.optim._phases import Phase
from basalt_npu.optim.engines._protocol import between_writes
from basalt_npu.optim.engines.eager import formula
from basalt_npu.optim.engines.eager.operands import Operands, Stack
from basalt_npu.optim.engines.eager.pieces import (
    BATCH,
    COLS,
    ROWS,
    Task,
    pieces_of,
    temporary_floats,
)
from basalt_npu.optim.engines.eager.scalars import Scalars, scalars_for

_Formula = Callable[[Operands, Scalars], None]
_PHASES: tuple[_Formula, ...] = (
    formula.gradient_sums,
    formula.update_norm,
    formula.momentum,
    formula.parameter,
)
# Along the axis that is cut, a piece is done with the gradient's sums when it has the residual's,
# so one takes the other's memory. In a matrix of one row or column, each is as large as it.
_REUSED = {ROWS: {"res_rows": "grad_rows"}, COLS: {"res_cols": "grad_cols"}}


class Batch:
    """One step of like tasks.

    If their matrices are cut, into pieces or among shards, each phase is a sweep of its own. If
    not, the pieces share only their norm: one sweep finds that, and a second does all the rest.

    Args:
        keeps_sums: Whether the second of these sweeps may have the first one's sums. Without them
            it sums the gradient again, which takes time but no memory in between.

    Attributes:
        totals: The sums that pieces or shards share.
    """

    def __init__(self, tasks: list[Task], numbers: Numbers, keeps_sums: bool) -> None:
        self.tasks, self._numbers = tasks, numbers
        self._scalars = scalars_for(tasks, numbers)
        self._layout, shard = tasks[0].slot.layout, tasks[0].slot.shard
        self._pieces = pieces_of(tasks[0])
        self._shared_sums = list(shard.sums) if shard else []
        self._is_cut = len(self._shared_sums) > 1 or (
            self._layout.factored and any(piece.axis != BATCH for piece in self._pieces)
        )
        self._has_written = False
        self.totals: dict[str, Tensor] = {}
        reused = _REUSED.get(self._pieces[0].axis, {}) if self._pieces else {}
        for name, shape in self._layout.sums().items():
            if name not in self._shared_sums and (self._is_cut or name == "norm"):
                self.totals[name] = (
                    self.totals[reused[name]]
                    if name in reused
                    else torch.zeros(len(tasks), *shape, dtype=torch.float32, device=self._device)
                )
        keeps_sums = keeps_sums and not (self._is_cut or self._pieces)
        self._kept = Operands(tasks, None, self.totals) if keeps_sums else None

    @property
    def _device(self) -> torch.device:
        return self.tasks[0].param.device

    def without(self, skipped: set[int]) -> "Batch | None":
        """The rest of the step for the tasks whose positions are not among those skipped."""
        left = [index for index, task in enumerate(self.tasks) if task.position not in skipped]
        if len(left) in (0, len(self.tasks)):
            return self if left else None
        rest = Batch([self.tasks[index] for index in left], self._numbers, keeps_sums=False)
        for name in rest.totals:
            rest.totals[name] = torch.stack([self.totals[name][index] for index in left])
        return rest

    def run(self, phase: Phase) -> None:
        stacks = self.read_shared_sums()
        if self._is_cut:
            self._sweep(_PHASES[phase], writes=phase >= Phase.MOMENTUM)
        elif phase == Phase.UPDATE_NORM:
            self._sweep(formula.gradient_sums, formula.update_norm, writes=False)
        elif phase == Phase.PARAMETER:
            again = () if self._kept else (formula.gradient_sums,)
            self._sweep(*again, formula.momentum, formula.parameter, writes=True)
        for stack in stacks if phase != Phase.PARAMETER else ():
            stack.store()

    def read_shared_sums(self) -> list[Stack]:
        """Bring the sums that shards add up into ``totals``."""
        stacks, shapes = [], self._layout.sums()
        for name in self._shared_sums:
            originals = [task.slot.shard.sums[name] for task in self.tasks if task.slot.shard]
            stacks.append(Stack(originals, shapes[name]))
            self.totals[name] = stacks[-1].tensor
        return stacks

    def finish(self) -> None:
        """Run the last two phases of whole tensors. A lack of memory shows before any write."""
        if self._is_cut and self.tasks[0].param.dtype != torch.float32:
            # The last phase needs more memory than the one before it, and no piece more than this.
            floats = temporary_floats(self._layout) // len(self._pieces)
            torch.empty(floats, dtype=torch.float32, device=self._device)
        try:
            self.run(Phase.MOMENTUM)
            self.run(Phase.PARAMETER)
        except Exception:
            with between_writes() if self._has_written else contextlib.nullcontext():
                raise

    def _sweep(self, *phases: _Formula, writes: bool) -> None:
        """Work on one piece after the other. Each one's temporaries are freed before the next."""
        for piece in self._pieces or (None,):
            operands = self._kept or Operands(self.tasks, piece, self.totals)
            for phase in phases:
                phase(operands, self._scalars)
            if writes:
                operands.store()
                self._kept, self._has_written = None, True
            operands.drop_copies()
            del operands
