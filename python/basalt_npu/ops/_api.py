"""The two Python entry points: check once, choose a back end, run."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_own_dispatch, is_recording
from basalt_npu.ops._library import functional_op, in_place_op
from basalt_npu.ops._memory import check_devices, check_in_place
from basalt_npu.ops.backends import choose
from basalt_npu.ops.backends.base import Backend, Tracing
from basalt_npu.ops.backends.convert import all_tensors
from basalt_sim.contract import OP, Array, Operands, check

Dense = TypeVar("Dense", Array, Tensor)
Scalar = float | np.float32 | Array | Tensor
GlobalShape = Sequence[int] | Array | Tensor


def apply_came_part4(
    param_in: Dense,
    m: Dense,
    r_in: Dense,
    c_in: Dense,
    weight_decay: Scalar,
    lr: Scalar,
    beta3: Scalar,
    sum_u_r: Dense,
    sum_u_c: Dense,
    sum_u_rc: Scalar,
    sum_r: Scalar | None = None,
    global_shape: GlobalShape | None = None,
    *,
    backend: str = "auto",
) -> tuple[Dense, Dense, Dense]:
    """Update the instability's factors and, with them, the parameter.

    The arguments are those of :func:`basalt_sim.apply_came_part4`, as NumPy arrays or as torch
    tensors. No gradient flows through the call.

    Args:
        backend: ``"cpu"``, ``"simulator"``, ``"emulator"``, ``"npu"`` or ``"torch"``. ``"auto"``
            goes by the operands' device.

    Returns:
        New contiguous ``param_out``, ``r_out`` and ``c_out``, each like its input.

    Example:
        >>> one, sums = torch.ones(1), torch.tensor([7.0])
        >>> apply_came_part4(one[None], one[None], one, one, 0.0, 0.5, 0.5, sums, sums, 7.0)
        (tensor([[0.7500]]), tensor([4.]), tensor([4.]))
    """
    x = Operands(
        param_in, m, r_in, c_in, weight_decay, lr, beta3,
        sum_u_r, sum_u_c, sum_u_rc, sum_r, global_shape,
    )  # fmt: skip
    chosen = _route(x, backend)
    if chosen is not None:
        return chosen.run(x)
    outputs: tuple[Dense, Dense, Dense] = _dispatch(functional_op, x)
    return outputs


def apply_came_part4_(
    param_in: Dense,
    m: Dense,
    r_in: Dense,
    c_in: Dense,
    weight_decay: Scalar,
    lr: Scalar,
    beta3: Scalar,
    sum_u_r: Dense,
    sum_u_c: Dense,
    sum_u_rc: Scalar,
    sum_r: Scalar | None = None,
    global_shape: GlobalShape | None = None,
    *,
    backend: str = "auto",
) -> tuple[Dense, Dense, Dense]:
    """Like :func:`apply_came_part4`, but update ``param_in``, ``r_in`` and ``c_in`` in place.

    They must be writable and overlap no other operand. After an error nothing has been written.

    Returns:
        ``param_in``, ``r_in`` and ``c_in`` themselves.
    """
    x = Operands(
        param_in, m, r_in, c_in, weight_decay, lr, beta3,
        sum_u_r, sum_u_c, sum_u_rc, sum_r, global_shape,
    )  # fmt: skip
    chosen = _route(x, backend)
    if chosen is None:
        _dispatch(in_place_op, x)
    else:
        if not (isinstance(param_in, Tensor) and _is_symbolic(x)):
            check_in_place(x)
        chosen.run_in_place(x)
    return param_in, r_in, c_in


def _route(x: Operands, backend: str) -> Backend | None:
    """Check the operands. Return the back end to call, or None to go through the torch op.

    The dispatcher costs more than a small call does, so only tracers are sent through it.
    """
    if not isinstance(x.param_in, Tensor):
        if not isinstance(x.param_in, np.ndarray):
            raise TypeError(
                f"{OP}: param_in must be a numpy.ndarray or a torch.Tensor, "
                f"got {type(x.param_in).__name__}"
            )
        check(x, np.ndarray)
        return choose(OP, backend, "cpu")
    check(x, Tensor)
    check_devices(x)
    symbolic = _is_symbolic(x)
    if symbolic and backend == "auto":
        return None
    chosen = choose(OP, backend, "cpu" if x.param_in.is_cpu else x.param_in.device.type)
    if not symbolic or chosen.tracing is Tracing.INLINE:
        return chosen
    if chosen.tracing is Tracing.TORCH_OP:
        return None
    raise RuntimeError(f"{OP}: backend {backend!r} needs real values, so it cannot be traced")


def _dispatch(op: Callable[..., Any], x: Operands) -> Any:
    # Only where it is needed: torch.export wraps a no_grad block in a subgraph.
    if any(isinstance(value, Tensor) and value.requires_grad for value in x):
        with torch.no_grad():
            return op(*all_tensors(x))
    return op(*all_tensors(x))


def _is_symbolic(x: Operands) -> bool:
    """Whether something records the call, or the operands have no memory of their own."""
    return is_recording() or x.param_in.is_meta or has_own_dispatch(x.param_in)
