// Sums and products along the rows and columns of a tile of floats in the unified buffer.
//
// The order of each sum follows from the tile's shape alone. Calls may run across the padding
// between rows, which holds arbitrary values, but none of those reaches a sum.
#ifndef CAME_STEP_TILE_H
#define CAME_STEP_TILE_H

#include "came_step_calls.h"

namespace came {

// A call has at most 255 repeats, and the next call's row values must start on a block.
constexpr int32_t ROWS_PER_CALL = 248;
// The strides of a binary call are 8 bits wide.
constexpr int32_t MAX_STRIDE_FLOATS = 255 * BLOCK_FLOATS;
// The largest tile is what one call can reduce, and the `scratch` of these functions holds the two
// levels of its blocks' sums.
constexpr int32_t MAX_TILE_FLOATS = 255 * REPEAT_FLOATS;
constexpr int32_t SCRATCH_FLOATS = 2304;

// Rows start on a block, and those longer than a repeat start on a repeat.
struct Tile {
  int32_t rows;
  int32_t cols;
  int32_t pitch;

  __aicore__ inline int32_t Count() const { return (rows - 1) * pitch + cols; }
  // Whether a repeat should be one block of each of 8 rows. A whole row would leave it half empty.
  __aicore__ inline bool GoesByEights() const { return pitch <= MAX_NARROW_PITCH && rows >= 32; }
};

__aicore__ inline Tile OneRow(int32_t count) {
  return Tile{1, count, RoundUp(count, REPEAT_FLOATS)};
}

enum class Reduction { SUM, MAX };

// Reduces each 8 neighbours to one value. The strides count blocks; that of dst counts results.
template <Reduction OP>
__aicore__ inline void ReduceBlocks(const Floats& dst, const Floats& x, int32_t repeats,
                                    int32_t mask, int32_t dstStride, int32_t blockStride,
                                    int32_t repeatStride) {
  if constexpr (OP == Reduction::SUM) {
    BlockReduceSum(dst, x, repeats, mask, dstStride, blockStride, repeatStride);
  } else {
    BlockReduceMax(dst, x, repeats, mask, dstStride, blockStride, repeatStride);
  }
  VectorBarrier();
}

template <Reduction OP, typename... Extent>
__aicore__ inline void Combine(const Floats& x, const Floats& other, const Extent&... extent) {
  if constexpr (OP == Reduction::SUM) {
    Add(x, x, other, extent...);
  } else {
    Max(x, x, other, extent...);
  }
  VectorBarrier();
}

// Reduces the blocks of a tile whose rows start on repeats. Gives the shape of the result.
template <Reduction OP>
__aicore__ inline Tile ReduceToEighth(const Floats& dst, const Floats& x, const Tile& tile) {
  const int32_t repeatsPerRow = tile.pitch / REPEAT_FLOATS;
  ReduceBlocks<OP>(dst, x, tile.rows * repeatsPerRow, REPEAT_FLOATS, 1, 1, REPEAT_BLOCKS);
  // The last repeat of each row is done again, without its padding.
  const int32_t tail = tile.cols % REPEAT_FLOATS;
  if (tail != 0) {
    const int32_t start = tile.cols - tail;
    ReduceBlocks<OP>(dst[start / BLOCK_FLOATS], x[start], tile.rows, tail, repeatsPerRow, 1,
                     tile.pitch / BLOCK_FLOATS);
  }
  return Tile{tile.rows, CeilDiv(tile.cols, BLOCK_FLOATS), tile.pitch / BLOCK_FLOATS};
}

// Reduces each block of 8 narrow rows at a time. That leaves no way to mask a part of a block, so
// the padding of a row's last block is cleared first.
template <Reduction OP>
__aicore__ inline void ReduceByEights(const Floats& dst, const Floats& x, const Tile& tile,
                                      const Floats& scratch) {
  const uint8_t eights = CeilDiv(tile.rows, REPEAT_BLOCKS);
  const uint8_t stride = tile.pitch / BLOCK_FLOATS;
  const uint8_t repeatStride = REPEAT_BLOCKS * stride;
  if (const int32_t tail = tile.cols % BLOCK_FLOATS; tail != 0) {
    ordered::Duplicate(scratch, 0.0F, BLOCK_FLOATS);
    ordered::Duplicate(scratch.ReinterpretCast<int32_t>(), -1, tail);
    const LocalTensor<uint16_t> last = x[tile.cols - tail].ReinterpretCast<uint16_t>();
    ordered::And(last, last, scratch.ReinterpretCast<uint16_t>(), uint64_t{2 * REPEAT_FLOATS},
                 eights, BinaryRepeatParams(stride, stride, 0, repeatStride, repeatStride, 0));
  }
  // The blocks join in pairs, as they would in a whole repeat. So the number of rows changes no
  // bit.
  for (int32_t col = 0; col < tile.cols; col += 2 * BLOCK_FLOATS) {
    const Floats pair = col == 0 ? dst : scratch[eights * BLOCK_FLOATS];
    ReduceBlocks<OP>(pair, x[col], eights, REPEAT_FLOATS, 1, stride, repeatStride);
    if (col + BLOCK_FLOATS < tile.cols) {
      ReduceBlocks<OP>(scratch, x[col + BLOCK_FLOATS], eights, REPEAT_FLOATS, 1, stride,
                       repeatStride);
      Combine<OP>(pair, scratch, tile.rows);
    }
    if (col != 0) {
      Combine<OP>(dst, pair, tile.rows);
    }
  }
}

// dst[i] = the sum, or the largest, of row i of values that are not negative. dst has whole blocks.
// Only the tile's padding may change.
template <Reduction OP>
__aicore__ inline void ReduceRows(const Floats& dst, Floats x, Tile tile, Floats scratch) {
  while (tile.cols >= REPEAT_FLOATS && tile.pitch % REPEAT_FLOATS == 0) {
    tile = ReduceToEighth<OP>(scratch, x, tile);
    x = scratch;
    scratch = scratch[(tile.GoesByEights() ? RoundUp(tile.rows, 8) : tile.rows) * tile.pitch];
  }
  const int32_t stride = tile.pitch / BLOCK_FLOATS;
  if (tile.GoesByEights()) {
    return ReduceByEights<OP>(dst, x, tile, scratch);
  }
  for (int32_t col = REPEAT_FLOATS; col < tile.cols; col += REPEAT_FLOATS) {
    const uint64_t mask = StepLength(col, tile.cols, REPEAT_FLOATS);
    Combine<OP>(x, x[col], mask, static_cast<uint8_t>(tile.rows),
                BinaryRepeatParams(1, 1, 1, stride, stride, stride));
  }
  const int32_t mask = StepLength(0, tile.cols, REPEAT_FLOATS);
  for (int32_t row = 0; row < tile.rows; row += ROWS_PER_CALL) {
    const int32_t rows = StepLength(row, tile.rows, ROWS_PER_CALL);
    if constexpr (OP == Reduction::SUM) {
      WholeReduceSum(dst[row], x[row * tile.pitch], mask, rows, 1, 1, stride);
    } else {
      WholeReduceMax(dst[row], x[row * tile.pitch], mask, rows, 1, 1, stride,
                     ReduceOrder::ORDER_ONLY_VALUE);
    }
  }
  VectorBarrier();
}

__aicore__ inline void SumRows(const Floats& dst, const Floats& x, const Tile& tile,
                               const Floats& scratch) {
  ReduceRows<Reduction::SUM>(dst, x, tile, scratch);
}

// dst[0] = the sum of at most MAX_TILE_FLOATS values, which it may destroy.
__aicore__ inline void Sum(const Floats& dst, const Floats& x, int32_t count,
                           const Floats& scratch) {
  for (bool isInX = true;; isInX = !isInX) {
    const Floats from = isInX ? x : scratch;
    if (count <= REPEAT_FLOATS) {
      WholeReduceSum(dst, from, count, 1, 1, 1, REPEAT_BLOCKS);
      VectorBarrier();
      return;
    }
    count = ReduceToEighth<Reduction::SUM>(isInX ? scratch : x, from, OneRow(count)).cols;
  }
}

// Leaves the sum of each column in the first row, by folding the tile in halves.
__aicore__ inline void FoldRows(const Floats& x, Tile tile) {
  while (tile.rows > 1) {
    const Tile upper{tile.rows / 2, tile.cols, tile.pitch};
    tile.rows -= upper.rows;
    ordered::Add(x, x, x[tile.rows * tile.pitch], upper.Count());
  }
}

// dst[j] = gain * the sum of column j. It destroys the tile.
__aicore__ inline void SumCols(const Floats& dst, float gain, const Floats& x, const Tile& tile) {
  FoldRows(x, tile);
  ordered::Muls(dst, x, gain, tile.cols);
}

// Whether one call for each 64 columns, with a row for each repeat, makes the fewest calls.
__aicore__ inline bool GoesByStrips(const Tile& tile) {
  return tile.pitch <= MAX_STRIDE_FLOATS && tile.cols <= tile.rows * REPEAT_FLOATS;
}

// dst[i][j] = x[i * xPitch + j] * values[i]. With an xPitch of 0 that is an outer product.
__aicore__ inline void ScaleRows(const Floats& dst, const Floats& x, int32_t xPitch,
                                 const Floats& values, const Tile& tile, const Floats& scratch) {
  const uint8_t stride = tile.pitch / BLOCK_FLOATS;
  const uint8_t xStride = xPitch / BLOCK_FLOATS;
  for (int32_t top = 0; top < tile.rows; top += ROWS_PER_CALL) {
    const uint8_t rows = StepLength(top, tile.rows, ROWS_PER_CALL);
    const uint8_t eights = CeilDiv<int32_t>(rows, REPEAT_BLOCKS);
    // Each row's value fills a block of the scratch.
    Brcb(scratch, values[top], eights, BrcbRepeatParams(1, REPEAT_BLOCKS));
    VectorBarrier();
    if (tile.GoesByEights()) {
      const BinaryRepeatParams strides(stride, xStride, 1, REPEAT_BLOCKS * stride,
                                       REPEAT_BLOCKS * xStride, REPEAT_BLOCKS);
      for (int32_t col = 0; col < tile.cols; col += BLOCK_FLOATS) {
        Mul(dst[top * tile.pitch + col], x[top * xPitch + col], scratch, uint64_t{REPEAT_FLOATS},
            eights, strides);
      }
    } else if (GoesByStrips(tile)) {
      const BinaryRepeatParams strides(1, 1, 0, stride, xStride, 1);
      for (int32_t col = 0; col < tile.cols; col += REPEAT_FLOATS) {
        const uint64_t mask = StepLength(col, tile.cols, REPEAT_FLOATS);
        Mul(dst[top * tile.pitch + col], x[top * xPitch + col], scratch, mask, rows, strides);
      }
    } else {
      const BinaryRepeatParams strides(1, 1, 0, REPEAT_BLOCKS, REPEAT_BLOCKS, 0);
      const uint8_t repeats = CeilDiv(tile.cols, REPEAT_FLOATS);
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
  const uint8_t stride = tile.pitch / BLOCK_FLOATS;
  if (tile.GoesByEights()) {
    const uint8_t eights = CeilDiv(tile.rows, REPEAT_BLOCKS);
    const uint8_t repeatStride = REPEAT_BLOCKS * stride;
    for (int32_t col = 0; col < tile.cols; col += BLOCK_FLOATS) {
      Mul(x[col], x[col], values[col], uint64_t{REPEAT_FLOATS}, eights,
          BinaryRepeatParams(stride, stride, 0, repeatStride, repeatStride, 0));
    }
  } else if (GoesByStrips(tile)) {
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
