"""The step in plain tensor calls, in the same four phases as the extension's.

Everything is float32, which is all that some devices have. Nothing waits for the device, unless
``nonfinite`` asks for a decision.
"""

import math
from collections.abc import Generator, Sequence

import numpy as np
import torch
from torch import Tensor

from basalt_npu.ops.backends import npu, plain_torch
from basalt_npu.ops.backends.convert import all_tensors
from basalt_npu.optim._rounding import round_randomly
from basalt_npu.optim._task import Task, as_matrices
from basalt_sim.contract import ARRAYS, Operands

Phases = Generator[None, None, None]

# Momentum without gradients would stay subnormal, and slow, for good; it is cleared this often.
_FLUSH_PERIOD = 64


def step(tasks: Sequence[Task], threads: int, /) -> list[int]:
    """Step whole parameters, one after the other. Return the indices of those skipped."""
    skipped = []
    for index, task in enumerate(tasks):
        if task.param.numel():
            stepper = _Stepper(task)
            for _ in stepper.phases():
                pass
            if stepper.skipped:
                skipped.append(index)
    return skipped


class ShardedStep:
    """Steps shards one phase at a time, holding no full-size temporary in between."""

    def __init__(self, tasks: Sequence[Task], /) -> None:
        self._steppers = [_Stepper(task) for task in tasks]
        self._phases = [stepper.phases() for stepper in self._steppers]

    def advance(self, threads: int, /) -> None:
        for phases in self._phases:
            next(phases, None)

    def skipped(self) -> list[int]:
        return [index for index, stepper in enumerate(self._steppers) if stepper.skipped]


