"""Stochastic rounding in tensor calls: random bits from a key, and the rounding itself."""

import torch
from torch import Tensor


def key_words(key: int, mirrored: bool) -> tuple[int, int, int]:
    """A 63-bit key as the int32 words that the functions below take: its halves, and a multiplier.

    Mirrored, a key gives 65535 - n for each n that it would give otherwise.
    """
    return key & 0x7FFFFFFF, key >> 32, 0x61C8864F if mirrored else -0x61C8864F


def random_bits(keys: Tensor, like: Tensor) -> Tensor:
    """16 random bits, as int32, for each element of a tensor of (tasks, batch, rows, cols).

    The bits are a hash of the element's place and of its task's key. Only rows and columns are
    hashed in full; an element's bits come from its row's and its column's.
    """
    tasks, batch, rows, cols = like.shape
    words = torch.arange(batch * rows + cols, dtype=torch.int32, device=like.device)
    words = (words + keys[:, :1]) * 0x21F0AAAD
    words = (words ^ (words >> 15) ^ keys[:, 1:2]) * 0x735A2D97
    words = words ^ (words >> 15)
    by_col = words[:, :cols].view(tasks, 1, 1, cols)
    by_row = words[:, cols:].view(tasks, batch, rows, 1)
    # Without the multiply, the rounding errors of a matrix would be close to a matrix of low rank.
    mixed = (by_row ^ by_col).mul_(keys[:, 2].view(tasks, 1, 1, 1))
    return mixed.bitwise_right_shift_(16).bitwise_and_(0xFFFF)


def round_randomly(values: Tensor, dtype: torch.dtype, keys: Tensor) -> Tensor:
    """Round float32 values up or down to 16 bits, so that the expected result is the value."""
    noise = random_bits(keys, values)
    if dtype == torch.bfloat16:
        rounded = noise.add_(values.view(torch.int32)).bitwise_and_(-(1 << 16)).view(torch.float32)
    else:
        size = values.abs()
        # Below 2^-14, float16 steps as it does just above. Move such values up there and back.
        lift = (size < 2.0**-14).float().mul_(2.0**-14)
        noise = noise.bitwise_right_shift_(3).add_(size.add_(lift).view(torch.int32))
        rounded = noise.bitwise_and_(-(1 << 13)).view(torch.float32).sub_(lift).copysign_(values)
        del size, lift
    return torch.where(values.isnan(), values, rounded).to(dtype)
