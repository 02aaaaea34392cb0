"""Checking a state dict before it is loaded."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch

from .. import _checks as check
from .._checks import Data
from .._tensor import Tensor
from .._torch_layout import TORCH_ADVICE


class Copy(NamedTuple):
    """New values for one tensor, already checked."""

    name: str
    target: Tensor
    values: torch.Tensor

    def apply(self) -> None:
        self.target._overwrite(self.values)


def plan(
    named: Mapping[str, Tensor],
    targets: Mapping[str, Tensor],
    state: Mapping[str, Data],
    unknown: list[str],
) -> list[Copy]:
    """Pair each of ``targets`` with its values. ``named`` is all that the module would save.

    Any ``unknown`` names are refused.
    """
    try:
        if missing := [name for name in targets if name not in state]:
            raise ValueError(f"state must hold every name of the module, but lacks {missing}")
        if unknown:
            raise ValueError(
                f"state must hold only names of the module, but has {unknown} "
                "(strict=False ignores them)"
            )
        copies = [
            Copy(name, target, check.values_for(f"state[{name!r}]", state[name], target.shape))
            for name, target in targets.items()
        ]
    except ValueError as error:
        if any(map(torch.is_tensor, state.values())):
            raise ValueError(f"{error}. {TORCH_ADVICE}") from None
        raise
    loaded: dict[Tensor, Copy] = {}
    for copy in copies:
        first = loaded.setdefault(copy.target, copy)
        if first is not copy and not torch.equal(first.values, copy.values):
            raise ValueError(
                f"{first.name!r} and {copy.name!r} are one tensor in the module, "
                "but have different values in state"
            )
    if left_out := [name for name, tensor in named.items() if tensor not in loaded]:
        warnings.warn(
            f"state lacks {left_out}, as files of Java and of 0.1.0 can, so they keep their values",
            stacklevel=4,
        )
    return copies
