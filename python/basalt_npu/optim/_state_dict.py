"""State dicts: the plain form in which groups are saved, and how a saved state is taken over."""

import copy
import decimal
import enum
import numbers
import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_values, mode_of
from basalt_npu.optim import _foreign, _mesh
from basalt_npu.optim._checks import Group, check_parameter, describe
from basalt_npu.optim._layout import STATE_KEYS, layout_of
from basalt_npu.optim._options import OPTIONS, Options, drop_unstored_defaults, read_options
from basalt_npu.optim._task import State
from basalt_npu.optim.state import new_state, steps_taken, stored_layout, with_momentum_format

# Stored in every parameter group, because torch.distributed.checkpoint drops other top-level keys.
STATE_VERSION = 1
# That module also drops the keys that the live group lacks, as one without bias correction lacks
# this option. So the version carries it too, which makes releases that would ignore it refuse.
_CORRECTED_VERSION = f"{STATE_VERSION}+bias_correction"
_MOMENTUM_FORMATS = (torch.float32, torch.bfloat16, torch.int8)


def state_version(options: Options) -> int | str:
    return _CORRECTED_VERSION if options.bias_correction else STATE_VERSION


@torch.no_grad()
def plain_state_dict(saved: dict[str, Any], groups: Sequence[Group]) -> None:
    """Bring the state dict that torch has made into the form in which it is saved."""
    for group, packed in zip(groups, saved["param_groups"], strict=True):
        options = read_options(group | {"lr": 0.0})
        for param, key in zip(group["params"], packed["params"], strict=True):
            state = saved["state"].get(key) or {}
            dtype = getattr(state.get("exp_avg"), "dtype", None)
            # After a change of momentum_dtype, the momentum has its old format until the next step.
            if dtype in _MOMENTUM_FORMATS and dtype != options.momentum_dtype:
                layout = layout_of(param.shape, options.factoring, options.momentum_dtype)
                stored = layout.with_momentum(state["exp_avg"].dtype)
                saved["state"][key] = with_momentum_format(state, param, stored, layout)
    saved["param_groups"] = [_plain_group(group) for group in saved["param_groups"]]


def _plain_group(group: Group) -> Group:
    """A group in the types that JSON has, which every saver takes. A tensor ``lr`` stays one."""
    plain = {key: _plain(value) for key, value in group.items()}
    options = read_options(group | {"lr": 0.0})
    for name in OPTIONS.keys() & group.keys() - {"lr"}:
        plain[name] = _plain(getattr(options, name))
    plain["state_version"] = state_version(options)
    drop_unstored_defaults(plain)
    return plain


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, (np.ndarray, np.generic)):
        return _plain(value.tolist())
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, str):
        return str(value)
    if isinstance(value, (numbers.Real, decimal.Decimal)):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, Set):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        entries = [_plain(entry) for entry in value]
        return tuple(entries) if isinstance(value, tuple) else entries
    return value


class Adopted(NamedTuple):
    """A saved state dict, ready to be loaded.

    Attributes:
        states: Our own entries, by parameter.
        rest: A state dict of the groups and of the entries that wrappers have added.
    """

    states: dict[Tensor, State]
    rest: dict[str, Any]


@torch.no_grad()
def adopt(saved: Mapping[str, Any], groups: Sequence[Group]) -> Adopted:
    """Check and copy a state dict of ours or of another CAME's. Changes nothing."""
    if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
        raise ValueError(
            f"CAME: a state dict needs 'state' and 'param_groups', got the keys {list(saved)}"
        )
    for old in saved["param_groups"]:
        _foreign.refuse_another_optimizers_state(old)
    sizes, saved_sizes = (
        [len(group.get("params", ())) for group in each] for each in (groups, saved["param_groups"])
    )
    if sizes != saved_sizes:
        raise ValueError(
            f"CAME: the state dict must have groups of {sizes} parameters, got {saved_sizes}"
        )
    rest = {key: entry for key, entry in saved["state"].items() if isinstance(key, str) or entry}
    new_groups, states, known = [], {}, set()
    for group_index, (group, old) in enumerate(zip(groups, saved["param_groups"], strict=True)):
        new_groups.append(_adopt_group(old, group))
        options = read_options(new_groups[-1])
        for index, (param, key) in enumerate(zip(group["params"], old["params"], strict=True)):
            known.add(key)
            name = describe(group, group_index, index)
            check_parameter(param, options, name)
            entry = saved["state"].get(key) or {}
            if not STATE_KEYS.isdisjoint(entry):
                # pytorch_optimizer counts steps by group.
                entry = {"step": old.get("step"), **entry}
                with mode_of(param):
                    is_ours = "state_version" in old
                    states[param] = _adopt_state(entry, param, options, name, is_ours)
            rest[key] = {k: v for k, v in entry.items() if k not in STATE_KEYS and k != "RMS"}
            if not rest[key]:
                del rest[key]
    strays = [key for key, entry in rest.items() if key not in known and _is_a_state(key, entry)]
    if strays:
        raise ValueError(f"CAME: the state dict has state for no parameter, under {strays}")
    return Adopted(states, {"state": rest, "param_groups": new_groups})


