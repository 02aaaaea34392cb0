"""CAME in tensor calls, as the paper gives it. docs/algorithm.md has the same in words.

Every tensor has four axes: tasks, the matrices of one task, rows and columns. A row factor has one
column, and a column factor one row. All arithmetic is float32, which is all that some devices
have, and no call waits for the device. The functions run eagerly or through ``torch.compile``.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from basalt_npu._common.torch_private import copy_each
from basalt_npu.optim import _momentum
from basalt_npu.optim._rounding import round_randomly

Tensors = dict[str, Tensor]

# Long sums are taken in runs of this length, because a CPU adds up each one in a single float32.
_RUN = 256


class Factors(NamedTuple):
    """A value for each row and a value for each column."""

    row: Tensor
    col: Tensor


class Average(NamedTuple):
    """A running mean of squares: new = decay * old + gain * sum of squares + floor."""

    decay: Tensor
    gain: Factors
    floor: Tensor


class Scalars(NamedTuple):
    """A step's numbers. They are tensors, so that no change of one causes a recompile."""

    lr: Tensor
    keep: Tensor | None  # 1 - lr * weight_decay; None without weight decay.
    moment: Average
    instability: Average
    beta1_squared: Tensor
    momentum_gain: Tensor  # beta1 - 1, which is what the momentum's gap is multiplied by.
    headroom: Factors  # A large number and its inverse, which keep squares in float32's range.
    norm_scales: Tensor  # 1 and 2^-64.
    clip_scales: Tensor  # What turns the two norms into the root mean square over the threshold.
    direction: Tensor  # -1 to descend the gradient, 1 to climb it.
    zero: Tensor
    one: Tensor


class Keys(NamedTuple):
    """Each task's keys to the rounding noise; None for what is not rounded at random."""

    param: Tensor | None
    momentum: Tensor | None


def step_matrices(
    param: Tensor, grad: Tensor, state: Tensors, k: Scalars, keys: Keys, norm: Tensor | None = None
) -> None:
    """One whole step. All memory has been taken by the time of the first write.

    If these are only some of a parameter's matrices, ``norm`` is that of all of them.
    """
    moments = average(factors(state, "exp_avg_sq"), sums_of_squares(grad), k.moment)
    scale = gradient_scale(moments, moments.row.mean(-2, keepdim=True), k)
    scaled = grad * scale.row
    clip = clip_factor(update_norm(scaled, scale.col, moments.col, k) if norm is None else norm, k)

    momentum = _momentum.decode(state)
    gap = momentum_less_update(momentum, scaled, scale.col, clip)
    del scaled, scale
    instability = average(factors(state, "exp_avg_res"), residual_sums(gap, k), k.instability)
    momentum = torch.addcmul(momentum, gap, k.momentum_gain)
    del gap
    new = _momentum.encode(momentum, state["exp_avg"].dtype, keys.momentum)
    del momentum

    step = step_size(instability, instability.row.mean(-2, keepdim=True), k)
    update_parameter(param, new, step, k, keys)
    store(state, new | entries("exp_avg_sq", moments) | entries("exp_avg_res", instability))


def step_vectors(
    param: Tensor, grad: Tensor, state: Tensors, k: Scalars, keys: Keys, norm: Tensor | None = None
) -> None:
    """One whole step, with no factors and no instability. A part needs its whole's ``norm``."""
    update, moment = vector_update(grad, state, k)
    clip = clip_factor(vector_norm(update, moment, k) if norm is None else norm, k)
    momentum = _momentum.decode(state)
    momentum = torch.addcmul(momentum, torch.addcmul(momentum, update, clip), k.momentum_gain)
    del update
    new = _momentum.encode(momentum, state["exp_avg"].dtype, keys.momentum)
    del momentum
    update_parameter(param, new, Factors(k.lr, k.one), k, keys)
    store(state, new | {"exp_avg_sq": moment})


def norm_of_matrices(grad: Tensor, state: Tensors, k: Scalars) -> Tensor:
    """The norm that :func:`step_matrices` would clip by. It is NaN if a factor is not finite."""
    moments = average(factors(state, "exp_avg_sq"), sums_of_squares(grad), k.moment)
    scale = gradient_scale(moments, moments.row.mean(-2, keepdim=True), k)
    return update_norm(grad * scale.row, scale.col, moments.col, k) + nan_if_damaged(state, k)


def norm_of_vectors(grad: Tensor, state: Tensors, k: Scalars) -> Tensor:
    return vector_norm(*vector_update(grad, state, k), k)


def nan_if_damaged(state: Tensors, k: Scalars) -> Tensor:
    """For each task 0, or NaN if its instability is not finite."""
    row, col = ((x * k.zero).sum((1, 2, 3), keepdim=True) for x in factors(state, "exp_avg_res"))
    return row + col


def sums_of_squares(x: Tensor) -> Factors:
    return Factors(_sum_of_squares(x, -1), _sum_of_squares(x, -2))


