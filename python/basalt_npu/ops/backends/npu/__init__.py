"""The ``"npu"`` back end: Ascend NPUs, through torch_npu. Safe to import without it."""

import functools
import importlib
import sys
import warnings

import torch
from torch import Tensor

from basalt_npu._npu import binding, soc
from basalt_npu.ops.backends.base import TensorBackend, Tracing
from basalt_npu.ops.backends.convert import dense
from basalt_npu.ops.backends.npu import builtin, package
from basalt_sim.contract import Operands


class NpuBackend(TensorBackend):
    """Runs our vendor package on the Ascend 950, and the built-in operator on Atlas A2 and A3."""

    device_type = "npu"
    tracing = Tracing.TORCH_OP
    rounds_subnormal_quotients_twice = True

    def unavailable_reason(self) -> str | None:
        """Say which of torch_npu, a known chip and the vendor package is missing, if any."""
        return _unavailable_reason()

    def is_exact(self) -> bool:
        """Whether our kernel runs. The built-in operator has its own order of operations."""
        return not soc.has_builtin_operator()

    def compute(self, x: Operands) -> tuple[Tensor, Tensor, Tensor]:
        """Queue the operator on the current stream, and return its outputs."""
        x = Operands._make(None if tensor is None else dense(tensor) for tensor in x)
        if not soc.has_builtin_operator():
            param, r, c = binding.load("operator_binding").run_package(*x)
            return param, r, c
        inputs = builtin.inputs(x, torch.clone, Tensor.float)
        param, r, c = inputs["param"], inputs["r"], inputs["c"]
        binding.load("operator_binding").run_builtin(list(inputs.values()), param, r, c)
        return param.to(x.param_in.dtype), r.to(x.r_in.dtype), c.to(x.c_in.dtype)


@functools.cache
def _unavailable_reason() -> str | None:
    if reason := soc.unavailable_reason():
        return reason
    return None if soc.has_builtin_operator() else package.missing_reason()


def register_converter() -> None:
    """Teach torchair the torch ops, if something else has loaded torchair.

    Loading it is slow and patches torch, so we never do. torch_npu keeps a placeholder under the
    name ``torchair`` until then, which is why a submodule is the sign.
    """
    if "torchair.ge" not in sys.modules:
        return
    try:
        importlib.import_module("basalt_npu.ops.backends.npu.converter")  # It registers itself.
    except Exception as error:  # A broken torchair must not stop other compilers.
        warnings.warn(f"basalt_npu cannot serve torchair's graph mode: {error}", stacklevel=2)
