"""Lowers the torch op to a GE node, for torchair's graph mode. Importing this registers it."""

from typing import Any, NoReturn

import torch
import torchair

from basalt_npu._npu import soc
from basalt_npu.ops.backends.npu import builtin
from basalt_sim.contract import OP, Operands

_GE_TYPE = "ApplyCamePart4"


def convert(*args: Any, meta_outputs: Any = None, **kwargs: Any) -> tuple[Any, ...]:
    """Add the operator's node to torchair's graph, and return the node's outputs."""
    # torchair connects inputs by their position, so an absent one must stay in the dict as None.
    ge = torchair.ge
    x = Operands(*args, **kwargs)
    if not soc.has_builtin_operator():
        outputs = ["param_out", "r_out", "c_out"]
        return tuple(ge.custom_op(_GE_TYPE, inputs=x._asdict(), outputs=outputs))

    wide = ge.DataType.DT_FLOAT

    def widen(tensor: Any) -> Any:
        return tensor if tensor.dtype == wide else ge.Cast(tensor, dst_type=wide)

    inputs = builtin.inputs(x, ge.Clone, widen)
    results = ge.custom_op(_GE_TYPE, inputs=inputs, outputs=["param", "r", "c"])
    if not builtin.is_mixed(x):
        return tuple(results)
    return tuple(
        result if like.dtype == wide else ge.Cast(result, dst_type=like.dtype)
        for result, like in zip(results, (x.param_in, x.r_in, x.c_in), strict=True)
    )


def refuse_in_place(*args: Any, **kwargs: Any) -> NoReturn:
    """Stand as the converter of the in-place op, and raise."""
    # torchair takes an updated operand from the output of the same name. Ours has none, so a graph
    # that torchair made up by itself would run, and leave the operands as they were.
    raise RuntimeError(
        f"{OP}_: torchair's graph mode cannot update in place. Call {OP}, and copy_ its results"
    )


torchair.register_fx_node_ge_converter(torch.ops.basalt_npu.apply_came_part4.default)(convert)
torchair.register_fx_node_ge_converter(torch.ops.basalt_npu.apply_came_part4_.default)(
    refuse_in_place
)
