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

from basalt_npu._common.torch_private import mode_of
from basalt_npu.optim import _keywords
from basalt_npu.optim._checks import check_parameter, describe
from basalt_npu.optim._layout import STATE_KEYS, State, layout_of
from basalt_npu.optim._options import (
    MOMENTUM_DTYPES,
    NONFINITE_MODES,
    OPTIONS,
    Group,
    Settings,
    drop_unstored_defaults,
    plain_values,
    read_options,
    read_settings,
)
from basalt_npu.optim._sharding import mesh
from basalt_npu.optim._sharding.deepspeed import Partition
from basalt_npu.optim._state import flat, foreign
from basalt_npu.optim._state.live import (
    check_values,
    new_state,
    steps_taken,
    stored_layout,
    with_momentum_format,
)

# Stored in every parameter group, because torch.distributed.checkpoint drops other top-level keys.
STATE_VERSION = 1
# That module also drops the keys that the live group lacks, as one without bias correction lacks
# this option. So the version carries it too, which makes releases that would ignore it refuse.
_CORRECTED_VERSION = f"{STATE_VERSION}+bias_correction"


def state_version(group: Group) -> int | str:
    return _CORRECTED_VERSION if group.get("bias_correction") else STATE_VERSION


@torch.no_grad()
def plain_state_dict(saved: dict[str, Any], groups: Sequence[Group]) -> None:
    """Bring the state dict that torch has made into the form in which it is saved."""
    for group, packed in zip(groups, saved["param_groups"], strict=True):
        settings = read_settings(group)
        for param, key in zip(group["params"], packed["params"], strict=True):
            state = saved["state"].get(key) or {}
            dtype = getattr(state.get("exp_avg"), "dtype", None)
            # After a change of momentum_dtype, the momentum has its old format until the next step.
            is_outdated = dtype in MOMENTUM_DTYPES.values() and dtype != settings.momentum_dtype
            if is_outdated and "runs" not in state:  # A partition's is converted as it is loaded.
                layout = layout_of(param.shape, settings.factoring, settings.momentum_dtype)
                stored = layout.with_momentum(state["exp_avg"].dtype)
                saved["state"][key] = with_momentum_format(state, param, stored, layout)
    saved["param_groups"] = [_plain_group(group) for group in saved["param_groups"]]


def _plain_group(group: Group) -> Group:
    """A group in the types that JSON has, which every saver takes. A tensor ``lr`` stays one."""
    group = _keywords.translated(group)
    values = plain_values(group | {"lr": 0.0})
    group |= {name: values[name] for name in OPTIONS.keys() & group.keys() - {"lr"}}
    plain = {key: _plain(value) for key, value in group.items()}
    plain["state_version"] = state_version(plain)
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
def adopt(
    saved: Mapping[str, Any], groups: Sequence[Group], partitions: Mapping[int, Partition]
) -> Adopted:
    """Check and copy a state dict of ours or of another CAME's. Changes nothing."""
    if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
        raise ValueError(
            f"CAME: a state dict needs 'state' and 'param_groups', got the keys {list(saved)}"
        )
    for old in saved["param_groups"]:
        foreign.refuse_another_optimizers_state(old)
    saved_groups = _in_our_order(saved["param_groups"], groups)
    sizes, saved_sizes = (
        [len(group.get("params", ())) for group in each] for each in (groups, saved_groups)
    )
    if sizes != saved_sizes:
        raise ValueError(
            f"CAME: the state dict must have groups of {sizes} parameters, got {saved_sizes}"
            + (f". {flat.WAY_TO_RESUME}" if partitions else "")
        )
    rest = {key: entry for key, entry in saved["state"].items() if isinstance(key, str) or entry}
    new_groups, states, known = [], {}, set()
    for group_index, (group, old) in enumerate(zip(groups, saved_groups, strict=True)):
        new_groups.append(_adopt_group(old, group))
        options = read_options(new_groups[-1])
        for index, (param, key) in enumerate(zip(group["params"], old["params"], strict=True)):
            known.add(key)
            name = describe(group, group_index, index)
            check_parameter(param, options, name)
            entry = saved["state"].get(key) or {}
            if id(param) in partitions and not flat.KEYS.isdisjoint(entry):
                states[param] = flat.Packing(partitions[id(param)], options.settings).adopted(entry)
                entry = {k: v for k, v in entry.items() if k not in flat.KEYS}
            elif not STATE_KEYS.isdisjoint(entry):
                # pytorch_optimizer counts steps by group.
                entry = {"step": old.get("step"), **entry}
                with mode_of(param):
                    is_ours = "state_version" in old
                    states[param] = _adopt_state(entry, param, options.settings, name, is_ours)
                    # A run that let NaN in has saved what it had, and that opens as it is.
                    if old.get("nonfinite", "propagate") != "propagate":
                        check_values(states[param], name)
            rest[key] = {k: v for k, v in entry.items() if k not in STATE_KEYS and k != "RMS"}
            if not rest[key]:
                del rest[key]
    strays = [key for key, entry in rest.items() if key not in known and _is_a_state(key, entry)]
    if strays:
        raise ValueError(f"CAME: the state dict has state for no parameter, under {strays}")
    return Adopted(states, {"state": rest, "param_groups": new_groups})


