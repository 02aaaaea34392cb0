"""The last phase for matrices. With R and C the new instabilities of rows and columns:

weight = (1 - lr * weight_decay) * weight - lr * momentum * sqrt(mean(R) / R[i] / C[j])
"""

import triton.language as tl

from basalt_npu.optim.engines.triton.kernels.blocks import (
    TILE_COUNT,
    TILES,
    Block,
    block_of,
    by_col,
    by_row,
    dequantized,
    scales_of,
)
from basalt_npu.optim.engines.triton.kernels.decorators import apart, inlined, kernel
from basalt_npu.optim.engines.triton.kernels.formats import (
    COL_NOISE,
    WEIGHT_NOISE,
    crossed,
    noise,
    rounded_weights,
)
from basalt_npu.optim.engines.triton.kernels.formula import instability, root_of_mean
from basalt_npu.optim.engines.triton.kernels.table import (
    decided,
    field,
    floats,
    item,
)
from basalt_npu.optim.engines.triton.kernels.tiles import Array, below, contiguous, read_both, write


@kernel
def matrix_parameter(
    table: tl.tensor, items: tl.tensor, PARAM: tl.constexpr, MOMENTUM: tl.constexpr
) -> None:
    """This phase has no sums, so programs along the grid's second axis can share a block."""
    row = item(table, items)[0]
    if field(row, "is_stepping") != 0:
        for i in tl.static_range(TILE_COUNT):
            if field(row, "width") == TILES[i][1]:
                _block(table, items, PARAM, MOMENTUM, TILES[i][0], TILES[i][1])


@inlined
def _mean_instability(block: Block) -> tl.tensor:
    row = block.row
    average = instability(row, field(row, "global_cols"))
    old = tl.load(floats(row, "res_row_total") + block.matrix)
    added = tl.load(floats(row, "res_total") + block.matrix)
    return average.floor + (average.decay * old + average.gain * added) / field(row, "global_rows")


@apart
def _block(
    table: tl.tensor,
    items: tl.tensor,
    PARAM: tl.constexpr,
    MOMENTUM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    block = block_of(table, items)
    row, area, c = block.row, block.area, tl.arange(0, COLS)
    param = Array(field(row, "param"), field(row, "param_order"))
    momentum, all_scales = contiguous(field(row, "exp_avg")), floats(row, "exp_avg_scale")
    keep, rate = decided(row, "keep"), decided(row, "rate") * root_of_mean(_mean_instability(block))
    key, rounds_randomly = field(row, "key"), field(row, "rounds_randomly")
    instabilities = by_row(block, "exp_avg_res_row")
    col_scales = tl.rsqrt(tl.load(by_col(block, "exp_avg_res_col") + c, c < area.width, 1.0))
    col_noise = noise(key, WEIGHT_NOISE + COL_NOISE, area.first_col + c)

    for start in range(tl.program_id(1) * ROWS, area.height, tl.num_programs(1) * ROWS):
        tile, r = below(area, start), start + tl.arange(0, ROWS)
        factors = tl.load(instabilities + r, r < area.height, 1.0)
        if MOMENTUM == tl.int8:
            at_scales, has_scale = scales_of(all_scales, tile, ROWS, COLS)
            scales = tl.load(at_scales, has_scale, 0.0)
        weights, m = read_both(param, PARAM, momentum, MOMENTUM, tile, ROWS, COLS)

        if MOMENTUM == tl.int8:
            m = dequantized(m, scales)
        step = m * (rate * tl.rsqrt(factors))[:, None] * col_scales[None, :]
        random = crossed(noise(key, WEIGHT_NOISE, area.first_row + r), col_noise)
        new = weights * keep - step
        write(param, tile, rounded_weights(new, PARAM, random, rounds_randomly))
