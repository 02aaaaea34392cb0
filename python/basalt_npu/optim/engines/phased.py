"""The formula in its four phases, for shards and for tensors too large to step in one go.

The phases pass on nothing but each task's sums, and sweep a large tensor in pieces. So they hold
no full-size temporary, neither between the phases nor within one.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from basalt_npu.optim import _momentum
from basalt_npu.optim._layout import FACTORS
from basalt_npu.optim._task import Shard, Task
from basalt_npu.optim.engines import formula
from basalt_npu.optim.engines.formula import Factors, Keys, Scalars, Tensors
from basalt_npu.optim.engines.operands import Operands
from basalt_npu.optim.engines.pieces import BATCH, COLS, ROWS, pieces_of, temporary_floats

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

# From this norm of the clipped update on, the sums of the squared residual could overflow.
_LARGEST_NORM = 2.0**60


class Phases:
    """The phases of like tasks whose pieces are whole matrices, or elements of a vector.

    Such pieces share only their norm. So one sweep finds that, and a second does all the rest.

    Args:
        compile: Wraps each function that sweeps full-size tensors.
    """

    def __init__(self, tasks: list[Task], k: Scalars, compile: Compiler) -> None:
        self._k, self._compile, self._layout = k, compile, tasks[0].layout
        self._pieces = pieces_of(tasks[0])
        self.tasks = _with_sums(tasks, self._sums_needed())

    def gradient_sums(self) -> None:
        pass

    def update_norm(self) -> None:
        self._sweep(self._update_norm)

    def can_step(self) -> Tensor:
        """For each task, whether its step stays finite. The norms must be complete."""
        norm = Operands(self.tasks)["norm"]
        clipped = norm[..., 1:].sqrt() * (formula.clip_factor(norm, self._k).abs() * 2.0**64)
        return (clipped < _LARGEST_NORM).view(-1)

    def momentum(self) -> None:
        pass

    def parameter(self) -> None:
        self._sweep(self._parameter)

    def _sweep(self, work: Callable[[Operands], None]) -> None:
        """Work on one piece after the other. Each one's temporaries are freed before the next."""
        if self._layout.size:
            for piece in self._pieces or (None,):
                work(Operands(self.tasks, piece))

    def _update_norm(self, x: Operands) -> None:
        norm = formula.norm_of_matrices if self._layout.factored else formula.norm_of_vectors
        x.accumulate({"norm": self._compile(norm)(x["grad"], x.second_order_state(), self._k)})

    def _parameter(self, x: Operands) -> None:
        step = formula.step_matrices if self._layout.factored else formula.step_vectors
        self._compile(step)(x["param"], x["grad"], x.state(), self._k, x.noise_keys(), x["norm"])
        x.store("param", *x.state())

    def _sums_needed(self) -> dict[str, str]:
        """The name of each sum, and that of the sum whose memory it takes."""
        return {"norm": "norm"}


