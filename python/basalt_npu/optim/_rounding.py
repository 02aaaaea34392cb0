"""Stochastic rounding in tensor calls: random bits from a key, and the rounding itself.

There is no shift and no ``copysign`` here. An Ascend NPU would run those outside its AI cores.
"""

import torch
from torch import Tensor


def random_bits(keys: Tensor, like: Tensor) -> Tensor:
    """16 random bits, as int32, for each element of a tensor of (tasks, batch, rows, cols).

    The bits are a hash of the element's place and of its task's two int32 words in ``keys``. Only
    rows and columns are hashed in full; an element's bits come from its row's and its column's.
    """
    tasks, batch, rows, cols = like.shape
    words = torch.arange(batch * rows + cols, dtype=torch.int32, device=like.device)
    words = (words + keys[:, :1]).mul_(0x21F0AAAD)
    words = (words ^ _upper_half(words) ^ keys[:, 1:]).mul_(0x735A2D97)
    words = words ^ _upper_half(words)
    by_col = words[:, :cols].view(tasks, 1, 1, cols)
    by_row = words[:, cols:].view(tasks, batch, rows, 1)
    # Without the multiply, the rounding errors of a matrix would be close to a matrix of low rank.
    return _upper_half((by_row ^ by_col).mul_(-0x61C8864F))


def _upper_half(words: Tensor) -> Tensor:
    halves = words.view(-1).view(torch.int16)
    return halves[1::2].to(torch.int32).bitwise_and_(0xFFFF).view(words.shape)


def round_randomly(values: Tensor, dtype: torch.dtype, keys: Tensor) -> Tensor:
    """Round float32 values up or down to 16 bits, so that the expected result is the value.

    A finite value stays finite.
    """
    noise, bits = random_bits(keys, values), values.view(torch.int32)
    if dtype == torch.bfloat16:
        rounded = noise.add_(bits).bitwise_and_(-(1 << 16)).view(torch.float32)
    else:
        size = values.abs()
        # Below 2^-14, float16 steps as it does just above. Move such values up there and back.
        lift = (size < 2.0**-14).float().mul_(2.0**-14)
        noise.bitwise_and_(0x1FFF).add_(size.add_(lift).view(torch.int32))
        rounded = noise.bitwise_and_(-(1 << 13)).view(torch.float32).sub_(lift)
        del size, lift
        noise.bitwise_or_(bits & -(1 << 31))  # The sign.
    largest = torch.finfo(dtype).max
    return torch.where(values.isfinite(), rounded.clamp_(-largest, largest), values).to(dtype)
