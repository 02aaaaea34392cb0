"""The third phase for matrices: the momentum, and the sums of the squared residual.

    update = clip * g / sqrt(R[i]) * sqrt(mean(R) / C[j])
    momentum = beta1 * momentum + (1 - beta1) * update

A block stores the new factors of the rows or columns that it owns. ``store_factors`` does the rest.
"""

import triton.language as tl

from basalt_npu.optim.engines.triton.kernels.blocks import (
    LAYER,
    TILE_COUNT,
    TILES,
    Block,
    block_of,
    by_col,
    by_row,
    col_part,
    dequantized,
    folded,
    in_runs,
    matrix_part,
    row_part,
    scales_of,
    sum_gradient,
)
from basalt_npu.optim.engines.triton.kernels.decorators import apart, inlined, kernel
from basalt_npu.optim.engines.triton.kernels.formats import (
    COL_NOISE,
    MOMENTUM_NOISE,
    crossed,
    noise,
    quantized,
    rounded_randomly,
)
from basalt_npu.optim.engines.triton.kernels.formula import (
    advance,
    blend,
    instability,
    root_of_mean,
    second_moment,
)
from basalt_npu.optim.engines.triton.kernels.table import (
    decided,
    field,
    floats,
    gradient_address,
    item,
    number,
)
from basalt_npu.optim.engines.triton.kernels.tiles import Array, below, contiguous, read_both, write


@kernel
def matrix_momentum(
    table: tl.tensor, items: tl.tensor, GRAD: tl.constexpr, MOMENTUM: tl.constexpr
) -> None:
    row = item(table, items)[0]
    if field(row, "is_stepping") != 0:
        for i in tl.static_range(TILE_COUNT):
            if field(row, "width") == TILES[i][1]:
                _block(table, items, GRAD, MOMENTUM, TILES[i][0], TILES[i][1])


@apart
def _block(
    table: tl.tensor,
    items: tl.tensor,
    GRAD: tl.constexpr,
    MOMENTUM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    block = block_of(table, items)
    row, c = block.row, tl.arange(0, COLS)
    exists = c < block.area.width
    owns_rows, owns_cols = field(row, "owns_rows") != 0, field(row, "owns_cols") != 0

    mean = 0.0
    if owns_cols:
        never = tl.full([], False, tl.int1)
        col_sums, _, mean = sum_gradient(block, never, never, GRAD, ROWS, COLS)
    else:
        col_sums = tl.load(by_col(block, "grad_cols") + c, exists, 0.0)
    if ~(owns_rows & owns_cols):
        mean = tl.load(floats(row, "grad_mean") + block.matrix)
    stored = by_col(block, "exp_avg_sq_col") + c
    moment = second_moment(row, field(row, "global_rows"))
    moments = blend(moment, tl.load(stored, exists, 0.0), col_sums)
    if owns_cols:
        tl.debug_barrier()
        tl.store(stored, moments, exists)

    col_scales = root_of_mean(mean) * decided(row, "clip") * tl.rsqrt(moments)
    residuals = _sweep(
        block, tl.where(exists, col_scales, 0.0), owns_rows, GRAD, MOMENTUM, ROWS, COLS
    )

    if owns_cols:
        stored = by_col(block, "exp_avg_res_col") + c
        old = tl.load(stored, exists, 0.0)
        new = blend(instability(row, field(row, "global_rows")), old, residuals)
        tl.debug_barrier()
        tl.store(stored, new, exists)
    else:
        tl.store(col_part(block, "res_cols_parts") + c, residuals, exists)
    tl.store(matrix_part(block, "res_total_parts"), tl.sum(residuals))


@inlined
def _sweep(
    block: Block,
    col_scales: tl.tensor,
    owns_rows: tl.tensor,
    GRAD: tl.constexpr,
    MOMENTUM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """Return each column's sum of the squared residual."""
    row, area = block.row, block.area
    grad = Array(gradient_address(row), field(row, "grad_order"))
    momentum, all_scales = contiguous(field(row, "exp_avg")), floats(row, "exp_avg_scale")
    gain, least, key = number(row, "gain1"), decided(row, "least_momentum"), field(row, "key")
    beta1_squared = number(row, "beta1") * number(row, "beta1")
    moment = second_moment(row, field(row, "global_cols"))
    unsteady = instability(row, field(row, "global_cols"))
    moments, instabilities = by_row(block, "exp_avg_sq_row"), by_row(block, "exp_avg_res_row")
    grad_sums, res_sums = by_row(block, "grad_rows"), row_part(block, "res_rows_parts")
    stores_rows = field(row, "res_rows_parts") != 0
    col_noise = noise(key, MOMENTUM_NOISE + COL_NOISE, area.first_col + tl.arange(0, COLS))

    total, old_total = tl.zeros([LAYER // COLS, COLS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, area.height, ROWS):
        tile, r = below(area, start), start + tl.arange(0, ROWS)
        exists = r < area.height
        old_moments = tl.load(moments + r, exists, 0.0)
        old_instabilities = tl.load(instabilities + r, exists, 0.0)
        row_sums = tl.load(grad_sums + r, r < tl.where(owns_rows, 0, area.height), 0.0)
        if MOMENTUM == tl.int8:
            at_scales, has_scale = scales_of(all_scales, tile, ROWS, COLS)
            scales = tl.load(at_scales, has_scale, 0.0)
        g, old = read_both(grad, GRAD, momentum, MOMENTUM, tile, ROWS, COLS)

        if owns_rows:
            row_sums = tl.sum(g * g, 1)
        new_moments = blend(moment, old_moments, row_sums)
        # The scales are applied in turn: beside zero rows and columns, their product overflows.
        update = g * tl.rsqrt(new_moments)[:, None] * col_scales[None, :]
        if MOMENTUM == tl.int8:
            old = dequantized(old, scales)
        new, gap = advance(old, update, gain, least, MOMENTUM)
        random = crossed(noise(key, MOMENTUM_NOISE, area.first_row + r), col_noise)
        if MOMENTUM == tl.int8:
            codes, scales = quantized(in_runs(new), in_runs(random))
            write(momentum, tile, tl.reshape(codes, [ROWS, COLS]))
        else:
            write(momentum, tile, rounded_randomly(new, MOMENTUM, random))

        squares = gap * gap
        total += folded(squares)
        old_total += old_instabilities
        residuals = tl.sum(squares, 1) * beta1_squared
        tl.debug_barrier()
        if MOMENTUM == tl.int8:
            tl.store(at_scales, scales, has_scale)
        if owns_rows:
            tl.store(moments + r, new_moments, exists)
            tl.store(instabilities + r, blend(unsteady, old_instabilities, residuals), exists)
        if stores_rows:
            tl.store(res_sums + r, residuals, exists)

    counted = tl.where(block.col_block == 0, tl.sum(old_total), 0.0)
    tl.store(matrix_part(block, "res_row_total_parts"), counted)
    return tl.sum(total, 0) * beta1_squared
