"""A parameter's state: making a new one, checking one, and changing its momentum's format.

The rest of basalt_npu may import from this module, but nothing in it is public.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from basalt_npu import _cpu
from basalt_npu.optim import _checks, _mesh, _momentum
from basalt_npu.optim._layout import STATE_KEYS, Entry, Layout, layout_of
from basalt_npu.optim._options import read_options
from basalt_npu.optim._task import State


def initial_state(param: Tensor, group: Mapping[str, Any]) -> State:
    """The state that a parameter of this group has before its first step."""
    options = read_options(group)
    return new_state(param, layout_of(param.shape, options.factoring, options.momentum_dtype))


@torch.inference_mode(False)  # Or it could never be written outside that mode.
@torch.no_grad()
def new_state(param: Tensor, layout: Layout) -> State:
    """Zeros, beside this rank's part of the parameter."""
    state: State = {"step": 0}
    device = _mesh.local(param).device
    for entry, mine in zip(layout.state, _mesh.local_layout(param, layout).state, strict=True):
        zeros = torch.empty(mine.shape, dtype=entry.dtype, device=device)
        _cpu.ask_for_huge_pages(zeros)
        state[entry.key] = _mesh.place_like(param, entry, zeros.zero_())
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
        if value.shape != entry.shape:
            raise ValueError(
                f"CAME: the {entry.key} of {whose} does not fit: {entry.key} must have shape "
                f"{entry.shape}, got {tuple(value.shape)}"
            )
    return layout


def steps_taken(state: Mapping[str, Any], whose: str) -> int:
    step = state["step"]
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not isinstance(step, (int, float)) or not (0 <= step < 2**63 and step % 1 == 0):
        raise ValueError(f"CAME: the step of {whose} must be a count, got {step!r}")
    return int(step)


def fit_for_a_step(state: State, param: Tensor, layout: Layout, whose: str) -> State:
    """Check a live state. Return it, or a copy in the form that the engines take."""
    stored = stored_layout(state, layout, whose)
    step = steps_taken(state, whose)
    changes: State = {} if type(state["step"]) is int else {"step": step}
    device = _mesh.local(param).device
    for entry, mine in zip(stored.state, _mesh.local_layout(param, stored).state, strict=True):
        value = _mesh.local(state[entry.key])
        if entry.key != "exp_avg" and value.dtype != torch.float32:
            raise TypeError(f"CAME: the {entry.key} of {whose} must be float32, got {value.dtype}")
        if value.device != device or value.shape != mine.shape:
            raise ValueError(
                f"CAME: this rank's {entry.key} of {whose} must have shape {mine.shape} and lie "
                f"on {device}, got {tuple(value.shape)} on {value.device}"
            )
        _checks.check_not_freed(value, f"the {entry.key} of {whose}")
        if value.dtype != entry.dtype or value.is_neg() or not value.is_contiguous():
            changes[entry.key] = _dense(value, param, entry)
    return with_momentum_format({**state, **changes} if changes else state, param, stored, layout)


@torch.inference_mode(False)
@torch.no_grad()
def _dense(value: Tensor, param: Tensor, entry: Entry) -> Tensor:
    return _mesh.place_like(param, entry, value.resolve_neg().to(entry.dtype).contiguous())


def with_momentum_format(state: State, param: Tensor, stored: Layout, wanted: Layout) -> State:
    """Return the state, or a copy of it whose momentum is rounded to another format."""
    if stored.momentum_dtype == wanted.momentum_dtype:
        return state
    return _converted(state, param, stored, wanted)


@torch.inference_mode(False)
@torch.no_grad()
def _converted(state: State, param: Tensor, stored: Layout, wanted: Layout) -> State:
    old = {
        entry.key: _mesh.local(state[entry.key]).view(1, *entry.as_matrices)
        for entry in _mesh.local_layout(param, stored).state
    }
    new = _momentum.encode(_momentum.decode(old), wanted.momentum_dtype, keys=None)
    result = {key: value for key, value in state.items() if key != "exp_avg_scale"}
    for entry, mine in zip(wanted.state, _mesh.local_layout(param, wanted).state, strict=True):
        if entry.key in new:
            result[entry.key] = _mesh.place_like(param, entry, new[entry.key].view(mine.shape))
    return result
