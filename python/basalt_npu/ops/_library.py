"""Registers the operator with torch.library, functional and in place."""

import torch
from torch import Tensor

from basalt_npu.ops._memory import WRITTEN, check_devices, check_in_place
from basalt_npu.ops.backends import choose, npu
from basalt_sim.contract import OP, Operands, check


def _schema(in_place: bool) -> str:
    arguments = []
    for name in Operands._fields:
        if name in Operands._field_defaults:
            arguments.append(f"Tensor? {name}=None")
        elif in_place and name in WRITTEN:
            arguments.append(f"Tensor({'abc'[WRITTEN.index(name)]}!) {name}")
        else:
            arguments.append(f"Tensor {name}")
    return f"({', '.join(arguments)}) -> {'()' if in_place else '(Tensor, Tensor, Tensor)'}"


def _checked(arguments: tuple[Tensor | None, ...]) -> Operands:
    x = Operands(*arguments)
    check(x, Tensor)
    check_devices(x)
    return x


@torch.library.custom_op(f"basalt_npu::{OP}", mutates_args=(), schema=_schema(in_place=False))
def functional_op(*arguments: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """``torch.ops.basalt_npu.apply_came_part4``, on the back end of the tensors' device."""
    x = _checked(arguments)
    return choose(OP, "auto", x.param_in.device.type).run(x)


@functional_op.register_fake
def _functional_shapes(*arguments: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    # Every compiler traces an op before it lowers it, so this is early enough for torchair.
    npu.register_converter()
    x = _checked(arguments)
    param, r, c = (t.new_empty(t.shape) for t in (x.param_in, x.r_in, x.c_in))
    return param, r, c


@torch.library.custom_op(f"basalt_npu::{OP}_", mutates_args=WRITTEN, schema=_schema(in_place=True))
def in_place_op(*arguments: Tensor | None) -> None:
    """``torch.ops.basalt_npu.apply_came_part4_``, which updates the parameter and its factors."""
    x = _checked(arguments)
    check_in_place(x)
    choose(OP, "auto", x.param_in.device.type).run_in_place(x)


@in_place_op.register_fake
def _in_place_shapes(*arguments: Tensor | None) -> None:
    npu.register_converter()
    _checked(arguments)


# The back ends handle lazily negated tensors. torch's own fallback for them cannot serve an op that
# writes several tensors and returns none.
_library = torch.library.Library("basalt_npu", "IMPL")
_library.impl(f"{OP}_", torch.library.fallthrough_kernel, "Negative")
