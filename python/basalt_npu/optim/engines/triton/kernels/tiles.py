"""Loading and storing a tile of a full-size tensor.

Each access has two forms: 16 bytes at a time, and one element at a time for odd addresses, odd
lengths and other orders than the contiguous one. A block chooses when it runs, since a gradient's
address can change at every step. The arithmetic after it is the same code, so gives the same bits.
"""

from typing import NamedTuple

import triton.language as tl

from basalt_npu.optim.engines.triton.kernels.decorators import inlined
from basalt_npu.optim.engines.triton.kernels.formats import widened


class Tile(NamedTuple):
    """A rectangle of a tensor that is seen as one matrix, with the rows of its whole batch.

    ``height`` and ``width`` are int32, and say where the block ends. The others are int64.
    """

    first_row: tl.tensor
    first_col: tl.tensor
    height: tl.tensor
    width: tl.tensor
    cols: tl.tensor


class Array(NamedTuple):
    """A full-size tensor's address, and what ``order_of`` says of it."""

    address: tl.tensor
    order: tl.tensor


@inlined
def contiguous(address: tl.tensor) -> Array:
    return Array(address, tl.full([], 0, tl.int64))


@inlined
def below(tile: Tile, rows: tl.tensor) -> Tile:
    """What is left of a rectangle after some of its rows."""
    return Tile(tile.first_row + rows, tile.first_col, tile.height - rows, tile.width, tile.cols)


@inlined
def is_aligned(array: Array, FORMAT: tl.constexpr, tile: Tile) -> tl.tensor:
    """Whether each row is a whole number of aligned 16-byte pieces."""
    row_bytes = tile.cols * (FORMAT.primitive_bitwidth // 8)
    return (((array.address | row_bytes) & 15) | array.order) == 0


@inlined
def offsets(first: tl.tensor, steps: tl.tensor, order: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the elements lie that a contiguous tensor has at ``first + steps``, as such a sum.

    The offsets of a matrix, of a row in it and of a column add up to that of the element.
    """
    if order != 0:
        channels, positions = (order >> 32).to(tl.uint32), order.to(tl.uint32)
        index = first.to(tl.uint32) + steps.to(tl.uint32)
        inner = index % (channels * positions)
        steps = (index - inner + inner % positions * channels + inner // positions).to(steps.dtype)
        first = first * 0
    return first, steps


@inlined
def _pointers(
    array: Array,
    FORMAT: tl.constexpr,
    tile: Tile,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    r, c = tl.arange(0, ROWS), tl.arange(0, COLS)
    if ALIGNED:
        # Rounding down changes none of these values. It shows the compiler what divides them.
        BYTES: tl.constexpr = FORMAT.primitive_bitwidth // 8
        PIECE: tl.constexpr = 16 // BYTES
        address = array.address + (tile.first_row * tile.cols + tile.first_col) * BYTES
        start = tl.multiple_of(address.to(tl.pointer_type(FORMAT)), 16)
        pointers = (start + r.to(tl.int64) * (tile.cols // PIECE * PIECE))[:, None] + c[None, :]
        width = tile.width // PIECE * PIECE
    else:
        # This is 0. If the compiler knew, it would keep each column's offset and mask in registers
        # from tile to tile, which the aligned form would then lack.
        zero = tile.first_row >> 62
        top, by_row = offsets(tile.first_row * tile.cols, r.to(tl.int64) * tile.cols, array.order)
        left, by_col = offsets(tile.first_col + zero, c, array.order)
        start = array.address.to(tl.pointer_type(FORMAT)) + (top + left)
        # Without the hint, Triton 3.5 spreads threads along the rows, and shuffles the aligned form
        # to match. It promises no alignment, so each element still has an access of its own.
        pointers = tl.max_contiguous((start + by_row)[:, None] + by_col[None, :], [1, 2])
        width = tile.width + zero.to(tl.int32)
    return pointers, (r < tile.height)[:, None] & (c < width)[None, :]


@inlined
def read(
    array: Array, FORMAT: tl.constexpr, tile: Tile, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    """The tile in float32, with zeros past the block's end."""
    if is_aligned(array, FORMAT, tile):
        values = widened(tl.load(*_pointers(array, FORMAT, tile, ROWS, COLS, True), 0))
    else:
        values = widened(tl.load(*_pointers(array, FORMAT, tile, ROWS, COLS, False), 0))
    return values


@inlined
def read_both(
    first: Array,
    FIRST: tl.constexpr,
    second: Array,
    SECOND: tl.constexpr,
    tile: Tile,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Two tiles in one branch, so that the second is asked for before the first has come."""
    if is_aligned(first, FIRST, tile) & is_aligned(second, SECOND, tile):
        one = tl.load(*_pointers(first, FIRST, tile, ROWS, COLS, True), 0)
        other = tl.load(*_pointers(second, SECOND, tile, ROWS, COLS, True), 0)
        both = widened(one), widened(other)
    else:
        one = tl.load(*_pointers(first, FIRST, tile, ROWS, COLS, False), 0)
        other = tl.load(*_pointers(second, SECOND, tile, ROWS, COLS, False), 0)
        both = widened(one), widened(other)
    return both


@inlined
def write(array: Array, tile: Tile, stored: tl.tensor) -> None:
    ROWS: tl.constexpr = stored.shape[0]
    COLS: tl.constexpr = stored.shape[1]
    if is_aligned(array, stored.dtype, tile):
        pointers, mask = _pointers(array, stored.dtype, tile, ROWS, COLS, True)
        tl.store(pointers, stored, mask)
    else:
        pointers, mask = _pointers(array, stored.dtype, tile, ROWS, COLS, False)
        tl.store(pointers, stored, mask)
