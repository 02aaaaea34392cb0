"""A live state: making a new one, checking one, and changing its momentum's format."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basalt_npu import _cpu
from basalt_npu._common.torch_private import has_own_dispatch, has_values, is_lazy_value
from basalt_npu.optim import _checks, _momentum
from basalt_npu.optim._layout import STATE_KEYS, Entry, Layout, State, layout_of
from basalt_npu.optim._options import read_settings
from basalt_npu.optim._sharding import mesh


def initial_state(param: Tensor, group: Mapping[str, Any]) -> State:
    """The state that a parameter of this group has before its first step."""
    settings = read_settings(group)
    return new_state(param, layout_of(param.shape, settings.factoring, settings.momentum_dtype))


@torch.inference_mode(False)  # Or it could never be written outside that mode.
@torch.no_grad()
def new_state(param: Tensor, layout: Layout) -> State:
    """Zeros, beside this rank's part of the parameter."""
    state: State = {"step": 0}
    device = mesh.local(param).device
    for entry, mine in zip(layout.state, mesh.local_layout(param, layout).state, strict=True):
        zeros = torch.empty(mine.shape, dtype=entry.dtype, device=device)
        _cpu.ask_for_huge_pages(zeros)
        state[entry.key] = mesh.place_like(param, entry, zeros.zero_())
    return state


def stored_layout(state: Mapping[str, Any], layout: Layout, whose: str) -> Layout:
    """Check the keys and shapes of a state. Return ``layout`` with the state's momentum format.

    Entries that are not ours, such as a wrapper's, are let through.
    """
    dtype = getattr(state.get("exp_avg"), "dtype", None)
    if not (dtype == torch.bfloat16 or (dtype == torch.int8 and layout.factored)):
        dtype = torch.float32
    layout = layout.with_momentum(dtype)
    keys = ["step", *(entry.key for entry in layout.state)]
    if STATE_KEYS & state.keys() != set(keys):
        raise ValueError(f"CAME: the state of {whose} must have the keys {keys}, got {list(state)}")
    for entry in layout.state:
        value = state[entry.key]
        if not isinstance(value, Tensor) or not (
            value.is_floating_point() or value.dtype == entry.dtype
        ):
            got = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"CAME: the {entry.key} of {whose} must be a floating-point tensor, got {got}"
            )
        if value.layout is not torch.strided:
            raise ValueError(f"CAME: the {entry.key} of {whose} must be dense, got {value.layout}")
        if value.shape != entry.shape:
            raise ValueError(
                f"CAME: the {entry.key} of {whose} does not fit: {entry.key} must have shape "
                f"{entry.shape}, got {tuple(value.shape)}"
            )
    return layout


def steps_taken(state: Mapping[str, Any], whose: str) -> int:
    step = state["step"]
    if isinstance(step, np.generic) or (isinstance(step, Tensor) and step.numel() == 1):
        step = step.item()
    if not isinstance(step, (int, float)) or not (0 <= step < 2**63 and step % 1 == 0):
        raise ValueError(f"CAME: the step of {whose} must be a count, got {step!r}")
    return int(step)


def checked_state(state: State, param: Tensor, layout: Layout, whose: str) -> State:
    """Check a live state. Return it, or a copy in the form that the engines take."""
    stored = stored_layout(state, layout, whose)
    step = steps_taken(state, whose)
    if step == 2**63 - 1:
        raise ValueError(f"CAME: the step of {whose} must be a count that can go up, got {step}")
    changes: State = {} if type(state["step"]) is int else {"step": step}
    device = mesh.local(param).device
    for entry, mine in zip(stored.state, mesh.local_layout(param, stored).state, strict=True):
        value = mesh.local(state[entry.key])
        if entry.key != "exp_avg" and value.dtype != torch.float32:
            raise TypeError(f"CAME: the {entry.key} of {whose} must be float32, got {value.dtype}")
        if value.device != device or value.shape != mine.shape:
            raise ValueError(
                f"CAME: this rank's {entry.key} of {whose} must have shape {mine.shape} and lie "
                f"on {device}, got {tuple(value.shape)} on {value.device}"
            )
        _checks.check_not_freed(value, f"the {entry.key} of {whose}")
        is_placed = _is_placed(state[entry.key], param, entry)
        if not (is_placed and value.dtype == entry.dtype and _is_dense(value)):
            changes[entry.key] = _dense(value, param, entry)
    return with_momentum_format({**state, **changes} if changes else state, param, stored, layout)


def _is_placed(tensor: Tensor, param: Tensor, entry: Entry) -> bool:
    """Whether a state's tensor is a DTensor just where it should be, and placed rightly."""
    if not (mesh.is_dtensor(tensor) and mesh.is_dtensor(param)):
        return mesh.is_dtensor(tensor) == mesh.is_dtensor(param)
    return list(tensor.placements) == mesh.placements_of(param, entry)


def _is_dense(value: Tensor) -> bool:
    """Whether every engine can write to a tensor as it is."""
    if not has_values(value):
        return value.is_contiguous()
    if has_own_dispatch(value) or is_lazy_value(value) or value.is_inference():
        return False
    return value.is_contiguous() and value.data_ptr() % value.element_size() == 0


@torch.inference_mode(False)
@torch.no_grad()
def _dense(value: Tensor, param: Tensor, entry: Entry) -> Tensor:
    dense = torch.empty(value.shape, dtype=entry.dtype, device=value.device)
    return mesh.place_like(param, entry, dense.copy_(value))


def check_values(state: Mapping[str, Any], whose: str) -> None:
    """Refuse the damage that a step would not notice before it writes, as it does a NaN factor."""
    for key in sorted(state.keys() & STATE_KEYS - {"step"}):
        values = mesh.local(state[key])
        if not (has_values(values) and values.numel()):
            continue
        least, most = torch.stack(torch.aminmax(values)).tolist()
        if key in ("exp_avg", "exp_avg_scale") and not -math.inf < least <= most < math.inf:
            raise ValueError(f"CAME: the {key} of {whose} must be finite, got NaN or inf")
        if key != "exp_avg" and least < 0:
            raise ValueError(f"CAME: the {key} of {whose} must not be negative, got {least}")


def with_momentum_format(state: State, param: Tensor, stored: Layout, wanted: Layout) -> State:
    """Return the state, or a copy of it whose momentum is rounded to another format."""
    if stored.momentum_dtype == wanted.momentum_dtype:
        return state
    return _converted(state, param, stored, wanted)


@torch.inference_mode(False)
@torch.no_grad()
def _converted(state: State, param: Tensor, stored: Layout, wanted: Layout) -> State:
    old = {
        entry.key: mesh.local(state[entry.key]).view(1, *entry.as_matrices)
        for entry in mesh.local_layout(param, stored).state
    }
    new = _momentum.encode(_momentum.decode(old), wanted.momentum_dtype, keys=None)
    result = {key: value for key, value in state.items() if key != "exp_avg_scale"}
    for entry, mine in zip(wanted.state, mesh.local_layout(param, wanted).state, strict=True):
        if entry.key in new:
            result[entry.key] = mesh.place_like(param, entry, new[entry.key].view(mine.shape))
    return result
