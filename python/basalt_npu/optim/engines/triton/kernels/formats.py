"""The formats of weights and momentum, and the noise for rounding to them at random.

bfloat16 is handled as its bits, in uint16. That works on every GPU, and rounds alike in Triton's
interpreter, whose own cast truncates.
"""

import triton.language as tl

from basalt_npu.optim.engines.triton.kernels.decorators import inlined

# Each has noise of its own: the weights and the momentum, and within a matrix rows and columns.
WEIGHT_NOISE, MOMENTUM_NOISE, COL_NOISE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@inlined
def noise(key: tl.tensor, STREAM: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """A random uint32 for each int64 index: a hash of it and of the step's key."""
    low = key.to(tl.uint32) + STREAM * 0x2545F491
    high = (key >> 32).to(tl.uint32) + STREAM * 0x1B873593
    x = index.to(tl.uint32) + low
    x = (x ^ (x >> 16)) * 0x21F0AAAD + (index >> 32).to(tl.uint32)
    x = (x ^ (x >> 15) ^ high) * 0x735A2D97
    return x ^ (x >> 15)


@inlined
def crossed(by_row: tl.tensor, by_col: tl.tensor) -> tl.tensor:
    """Each element's noise from its row's and its column's, for a fifth of a hash's cost.

    Without the multiply, the rounding errors of a matrix would be close to a matrix of low rank.
    """
    return (by_row[:, None] ^ by_col[None, :]) * 0x61C8864F


@inlined
def widened(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.uint16:
        values = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values


@inlined
def rounded_to_nearest(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == tl.uint16:
        stored = _to_bfloat16(x, 0x7FFF + ((x.to(tl.uint32, bitcast=True) >> 16) & 1))
    else:
        stored = x.to(FORMAT)
    return stored


@inlined
def rounded_randomly(x: tl.tensor, FORMAT: tl.constexpr, random: tl.tensor) -> tl.tensor:
    """Round up or down, so that the expected result is the value."""
    if FORMAT == tl.uint16:
        stored = _to_bfloat16(x, random >> 16)
    elif FORMAT == tl.float16:
        stored = _to_float16(x, random >> 19)
    else:
        stored = x
    return stored


@inlined
def rounded_weights(
    x: tl.tensor, FORMAT: tl.constexpr, random: tl.tensor, rounds_randomly: tl.tensor
) -> tl.tensor:
    if rounds_randomly != 0:
        stored = rounded_randomly(x, FORMAT, random)
    else:
        stored = rounded_to_nearest(x, FORMAT)
    return stored


@inlined
def _to_bfloat16(x: tl.tensor, carry: tl.tensor) -> tl.tensor:
    # The carry would make a zero or an infinity of some NaNs.
    return (tl.where(x == x, x.to(tl.uint32, bitcast=True) + carry, 0x7FC00000) >> 16).to(tl.uint16)


@inlined
def _to_float16(x: tl.tensor, carry: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    # Below 2^-14, float16 steps as it does just above. Move such values up there and back.
    lift = tl.where(size < 2.0**-14, 2.0**-14, 0.0)
    bits = ((size + lift).to(tl.uint32, bitcast=True) + carry) >> 13 << 13
    rounded = tl.minimum(bits.to(tl.float32, bitcast=True) - lift, 65504.0)
    sign = x.to(tl.uint32, bitcast=True) >> 31 << 31
    signed = (rounded.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return tl.where(size < float("inf"), signed, x).to(tl.float16)


@inlined
def quantized(runs: tl.tensor, random: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The int8 codes of momentum whose last of three axes is a run, and each run's scale."""
    # Compared as integers, NaN is largest. It gives a scale that brings it back from any code.
    largest = tl.max(runs.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True)
    is_tiny = largest < 2.0**-100  # Such values move no weight, and their inverse could overflow.
    # A little less than 127, so that no error of the division can carry a code past it.
    inverse = tl.where(is_tiny, 0.0, (127.0 - 2.0**-13) / largest)
    within_a_half = ((random >> 9) | 0x3F800000).to(tl.float32, bitcast=True) - 1.5
    # Adding 1.5 * 2^23 leaves the nearest integer in the low bits. A GPU's conversions are slower.
    codes = (runs * inverse[:, :, None] + within_a_half) + 1.5 * 2.0**23
    scales = tl.where(is_tiny, 0.0, largest * (1.0 / 127.0))
    return codes.to(tl.int32, bitcast=True).to(tl.int8), scales
