"""What a back end of the operator provides, and the two kinds that share an implementation."""

import enum
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basalt_npu.ops.backends.convert import all_tensors, to_array, to_tensor
from basalt_sim.contract import ARRAYS, Array, Operands, read_global_shape

Outputs = tuple[Any, Any, Any]


class Tracing(enum.Enum):
    """What a tracer such as ``torch.compile`` records of a back end."""

    TORCH_OP = enum.auto()  # One call of torch.ops.basalt_npu.
    INLINE = enum.auto()  # The back end's own tensor calls.
    IMPOSSIBLE = enum.auto()  # Nothing, because the back end needs real values.


class Backend(ABC):
    """One way to compute the operator. It gets operands that have passed ``contract.check``."""

    device_type: str | None = "cpu"  # Where the operands must be; None allows any device.
    tracing = Tracing.IMPOSSIBLE
    # The Ascend 950's exact division does, so such a quotient can be one step off.
    rounds_subnormal_quotients_twice = False

    def unavailable_reason(self) -> str | None:
        """Say why the back end cannot run on this machine, or return None if it can."""
        return None

    def is_exact(self) -> bool:
        """Whether the back end follows the simulator's order of operations and its rounding."""
        return True

    @abstractmethod
    def run(self, x: Operands) -> Outputs:
        """Return new contiguous outputs: arrays for arrays, and tensors for tensors."""

    def run_in_place(self, x: Operands) -> None:
        """Update ``param_in``, ``r_in`` and ``c_in``, which have passed ``check_in_place``."""
        write_back(x, self.run(x))


class ArrayBackend(Backend):
    """A back end that computes on NumPy arrays. Tensors are viewed as arrays."""

    @abstractmethod
    def compute(self, x: Operands) -> tuple[Array, Array, Array]:
        """Return the outputs for operands among which there is no tensor."""

    def run(self, x: Operands) -> Outputs:
        """Call ``compute`` on arrays, and return outputs of the operands' kind."""
        if not isinstance(x.param_in, Tensor):
            return self.compute(x)
        arrays = Operands._make(to_array(v) if isinstance(v, Tensor) else v for v in x)
        param, r, c = self.compute(arrays)
        return to_tensor(param), to_tensor(r), to_tensor(c)


class TensorBackend(Backend):
    """A back end that computes on tensors, and never waits for their device."""

    @abstractmethod
    def compute(self, x: Operands) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs for operands that are not empty, and all tensors on one device."""

    def run(self, x: Operands) -> Outputs:
        """Call ``compute`` on tensors, and return outputs of the operands' kind."""
        if not isinstance(x.param_in, Tensor):
            tensors = {name: to_tensor(getattr(x, name)) for name in ARRAYS}
            param, r, c = self.run(x._replace(**tensors))
            return to_array(param), to_array(r), to_array(c)
        # Reading values that are on a device would wait for it, and a tracer has none.
        on_host = not isinstance(x.global_shape, Tensor) or x.global_shape.is_cpu
        if on_host and not torch.compiler.is_compiling():
            x = x._replace(global_shape=read_global_shape(x))
        if 0 in x.param_in.shape:
            return unchanged_outputs(x)
        with torch.no_grad():
            return self.compute(all_tensors(x))


def unchanged_outputs(x: Operands) -> Outputs:
    """Return the outputs for an empty parameter, which are copies of the inputs."""
    if isinstance(x.param_in, Tensor):
        param, r, c = (
            tensor.detach().clone(memory_format=torch.contiguous_format)
            for tensor in (x.param_in, x.r_in, x.c_in)
        )
        return param, r, c
    return x.param_in.copy(), x.r_in.copy(), x.c_in.copy()


def write_back(x: Operands, results: Outputs) -> None:
    """Copy each result into the operand that it replaces, unless it is that operand already."""
    for target, result in zip((x.param_in, x.r_in, x.c_in), results, strict=True):
        if result is target:
            continue
        if isinstance(target, Tensor):
            target.detach().copy_(result)
        else:
            np.copyto(target, result)
