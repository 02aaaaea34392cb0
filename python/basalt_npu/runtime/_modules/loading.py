"""Checking a state dict before it is loaded."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from .. import _checks as check
from .._checks import Data
from .._tensor import Tensor

TORCH_ADVICE = "To take the weights of a torch.nn module, use copy_weights(that_module, this_one)"


class Copy(NamedTuple):
    """New values for one tensor, already checked."""

    name: str
    target: Tensor
    values: torch.Tensor

    def apply(self) -> None:
        self.target.to_torch().detach().copy_(self.values)


def plan(
    named: Mapping[str, Tensor],
    targets: Mapping[str, Tensor],
    state: Mapping[str, Data],
    strict: bool,
) -> list[Copy]:
    """Pair each of ``targets`` with its values. ``named`` is all that the module would save."""
    try:
        if missing := [name for name in targets if name not in state]:
            raise ValueError(f"state must hold every name of the module, but lacks {missing}")
        if strict and (unknown := [name for name in state if name not in targets]):
            raise ValueError(f"state must hold only names of the module, but has {unknown}")
        copies = [
            Copy(name, target, check.values_for(f"state[{name!r}]", state[name], target.shape))
            for name, target in targets.items()
        ]
    except ValueError as error:
        if is_from_torch(state):
            raise ValueError(f"{error}. {TORCH_ADVICE}") from None
        raise
    loaded = set(targets.values())
    if left_out := [name for name, tensor in named.items() if tensor not in loaded]:
        warnings.warn(
            f"state lacks {left_out}, as files of earlier releases do, so they keep their values",
            stacklevel=4,
        )
    return copies


def is_from_torch(state: Mapping[str, object]) -> bool:
    """Whether ``state`` has the form that ``torch.nn.Module.state_dict`` returns."""
    return isinstance(state, OrderedDict) and any(map(torch.is_tensor, state.values()))
