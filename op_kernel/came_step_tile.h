// Sums and products along the rows and columns of a tile of floats in the unified buffer.
//
// The order of each sum follows from the tile's shape alone. Calls may run across the padding
// between rows, which holds arbitrary values, but none of those reaches a sum.
#ifndef CAME_STEP_TILE_H
#define CAME_STEP_TILE_H

#include "came_step_calls.h"

namespace came {

constexpr int32_t BLOCK_FLOATS = BLOCK_BYTES / sizeof(float);
constexpr int32_t REPEAT_FLOATS = 64;
constexpr int32_t REPEAT_BLOCKS = REPEAT_FLOATS / BLOCK_FLOATS;
// A call has at most 255 repeats, and the next call's row values must start on a block.
constexpr int32_t ROWS_PER_CALL = 248;
// The strides of a binary call are 8 bits wide.
constexpr int32_t MAX_STRIDE_FLOATS = 255 * BLOCK_FLOATS;
// The largest tile is what one call can reduce, and the `scratch` of these functions holds the two
// levels of its blocks' sums.
constexpr int32_t MAX_TILE_FLOATS = 255 * REPEAT_FLOATS;
constexpr int32_t SCRATCH_FLOATS = 2304;

struct Tile {
  int32_t rows;
  int32_t cols;
  int32_t pitch;

