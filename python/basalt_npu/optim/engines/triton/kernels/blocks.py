"""What the sweeps of a matrix share: a block's place, and the sums of its squared gradient."""

from typing import NamedTuple

import triton.language as tl

from basalt_npu.optim import _layout
from basalt_npu.optim.engines.triton import _cuts
from basalt_npu.optim.engines.triton.kernels.decorators import inlined
from basalt_npu.optim.engines.triton.kernels.formula import second_moment
from basalt_npu.optim.engines.triton.kernels.table import field, floats, gradient_address, item
from basalt_npu.optim.engines.triton.kernels.tiles import Array, Tile, below, read

TILES, TILE_COUNT = tl.constexpr(_cuts.MATRIX_TILES), tl.constexpr(len(_cuts.MATRIX_TILES))
# As many weights as all threads get from one load of 16 bytes each, at the most.
LAYER = tl.constexpr(16 * _cuts.THREADS)
SCALE_COLS = tl.constexpr(_layout.SCALE_COLS)


class Block(NamedTuple):
    """A block of a matrix: its slot's row of the table, its place, and its weights."""

    row: tl.tensor
    matrix: tl.tensor
    index: tl.tensor  # Among the blocks of its matrix, which are counted along the rows.
    row_block: tl.tensor
    col_block: tl.tensor
    area: Tile


@inlined
def block_of(table: tl.tensor, items: tl.tensor) -> Block:
    row, matrix, index = item(table, items)
    across = field(row, "col_blocks").to(tl.int32)
    row_block, col_block = index // across, index % across
    rows, block_rows = field(row, "rows"), field(row, "block_rows")
    cols, block_cols = field(row, "cols"), field(row, "block_cols")
    first_row, first_col = row_block * block_rows, col_block * block_cols
    height = tl.minimum(block_rows, rows - first_row).to(tl.int32)
    width = tl.minimum(block_cols, cols - first_col).to(tl.int32)
    area = Tile(matrix * rows + first_row, first_col, height, width, cols)
    return Block(row, matrix, index, row_block, col_block, area)


@inlined
def by_row(block: Block, NAME: tl.constexpr) -> tl.tensor:
    """Where the block's rows begin in an array that has a value for each row."""
    return floats(block.row, NAME) + block.area.first_row


@inlined
def by_col(block: Block, NAME: tl.constexpr) -> tl.tensor:
    return floats(block.row, NAME) + (block.matrix * block.area.cols + block.area.first_col)


@inlined
def row_part(block: Block, NAME: tl.constexpr) -> tl.tensor:
    """Where the block's part of some sums of rows begins."""
    return by_row(block, NAME) + block.col_block * field(block.row, "all_rows")


@inlined
def col_part(block: Block, NAME: tl.constexpr) -> tl.tensor:
    return by_col(block, NAME) + block.row_block * field(block.row, "all_cols")


@inlined
def matrix_part(block: Block, NAME: tl.constexpr) -> tl.tensor:
    return floats(block.row, NAME) + (block.index * field(block.row, "batch") + block.matrix)


@inlined
def scales_of(
    scales: tl.tensor, tile: Tile, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers to the int8 momentum's scales for each run of a tile, and their mask."""
    r, run = tl.arange(0, ROWS), tl.arange(0, (COLS + SCALE_COLS - 1) // SCALE_COLS)
    in_a_row = (tile.cols + (SCALE_COLS - 1)) // SCALE_COLS
    starts = scales + (tile.first_row + r) * in_a_row + tile.first_col // SCALE_COLS
    mask = (r < tile.height)[:, None] & (run * SCALE_COLS < tile.width)[None, :]
    return starts[:, None] + run[None, :], mask


@inlined
def in_runs(x: tl.tensor) -> tl.tensor:
    RUNS: tl.constexpr = (x.shape[1] + SCALE_COLS - 1) // SCALE_COLS
    return tl.reshape(x, [x.shape[0], RUNS, x.shape[1] // RUNS])


@inlined
def dequantized(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return tl.reshape(in_runs(codes) * scales[:, :, None], codes.shape)


@inlined
def headroom(gain: tl.tensor) -> tl.tensor:
    """What g / sqrt(R) is multiplied by before it is squared, where R is a row's second moment.

    g^2 / R is at most 1 / gain, but still counts at 1e-60 in a column that is otherwise zero. This
    puts the top of that range at 2^112, where the sum over a block's rows cannot overflow.
    """
    return 2.0**56 * tl.sqrt(gain)


@inlined
def folded(x: tl.tensor) -> tl.tensor:
    """Add up the layers of a tile, towards its column sums. That stays within each thread."""
    FOLDS: tl.constexpr = x.numel // LAYER
    if FOLDS > 1:
        x = tl.sum(tl.reshape(x, [FOLDS, x.shape[0] // FOLDS, x.shape[1]]), 0)
    return x


@inlined
def sum_gradient(
    block: Block,
    knows_rows: tl.tensor,
    stores_rows: tl.tensor,
    GRAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sweep the block's gradient. The rows' sums are either known, or found and perhaps stored.

    Returns:
        For each column, the sum of g^2. For each column, the sum of (headroom * g)^2 / R, which
        means something only if the rows are known or whole. The block's share of the mean of R,
        which is NaN if a row's instability is not finite.
    """
    row, area = block.row, block.area
    grad = Array(gradient_address(row), field(row, "grad_order"))
    global_cols = field(row, "global_cols")
    moment = second_moment(row, global_cols)
    # R is linear in a row's sum, so each block of a row can work out its share of it.
    share = tl.where(knows_rows | (area.width == global_cols), 1.0, area.width / global_cols)
    scale = headroom(moment.gain)
    moments, instabilities = by_row(block, "exp_avg_sq_row"), by_row(block, "exp_avg_res_row")
    sums = tl.where(knows_rows, by_row(block, "grad_rows"), row_part(block, "grad_rows_parts"))

    plain = tl.zeros([LAYER // COLS, COLS], tl.float32)
    scaled, total = plain, tl.zeros([ROWS], tl.float32)
    for start in range(0, area.height, ROWS):
        r = start + tl.arange(0, ROWS)
        exists = r < area.height
        old = tl.load(moments + r, exists, 0.0)
        damage = tl.load(instabilities + r, exists, 0.0)
        row_sums = tl.load(sums + r, r < tl.where(knows_rows, area.height, 0), 0.0)
        g = read(grad, GRAD, below(area, start), ROWS, COLS)

        squares = g * g
        plain += folded(squares)
        if ~knows_rows:
            row_sums = tl.sum(squares, 1)
            if stores_rows:
                tl.store(sums + r, row_sums, exists)
        new = (moment.decay * old + moment.floor) * share + moment.gain * row_sums
        total += tl.where(exists, new + damage * 0.0, 0.0)
        g *= (scale * tl.rsqrt(new))[:, None]
        scaled += folded(g * g)
    return tl.sum(plain, 0), tl.sum(scaled, 0), tl.sum(total) / field(row, "global_rows")
