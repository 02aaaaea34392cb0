"""Options and states that come from other optimizers: what they mean here, or why they cannot."""

import re
from collections.abc import Mapping
from typing import Any

# Switches of Adam and of other CAMEs that change the update, each with the value at which it is
# off. Forks of came-pytorch spell many of them with "use_" or "enable_" in front.
_OTHER_RULES = {
    "ams_bound": False,
    "amsgrad": False,
    "cautious": False,
    "cautious_update": False,
    "grams": False,
    "orthograd": False,
    "update_strategy": "unmodified",
}
# These matter only where there is weight decay.
_OTHER_DECAYS = {
    "cautious_weight_decay": False,
    "decoupled_weight_decay": True,
    "fixed_decay": False,
    "weight_decouple": True,
}
_CANNOT_HONOUR = {
    "capturable": "A replayed graph would freeze the step count and the rounding noise. "
    'Call step() outside the graph; backend="compiled" cuts the number of launches',
    "differentiable": "The step works in place, and no gradient flows through it. "
    "Use one of torch's own optimizers for that",
}
# A key that only the groups of these optimizers have.
_TELLTALE_KEYS = {
    "amsgrad": "Adam or AdamW",
    "dampening": "SGD",
    "decay_rate": "Adafactor",
    "beta2_decay": "Adafactor",
    "centered": "RMSprop",
    "lr_decay": "Adagrad",
    "ns_steps": "Muon",
}


def translate(group: dict[str, Any], whose: str) -> None:
    """Rewrite other optimizers' options in a group as ours, or refuse them.

    Args:
        whose: What the group belongs to, for messages.
    """
    rules = _OTHER_RULES | (_OTHER_DECAYS if group.get("weight_decay") else {})
    for key, value in group.items():
        name = re.sub("^(use|enable)_", "", str(key))
        if name in rules and value is not None and value != rules[name]:
            raise ValueError(
                f"CAME: {whose} must have {key}={rules[name]!r}, since the other update rule is "
                f"not implemented here, got {value!r}"
            )
    for name, advice in _CANNOT_HONOUR.items():
        if group.get(name):
            raise ValueError(f"CAME: {name} must be False or None, got {group[name]!r}. {advice}")
    for name in ("foreach", "fused"):
        if group.get(name) not in (None, False, True):
            raise ValueError(f"CAME: {name} must be True, False or None, got {group[name]!r}")
    if group.pop("fused", None):
        if group["backend"] == "torch":
            raise ValueError('CAME: fused=True cannot go with backend="torch"; use "compiled"')
        if group["backend"] == "auto":
            group["backend"] = "fused"
    for index, name in enumerate(("eps1", "eps2")):
        if (value := group.pop(name, None)) is not None:
            first, second = group["eps"]
            group["eps"] = (first, value) if index else (value, second)


def refuse_another_optimizers_state(saved_group: Mapping[str, Any]) -> None:
    """Say whose state it is, if it is no CAME's."""
    if "state_version" in saved_group or "eps1" in saved_group:
        return
    owners = [owner for key, owner in _TELLTALE_KEYS.items() if key in saved_group]
    if len(saved_group.get("betas", ())) == 2:
        owners.append("an optimizer of Adam's family")
    if owners:
        raise ValueError(
            f"CAME: the state dict must be a CAME's, got that of {owners[0]}, whose moments do "
            "not carry over. Load only the model's weights, and let CAME start afresh"
        )
