"""Vectors, whose elements share only the norm. One sweep finds that, and a second does the rest.

moment = beta2 * moment + (1 - beta2) * (g^2 + eps)
momentum = beta1 * momentum + (1 - beta1) * clip * g / sqrt(moment)
weight = (1 - lr * weight_decay) * weight - lr * momentum
"""

import triton.language as tl

from basalt_npu.optim.engines.triton import _cuts
from basalt_npu.optim.engines.triton.kernels.decorators import inlined, kernel
from basalt_npu.optim.engines.triton.kernels.formats import (
    MOMENTUM_NOISE,
    WEIGHT_NOISE,
    noise,
    rounded_randomly,
    rounded_weights,
    widened,
)
from basalt_npu.optim.engines.triton.kernels.formula import (
    advance,
    blend,
    second_moment,
)
from basalt_npu.optim.engines.triton.kernels.table import (
    decided,
    field,
    gradient_address,
    item,
    number,
    store_part_of_norm,
)
from basalt_npu.optim.engines.triton.kernels.tiles import Tile, contiguous, read_both, write

TILE = tl.constexpr(_cuts.VECTOR_TILE)


@inlined
def _tile_of(row: tl.tensor, block: tl.tensor) -> Tile:
    """The block as a row of its own, so that only a vector's last block can have an odd length."""
    first = block.to(tl.int64) * TILE
    length = tl.minimum(field(row, "cols") - first, TILE)
    top, height = tl.full([], 0, tl.int64), tl.full([], 1, tl.int32)
    return Tile(top, first, height, length.to(tl.int32), length)


@inlined
def _update(row: tl.tensor, tile: Tile, GRAD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The unclipped update, and the new second moment."""
    grad, moment = contiguous(gradient_address(row)), contiguous(field(row, "exp_avg_sq"))
    g, old = read_both(grad, GRAD, moment, tl.float32, tile, 1, TILE)
    new = blend(second_moment(row, 1.0), old, g * g)
    return g * tl.rsqrt(new), new


@kernel
def vector_norm(table: tl.tensor, items: tl.tensor, GRAD: tl.constexpr) -> None:
    row, _, block = item(table, items)
    if gradient_address(row) != 0:
        update, moment = _update(row, _tile_of(row, block), GRAD)
        store_part_of_norm(row, block, tl.sum(update * update + moment * 0.0))


@kernel
def vector_step(
    table: tl.tensor,
    items: tl.tensor,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENTUM: tl.constexpr,
) -> None:
    row, _, block = item(table, items)
    if field(row, "is_stepping") != 0:
        tile, key = _tile_of(row, block), field(row, "key")
        index = (tile.first_col + tl.arange(0, TILE))[None, :]
        param, momentum = contiguous(field(row, "param")), contiguous(field(row, "exp_avg"))
        weights, old = read_both(param, PARAM, momentum, MOMENTUM, tile, 1, TILE)
        update, moment = _update(row, tile, GRAD)

        gain, least = number(row, "gain1"), decided(row, "least_momentum")
        new = advance(old, update * decided(row, "clip"), gain, least, MOMENTUM)[0]
        stored = rounded_randomly(new, MOMENTUM, noise(key, MOMENTUM_NOISE, index))
        moved = weights * decided(row, "keep") - widened(stored) * decided(row, "rate")
        random = noise(key, WEIGHT_NOISE, index)
        write(contiguous(field(row, "exp_avg_sq")), tile, moment)
        write(momentum, tile, stored)
        write(param, tile, rounded_weights(moved, PARAM, random, field(row, "rounds_randomly")))
