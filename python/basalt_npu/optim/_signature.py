"""Sets up the extension's ``Signature``, which notices any change that a plan depends on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from basalt_npu import _cpu
from basalt_npu._common import torch_private
from basalt_npu.optim._layout import STATE_KEYS
from basalt_npu.optim._sharding import mesh
from basalt_npu.optim._slot import Format

_TENSOR_KEYS = tuple(sorted(STATE_KEYS - {"step"}))


def new_signature(state_keys: Sequence[str] = _TENSOR_KEYS) -> _cpu.Signature:
    describers: dict[type | None, Callable[[Any], Any]] = {None: _describe}
    if dtensor := mesh.dtensor_class():
        describers[dtensor] = torch_private.dtensor_facts
    return _cpu.Signature(describers, list(state_keys))


def _describe(tensor: object) -> tuple[Any, ...]:
    """The address and the facts of whatever the extension cannot read by itself."""
    if not isinstance(tensor, Tensor):
        return 0, type(tensor)
    if mesh.is_dtensor(tensor):
        return torch_private.dtensor_facts(tensor)
    if (arrived := torch_private.arrived(tensor)) is not tensor:
        return (arrived,)
    if tensor.layout is not torch.strided:
        return 0, tensor.layout
    form = Format.of(tensor)
    has_memory = form.is_plain and torch_private.has_values(tensor)
    has_memory = has_memory and tensor.untyped_storage().nbytes() > 0
    facts = (form, torch_private.has_own_dispatch(tensor), tensor.device, tensor.shape, has_memory)
    return tensor.data_ptr() if has_memory else 0, *facts
