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
        """Return False, since torch's sums and square roots can differ in the last bit."""
        return False

    def compute(self, x: Operands) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs, from tensor calls that any device has."""
        if x.global_shape is None:
            rows, cols = (torch.full_like(x.lr, size) for size in x.param_in.shape)
        else:
            rows, cols = x.global_shape.float().unbind()
        sum_r = x.r_in.float().sum(-1, keepdim=True) if x.sum_r is None else x.sum_r

        k = 1 - x.beta3
        r_out = (x.beta3 * x.r_in.float() + (k / cols) * x.sum_u_r).to(x.r_in.dtype)
        c_out = (x.beta3 * x.c_in.float() + (k / rows) * x.sum_u_c).to(x.c_in.dtype)
        denom = x.beta3 * sum_r / rows + k * x.sum_u_rc / (cols * rows)

        # As in the simulator, a negative row factor gives its sign to the column factors.
        q, c = (r_out.float() / denom)[:, None], c_out.float()
        col_step = torch.where(q < 0, (-c).sqrt().reciprocal(), c.sqrt().reciprocal())
        step = (x.lr / torch.where(q < 0, -q, q).sqrt()) * col_step
        param_out = (1 - x.lr * x.weight_decay) * x.param_in.float() - x.m.float() * step
        return param_out.to(x.param_in.dtype).contiguous(), r_out.contiguous(), c_out.contiguous()