def _is_a_state(key: Any, entry: Any) -> bool:
    return isinstance(key, int) or (isinstance(entry, Mapping) and "exp_avg" in entry)


def _adopt_group(saved: Mapping[str, Any], current: Group) -> Group:
    version = saved.get("state_version", STATE_VERSION)
    if version not in (STATE_VERSION, _CORRECTED_VERSION):
        raise ValueError(
            f"CAME: the state dict must have state_version {STATE_VERSION}, got {version!r}; "
            "a later release of basalt-npu may read it"
        )
    # An option that another CAME lacks stays as it is here. One that ours lacks had its default.
    group = {key: value for key, value in current.items() if key != "params"}
    if "state_version" in saved:
        group |= {name: o.default for name, o in OPTIONS.items() if not o.stored_at_default}
        group["bias_correction"] = version == _CORRECTED_VERSION
        if saved.get("bias_correction") and version == STATE_VERSION:
            # torch.distributed.checkpoint fills in the live group's value where a state has none.
            warnings.warn(
                "CAME: the state was trained without bias_correction, and goes on with it. To "
                "resume exactly, make the optimizer with bias_correction=False",
                stacklevel=1,
            )
    else:
        _foreign.refuse_unknown_switches(saved, current)
    group |= copy.deepcopy(dict(saved))
    # How the step is computed belongs to this machine.
    group["backend"] = current.get("backend", "auto")
    group.pop("fused", None)
    _foreign.translate(group, "the state dict")
    if "eps1" in saved:
        for key in ("ams_bound", "fixed_decay", "foreach", "step", "weight_decouple"):
            group.pop(key, None)
    options = read_options(group)
    group |= {"momentum_dtype": options.momentum_dtype, "state_version": state_version(options)}
    drop_unstored_defaults(group)
    return group


def _adopt_state(
    saved: Mapping[str, Any], param: Tensor, options: Options, name: str, is_ours: bool
) -> State:
    if "exp_avg_sq_hat" in saved:
        raise ValueError(f"CAME: the state of {name} must have ams_bound=False, got its maximum")
    layout = layout_of(param.shape, options.factoring, options.momentum_dtype)
    if is_ours and isinstance(momentum := saved.get("exp_avg"), Tensor):
        _check_momentum_format(momentum.dtype, layout.momentum_dtype, options, name)
    stored = stored_layout(saved, layout, name)
    state = new_state(param, stored)
    state["step"] = steps_taken(saved, name)
    for entry in stored.state:
        where = f"CAME: the saved {entry.key} of {name}"
        _mesh.copy_into(state[entry.key], saved[entry.key].detach(), where)
        if options.skip_nonfinite:
            _check_values(entry.key, _mesh.local(state[entry.key]), where)
    return with_momentum_format(state, param, stored, layout)


def _check_momentum_format(
    got: torch.dtype, saved_as: torch.dtype, options: Options, name: str
) -> None:
    """Notice that torch.distributed.checkpoint has cast the momentum to the live state's format."""
    if got == saved_as:
        return
    advice = f"Make the optimizer with momentum_dtype={_plain(options.momentum_dtype)!r}"
    if torch.int8 in (got, saved_as):
        raise ValueError(
            f"CAME: the saved exp_avg of {name} must be {saved_as}, as its group says, got {got}. "
            f"{advice} to load it"
        )
    if got == torch.bfloat16:
        warnings.warn(
            f"CAME: the saved momentum has been rounded to bfloat16. {advice} to resume exactly",
            stacklevel=1,
        )


def _check_values(key: str, values: Tensor, where: str) -> None:
    """Refuse the damage that a step would not notice before it writes, as it does a NaN factor."""
    if not has_values(values):
        return
    if key in ("exp_avg", "exp_avg_scale") and not values.isfinite().all():
        raise ValueError(f"{where} must be finite, as nonfinite promises, got NaN or inf")
    if key != "exp_avg" and (values < 0).any():
        raise ValueError(f"{where} must not be negative, got {values.min().item()}")