class _PhasesOfPartialMatrices(Phases):
    """The phases of like tasks whose matrices are divided among shards or pieces."""

    def __init__(self, tasks: list[Task], k: Scalars, compile: Compiler) -> None:
        super().__init__(tasks, k, compile)
        shard = self.tasks[0].shard
        assert shard is not None
        self._rows, self._cols = shard.global_rows, shard.global_cols

    def gradient_sums(self) -> None:
        self._sweep(self._gradient_sums)

    def momentum(self) -> None:
        if self._pieces and self.tasks[0].param.dtype != torch.float32:
            # The last phase needs more memory than this one. If it is not to be had, fail now.
            floats = temporary_floats(self._layout) // len(self._pieces)
            torch.empty(floats, dtype=torch.float32, device=self.tasks[0].param.device)
        self._sweep(self._momentum)
        x = Operands(self.tasks)
        if not self._layout.size:  # An empty shard still has its copy of the other side's factors.
            x.replace(formula.entries("exp_avg_sq", self._moments(x)))
        totals = {"res_total": x["res_rows"], "res_row_total": x["exp_avg_res_row"]}
        x.accumulate({name: rows.sum(-2, keepdim=True) for name, rows in totals.items()})

    def parameter(self) -> None:
        super().parameter()
        if not self._layout.size:
            x = Operands(self.tasks)
            x.replace(formula.entries("exp_avg_res", self._instability(x)))

    def _gradient_sums(self, x: Operands) -> None:
        k, sums = self._k.moment, self._compile(formula.sums_of_squares)(x["grad"])
        # This part's share of the mean of the new row moments. It is linear, so shares add up.
        shares = torch.addcmul(k.floor, x["exp_avg_sq_row"], k.decay)
        shares.mul_(x["grad"].shape[-1] / self._cols).addcmul_(sums.row, k.gain.row)
        mean = shares.div_(self._rows).sum(-2, keepdim=True)
        x.accumulate({"grad_rows": sums.row, "grad_cols": sums.col, "grad_mean": mean})

    def _update_norm(self, x: Operands) -> None:
        moments = self._moments(x)
        scale = formula.gradient_scale(moments, x["grad_mean"], self._k)
        norm = self._compile(_partial_norm)(x["grad"], *scale, moments.col, self._k)
        x.accumulate({"norm": norm + formula.nan_if_damaged(x.second_order_state(), self._k)})

    def _momentum(self, x: Operands) -> None:
        k, moments = self._k, self._moments(x)
        scale = formula.gradient_scale(moments, x["grad_mean"], k)
        operands = x["grad"], x.momentum(), scale, formula.clip_factor(x["norm"], k)
        sums = self._compile(_update_momentum)(*operands, k, x.noise_keys())
        x.store(*x.momentum())
        x.accumulate({"res_rows": sums.row, "res_cols": sums.col})
        x.replace(formula.entries("exp_avg_sq", moments))

    def _parameter(self, x: Operands) -> None:
        k, instability = self._k, self._instability(x)
        decay, gain, floor = k.instability
        mean = floor + (decay * x["res_row_total"] + gain.row * x["res_total"]) / self._rows
        step = formula.step_size(instability, mean, k)
        self._compile(formula.update_parameter)(x["param"], x.momentum(), step, k, x.noise_keys())
        x.store("param")
        x.replace(formula.entries("exp_avg_res", instability))

    def _moments(self, x: Operands) -> Factors:
        old, sums = x.factors(*FACTORS[:2]), x.factors("grad_rows", "grad_cols")
        return formula.average(old, sums, self._k.moment)

    def _instability(self, x: Operands) -> Factors:
        old, sums = x.factors(*FACTORS[2:]), x.factors("res_rows", "res_cols")
        return formula.average(old, sums, self._k.instability)

    def _sums_needed(self) -> dict[str, str]:
        # Along the axis that is cut, a piece is done with the gradient's sums when it has the
        # residual's. For a matrix of one row or column, each is as large as the matrix.
        reused = {ROWS: {"res_rows": "grad_rows"}, COLS: {"res_cols": "grad_cols"}}
        own = {name: name for name in self._layout.sums()}
        return own | reused.get(self._pieces[0].axis, {}) if self._pieces else own


def phases_of(tasks: list[Task], k: Scalars, compile: Compiler) -> Phases:
    shard, pieces = tasks[0].shard, pieces_of(tasks[0])
    shares_matrices = shard is not None and "grad_rows" in shard.sums
    cuts_matrices = tasks[0].layout.factored and any(piece.axis != BATCH for piece in pieces)
    kind = _PhasesOfPartialMatrices if shares_matrices or cuts_matrices else Phases
    return kind(tasks, k, compile)


def _with_sums(tasks: list[Task], needed: dict[str, str]) -> list[Task]:
    """Give like tasks the sums that they lack. A whole tensor becomes its own only shard."""
    first, shapes = tasks[0], tasks[0].layout.sums()
    given = first.shard.sums if first.shard else {}
    lacking = {name: owner for name, owner in needed.items() if name not in given}
    memory = {
        name: torch.zeros(
            len(tasks), math.prod(shapes[name]), dtype=torch.float32, device=first.grad.device
        )
        for name in dict.fromkeys(lacking.values())
    }
    result = []
    for index, task in enumerate(tasks):
        shard = task.shard or Shard(task.layout.rows, task.layout.cols, task.layout.size, {})
        sums = shard.sums | {name: memory[owner][index] for name, owner in lacking.items()}
        result.append(task._replace(shard=dataclasses.replace(shard, sums=sums)))
    return result


def _partial_norm(grad: Tensor, row: Tensor, col: Tensor, moments: Tensor, k: Scalars) -> Tensor:
    return formula.update_norm(grad * row, col, moments, k)


def _update_momentum(
    grad: Tensor, state: Tensors, scale: Factors, clip: Tensor, k: Scalars, keys: Keys
) -> Factors:
    momentum = _momentum.decode(state)
    gap = formula.momentum_less_update(momentum, grad * scale.row, scale.col, clip)
    sums = formula.residual_sums(gap, k)
    momentum.addcmul_(gap, k.momentum_gain)
    del gap
    if momentum is not state["exp_avg"]:
        formula.store(state, _momentum.encode(momentum, state["exp_avg"].dtype, keys.momentum))
    return sums
