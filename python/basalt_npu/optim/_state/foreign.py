"""Saved states that other optimizers have made, and why most of them cannot be taken over."""

import numbers
from collections.abc import Mapping
from typing import Any

from basalt_npu.optim import _keywords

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


def refuse_unknown_switches(saved_group: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse another CAME's state that was trained with a switch whose meaning we do not know.

    A key that the live group has too is a label of the trainer's, and no switch.
    """
    for key, value in saved_group.items():
        is_a_switch = _keywords.bare_name(key) != str(key)
        if is_a_switch and value is True and not _keywords.is_known(key) and key not in current:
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
