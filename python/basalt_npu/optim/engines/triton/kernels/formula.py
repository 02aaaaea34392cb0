"""The lines of the algorithm that all kinds of parameter share. See docs/algorithm.md."""

from typing import NamedTuple

import triton.language as tl

from basalt_npu.optim.engines.triton.kernels.decorators import inlined
from basalt_npu.optim.engines.triton.kernels.table import number

# A GPU's square roots take anything smaller for zero.
SMALLEST_NORMAL = tl.constexpr(2.0**-126)


class Average(NamedTuple):
    """A running mean of squares: new = decay * old + gain * sum of squares + floor."""

    decay: tl.tensor
    gain: tl.tensor
    floor: tl.tensor


@inlined
def second_moment(row: tl.tensor, terms: tl.tensor) -> Average:
    """The average for sums of this many squared gradients."""
    gain = number(row, "gain2")
    floor = tl.maximum(gain * number(row, "grad_eps"), SMALLEST_NORMAL)
    return Average(number(row, "beta2"), gain / terms, floor)


@inlined
def instability(row: tl.tensor, terms: tl.tensor) -> Average:
    """The average for sums of this many squared residuals."""
    gain = number(row, "gain3")
    floor = tl.maximum(gain * number(row, "residual_eps"), SMALLEST_NORMAL)
    return Average(number(row, "beta3"), gain / terms, floor)


@inlined
def blend(average: Average, old: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return average.decay * old + (average.gain * sums + average.floor)


@inlined
def advance(
    old: tl.tensor, update: tl.tensor, gain: tl.tensor, least: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The new momentum, and the old one's gap to the update. The residual is beta1 times that."""
    gap = update - old
    new = old + gain * gap
    if FORMAT != tl.int8:  # Its scales are never that small.
        new = tl.where(tl.abs(new) < least, 0.0, new)
    return new, gap


@inlined
def root_of_mean(mean: tl.tensor) -> tl.tensor:
    """The root of a mean of factors. Rounding may have left it just below the least of them."""
    return tl.sqrt(tl.where(mean < SMALLEST_NORMAL, SMALLEST_NORMAL, mean))