def _sum_of_squares(x: Tensor, dim: int) -> Tensor:
    if torch.compiler.is_compiling():
        return x.float().square().sum(dim, keepdim=True)
    # A norm needs no squared copy.
    length = x.shape[dim]
    if length <= _RUN:
        norms: Tensor = torch.linalg.vector_norm(x, dim=dim, keepdim=True, dtype=torch.float32)
        return norms.square_()
    ragged = length % _RUN
    runs = x.narrow(dim, ragged, length - ragged).unflatten(dim, (-1, _RUN))
    total = _sum_of_squares(runs, dim).sum(dim - 1)
    return total.add_(_sum_of_squares(x.narrow(dim, 0, ragged), dim)) if ragged else total


def average(old: Factors, sums: Factors, k: Average) -> Factors:
    return Factors(
        torch.addcmul(k.floor, old.row, k.decay).addcmul_(sums.row, k.gain.row),
        torch.addcmul(k.floor, old.col, k.decay).addcmul_(sums.col, k.gain.col),
    )


def gradient_scale(moments: Factors, row_mean: Tensor, k: Scalars) -> Factors:
    """Two factors whose product is 1 / sqrt(row * col / mean(row)).

    They are applied one after the other: beside zero rows and columns, their product overflows.
    """
    row = k.headroom.row / moments.row.sqrt()
    col = row_mean.sqrt().mul_(k.headroom.col) / moments.col.sqrt()
    return Factors(_computed_once(row), _computed_once(col))


def step_size(instability: Factors, row_mean: Tensor, k: Scalars) -> Factors:
    """Two factors whose quotient is lr / sqrt(row * col / mean(row))."""
    row = row_mean.sqrt().mul_(k.lr) / instability.row.sqrt()
    return Factors(_computed_once(row), _computed_once(instability.col.sqrt()))


def _computed_once(factor: Tensor) -> Tensor:
    """Make the compiler store a small factor, which it would recompute for every weight."""
    if not torch.compiler.is_compiling():
        return factor
    return factor.as_strided(factor.shape, factor.stride())  # Only stored values have strides.


def update_norm(scaled: Tensor, col_scale: Tensor, moments: Tensor, k: Scalars) -> Tensor:
    """Each task's squared norm of ``scaled * col_scale``, as it is and times 2^-128.

    The second stands in where the first overflows. Both are NaN if ``moments`` has overflowed.
    """
    by_col = torch.addcmul(moments * k.zero, _sum_of_squares(scaled, -2).sqrt_(), col_scale)
    return (by_col.unsqueeze(-1) * k.norm_scales).square_().sum((1, 3), keepdim=True).squeeze(3)


def vector_update(grad: Tensor, state: Tensors, k: Scalars) -> tuple[Tensor, Tensor]:
    """The unclipped update, and the new second moment."""
    moment = torch.addcmul(k.moment.floor, state["exp_avg_sq"], k.moment.decay)
    moment.addcmul_(grad.float().square(), k.moment.gain.col)
    return grad / moment.sqrt(), moment


def vector_norm(update: Tensor, moment: Tensor, k: Scalars) -> Tensor:
    """Like :func:`update_norm`. A vector's update is bounded, so its norm cannot overflow."""
    squares = torch.addcmul(update, moment, k.zero).square_().sum(-1, keepdim=True)
    return squares * k.norm_scales * k.norm_scales


def clip_factor(norm: Tensor, k: Scalars) -> Tensor:
    """What makes an update of that squared norm the clipped update, with its sign turned."""
    excess = norm.sqrt().mul_(k.clip_scales)
    excess = torch.where(norm[..., :1] < torch.inf, excess[..., :1], excess[..., 1:])
    # Unless this is stored, torch 2.13 cannot compile a batch of vectors that round at random.
    return _computed_once(k.direction / excess.clamp_(min=1))


def momentum_less_update(
    momentum: Tensor, scaled: Tensor, col_scale: Tensor, clip: Tensor
) -> Tensor:
    # The column's scale has given up its headroom, and after a hard clip it would underflow.
    clipped_scale = _computed_once(col_scale * (clip * 2.0**40))
    return torch.addcmul(momentum, scaled, clipped_scale, value=2.0**-40)


def residual_sums(gap: Tensor, k: Scalars) -> Factors:
    """The sums of (update - new momentum)^2. That residual is beta1 times the old gap."""
    sums = sums_of_squares(gap)
    return Factors(sums.row.mul_(k.beta1_squared), sums.col.mul_(k.beta1_squared))


def update_parameter(param: Tensor, state: Tensors, step: Factors, k: Scalars, keys: Keys) -> None:
    """param = keep * param - momentum * step.row / step.col, in float32 and rounded once."""
    change = _momentum.decode(state) * step.row
    wide = param.float()
    if k.keep is not None:
        wide.mul_(k.keep)
    wide.addcdiv_(change, step.col, value=-1)
    del change
    if wide is not param:
        param.copy_(wide if keys.param is None else round_randomly(wide, param.dtype, keys.param))


def factors(state: Tensors, name: str) -> Factors:
    return Factors(state[f"{name}_row"], state[f"{name}_col"])


def entries(name: str, values: Factors) -> Tensors:
    return {f"{name}_row": values.row, f"{name}_col": values.col}


def store(state: Tensors, new: Tensors) -> None:
    copy_each([state[key] for key in new], list(new.values()))
