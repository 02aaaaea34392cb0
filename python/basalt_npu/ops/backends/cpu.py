"""The ``"cpu"`` back end: vectorised, threaded C++."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from basalt_npu import _cpu
from basalt_npu.ops.backends.base import Backend, Outputs, Tracing, unchanged_outputs, write_back
from basalt_npu.ops.backends.convert import dense
from basalt_sim.contract import Operands, read_values


class CpuBackend(Backend):
    """Reads and writes contiguous operands where they are, and works on copies of the others."""

    tracing = Tracing.TORCH_OP

    def run(self, x: Operands) -> Outputs:
        """Return new outputs from the C++ kernel."""
        return _call_extension(read_values(x), in_place=False)

    def run_in_place(self, x: Operands) -> None:
        """Let the C++ kernel write straight into the operands where it can."""
        results = _call_extension(read_values(x), in_place=True)
        if isinstance(x.param_in, Tensor):
            # Autograd cannot see a write through a raw pointer.
            torch.autograd.graph.increment_version((x.param_in, x.r_in, x.c_in))
        write_back(x, results)


def _call_extension(x: Operands, in_place: bool) -> Outputs:
    """In place, an operand that had to be copied comes back as that updated copy."""
    tensors = isinstance(x.param_in, Tensor)
    plain: Any = dense if tensors else np.ascontiguousarray
    param, r, c = plain(x.param_in), plain(x.r_in), plain(x.c_in)
    if 0 in param.shape:
        return (param, r, c) if in_place else unchanged_outputs(x)
    new: Any = torch.empty_like if tensors else np.empty_like
    outputs = (param, r, c) if in_place else (new(param), new(r), new(c))
    _cpu.apply_came_part4(
        param, plain(x.m), r, c, x.weight_decay, x.lr, x.beta3, plain(x.sum_u_r), plain(x.sum_u_c),
        x.sum_u_rc, x.sum_r, x.global_shape, *outputs, torch.get_num_threads(),
    )  # fmt: skip
    return outputs
