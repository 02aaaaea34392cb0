"""Runs checked operands on a chosen back end."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from basalt_npu import _cpu
from basalt_npu.ops import _npu, _plain_torch
from basalt_npu.ops._convert import all_tensors, to_array, to_tensor
from basalt_sim._reference import simulate
from basalt_sim.contract import ARRAYS, Operands, read_global_shape, read_values

Outputs = tuple[Any, Any, Any]


def run(x: Operands, backend: str) -> Outputs:
    """Return new outputs, of the operands' kind."""
    tensors = isinstance(x.param_in, Tensor)
    if backend == "cpu":
        return _run_cpu(x, tensors)
    if backend in ("torch", "npu"):
        if tensors:
            return _run_device(x, backend)
        param, r, c = _run_device(_map_arrays(to_tensor, x), backend)
        return to_array(param), to_array(r), to_array(c)
    if not tensors:
        return _run_model(read_values(x), backend)
    param, r, c = _run_model(_map_arrays(to_array, read_values(x)), backend)
    return to_tensor(param), to_tensor(r), to_tensor(c)


def run_in_place(x: Operands, backend: str) -> None:
    """Update operands that have passed ``check_in_place``."""
    tensors = isinstance(x.param_in, Tensor)
    written = (x.param_in, x.r_in, x.c_in)
    if backend == "cpu":
        results = _run_cpu(x, tensors, in_place=True)
        if tensors:
            # Autograd cannot see a write through a raw pointer.
            torch.autograd.graph.increment_version(written)
    else:
        results = run(x, backend)
    for target, result in zip(written, results, strict=True):
        if result is target:
            continue
        if tensors:
            target.detach().copy_(result)
        else:
            np.copyto(target, result)


def _map_arrays(function: Any, x: Operands) -> Operands:
    return x._replace(**{name: function(getattr(x, name)) for name in ARRAYS})


def _run_cpu(x: Operands, tensors: bool, in_place: bool = False) -> Outputs:
    """In place, an operand that had to be made contiguous comes back as that updated copy."""
    x = read_values(x)
    dense: Any = Tensor.contiguous if tensors else np.ascontiguousarray
    param, r, c = dense(x.param_in), dense(x.r_in), dense(x.c_in)
    if 0 in param.shape:
        return (param, r, c) if in_place else _copies(x)
    new: Any = torch.empty_like if tensors else np.empty_like
    outputs = (param, r, c) if in_place else (new(param), new(r), new(c))
    _cpu.apply_came_part4(
        param, dense(x.m), r, c, x.weight_decay, x.lr, x.beta3, dense(x.sum_u_r), dense(x.sum_u_c),
        x.sum_u_rc, x.sum_r, x.global_shape, *outputs, torch.get_num_threads(),
    )  # fmt: skip
    return outputs


def _copies(x: Operands) -> Outputs:
    if isinstance(x.param_in, Tensor):
        param, r, c = (
            t.detach().clone(memory_format=torch.contiguous_format)
            for t in (x.param_in, x.r_in, x.c_in)
        )
        return param, r, c
    return x.param_in.copy(), x.r_in.copy(), x.c_in.copy()


def _run_model(x: Operands, backend: str) -> Outputs:
    if backend == "simulator":
        return simulate(x)
    from basalt_sim import emulator

    param, r, c = emulator.run(*x).outputs
    return param, r, c


def _run_device(x: Operands, backend: str) -> Outputs:
    # Reading values that are on a device would wait for it, and a tracer has none.
    on_host = not isinstance(x.global_shape, Tensor) or x.global_shape.is_cpu
    if on_host and not torch.compiler.is_compiling():
        x = x._replace(global_shape=read_global_shape(x))
    if 0 in x.param_in.shape:
        return _copies(x)
    with torch.no_grad():
        x = all_tensors(x)
        return _npu.apply(x) if backend == "npu" else _plain_torch.apply(x)
