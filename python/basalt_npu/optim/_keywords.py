"""The keywords of other optimizers: what they mean here, or what to write in their place."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

_OTHER_RULE = "since the other update rule is not implemented here"
_KAHAN = "since no Kahan sums are kept; stochastic_rounding=True, the default, has their effect"
_EIGHT_BITS = 'since the runs of 8-bit codes are fixed; write momentum_dtype="int8" instead'

# Each keyword with the value at which it asks for what we do, and why no other will do.
_RULES = {
    **dict.fromkeys(("ams_bound", "amsgrad", "grams", "orthograd"), (False, _OTHER_RULE)),
    **dict.fromkeys(("caution", "cautious", "cautious_update"), (False, _OTHER_RULE)),
    "update_strategy": ("unmodified", _OTHER_RULE),
    "differentiable": (
        False,
        "since no gradient flows through the step; use one of torch's own optimizers for that",
    ),
}
# These matter only where there is weight decay.
_DECAYS = {
    **dict.fromkeys(("cautious_weight_decay", "fixed_decay"), (False, _OTHER_RULE)),
    **dict.fromkeys(("decoupled_weight_decay", "weight_decouple"), (True, _OTHER_RULE)),
}
# These say how numbers are stored. They do not change what a saved state means.
_STORAGE = {
    **dict.fromkeys(("kahan", "kahan_sum", "kahan_summation"), (False, _KAHAN)),
    **dict.fromkeys(("8bit", "block_size", "quant_block_size"), (False, _EIGHT_BITS)),
    "min_8bit_size": (False, _EIGHT_BITS),
}
_STORAGE_KEYS = {*_STORAGE, "state_storage_dtype", "state_storage_device"}
# These choose among ways to compute the same step. Here the option `backend` does that.
_SPEEDS = {"compile", "foreach", "fused", "triton"}
_KNOWN = {*_RULES, *_DECAYS, *_STORAGE_KEYS, *_SPEEDS, "eps1", "eps2", "stochastic_rounding"}


def bare_name(key: object) -> str:
    """Forks of came-pytorch spell many switches with "use_" or "enable_" in front."""
    return re.sub("^(use|enable)_", "", str(key))


def is_known(key: object) -> bool:
    return bare_name(key) in _KNOWN


def _is_rounding_alias(key: object) -> bool:
    """Whether a key is ``stochastic_rounding`` with "use_" or "enable_" in front."""
    return key != "stochastic_rounding" and bare_name(key) == "stochastic_rounding"


def translated(group: Mapping[str, Any], whose: str = "a parameter group") -> dict[str, Any]:
    """A copy of a group with other optimizers' keywords as ours. Refuse those that we cannot be.

    Args:
        whose: What the group belongs to, for messages.
    """
    result = dict(group)
    rules = _RULES | _STORAGE | (_DECAYS if group.get("weight_decay") else {})
    for key, value in group.items():
        name = bare_name(key)
        if value is None or name not in _KNOWN:
            continue
        if name in rules and value != rules[name][0]:
            allowed, reason = rules[name]
            raise ValueError(f"CAME: {whose} must have {key}={allowed!r}, {reason}; got {value!r}")
        if name in _SPEEDS and value not in (False, True):
            raise ValueError(f"CAME: {key} must be True, False or None, got {value!r}")
        if _is_rounding_alias(key):
            result[name] = result.pop(key)
    _check_storage(group)
    if result.pop("fused", None) and group.get("backend") == "torch":
        raise ValueError('CAME: fused=True cannot go with backend="torch"; leave one of them out')
    if result.get("capturable", False) is None:
        del result["capturable"]
    for index, name in enumerate(("eps1", "eps2")):
        if (value := result.pop(name, None)) is not None:
            result["eps"] = _with_entry(result.get("eps", (1e-30, 1e-16)), index, value)
    return result


def _with_entry(pair: Any, index: int, value: Any) -> Any:
    try:
        first, second = pair
    except (TypeError, ValueError):
        return pair  # The check of eps says what is wrong with it.
    return (first, value) if index else (value, second)


def _check_storage(group: Mapping[str, Any]) -> None:
    dtype, ours = (
        str(group.get(key) or "").removeprefix("torch.")
        for key in ("state_storage_dtype", "momentum_dtype")
    )
    if dtype and dtype != (ours or "float32"):
        raise ValueError(
            f"CAME: state_storage_dtype must be that of the momentum, {ours}, got {dtype}. Write "
            'momentum_dtype="bfloat16" or "int8" instead; the small factors stay float32'
        )
    if device := group.get("state_storage_device"):
        for param in group.get("params", ()):
            if isinstance(param, torch.Tensor) and param.device.type != torch.device(device).type:
                raise ValueError(
                    "CAME: state_storage_device must be the parameters' own device, "
                    f"{param.device.type}, got {device!r}. Leave it out; to save memory there, "
                    'write momentum_dtype="int8"'
                )


def drop_idle(group: dict[str, Any], keys: Iterable[str]) -> None:
    """Take out those of some checked keywords that ask for nothing, even with weight decay.

    ``torch.distributed.checkpoint`` would look for each of them in a checkpoint.
    """
    for key in keys:
        neutral, _ = _DECAYS.get(bare_name(key), (None, ""))
        if neutral is None or group.get(key) in (None, neutral):
            group.pop(key, None)


def drop_storage(stored_group: dict[str, Any]) -> None:
    """Take out what a stored group says of another optimizer's rounding and storage.

    States of version 1 can hold such keys too, where they had no effect.
    """
    for key in list(stored_group):
        if bare_name(key) in _STORAGE_KEYS or _is_rounding_alias(key):
            del stored_group[key]
