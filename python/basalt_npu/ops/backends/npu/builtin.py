"""How a call is made to the operator that is built into CANN for Atlas A2 and A3."""

from collections.abc import Callable
from typing import Any

from basalt_sim.contract import Operands


def is_mixed(x: Operands) -> bool:
    """Whether the momentum or the factors have another dtype than the parameter."""
    return any(tensor.dtype != x.param_in.dtype for tensor in (x.m, x.r_in))


def inputs(x: Operands, clone: Callable[[Any], Any], widen: Callable[[Any], Any]) -> dict[str, Any]:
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
