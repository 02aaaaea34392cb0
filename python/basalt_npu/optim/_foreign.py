"""Options and states that come from other optimizers: what they mean here, or why they cannot."""

import numbers
import re
from collections.abc import Mapping
from typing import Any

# Switches of Adam and of other CAMEs that change the update, each with the value at which it is
# off. Forks of came-pytorch spell many of them with "use_" or "enable_" in front.
_OTHER_RULES = {
    "ams_bound": False,
    "amsgrad": False,
    "caution": False,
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
_SWITCH = re.compile("^(use|enable)_")
# Switches of other CAMEs that change how the update is computed or rounded, but not what it is.
_HARMLESS_SWITCHES = {"compile", "foreach", "fused", "kahan", "stochastic_rounding", "triton"}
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
    "rho": "Adadelta",
    "etas": "Rprop",
    "lambd": "ASGD",
    "history_size": "L-BFGS",
}


def translate(group: dict[str, Any], whose: str) -> None:
    """Rewrite other optimizers' options in a group as ours, or refuse them.

    Args:
        whose: What the group belongs to, for messages.
    """
    rules = _OTHER_RULES | (_OTHER_DECAYS if group.get("weight_decay") else {})
    for key, value in group.items():
        name = _SWITCH.sub("", str(key))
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


def refuse_unknown_switches(saved_group: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse another CAME's state that was trained with a switch whose meaning we do not know.

    A key that the live group has too is a label of the trainer's, and no switch.
    """
    known = _HARMLESS_SWITCHES | _OTHER_RULES.keys() | _OTHER_DECAYS.keys()
    for key, value in saved_group.items():
        name, is_a_switch = _SWITCH.subn("", str(key))
        if is_a_switch and value is True and name not in known and key not in current:
            raise ValueError(
                f"CAME: the state dict must have {key}=False, since it may stand for another "
                "update rule, got True. If it does not, delete it from the saved groups"
            )


def refuse_another_optimizers_state(saved_group: Mapping[str, Any]) -> None:
    """Say whose state it is, if it is no CAME's."""
    beta_count = len(saved_group.get("betas", ()))
    has_one_eps = isinstance(saved_group.get("eps"), numbers.Real)
    if "state_version" in saved_group or (beta_count == 3 and not has_one_eps):
        return
    owners = [owner for key, owner in _TELLTALE_KEYS.items() if key in saved_group]
    if beta_count == 2:
        owners.append("an optimizer of Adam's family")
    if has_one_eps:
        owners.append("another optimizer")
    if owners:
        raise ValueError(
            f"CAME: the state dict must be a CAME's, got that of {owners[0]}, whose moments do "
            "not carry over. Load only the model's weights, and let CAME start afresh"
        )