def _in_our_order(saved: Sequence[Group], groups: Sequence[Group]) -> Sequence[Group]:
    """The saved groups, with their parameters in the order that the names have here."""
    keys = [key for group in saved for key in group.get("params", ())]
    theirs, ours = (
        [name for group in each for name in group.get("param_names", ())]
        for each in (saved, groups)
    )
    if not ours or len(theirs) != len(keys) or theirs == ours:
        return saved
    if any(isinstance(key, str) for key in keys):
        # torch.distributed.checkpoint has gone by name already, but has left the old list of names.
        return [{k: v for k, v in group.items() if k != "param_names"} for group in saved]
    if len(set(ours)) < len(ours) or len(set(theirs)) < len(theirs):
        return saved  # Names that repeat identify nothing.
    if set(ours) != set(theirs):
        moved = set(theirs) & {name for name, old in zip(ours, theirs, strict=False) if name != old}
        if moved and len(ours) == len(theirs):
            raise ValueError(
                f"CAME: the state dict must have this optimizer's parameter names, got "
                f"{min(moved)!r} in another place and {min(set(theirs) - set(ours))!r}, which is "
                "not here. Rename them in its param_names, or delete those to load by position"
            )
        return saved
    key_of = dict(zip(theirs, keys, strict=True))
    source_of = {name: group for group in saved for name in group.get("param_names", ())}
    result = []
    for index, group in enumerate(groups):
        names = group.get("param_names", [])
        sources = {id(source_of[name]): source_of[name] for name in names}
        if len(sources) > 1 or (not sources and index >= len(saved)):
            raise ValueError(
                f"CAME: the state dict must have the parameters of group {index} in one group, "
                f"whose options they can take, got {len(sources)}. Group them as the saved run did"
            )
        source = next(iter(sources.values())) if sources else saved[index]
        result.append(source | {"params": [key_of[name] for name in names], "param_names": names})
    return result


def _is_a_state(key: Any, entry: Any) -> bool:
    return isinstance(key, int) or (isinstance(entry, Mapping) and "exp_avg" in entry)


def drop_unused_keys(stored_group: Group) -> None:
    """Take out what groups of state version 1 can hold, and nothing reads."""
    stored_group.pop("rounding_seed", None)
    _keywords.drop_storage(stored_group)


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
        foreign.refuse_unknown_switches(saved, current)
    group |= copy.deepcopy(dict(saved))
    drop_unused_keys(group)
    # How the step is computed belongs to this machine.
    live = read_settings(current)
    group |= {"backend": live.backend, "capturable": live.capturable, "fused": None}
    group = _keywords.translated(group, "the state dict")
    if "eps1" in saved:
        for key in ("ams_bound", "fixed_decay", "foreach", "step", "weight_decouple"):
            group.pop(key, None)
    settings = read_options(group).settings
    group |= {"momentum_dtype": settings.momentum_dtype, "state_version": state_version(group)}
    # A load never switches off a safeguard.
    group["stochastic_rounding"] = settings.stochastic_rounding or live.stochastic_rounding
    group["nonfinite"] = max(settings.nonfinite, live.nonfinite, key=NONFINITE_MODES.index)
    drop_unstored_defaults(group)
    return group


def _adopt_state(
    saved: Mapping[str, Any], param: Tensor, settings: Settings, name: str, is_ours: bool
) -> State:
    if "exp_avg_sq_hat" in saved:
        raise ValueError(f"CAME: the state of {name} must have ams_bound=False, got its maximum")
    layout = layout_of(param.shape, settings.factoring, settings.momentum_dtype)
    if is_ours and isinstance(momentum := saved.get("exp_avg"), Tensor):
        _check_momentum_format(momentum.dtype, layout.momentum_dtype, settings, name)
    stored = stored_layout(saved, layout, name)
    state = new_state(param, stored)
    state["step"] = steps_taken(saved, name)
    for entry in stored.state:
        where = f"CAME: the saved {entry.key} of {name}"
        mesh.copy_into(state[entry.key], saved[entry.key].detach(), where)
    return with_momentum_format(state, param, stored, layout)


def _check_momentum_format(
    got: torch.dtype, saved_as: torch.dtype, settings: Settings, name: str
) -> None:
    """Notice that torch.distributed.checkpoint has cast the momentum to the live state's format."""
    if got == saved_as:
        return
    advice = f"Make the optimizer with momentum_dtype={_plain(settings.momentum_dtype)!r}"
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
