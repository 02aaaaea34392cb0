"""The weights of a network's layer, which a file either stores or leaves to be drawn from a seed.

A Java layer gets its weights when it first sees an input. One that was saved before then draws the
same weights here, at each call, so that the model stays immutable.
"""

import math

import numpy as np

from .._args import Floats
from .._fields import Fields
from .._numerics import chunks
from .costs import require_drawable

# The linear congruential generator of java.util.Random.
_MULTIPLIER, _INCREMENT, _MASK = np.uint64(0x5DEECE66D), np.uint64(11), np.uint64(2**48 - 1)


def read_width(fields: Fields) -> int | None:
    """A layer's input width; None if the layer was saved before its first use."""
    width = fields.get_int()
    if width < 1 and width != -1:
        raise ValueError(f"a layer's input width must be positive or -1, got {width}")
    return None if width == -1 else width


def draw(seed: int, *arrays: tuple[tuple[int, ...], float]) -> list[Floats]:
    """For each (shape, limit) in turn, uniform weights from minus the limit to the limit."""
    sizes = [math.prod(shape) for shape, _ in arrays]
    require_drawable(sum(sizes))
    parts = np.split(_java_doubles(seed, sum(sizes)), np.cumsum(sizes[:-1], dtype=np.int64))
    return [
        (2 * part.reshape(shape) - 1) * limit
        for part, (shape, limit) in zip(parts, arrays, strict=True)
    ]


def _java_doubles(seed: int, count: int) -> Floats:
    """The first results of ``new java.util.Random(seed).nextDouble()``."""
    result = np.empty(count)
    state = np.uint64(seed % 2**48) ^ _MULTIPLIER
    for part in chunks(count, 2):
        # k steps take s to a^k s + c (1 + a + ... + a^(k-1)). Wrapping at 2^64 keeps the low bits.
        powers = np.full(2 * len(result[part]), _MULTIPLIER).cumprod()
        states = (powers * state + _INCREMENT * (powers.cumsum() - powers + np.uint64(1))) & _MASK
        high, low = states[::2] >> np.uint64(22), states[1::2] >> np.uint64(21)
        result[part] = high * 2.0**-26 + low * 2.0**-53
        state = states[-1]
    return result
