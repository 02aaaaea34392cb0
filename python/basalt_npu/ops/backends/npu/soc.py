"""Which implementation of the operator a SoC has, and how the built-in one is called."""

import importlib
import re
from collections.abc import Callable
from typing import Any, Literal

from basalt_sim.contract import Operands


def soc_name() -> str:
    return str(importlib.import_module("torch_npu").npu.get_device_name())


def route(soc: str) -> Literal["package", "builtin"]:
    """Our vendor package serves the Ascend 950; CANN has its own operator for Atlas A2 and A3."""
    if soc.startswith("Ascend950"):
        return "package"
    # Without a digit, Ascend910B is a chip of the generation before.
    if re.match(r"Ascend910(B\d|_93)", soc):
        return "builtin"
    raise RuntimeError(f"the operator needs an Ascend 950, Atlas A2 or Atlas A3, got {soc}")


def is_mixed(x: Operands) -> bool:
    return any(tensor.dtype != x.param_in.dtype for tensor in (x.m, x.r_in))


def builtin_inputs(
    x: Operands, clone: Callable[[Any], Any], widen: Callable[[Any], Any]
) -> dict[str, Any]:
    """Map eager or graph tensors to the built-in operator's inputs, in its order.

    It overwrites ``param``, ``r`` and ``c``, so those are copies. It takes one dtype for them and
    ``m``, so a mixed call is made in float32.
    """
    state = (x.param_in, x.m, x.r_in, x.c_in)
    param, m, r, c = map(widen, state) if is_mixed(x) else state
    return {
        "param": clone(param) if param is x.param_in else param,
        "m": m,
        "r": clone(r) if r is x.r_in else r,
        "c": clone(c) if c is x.c_in else c,
        "weight_decay": x.weight_decay,
        "lr": x.lr,
        "beta3": x.beta3,
        "sum_r": x.sum_r,
        "sum_u_r": x.sum_u_r,
        "sum_u_c": x.sum_u_c,
        "sum_u_rc": x.sum_u_rc,
        "global_shape": x.global_shape,
    }