  __aicore__ inline int32_t Count() const { return (rows - 1) * pitch + cols; }
};

template <typename T>
__aicore__ inline T CeilDiv(T value, int32_t divisor) {
  return (value + divisor - 1) / divisor;
}

// Rows start on a block in any dtype, and those longer than a repeat start on a repeat.
__aicore__ inline Tile TileOf(int32_t rows, int32_t cols) {
  const int32_t unit = cols <= REPEAT_FLOATS ? NARROW_PITCH_UNIT : WIDE_PITCH_UNIT;
  return Tile{rows, cols, CeilDiv(cols, unit) * unit};
}

// Adds up each 8 neighbours of a tile whose rows start on repeats. Gives the shape of the result.
__aicore__ inline Tile SumBlocks(const Floats& dst, const Floats& x, const Tile& tile) {
  const int32_t repeatsPerRow = tile.pitch / REPEAT_FLOATS;
  BlockReduceSum(dst, x, tile.rows * repeatsPerRow, REPEAT_FLOATS, 1, 1, REPEAT_BLOCKS);
  VectorBarrier();
  // The last repeat of each row is done again, without its padding.
  const int32_t tail = tile.cols % REPEAT_FLOATS;
  if (tail != 0) {
    const int32_t start = tile.cols - tail;
    BlockReduceSum(dst[start / BLOCK_FLOATS], x[start], tile.rows, tail, repeatsPerRow, 1,
                   tile.pitch / BLOCK_FLOATS);
    VectorBarrier();
  }
  return Tile{tile.rows, CeilDiv(tile.cols, BLOCK_FLOATS), tile.pitch / BLOCK_FLOATS};
}

// dst[i] = the sum of row i. The tile is left as it is.
__aicore__ inline void SumRows(const Floats& dst, Floats x, Tile tile, Floats scratch) {
  while (tile.cols > REPEAT_FLOATS && tile.pitch % REPEAT_FLOATS == 0) {
    tile = SumBlocks(scratch, x, tile);
    x = scratch;
    scratch = scratch[tile.rows * tile.pitch];
  }
  const uint8_t stride = tile.pitch / BLOCK_FLOATS;
  for (int32_t col = REPEAT_FLOATS; col < tile.cols; col += REPEAT_FLOATS) {
    const uint64_t mask = StepLength(col, tile.cols, REPEAT_FLOATS);
    Add(x, x, x[col], mask, static_cast<uint8_t>(tile.rows),
        BinaryRepeatParams(1, 1, 1, stride, stride, stride));
    VectorBarrier();
  }
  for (int32_t row = 0; row < tile.rows; row += ROWS_PER_CALL) {
    WholeReduceSum(dst[row], x[row * tile.pitch], StepLength(0, tile.cols, REPEAT_FLOATS),
                   StepLength(row, tile.rows, ROWS_PER_CALL), 1, 1, stride);
  }
  VectorBarrier();
}

// dst[0] = the sum of at most MAX_PANEL_COLS values.
__aicore__ inline void Sum(const Floats& dst, const Floats& x, int32_t count,
                           const Floats& scratch) {
  SumRows(dst, x, TileOf(1, count), scratch);
}

// Adds the sum of column j to sums[j]. The tile is folded in halves, which destroys it.
__aicore__ inline void AddCols(const Floats& sums, const Floats& x, Tile tile) {
  while (tile.rows > 1) {
    const Tile upper{tile.rows / 2, tile.cols, tile.pitch};
    tile.rows -= upper.rows;
    ordered::Add(x, x, x[tile.rows * tile.pitch], upper.Count());
  }
  ordered::Add(sums, sums, x, tile.cols);
}

// Whether one call for each 64 columns, with a row for each repeat, makes the fewest calls.
__aicore__ inline bool IsNarrow(const Tile& tile) {
  return tile.pitch <= MAX_STRIDE_FLOATS && tile.cols <= tile.rows * REPEAT_FLOATS;
}

// dst[i][j] = x[i * xPitch + j] * values[i]. With an xPitch of 0 that is an outer product.
__aicore__ inline void ScaleRows(const Floats& dst, const Floats& x, int32_t xPitch,
                                 const Floats& values, const Tile& tile, const Floats& scratch) {
  for (int32_t top = 0; top < tile.rows; top += ROWS_PER_CALL) {
    const uint8_t rows = StepLength(top, tile.rows, ROWS_PER_CALL);
    // Each row's value fills a block of the scratch.
    Brcb(scratch, values[top], static_cast<uint8_t>(CeilDiv<int32_t>(rows, BLOCK_FLOATS)),
         BrcbRepeatParams(1, REPEAT_BLOCKS));
    VectorBarrier();
    if (IsNarrow(tile)) {
      const BinaryRepeatParams strides(1, 1, 0, tile.pitch / BLOCK_FLOATS, xPitch / BLOCK_FLOATS,
                                       1);
      for (int32_t col = 0; col < tile.cols; col += REPEAT_FLOATS) {
        const uint64_t mask = StepLength(col, tile.cols, REPEAT_FLOATS);
        Mul(dst[top * tile.pitch + col], x[top * xPitch + col], scratch, mask, rows, strides);
      }
    } else {
      const BinaryRepeatParams strides(1, 1, 0, REPEAT_BLOCKS, REPEAT_BLOCKS, 0);
      const uint8_t repeats = tile.pitch / REPEAT_FLOATS;
      for (int32_t row = top; row < top + rows; ++row) {
        Mul(dst[row * tile.pitch], x[row * xPitch], scratch[(row - top) * BLOCK_FLOATS],
            uint64_t{REPEAT_FLOATS}, repeats, strides);
      }
    }
    VectorBarrier();
  }
}

// x[i][j] *= values[j]
__aicore__ inline void ScaleCols(const Floats& x, const Floats& values, const Tile& tile) {
  if (IsNarrow(tile)) {
    const uint8_t stride = tile.pitch / BLOCK_FLOATS;
    for (int32_t top = 0; top < tile.rows; top += ROWS_PER_CALL) {
      const uint8_t rows = StepLength(top, tile.rows, ROWS_PER_CALL);
      for (int32_t col = 0; col < tile.cols; col += REPEAT_FLOATS) {
        const uint64_t mask = StepLength(col, tile.cols, REPEAT_FLOATS);
        const Floats strip = x[top * tile.pitch + col];
        Mul(strip, strip, values[col], mask, rows, BinaryRepeatParams(1, 1, 1, stride, stride, 0));
      }
    }
  } else {
    for (int32_t row = 0; row < tile.rows; ++row) {
      Mul(x[row * tile.pitch], x[row * tile.pitch], values, tile.cols);
    }
  }
  VectorBarrier();
}

}  // namespace came

#endif  // CAME_STEP_TILE_H
