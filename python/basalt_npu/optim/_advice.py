"""Warnings about settings that train, but probably not as the user meant."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.nn.parameter import is_lazy

from basalt_npu.optim._layout import layout_of
from basalt_npu.optim._options import Group, read_settings
from basalt_npu.optim._sharding.deepspeed import whole_shape

# Less than this is not worth changing the factoring for.
_LEAST_SAVING = 0.1


class StateSize:
    """Adds up the size of the state as groups are added."""

    def __init__(self) -> None:
        self._ours = self._best = self._adamw = 0
        self._has_advised = False

    def add(self, group: Group) -> None:
        settings = read_settings(group)
        for param in group["params"]:
            if param.requires_grad and not is_lazy(param):
                shape, dtype = whole_shape(param), settings.momentum_dtype
                self._ours += layout_of(shape, settings.factoring, dtype).state_bytes
                self._best += layout_of(shape, "auto", dtype).state_bytes
                self._adamw += 2 * math.prod(shape) * param.element_size()

    def advice(self) -> str | None:
        """Say so, once, if it is larger than AdamW's, and ``factoring="auto"`` would help."""
        ours, best, adamw = self._ours, self._best, self._adamw
        if self._has_advised or ours <= adamw or best > (1 - _LEAST_SAVING) * ours:
            return None
        self._has_advised = True
        return (
            f"CAME: the state will take {_size(ours)}, more than AdamW's {_size(adamw)}, because "
            f'of how tensors of rank 3 and up are factored. With factoring="auto" it takes '
            f"{_size(best)}"
        )


def about_weight_decay(defaults: Mapping[str, Any], groups: Sequence[Group]) -> str | None:
    """Say so if every group has set aside the weight decay that the optimizer was given."""
    if not defaults["weight_decay"] or len(groups) < 2 or any(g["weight_decay"] for g in groups):
        return None
    return (
        f"CAME: weight_decay={defaults['weight_decay']} has no effect, because every group has its "
        "own of 0. With the Hugging Face Trainer, put weight_decay in TrainingArguments "
        "and write optimizer_cls_and_kwargs=basalt_npu.came_for_trainer(args)"
    )


def _size(count: int) -> str:
    if count < 10 * 2**10:
        return f"{count} bytes"
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
