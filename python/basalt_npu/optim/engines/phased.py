"""The formula in its four phases, for shards and for tensors too large to step in one go.

The phases pass on nothing but each task's sums, and sweep a large tensor in pieces. So they hold
no full-size temporary, neither between the phases nor within one.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from basalt_npu.optim import _momentum
from basalt_npu.optim._layout import FACTORS, Layout
from basalt_npu.optim._task import Shard, Task
from basalt_npu.optim.engines import formula
from basalt_npu.optim.engines.formula import Factors, Keys, Scalars, Tensors
from basalt_npu.optim.engines.operands import Operands, keys_for, padded_size

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

# The formula holds at most this many float32 temporaries for each weight and for each factor.
_FLOATS_A_WEIGHT, _FLOATS_A_FACTOR = 7, 5
# They may take 128 MiB, or two copies of the tensor if that is more.
MOST_FLOATS = 2**25
# From this norm of the clipped update on, the sums of the squared residual could overflow.
_LARGEST_NORM = 2.0**60


def temporary_floats(layout: Layout) -> int:
    factors = layout.batch * (layout.rows + layout.cols) if layout.factored else 0
    return _FLOATS_A_WEIGHT * layout.size + _FLOATS_A_FACTOR * factors


def piece_count(layout: Layout) -> int:
    return -(-temporary_floats(layout) // max(MOST_FLOATS, 2 * layout.size))


class _Piece(NamedTuple):
    """A range of one axis. Calling it gives that part of an operand that has the axis."""

    number: int
    dim: int
    start: int
    length: int

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[self.dim] in (1, self.length):
            return x
        return x.narrow(self.dim, self.start, self.length).detach()

    def of_each(self, tensors: Tensors) -> Tensors:
        return {key: self(value) for key, value in tensors.items()}


class Phases:
    """The phases of like tasks whose pieces are whole matrices, or elements of a vector.

    Such pieces share only their norm. So one sweep finds that, and a second does all the rest.

    Args:
        compile: Wraps each function that sweeps full-size tensors.
    """

    def __init__(self, tasks: list[Task], k: Scalars, compile: Compiler) -> None:
        self._k, self._compile, self._layout = k, compile, tasks[0].layout
        self.tasks = _with_sums(tasks, self._sums_needed())

    def gradient_sums(self) -> None:
        pass

    def update_norm(self) -> None:
        x = Operands(self.tasks)
        norm = formula.norm_of_matrices if self._layout.factored else formula.norm_of_vectors
        for piece in self._pieces():
            state = piece.of_each(x.second_order_state())
            x["norm"].add_(self._compile(norm)(piece(x["grad"]), state, self._k))
        x.store("norm")

    def can_step(self) -> Tensor:
        """For each task, whether its step stays finite. The norms must be complete."""
        norm = Operands(self.tasks)["norm"]
        clipped = norm[..., 1:].sqrt() * (formula.clip_factor(norm, self._k).abs() * 2.0**64)
        return (clipped < _LARGEST_NORM).view(-1)

    def momentum(self) -> None:
        pass

    def parameter(self) -> None:
        x = Operands(self.tasks)
        step = formula.step_matrices if self._layout.factored else formula.step_vectors
        for piece in self._pieces():
            tensors = piece(x["param"]), piece(x["grad"]), piece.of_each(x.state())
            self._compile(step)(*tensors, self._k, keys_for(self.tasks, piece.number), x["norm"])
        x.store("param", *x.state())

    def _sums_needed(self) -> list[str]:
        return ["norm"]

    def _cut_axis(self) -> tuple[int, int]:
        """The axis that is cut into pieces, and its length."""
        return (1, self._layout.batch) if self._layout.factored else (3, padded_size(self.tasks[0]))

    def _pieces(self) -> Iterator[_Piece]:
        dim, length = self._cut_axis()
        count = min(piece_count(self._layout), length) if self._layout.size else 0
        for number in range(count):
            start, end = length * number // count, length * (number + 1) // count
            yield _Piece(number, dim, start, end - start)


class _PhasesOfPartialMatrices(Phases):
    """The phases of like tasks whose matrices are divided among shards or pieces."""

    def __init__(self, tasks: list[Task], k: Scalars, compile: Compiler) -> None:
        super().__init__(tasks, k, compile)
        shard = tasks[0].shard
        whole = (shard.global_rows, shard.global_cols) if shard else None
        self._rows, self._cols = whole or (self._layout.rows, self._layout.cols)

    def gradient_sums(self) -> None:
        x, k = Operands(self.tasks), self._k.moment
        for piece in self._pieces():
            sums = self._compile(formula.sums_of_squares)(piece(x["grad"]))
            piece(x["grad_rows"]).add_(sums.row)
            piece(x["grad_cols"]).add_(sums.col)
        # This shard's share of the mean of the new row moments. It is linear, so shares add up.
        shares = torch.addcmul(k.floor, x["exp_avg_sq_row"], k.decay)
        shares.mul_(self._layout.cols / self._cols).addcmul_(x["grad_rows"], k.gain.row)
        x["grad_mean"].copy_(shares.div_(self._rows).sum(-2, keepdim=True))
        x.store("grad_rows", "grad_cols", "grad_mean")

    def update_norm(self) -> None:
        x = Operands(self.tasks)
        moments, scale = self._moments(x)
        for piece in self._pieces():
            parts = map(piece, (x["grad"], *scale, moments.col))
            x["norm"].add_(self._compile(_partial_norm)(*parts, self._k))
        x["norm"].add_(formula.nan_if_damaged(x.second_order_state(), self._k))
        x.store("norm")

    def momentum(self) -> None:
        x, k = Operands(self.tasks), self._k
        if (count := piece_count(self._layout)) > 1 and self.tasks[0].param.dtype != torch.float32:
            # The last phase needs more memory than this one. If it is not to be had, fail now.
            x["norm"].new_empty(temporary_floats(self._layout) // count)
        moments, scale = self._moments(x)
        clip = formula.clip_factor(x["norm"], k)
        for piece in self._pieces():
            tensors = piece(x["grad"]), piece.of_each(x.momentum()), Factors(*map(piece, scale))
            keys = keys_for(self.tasks, piece.number)
            sums = self._compile(_update_momentum)(*tensors, clip, k, keys)
            piece(x["res_rows"]).add_(sums.row)
            piece(x["res_cols"]).add_(sums.col)
        x["res_total"].copy_(x["res_rows"].sum(-2, keepdim=True))
        x["res_row_total"].copy_(x["exp_avg_res_row"].sum(-2, keepdim=True))
        formula.store(x.second_order_state(), formula.entries("exp_avg_sq", moments))
        x.store(*x.momentum(), *FACTORS[:2], "res_rows", "res_cols", "res_total", "res_row_total")

    def parameter(self) -> None:
        x, k = Operands(self.tasks), self._k
        old, sums = x.factors(*FACTORS[2:]), x.factors("res_rows", "res_cols")
        instability = formula.average(old, sums, k.instability)
        decay, gain, floor = k.instability
        mean = floor + (decay * x["res_row_total"] + gain.row * x["res_total"]) / self._rows
        step = formula.step_size(instability, mean, k)
        for piece in self._pieces():
            tensors = piece(x["param"]), piece.of_each(x.momentum()), Factors(*map(piece, step))
            self._compile(formula.update_parameter)(*tensors, k, keys_for(self.tasks, piece.number))
        formula.store(x.second_order_state(), formula.entries("exp_avg_res", instability))
        x.store("param", *FACTORS[2:])

    def _moments(self, x: Operands) -> tuple[Factors, Factors]:
        """The new second moments, and the factors that make the gradient the update."""
        old, sums = x.factors(*FACTORS[:2]), x.factors("grad_rows", "grad_cols")
        moments = formula.average(old, sums, self._k.moment)
        return moments, formula.gradient_scale(moments, x["grad_mean"], self._k)

    def _sums_needed(self) -> list[str]:
        return list(self._layout.sums())

    def _cut_axis(self) -> tuple[int, int]:
        return 2, self._layout.rows


def phases_of(tasks: list[Task], k: Scalars, compile: Compiler) -> Phases:
    layout, shard = tasks[0].layout, tasks[0].shard
    shares_matrices = shard is not None and "grad_rows" in shard.sums
    partial = shares_matrices or (layout.factored and 0 < layout.batch < piece_count(layout))
    return (_PhasesOfPartialMatrices if partial else Phases)(tasks, k, compile)


def _with_sums(tasks: list[Task], names: list[str]) -> list[Task]:
    """Give like tasks the sums that they lack. A whole tensor becomes its own only shard."""
    first, shapes = tasks[0], tasks[0].layout.sums()
    lacking = {
        name: torch.zeros(
            len(tasks), math.prod(shapes[name]), dtype=torch.float32, device=first.grad.device
        )
        for name in names
        if first.shard is None or name not in first.shard.sums
    }
    result = []
    for index, task in enumerate(tasks):
        shard = task.shard or Shard(task.layout.rows, task.layout.cols, task.layout.size, {})
        sums = shard.sums | {name: values[index] for name, values in lacking.items()}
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
