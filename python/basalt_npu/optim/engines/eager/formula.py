"""CAME's four phases in tensor calls. docs/algorithm.md has the same in words.

Every tensor has four axes: tasks, the matrices of one task, rows and columns. A row factor has one
column, and a column factor one row. All arithmetic is float32, which is all that some devices
have. The operands may be whole tensors, shards or pieces: a phase hands its sums to
``operands.add``, and the next one reads the totals.
"""

import torch
from torch import Tensor

from basalt_npu.optim import _momentum
from basalt_npu.optim._rounding import round_randomly
from basalt_npu.optim.engines.eager.operands import Factors, Operands
from basalt_npu.optim.engines.eager.scalars import Average, Scalars

# Long sums are taken in runs of this length, because a CPU adds up each one in a single float32.
_RUN = 256


def gradient_sums(operands: Operands, numbers: Scalars) -> None:
    """Sum the squared gradient by row and by column."""
    if not operands.factored:
        return
    sums, moment = _sums_of_squares(operands["grad"]), numbers.moment
    # These columns' share of the mean of the new row moments. It is linear, so shares add up.
    shares = torch.addcmul(moment.floor, operands["exp_avg_sq_row"], moment.beta)
    if (share := operands["grad"].shape[-1] / numbers.cols) != 1:
        shares.mul_(share)
    mean = shares.addcmul_(sums.row, moment.gain.row).div_(numbers.rows).sum(-2, keepdim=True)
    operands.add(grad_rows=sums.row, grad_cols=sums.col, grad_mean=mean)


def update_norm(operands: Operands, numbers: Scalars) -> None:
    """Find the squared norm of the unclipped update, as it is and times 2^-128.

    The second stands in where the first overflows. Both are NaN if a factor is not finite.
    """
    if operands.factored:
        moments, scale = _moments_and_scale(operands, numbers)
        lengths = _sum_of_squares(operands["grad"] * scale.row, -2).sqrt_().mul_(scale.col)
        row, col = operands.factors("exp_avg_res")
        damage = (row * numbers.zero).sum(-2, keepdim=True)
        lengths.addcmul_(moments.col, numbers.zero).addcmul_(col, numbers.zero).add_(damage)
        terms = (lengths.unsqueeze(-1) * numbers.norm_scales).square_()
        operands.add(norm=terms.sum((1, 3), keepdim=True).squeeze(3))
    else:  # A vector's update is bounded, so its norm cannot overflow.
        update, moment = _vector_update(operands, numbers)
        squares = update.addcmul_(moment, numbers.zero).square_().sum(-1, keepdim=True)
        operands.add(norm=squares * numbers.norm_scales * numbers.norm_scales)


def momentum(operands: Operands, numbers: Scalars) -> None:
    """Advance the second moment and the momentum, and sum the squared residual."""
    old, clip = _momentum.decode(operands.momentum()), _clip_factor(operands["norm"], numbers)
    if operands.factored:
        moments, scale = _moments_and_scale(operands, numbers)
        # The column's scale has given up its headroom, and after a hard clip it would underflow.
        clipped = scale.col * clip.mul_(2.0**40)
        gap = torch.addcmul(old, operands["grad"] * scale.row, clipped, value=2.0**-40)
        operands.memo = None
        del scale, clipped
        # The residual, update - new momentum, is beta1 times the gap, old momentum - update.
        rows, cols = (each.mul_(numbers.beta1_squared) for each in _sums_of_squares(gap))
        operands.add(res_rows=rows, res_cols=cols, res_total=rows.sum(-2, keepdim=True))
        operands.add(res_row_total=operands["exp_avg_res_row"].sum(-2, keepdim=True))
        operands.replace(exp_avg_sq_row=moments.row, exp_avg_sq_col=moments.col)
    else:
        gap, moment = _vector_update(operands, numbers)
        gap.mul_(clip).add_(old)
        operands.replace(exp_avg_sq=moment)
    new = torch.addcmul(old, gap, numbers.momentum_gain)
    del old, gap
    dtype = operands["exp_avg"].dtype
    operands.replace(**_momentum.encode(new, dtype, operands.noise_keys("exp_avg")))