class _Stepper:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.options = task.options
        self.skipped = False

    def phases(self) -> Phases:
        """Yields wherever shards must add up their sums."""
        return self._matrices() if self.task.param.dim() >= 2 else self._vector()

    def _vector(self) -> Phases:
        task, o = self.task, self.options

        def precondition() -> tuple[Tensor, Tensor]:
            g = task.grad.float()
            moment = o.beta2 * task.state["exp_avg_sq"] + (1 - o.beta2) * (g * g + o.grad_eps)
            return g / moment.sqrt(), moment

        yield
        update, moment = precondition()
        norm = self._norm(update, moment)
        if task.shard:
            del update, moment
        yield
        if self._is_called_off(norm):
            return
        if task.shard:
            update, moment = precondition()
        task.state["exp_avg_sq"].copy_(moment)
        self._blend(update.mul_(self._clip_scale(norm)))
        step = task.state["exp_avg"].float() * o.lr
        self._store((1 - o.lr * o.weight_decay) * task.param.float() - step)

    def _matrices(self) -> Phases:
        task, o, shard = self.task, self.options, self.task.shard
        batch, local_rows, local_cols = shape = as_matrices(task.param.shape, o)
        rows, cols = (shard.global_rows, shard.global_cols) if shard else shape[1:]
        grad, keep = task.grad.view(shape), 1 - o.beta2
        sq_row = task.state["exp_avg_sq_row"].view(batch, local_rows)
        sq_col = task.state["exp_avg_sq_col"].view(batch, local_cols)

        squares = grad.float().square()
        row_sums, col_sums = squares.sum(2), squares.sum(1)
        del squares
        old_rows = o.beta2 * sq_row + keep * o.grad_eps
        shares = old_rows * (local_cols / cols) + row_sums * (keep / cols)
        mean = self._share("grad_mean", shares.sum(1, keepdim=True) / rows)
        row_sums, col_sums = self._share("grad_rows", row_sums), self._share("grad_cols", col_sums)
        yield

        new_rows = old_rows + row_sums * (keep / cols)
        new_cols = o.beta2 * sq_col + (col_sums * (keep / rows) + keep * o.grad_eps)
        # One after the other: beside zero rows and columns, the product of the two overflows.
        row_scale, col_scale = (
            new_rows.rsqrt()[:, :, None],
            (mean.sqrt() / new_cols.sqrt())[:, None],
        )
        update = (grad * row_scale).mul_(col_scale)
        norm = self._norm(update, new_cols)
        if shard:
            del update
        yield

        if self._is_called_off(norm):
            return
        if shard:
            update = (grad * row_scale).mul_(col_scale)
        sq_row.copy_(new_rows)
        sq_col.copy_(new_cols)
        update.mul_(self._clip_scale(norm))
        squares = update.sub_(self._blend(update)).square_()
        res_row = task.state["exp_avg_res_row"].view(batch, local_rows)
        res_col = task.state["exp_avg_res_col"].view(batch, local_cols)
        row_sums, col_sums = squares.sum(2), squares.sum(1)
        del update, squares
        total = self._share("res_total", row_sums.sum(1, keepdim=True))
        sum_r = self._share("res_row_total", res_row.sum(1, keepdim=True))
        row_sums, col_sums = self._share("res_rows", row_sums), self._share("res_cols", col_sums)
        yield

        # The operator works out 1 - beta3 from a float32 beta3; the sums make up for that.
        correction = (1 - o.beta3) / float(np.float32(1) - np.float32(o.beta3))
        self._apply(
            Operands(
                task.param.view(shape),
                task.state["exp_avg"].view(shape).float(),
                res_row,
                res_col,
                o.weight_decay,
                o.lr,
                o.beta3,
                (row_sums + cols * o.residual_eps) * correction,
                (col_sums + rows * o.residual_eps) * correction,
                (total + rows * cols * o.residual_eps) * correction,
                sum_r,
                (rows, cols),
            )
        )

    def _apply(self, x: Operands) -> None:
        """ApplyCamePart4 on a batch of matrices. The NPU's operator takes just one."""
        if self.options.stochastic_rounding:
            x = x._replace(param_in=x.param_in.float())
        tensors = all_tensors(x)
        on_npu = x.param_in.device.type == "npu" and self.options.backend != "torch"
        if on_npu and len(x.param_in) == 1 and x.param_in.numel():
            matrix = {name: getattr(x, name)[0] for name in ARRAYS}
            param, r, c = npu.apply(tensors._replace(**matrix))
        else:
            batched = tensors._replace(sum_u_rc=x.sum_u_rc, sum_r=x.sum_r)
            param, r, c = plain_torch.apply(batched, signed=False)
        x.r_in.copy_(r)
        x.c_in.copy_(c)
        self._store(param.view(self.task.param.shape))

    def _share(self, name: str, value: Tensor) -> Tensor:
        """Hand a sum to the other shards. The result holds their total after the next yield."""
        shard = self.task.shard
        if shard is None or name not in shard.sums:
            return value
        return shard.sums[name].view(value.shape).copy_(value)

    def _norm(self, update: Tensor, moments: Tensor) -> Tensor:
        """The update's squared norm, as it is and times 2^-128; NaN if a moment overflowed."""
        sums = torch.stack([update.square().sum(), (update * 2.0**-64).square_().sum()])
        return self._share("norm", sums + (moments * 0).sum())

    def _is_called_off(self, norm: Tensor) -> bool:
        self.skipped = self.options.skip_nonfinite and not math.isfinite(norm[1].item())
        return self.skipped

    def _clip_scale(self, norm: Tensor) -> Tensor:
        shard = self.task.shard
        roots = (norm / (shard.global_size if shard else self.task.param.numel())).sqrt()
        rms = torch.where(norm[0].isfinite(), roots[0], roots[1] * 2.0**64)
        scale = (rms / self.options.clip_threshold).clamp(min=1).reciprocal()
        return -scale if self.options.maximize else scale

    def _blend(self, update: Tensor) -> Tensor:
        """Move the momentum towards the update, and return it as it was before any rounding."""
        stored, beta1 = self.task.state["exp_avg"].view(update.shape), self.options.beta1
        if self.task.state["step"] % _FLUSH_PERIOD == _FLUSH_PERIOD - 1:
            stored.masked_fill_(stored.abs() < 2.0**-126, 0)
        momentum: Tensor = stored.float().mul_(beta1).add_(update, alpha=1 - beta1)
        if momentum is not stored:
            stored.copy_(momentum)
        return momentum

    def _store(self, values: Tensor) -> None:
        param = self.task.param
        if self.options.stochastic_rounding and param.dtype != torch.float32:
            values = round_randomly(values, param.dtype, self.task.noise_key)
        param.copy_(values)
