"""The formula in its four phases, for shards and for tensors too large to step in one go.

The phases pass on nothing but each task's sums, and sweep a large tensor in pieces. So they hold
no full-size temporary, neither between the phases nor within one.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from basalt_npu.optim import _momentum
from basalt_npu.optim._layout import FACTORS
from basalt_npu.optim._task import Shard, Task
from basalt_npu.optim.engines import formula
from basalt_npu.optim.engines.formula import Factors, Keys, Scalars, Tensors
from basalt_npu.optim.engines.operands import Operands, keys_for

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

# A step holds at most eight float32 temporaries of a piece's size. So pieces of this many elements,
# or of a quarter of the tensor, keep them within 128 MiB or two copies of the tensor.
PIECE, _MOST_PIECES, _TEMPORARIES = 2**22, 4, 8
# From this squared norm of the clipped update on, the sums of the residual could overflow.
_LARGEST_NORM = 2.0**120


def with_sums(tasks: list[Task]) -> list[Task]:
    """Give like tasks the sums that they lack. A whole tensor becomes its own only shard."""
    first = tasks[0]
    lacking = {
        name: first.state["exp_avg"].new_zeros((len(tasks), math.prod(shape)), dtype=torch.float32)
        for name, shape in first.layout.sums().items()
        if first.shard is None or name not in first.shard.sums
    }
    result = []
    for index, task in enumerate(tasks):
        layout = task.layout
        shard = task.shard or Shard(layout.rows, layout.cols, layout.size, {})
        sums = shard.sums | {name: values[index] for name, values in lacking.items()}
        shard = Shard(shard.global_rows, shard.global_cols, shard.global_size, sums)
        result.append(task._replace(shard=shard))
    return result


class Phases:
    """The phases of like tasks that have all their sums. ``compile`` wraps each sweep."""

    def __init__(self, tasks: list[Task], k: Scalars, compile: Compiler) -> None:
        self.tasks, self._k, self._layout = tasks, k, tasks[0].layout
        self._compile = compile

    def gradient_sums(self) -> None:
        if not self._layout.factored:
            return
        x, k, shard = Operands(self.tasks), self._k.moment, self.tasks[0].shard
        assert shard is not None
        for _, piece in self._pieces():
            sums = self._compile(formula.sums_of_squares)(piece(x["grad"]))
            piece(x["grad_rows"]).add_(sums.row)
            piece(x["grad_cols"]).add_(sums.col)
        # This shard's share of the mean of the new row moments. It is linear, so shares add up.
        old = torch.addcmul(k.floor, x["exp_avg_sq_row"], k.decay)
        shares = old.mul_(self._layout.cols / shard.global_cols).addcmul_(
            x["grad_rows"], k.gain.row
        )
        x["grad_mean"].copy_(shares.div_(shard.global_rows).sum(-2, keepdim=True))
        x.store("grad_rows", "grad_cols", "grad_mean")

    def update_norm(self) -> None:
        x, k = Operands(self.tasks), self._k
        if self._layout.factored:
            moments, scale = self._moments(x)
            for _, piece in self._pieces():
                parts = map(piece, (x["grad"], *scale, moments.col))
                x["norm"].add_(self._compile(_matrix_norm)(*parts, k))
            # A factor that is not finite makes the norm NaN, so that the step can be called off.
            for key in ("exp_avg_res_row", "exp_avg_res_col"):
                x["norm"].add_((x[key] * k.zero).sum((1, 2, 3), keepdim=True))
        else:
            for _, piece in self._pieces():
                state = {"exp_avg_sq": piece(x["exp_avg_sq"])}
                x["norm"].add_(self._compile(_vector_norm)(piece(x["grad"]), state, k))
        x.store("norm")

    def can_step(self) -> Tensor:
        """For each task, whether its step stays finite. The norms must be complete."""
        norm = Operands(self.tasks)["norm"]
        clipped = norm[..., 1:].sqrt() * (formula.clip_factor(norm, self._k).abs() * 2.0**64)
        return (clipped < math.sqrt(_LARGEST_NORM)).view(-1)

    def momentum(self) -> None:
        x, k = Operands(self.tasks), self._k
        if self._layout.size > PIECE and self.tasks[0].param.dtype != torch.float32:
            # The last phase needs more memory than this one. If it is not to be had, fail now.
            size = max(PIECE, self._layout.size // _MOST_PIECES)
            x["norm"].new_empty(_TEMPORARIES * size)
        if not self._layout.factored:
            return
        moments, scale = self._moments(x)
        clip = formula.clip_factor(x["norm"], k)
        for keys, piece in self._pieces(with_keys=True):
            state = {key: piece(value) for key, value in x.momentum().items()}
            parts = Factors(*map(piece, scale))
            sums = self._compile(_update_momentum)(piece(x["grad"]), state, parts, clip, k, keys)
            piece(x["res_rows"]).add_(sums.row)
            piece(x["res_cols"]).add_(sums.col)
        x["res_total"].copy_(x["res_rows"].sum(-2, keepdim=True))
        x["res_row_total"].copy_(x["exp_avg_res_row"].sum(-2, keepdim=True))
        formula.store(x.state(), formula.entries("exp_avg_sq", moments))
        x.store(*x.momentum(), *FACTORS[:2], "res_rows", "res_cols", "res_total", "res_row_total")

    def parameter(self) -> None:
        x, k, shard = Operands(self.tasks), self._k, self.tasks[0].shard
        assert shard is not None
        if not self._layout.factored:
            for keys, piece in self._pieces(with_keys=True):
                state = {key: piece(value) for key, value in x.state().items()}
                step = self._compile(formula.step_vectors)
                step(piece(x["param"]), piece(x["grad"]), state, k, keys, x["norm"])
            x.store("param", *x.state())
            return
        old, sums = x.factors(*FACTORS[2:]), x.factors("res_rows", "res_cols")
        instability = formula.average(old, sums, k.instability)
        decay, gain, floor = k.instability
        mean = floor + (decay * x["res_row_total"] + gain.row * x["res_total"]) / shard.global_rows
        scale = formula.step_size(instability, mean, k)
        for keys, piece in self._pieces(with_keys=True):
            state = {key: piece(value) for key, value in x.momentum().items()}
            parts = Factors(*map(piece, scale))
            self._compile(formula.update_parameter)(piece(x["param"]), state, parts, k, keys)
        formula.store(x.state(), formula.entries("exp_avg_res", instability))
        x.store("param", *FACTORS[2:])

    def _moments(self, x: Operands) -> tuple[Factors, Factors]:
        """The new second moments, and the factors that make the gradient the update."""
        old, sums = x.factors(*FACTORS[:2]), x.factors("grad_rows", "grad_cols")
        moments = formula.average(old, sums, self._k.moment)
        return moments, formula.gradient_scale(moments, x["grad_mean"], self._k)

    def _pieces(self, with_keys: bool = False) -> Iterator[tuple[Keys, Callable[[Tensor], Tensor]]]:
        """For each piece, its keys and a function that gives its part of any operand."""
        layout = self._layout
        lengths = {1: layout.batch, 2: layout.rows} if layout.factored else {3: layout.cols}
        dim, length = max(lengths.items(), key=lambda item: item[1])
        count = min(-(-layout.size // PIECE), _MOST_PIECES, length)
        for index in range(count):
            start, end = length * index // count, length * (index + 1) // count

            def piece(x: Tensor, start: int = start, end: int = end) -> Tensor:
                whole = count == 1 or x.shape[dim] == 1
                return x if whole else x.narrow(dim, start, end - start).detach()

            yield keys_for(self.tasks, index) if with_keys else Keys(None, None), piece


def _matrix_norm(grad: Tensor, row: Tensor, col: Tensor, moments: Tensor, k: Scalars) -> Tensor:
    return formula.update_norm(grad * row, col, moments, k)


def _vector_norm(grad: Tensor, state: Tensors, k: Scalars) -> Tensor:
    return formula.vector_norm(*formula.vector_update(grad, state, k), k)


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
