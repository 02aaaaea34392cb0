"""How a parameter's work is cut into blocks. A block is what one Triton program does.

The cut follows from the shape alone, and so does the order of every sum. Other tensors, the
addresses and the size of the GPU change no bit of a result.
"""

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from basalt_npu.optim._layout import SCALE_COLS, Shape
from basalt_npu.optim._slot import Slot

# A block has this many threads, and goes through its weights one tile at a time.
THREADS = 128
# The (rows, columns) of a matrix's tiles. One kernel has the code for all of them, so that a new
# size compiles nothing; each adds seconds to the one compilation. A narrow tile has fewer weights,
# since a thread needs registers for each row that it has weights of.
MATRIX_TILES = ((128, 16), (32, 64), (8, 256), (4, 1024), (2, 2048))
# The (filters, rows and columns) of the tiles for small matrices.
FILTER_TILES = ((512, 1), (64, 4), (16, 8), (4, 16))
VECTOR_TILE = 2048
# A block leaves two float32 sums for each of its columns. With this many rows, they take 1.6% as
# much memory as 16-bit weights do.
_LEAST_BLOCK_ROWS = 256
_LEAST_TILES = 16  # In a matrix's block, beside which its start and its end cost little.
_LEAST_WEIGHTS = 2048  # In a block, beside which its few words of workspace are little.
# Long rows are cut into strips. Narrower strips than the widest tile make more and shorter blocks.
_STRIP_COLS = 1024
# In a tensor that is not contiguous, offsets have 32 bits. AMD's GPUs may count them in bytes.
_MOST_REORDERED = 2**29 if torch.version.hip else 2**31


class Kind(enum.Enum):
    """Each kind of parameter has kernels of its own."""

    VECTORS = "vectors"
    FILTERS = "filters"  # Matrices so small that a tile holds several.
    MATRICES = "matrices"


class Cut(NamedTuple):
    """The blocks of a parameter: ``row_blocks`` by ``col_blocks`` for each of its ``stacks``.

    A stack is one matrix, or as many filters as a block takes, or a vector.

    Attributes:
        width: The columns of a tile.
        stack_size: The matrices in a stack.
        owns_rows: Whether a tile holds whole rows. Their sums then need no memory, and the sweep
            that finds them finds the update's norm too.
        owns_cols: Whether a block holds whole columns, and sums them again when it needs to. That
            is for short or tiny matrices, whose column sums would take too much memory.
    """

    kind: Kind
    width: int
    stacks: int
    block_rows: int
    block_cols: int
    row_blocks: int = 1
    col_blocks: int = 1
    stack_size: int = 1
    owns_rows: bool = True
    owns_cols: bool = True

    @property
    def blocks(self) -> int:
        return self.stacks * self.row_blocks * self.col_blocks

    @property
    def block_cost(self) -> int:
        """The elements in a block's tiles, padding included."""
        return self.stack_size * self.block_rows * self.width


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def shares_matrices(slot: Slot) -> bool:
    """Whether other shards hold other rows or columns of the same matrices."""
    return slot.shard is not None and "grad_rows" in slot.shard.sums


def kind_of(slot: Slot) -> Kind:
    """The same for all shards of a parameter."""
    if not slot.layout.factored:
        return Kind.VECTORS
    is_small = max(slot.whole_sizes[:2]) <= FILTER_TILES[-1][1]
    return Kind.FILTERS if is_small and not shares_matrices(slot) else Kind.MATRICES


def cut_of(slot: Slot) -> Cut:
    layout, kind = slot.layout, kind_of(slot)
    if not layout.size:
        return Cut(kind, 0, 0, 0, 0, owns_rows=False, owns_cols=False)
    if kind == Kind.VECTORS:
        blocks = ceil_div(layout.cols, VECTOR_TILE)
        return Cut(kind, VECTOR_TILE, 1, 1, VECTOR_TILE, col_blocks=blocks)
    if kind == Kind.FILTERS:
        return _cut_filters(layout.batch, layout.rows, layout.cols)
    has_whole_rows = layout.cols == slot.whole_sizes[1]
    sizes = (layout.batch, layout.rows, layout.cols)
    return _cut_matrices(*sizes, has_whole_rows, shares_matrices(slot))


def _cut_filters(batch: int, rows: int, cols: int) -> Cut:
    in_a_tile, width = _tile_for(max(rows, cols), FILTER_TILES)
    count = in_a_tile * ceil_div(_LEAST_WEIGHTS, in_a_tile * rows * cols)
    return Cut(Kind.FILTERS, width, ceil_div(batch, count), rows, cols, stack_size=count)


@functools.lru_cache(maxsize=4096)
def _cut_matrices(batch: int, rows: int, cols: int, has_whole_rows: bool, is_shared: bool) -> Cut:
    is_short = rows < _LEAST_BLOCK_ROWS or rows * cols < _LEAST_WEIGHTS
    block_cols, widest = cols, MATRIX_TILES[-1][1]
    if cols > widest:
        block_cols = _even_share(
            cols, ceil_div(cols, widest if is_short else _STRIP_COLS), SCALE_COLS
        )
    tile_rows, width = _tile_for(block_cols, MATRIX_TILES)
    least_rows = max(_LEAST_BLOCK_ROWS, _LEAST_TILES * tile_rows)
    block_rows = _even_share(rows, max(1, rows // least_rows), tile_rows)
    return Cut(
        *(Kind.MATRICES, width, batch, block_rows, block_cols),
        *(ceil_div(rows, block_rows), ceil_div(cols, block_cols)),
        owns_rows=has_whole_rows and cols <= widest,
        owns_cols=is_short and not is_shared,
    )


def _tile_for(cols: int, tiles: Sequence[tuple[int, int]]) -> tuple[int, int]:
    return next(tile for tile in tiles if tile[1] >= cols)


def _even_share(count: int, shares: int, multiple: int) -> int:
    return ceil_div(count, shares * multiple) * multiple


@functools.lru_cache(maxsize=4096)
def order_of(shape: Shape, strides: Shape) -> int | None:
    """How the kernels find a tensor's elements, or None if they cannot.

    It is 0 for a contiguous tensor. Besides, a tensor of (outputs, channels, positions) may lie in
    memory as (outputs, positions, channels), where each of the three stands for any number of
    axes. That covers channels-last and transposed weights. Its order is channels << 32 | positions.

    Example:
        >>> divmod(order_of((64, 32, 3, 3), (288, 1, 96, 32)), 2**32)
        (32, 9)
    """
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    if 0 in shape or _is_dense(axes):
        return 0
    if math.prod(shape) < _MOST_REORDERED:
        for first, second in itertools.combinations(range(len(axes)), 2):
            channels, positions = axes[first:second], axes[second:]
            if _is_dense(axes[:first] + positions + channels):
                return _size(channels) << 32 | _size(positions)
    return None


def _size(axes: Sequence[tuple[int, int]]) -> int:
    return math.prod(size for size, _ in axes)


def _is_dense(axes: Sequence[tuple[int, int]]) -> bool:
    return all(stride == _size(axes[at + 1 :]) for at, (_, stride) in enumerate(axes))
