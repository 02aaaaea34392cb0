"""The ``"torch"`` back end: plain tensor calls, for any device."""

import torch
from torch import Tensor

from basalt_npu.ops.backends.base import TensorBackend, Tracing
from basalt_sim.contract import Operands


class TorchBackend(TensorBackend):
    """Differs from the simulator in the last bits, since torch sums and takes roots its own way."""

    device_type = None
    tracing = Tracing.INLINE

    def is_exact(self) -> bool:
        return False

    def compute(self, x: Operands) -> tuple[Tensor, Tensor, Tensor]:
        return apply(x)


def apply(x: Operands, *, signed: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Run the formula on checked operands that are all tensors.

    For the optimizer, the operands may have a leading batch axis, and ``signed=False`` saves a
    full-size temporary where no factor is negative.
    """
    if x.global_shape is None:
        rows, cols = (torch.full_like(x.lr, size) for size in x.param_in.shape[-2:])
    else:
        rows, cols = x.global_shape.float().unbind()
    sum_r = x.r_in.float().sum(-1, keepdim=True) if x.sum_r is None else x.sum_r

    k = 1 - x.beta3
    r_out = (x.beta3 * x.r_in.float() + (k / cols) * x.sum_u_r).to(x.r_in.dtype)
    c_out = (x.beta3 * x.c_in.float() + (k / rows) * x.sum_u_c).to(x.c_in.dtype)
    denom = x.beta3 * sum_r / rows + k * x.sum_u_rc / (cols * rows)

    q, c = (r_out.float() / denom).unsqueeze(-1), c_out.float().unsqueeze(-2)
    col_step = c.sqrt().reciprocal()
    if signed:
        col_step = torch.where(q < 0, (-c).sqrt().reciprocal(), col_step)
        q = torch.where(q < 0, -q, q)
    step = (x.lr / q.sqrt()) * col_step
    param_out = (1 - x.lr * x.weight_decay) * x.param_in.float() - x.m.float() * step
    return param_out.to(x.param_in.dtype).contiguous(), r_out.contiguous(), c_out.contiguous()
