"""Once for each slot: the update's norm, and all that follows from it and from the step count."""

import triton.language as tl

from basalt_npu.optim.engines.triton.kernels.decorators import inlined, kernel
from basalt_npu.optim.engines.triton.kernels.formula import SMALLEST_NORMAL
from basalt_npu.optim.engines.triton.kernels.table import (
    field,
    floats,
    gradient_address,
    item,
    number,
    set_field,
)

PARTS_AT_ONCE = tl.constexpr(1024)
# Momentum without gradients would stay subnormal for good. It is cleared this often.
FLUSH_PERIOD = tl.constexpr(64)


@kernel
def add_up_norm(table: tl.tensor, items: tl.tensor) -> None:
    """The squared norm can pass float32's range. It is left as it is, and scaled by 2^-128."""
    row = item(table, items)[0]
    if gradient_address(row) != 0:
        parts = field(row, "norm_parts").to(tl.pointer_type(tl.float64))
        count = field(row, "blocks").to(tl.int32)
        total = tl.zeros([PARTS_AT_ONCE], tl.float64)
        for start in range(0, count, PARTS_AT_ONCE):
            part = start + tl.arange(0, PARTS_AT_ONCE)
            total += tl.load(parts + part, part < count, 0.0)
        squares = tl.sum(total)
        tl.store(floats(row, "norm"), squares.to(tl.float32))
        tl.store(floats(row, "norm") + 1, (squares * 2.0**-64 * 2.0**-64).to(tl.float32))


@kernel
def decide(table: tl.tensor, items: tl.tensor) -> None:
    """Count the step or the skip, and leave in the slot's row what the later phases need."""
    row = item(table, items)[0]
    is_stepping = gradient_address(row) != 0
    if is_stepping:
        plain, scaled = tl.load(floats(row, "norm")), tl.load(floats(row, "norm") + 1)
        unscaled = scaled.to(tl.float64) * 2.0**64 * 2.0**64
        size = field(row, "global_size").to(tl.float64)
        threshold = number(row, "clip_threshold").to(tl.float64)
        # Below this bound on the clipped update's squared norm, the residual's sums stay finite.
        is_small = (unscaled < 2.0**120) | (threshold * threshold * size < 2.0**120)
        is_stepping = ((scaled < float("inf")) & is_small) | (field(row, "skips_nonfinite") == 0)

        counter = tl.where(is_stepping, field(row, "steps"), field(row, "skips"))
        counter = counter.to(tl.pointer_type(tl.int64))
        count = tl.load(counter)
        tl.debug_barrier()
        tl.store(counter, count + 1)

        squares = tl.where(plain < float("inf"), plain.to(tl.float64), unscaled)
        excess = tl.sqrt(squares / size) / threshold
        _leave(row, "clip", number(row, "direction") / tl.where(excess < 1.0, 1.0, excess))
        _leave_rates(row, count + 1)
        is_due_a_flush = count % FLUSH_PERIOD == FLUSH_PERIOD - 1
        _leave(row, "least_momentum", tl.where(is_due_a_flush, SMALLEST_NORMAL, 0.0))
        key = _mixed(_mixed(field(row, "noise_key"), count), squares.to(tl.int64, bitcast=True))
        set_field(row, "key", key)
    set_field(row, "is_stepping", is_stepping)


@inlined
def _leave(row: tl.tensor, NAME: tl.constexpr, value: tl.tensor) -> None:
    set_field(row, NAME, value.to(tl.float32).to(tl.int32, bitcast=True))


@inlined
def _leave_rates(row: tl.tensor, step: tl.tensor) -> None:
    """Bias correction scales the step, and not the weight decay. In float32 it would cancel."""
    rate = number(row, "lr").to(tl.float64)
    _leave(row, "keep", 1.0 - rate * number(row, "weight_decay"))
    if number(row, "bias_correction") != 0:
        rate /= 1.0 - tl.exp(step.to(tl.float64) * number(row, "log_beta1"))
        if field(row, "factored") != 0:
            rate *= tl.sqrt(1.0 - tl.exp(step.to(tl.float64) * number(row, "log_beta3")))
    _leave(row, "rate", rate)


@inlined
def _mixed(key: tl.tensor, value: tl.tensor) -> tl.tensor:
    """A new key from a key and an int64: SplitMix64's output function."""
    x = key.to(tl.uint64) + (value.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return (x ^ (x >> 31)).to(tl.int64)
