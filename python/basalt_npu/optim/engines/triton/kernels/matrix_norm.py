"""The first two phases for matrices: the gradient's sums, and from them the update's norm.

With R and C the new second moments of rows and columns, the unclipped update is

    u[i, j] = g[i, j] / sqrt(R[i]) * sqrt(mean(R) / C[j]),

so its squared norm is mean(R) * sum_j (sum_i g[i, j]^2 / R[i]) / C[j]. A block that holds whole
rows knows R[i] at once, and leaves the inner sums in the first phase. Others read g once more.
"""

import triton.language as tl

from basalt_npu.optim.engines.triton.kernels.blocks import (
    TILE_COUNT,
    TILES,
    Block,
    block_of,
    by_col,
    col_part,
    headroom,
    matrix_part,
    sum_gradient,
)
from basalt_npu.optim.engines.triton.kernels.decorators import apart, inlined, kernel
from basalt_npu.optim.engines.triton.kernels.formula import blend, second_moment
from basalt_npu.optim.engines.triton.kernels.table import (
    field,
    floats,
    gradient_address,
    item,
    store_part_of_norm,
)


@kernel
def matrix_norm(table: tl.tensor, items: tl.tensor, phase: tl.tensor, GRAD: tl.constexpr) -> None:
    row = item(table, items)[0]
    if gradient_address(row) != 0:
        for i in tl.static_range(TILE_COUNT):
            if field(row, "width") == TILES[i][1]:
                _block(table, items, phase, GRAD, TILES[i][0], TILES[i][1])


@apart
def _block(
    table: tl.tensor,
    items: tl.tensor,
    phase: tl.tensor,
    GRAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    block, finds_norm = block_of(table, items), phase != 0
    row, c = block.row, tl.arange(0, COLS)
    exists = c < block.area.width
    owns_rows, owns_cols = field(row, "owns_rows") != 0, field(row, "owns_cols") != 0
    is_alone = owns_rows & owns_cols  # The block is its whole matrix, and needs no first phase.

    plain, scaled = tl.zeros([COLS], tl.float32), tl.zeros([COLS], tl.float32)
    mean = 0.0
    if tl.where(finds_norm, owns_cols | ~owns_rows, ~is_alone):
        stores_rows = ~finds_norm & (field(row, "grad_rows_parts") != 0)
        plain, scaled, mean = sum_gradient(
            block, finds_norm & ~owns_rows, stores_rows, GRAD, ROWS, COLS
        )

    # The scaled sums wait for the second phase where the residual's will go in the third.
    waiting = col_part(block, "res_cols_parts") + c
    if finds_norm:
        if ~owns_cols:
            plain = tl.load(by_col(block, "grad_cols") + c, exists, 0.0)
            if owns_rows:
                scaled = tl.load(waiting, exists, 0.0)
        if ~is_alone:
            mean = tl.load(floats(row, "grad_mean") + block.matrix)
        _leave_norm(block, plain, scaled, mean)
    elif ~is_alone:
        tl.store(matrix_part(block, "grad_mean_parts"), mean)
        if ~owns_cols:
            tl.store(col_part(block, "grad_cols_parts") + c, plain, exists)
            if owns_rows:
                tl.store(waiting, scaled, exists)


@inlined
def _leave_norm(block: Block, col_sums: tl.tensor, scaled: tl.tensor, mean: tl.tensor) -> None:
    """Products with zero turn state that is not finite into NaN, so that the step sees it."""
    row, c = block.row, tl.arange(0, scaled.shape[0])
    exists = c < block.area.width
    old = tl.load(by_col(block, "exp_avg_sq_col") + c, exists, 0.0)
    damage = tl.load(by_col(block, "exp_avg_res_col") + c, exists, 0.0)
    moments = blend(second_moment(row, field(row, "global_rows")), old, col_sums)
    inverse = (tl.rsqrt(moments) + (moments * 0.0 + damage * 0.0)).to(tl.float64)
    total = tl.sum(tl.where(exists, scaled.to(tl.float64) * inverse * inverse, 0.0))
    scale = headroom(second_moment(row, field(row, "global_cols")).gain).to(tl.float64)
    index = block.matrix * field(row, "matrix_blocks") + block.index
    store_part_of_norm(row, index, total * (mean + mean * 0.0).to(tl.float64) / (scale * scale))
