"""Warnings about settings that train, but probably not as the user meant."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.nn.parameter import is_lazy

from basalt_npu.optim._checks import Group
from basalt_npu.optim._layout import layout_of
from basalt_npu.optim._options import read_options

# Less than this is not worth changing the factoring for.
_LEAST_SAVING = 0.1


def about_state_size(groups: Sequence[Group]) -> str | None:
    """Say so if the state is larger than AdamW's would be, and ``factoring="auto"`` would help."""
    ours = best = adamw = 0
    for group in groups:
        options = read_options(group)
        for param in group["params"]:
            if param.requires_grad and not is_lazy(param):
                ours += layout_of(
                    param.shape, options.factoring, options.momentum_dtype
                ).state_bytes
                best += layout_of(param.shape, "auto", options.momentum_dtype).state_bytes
                adamw += 2 * param.numel() * param.element_size()
    if ours <= adamw or best > (1 - _LEAST_SAVING) * ours:
        return None
    return (
        f"CAME: the state will take {_size(ours)}, more than AdamW's {_size(adamw)}, because of "
        f'how tensors of rank 3 and up are factored. With factoring="auto" it takes {_size(best)}'
    )


def about_weight_decay(defaults: Mapping[str, Any], groups: Sequence[Group]) -> str | None:
    """Say so if every group has set aside the weight decay that the optimizer was given."""
    if not defaults["weight_decay"] or len(groups) < 2 or any(g["weight_decay"] for g in groups):
        return None
    return (
        f"CAME: weight_decay={defaults['weight_decay']} has no effect, because every group has its "
        "own of 0. With the Hugging Face Trainer, put weight_decay in TrainingArguments"
    )


def about_eps(defaults: Mapping[str, Any]) -> str | None:
    """Say so if eps looks like Adam's betas, whose place it has among the positional arguments."""
    eps = read_options({**defaults, "lr": 0.0}).eps
    if not all(0.5 <= each < 1 for each in eps):
        return None
    return (
        f"CAME: eps={eps} looks like Adam's betas. The third positional argument is eps here, so "
        f"write betas={(*eps, 0.9999)}"
    )


def _size(count: int) -> str:
    if count < 10 * 2**10:
        return f"{count} bytes"
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
