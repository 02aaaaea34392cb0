"""The formats in which momentum is stored. All Python reads and writes it through these two."""

from collections.abc import Mapping

import torch
from torch import Tensor

from basalt_npu.optim._layout import SCALE_COLS
from basalt_npu.optim._rounding import random_bits, round_randomly

_LARGEST_CODE = 127


def decode(state: Mapping[str, Tensor]) -> Tensor:
    """The momentum as float32. If it is stored so, this is the state's own tensor."""
    stored = state["exp_avg"]
    if stored.dtype != torch.int8:
        return stored.float()
    return _spread(state["exp_avg_scale"], stored.shape[-1]).mul_(stored)


def encode(momentum: Tensor, dtype: torch.dtype, keys: Tensor | None) -> dict[str, Tensor]:
    """The state's entries for float32 momentum of the shape (tasks, batch, rows, cols).

    With keys, it is rounded at random. Rounded to nearest, momentum would stall wherever its
    change is below half a step of the format.
    """
    if dtype == torch.float32 or (dtype == torch.bfloat16 and keys is None):
        return {"exp_avg": momentum.to(dtype)}
    if dtype == torch.bfloat16 and keys is not None:
        return {"exp_avg": round_randomly(momentum, dtype, keys)}
    cols = momentum.shape[-1]
    sizes = momentum.abs()
    if cols > SCALE_COLS:
        sizes = torch.nn.functional.pad(sizes, (0, -cols % SCALE_COLS))
        scales = sizes.unflatten(-1, (-1, SCALE_COLS)).amax(-1) / _LARGEST_CODE
    else:
        scales = sizes.amax(-1, keepdim=True) / _LARGEST_CODE
    del sizes
    # A run with NaN or inf has such a scale too, which brings them back whatever its codes are.
    divisors = _spread(scales.clamp(min=2.0**-126), cols)
    if keys is None:
        codes = (momentum / divisors).round_()
    else:
        # Each element has 16 bits of noise, and all share 8 more below those. With only 16, the
        # change of an entry that is 1e-5 of its run's largest would be biased.
        low_bits = (keys[:, 1:] & 0xFF).float().mul_(2.0**-24).view(-1, 1, 1, 1)
        codes = torch.addcdiv(low_bits, momentum, divisors)
        del divisors
        codes.add_(random_bits(keys, codes), alpha=2.0**-16).floor_()
    codes.nan_to_num_(0.0).clamp_(-_LARGEST_CODE, _LARGEST_CODE)
    return {"exp_avg": codes.to(torch.int8), "exp_avg_scale": scales}


def _spread(scales: Tensor, cols: int) -> Tensor:
    """Each element's scale."""
    return scales.index_select(-1, torch.arange(cols, device=scales.device) // SCALE_COLS)
