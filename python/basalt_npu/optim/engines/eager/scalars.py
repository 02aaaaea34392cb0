"""A step's numbers in the form that the formula takes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from basalt_npu.optim._options import Numbers
from basalt_npu.optim._upload import upload
from basalt_npu.optim.engines.eager.operands import Factors
from basalt_npu.optim.engines.eager.pieces import Task

_LARGEST = float(torch.finfo(torch.float32).max)


class Average(NamedTuple):
    """A running mean of squares: new = beta * old + gain * sum of squares + floor."""

    beta: Tensor
    gain: Factors
    floor: Tensor


class Scalars(NamedTuple):
    """The numbers of like tasks, on their device."""

    lr: Tensor  # For each task, with its bias correction.
    keep: Tensor | None  # 1 - lr * weight_decay; None without weight decay.
    moment: Average
    instability: Average
    beta1_squared: Tensor
    momentum_gain: Tensor  # beta1 - 1, which is what the momentum's gap is multiplied by.
    headroom: Factors  # A large number and its inverse, which keep squares in float32's range.
    norm_scales: Tensor  # 1 and 2^-64.
    clip_scales: Tensor  # For each task, what turns its two norms into the excess over the clip.
    direction: Tensor  # -1 to descend the gradient, 1 to climb it.
    zero: Tensor
    one: Tensor
    rows: int  # Of a whole matrix.
    cols: int


def scalars_for(tasks: list[Task], numbers: Numbers) -> Scalars:
    """Work the numbers out in float64, and send them to the tasks' device in one copy."""
    rows, cols, _ = tasks[0].slot.whole_sizes
    # The squared gradient over its row's moment is at most cols / (1 - beta2), but it still counts
    # at 1e-60 in a column that is otherwise zero. This puts the largest column sum at 2^120.
    headroom = 2.0**60 * math.sqrt((1 - numbers.beta2) / (rows * cols))
    lr = 1.0 if isinstance(numbers.lr, Tensor) else numbers.lr
    values = [1 - lr * numbers.weight_decay, numbers.beta1**2, numbers.beta1 - 1]
    values += [headroom, 1 / headroom, 1 if numbers.maximize else -1, 0, 1]
    for beta, eps in ((numbers.beta2, numbers.grad_eps), (numbers.beta3, numbers.residual_eps)):
        values += [beta, (1 - beta) / cols, (1 - beta) / rows, (1 - beta) * eps]
    count = len(values)
    values += [1, 2.0**-64]
    for task in tasks:
        scale = 1 / (math.sqrt(task.slot.whole_sizes[2]) * numbers.clip_threshold)
        values += [lr * _bias_correction(task, numbers), min(scale, _LARGEST)]
        values.append(min(scale * 2.0**64, _LARGEST))

    sent = upload(values, torch.float32, tasks[0].param.device)
    keep, beta1_squared, momentum_gain, up, down, direction, zero, one, *rest = sent[:count]
    moment, instability = (Average(a, Factors(b, c), d) for a, b, c, d in (rest[:4], rest[4:]))
    rates, clip_scales = sent[count + 2 :].view(len(tasks), 1, 1, 3).split((1, 2), -1)
    if isinstance(numbers.lr, Tensor):
        rate = numbers.lr.to(sent.device, torch.float32)
        rates, keep = rates * rate, 1 - rate * numbers.weight_decay
    return Scalars(
        lr=rates,
        keep=keep if numbers.weight_decay else None,
        moment=moment,
        instability=instability,
        beta1_squared=beta1_squared,
        momentum_gain=momentum_gain,
        headroom=Factors(up, down),
        norm_scales=sent[count : count + 2],
        clip_scales=clip_scales,
        direction=direction,
        zero=zero,
        one=one,
        rows=rows,
        cols=cols,
    )


def _bias_correction(task: Task, numbers: Numbers) -> float:
    if not numbers.bias_correction:
        return 1.0
    step = task.steps + 1
    instability = math.sqrt(1 - numbers.beta3**step) if task.slot.layout.factored else 1
    return instability / (1 - numbers.beta1**step)