def parameter(operands: Operands, numbers: Scalars) -> None:
    """Advance the instability and move the weights, in float32 and with one rounding.

    All memory has been taken by the time that the weights are written.
    """
    step = Factors(numbers.lr, numbers.one)
    if operands.factored:
        beta, gain, floor = numbers.instability
        sums = Factors(operands["res_rows"], operands["res_cols"])
        instability = _average(operands.factors("exp_avg_res"), sums, numbers.instability)
        total = (beta * operands["res_row_total"]).addcmul_(gain.row, operands["res_total"])
        row_mean = torch.add(floor, total, alpha=1 / numbers.rows)
        # Their quotient is lr / sqrt(row * col / mean(row)).
        by_row = row_mean.sqrt_().mul_(numbers.lr) / instability.row.sqrt()
        step = Factors(by_row, instability.col.sqrt())
        operands.replace(exp_avg_res_row=instability.row, exp_avg_res_col=instability.col)
    param, keys = operands["param"], operands.noise_keys("param")
    change = _momentum.decode(operands.momentum()) * step.row
    wide = param.float()
    if numbers.keep is not None:
        wide.mul_(numbers.keep)
    wide.addcdiv_(change, step.col, value=-1)
    del change
    if wide is not param:
        param.copy_(wide if keys is None else round_randomly(wide, param.dtype, keys))
    operands.replace(param=param)


def _sums_of_squares(values: Tensor) -> Factors:
    return Factors(_sum_of_squares(values, -1), _sum_of_squares(values, -2))


def _sum_of_squares(values: Tensor, dim: int) -> Tensor:
    length = values.shape[dim]
    if length <= _RUN:  # On most devices, a norm makes no squared copy.
        norms: Tensor = torch.linalg.vector_norm(values, dim=dim, keepdim=True, dtype=torch.float32)
        return norms.square_()
    ragged = length % _RUN
    runs = values.narrow(dim, ragged, length - ragged).unflatten(dim, (-1, _RUN))
    total = _sum_of_squares(runs, dim).sum(dim - 1)
    return total.add_(_sum_of_squares(values.narrow(dim, 0, ragged), dim)) if ragged else total


def _average(old: Factors, sums: Factors, by: Average) -> Factors:
    return Factors(
        torch.addcmul(by.floor, old.row, by.beta).addcmul_(sums.row, by.gain.row),
        torch.addcmul(by.floor, old.col, by.beta).addcmul_(sums.col, by.gain.col),
    )


def _moments_and_scale(operands: Operands, numbers: Scalars) -> tuple[Factors, Factors]:
    """The new second moments, and two factors whose product is 1 / sqrt(row * col / mean(row)).

    Those are applied one after the other: beside zero rows and columns, their product overflows.
    """
    if operands.memo is None:
        sums = Factors(operands["grad_rows"], operands["grad_cols"])
        moments = _average(operands.factors("exp_avg_sq"), sums, numbers.moment)
        row = numbers.headroom.row / moments.row.sqrt()
        col = operands["grad_mean"].sqrt().mul_(numbers.headroom.col) / moments.col.sqrt()
        operands.memo = moments, Factors(row, col)
    return operands.memo


def _vector_update(operands: Operands, numbers: Scalars) -> tuple[Tensor, Tensor]:
    """The unclipped update, and the new second moment."""
    beta, gain, floor = numbers.moment
    grad, moment = operands["grad"], torch.addcmul(floor, operands["exp_avg_sq"], beta)
    moment.addcmul_(grad.float().square(), gain.col)
    return grad / moment.sqrt(), moment


def _clip_factor(norm: Tensor, numbers: Scalars) -> Tensor:
    """What makes an update of that squared norm the clipped update, with its sign turned."""
    excess = norm.sqrt().mul_(numbers.clip_scales)
    excess = torch.where(norm[..., :1] < torch.inf, excess[..., :1], excess[..., 1:])
    return numbers.direction / excess.clamp_(min=1)
