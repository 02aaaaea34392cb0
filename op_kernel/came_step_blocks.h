// How a sweep goes through a block of a matrix: in tiles of whole rows, and each tile in bands.
//
// Every call has a fixed cost. So tiles are as large as the buffer allows, and the columns' values
// are held for a band of several rows, which one call then serves. The size of a tile depends on
// the dtypes, but that of a band does not. A tile is whole bands, so its size changes no sum.
#ifndef CAME_STEP_BLOCKS_H
#define CAME_STEP_BLOCKS_H

#include "came_step_formats.h"

namespace came {

#if __NPU_ARCH__ == 2201
constexpr int32_t BUFFER_BYTES = 184 << 10;
constexpr int32_t GRADIENT_BAND_FLOATS = 2304;
constexpr int32_t MOMENTUM_BAND_FLOATS = 2304;
#else
constexpr int32_t BUFFER_BYTES = 248 << 10;
constexpr int32_t GRADIENT_BAND_FLOATS = 5376;
constexpr int32_t MOMENTUM_BAND_FLOATS = 3072;
#endif

// What a sweep's buffers take, besides its scratch.
struct BufferNeeds {
  int32_t elementBytes;  // for each element of a tile
  int32_t rowFloats;     // for each row of a tile
  int32_t bands;
  int32_t bandFloats;  // A band has at least one row, or 8 narrow ones.
  int32_t otherFloats;
};

// The largest tile of a job for which a sweep's buffers fit, and the sizes of those in floats.
class TileSize {
 public:
  __aicore__ inline TileSize(const Job& job, const BufferNeeds& needs)
      : pitch_(job.pitch), rowScaleFloats_(RowScaleFloats(job)) {
    // For the table's reader, and for what rounding up adds to each buffer.
    constexpr int32_t RESERVED_FLOATS = 14 * PERIOD_FLOATS;
    const int32_t least = pitch_ <= MAX_NARROW_PITCH ? REPEAT_BLOCKS : 1;
    const int32_t wanted = StepLength(0, job.blockRows, needs.bandFloats / pitch_);
    bandRows_ = wanted > least ? wanted - wanted % least : least;
    const int32_t fixed =
        RESERVED_FLOATS + SCRATCH_FLOATS + needs.bands * BandFloats() + needs.otherFloats;
    const int32_t fit =
        (BUFFER_BYTES - 4 * fixed) / (pitch_ * needs.elementBytes + 4 * needs.rowFloats);
    const int32_t most = StepLength(0, MAX_TILE_FLOATS / pitch_, MAX_TILE_ROWS);
    rows_ = StepLength(0, fit, most) / bandRows_ * bandRows_;
  }

  __aicore__ inline int32_t Rows() const { return rows_; }
  __aicore__ inline int32_t BandRows() const { return bandRows_; }
  __aicore__ inline int32_t Floats() const { return rows_ * pitch_; }
  __aicore__ inline int32_t RowFloats() const { return RoundUp(rows_, BLOCK_FLOATS); }
  __aicore__ inline int32_t BandFloats() const { return bandRows_ * pitch_; }
  __aicore__ inline int32_t ScaleFloats() const {
    return RoundUp(rows_ * rowScaleFloats_, BLOCK_FLOATS);
  }
  // A tile in the array's own dtype, with its scales if it has any.
  __aicore__ inline int32_t Stored(const Array& array) const {
    const int32_t floats = RoundUp(Floats() * ElementBytes(array), BLOCK_BYTES) / sizeof(float);
    return floats + (HasCodes(array) ? ScaleFloats() : 0);
  }

 private:
  int32_t pitch_, rowScaleFloats_, bandRows_, rows_;
};

// A sweep's unit of work.
class Block {
 public:
  __aicore__ inline Block(const Job& job, int64_t unit, const TileSize& size) : job_(job) {
    panel_ = unit % job.rows.parts;
    rowPart_ = unit / job.rows.parts % job.cols.parts;
    matrix_ = unit / job.rows.parts / job.cols.parts;
    top_ = rowPart_ * job.blockRows;
    left_ = panel_ * job.panelCols;
    rows_ = StepLength(top_, job.rows.length, job.blockRows);
    cols_ = StepLength(left_, job.cols.length, job.panelCols);
    bandRows_ = StepLength(0, rows_, size.BandRows());
    tileRows_ = RoundUp(CeilDiv(rows_, CeilDiv(rows_, size.Rows())), size.BandRows());
  }

  __aicore__ inline int32_t Rows() const { return rows_; }
  __aicore__ inline int32_t TileRows() const { return tileRows_; }
  __aicore__ inline Tile Band() const { return Tile{bandRows_, cols_, job_.pitch}; }

  // The band that starts at one of a tile's rows.
  __aicore__ inline Tile BandAt(int32_t row, const Tile& tile) const {
    return Tile{StepLength(row, tile.rows, bandRows_), cols_, job_.pitch};
  }

  // The tile that starts at one of the block's rows.
  __aicore__ inline Window TileAt(int32_t row) const {
    return Window{Tile{StepLength(row, rows_, tileRows_), cols_, job_.pitch},
                  RowIndex(row) * job_.cols.length + left_, job_.cols.length};
  }

  // Where the block starts in the arrays of a Side.
  __aicore__ inline int64_t RowIndex(int32_t row) const {
    return matrix_ * job_.rows.length + top_ + row;
  }
  __aicore__ inline int64_t ColIndex() const { return matrix_ * job_.cols.length + left_; }
  __aicore__ inline int64_t RowPartIndex(int32_t row) const {
    return (matrix_ * job_.rows.parts + panel_) * job_.rows.length + top_ + row;
  }
  __aicore__ inline int64_t ColPartIndex() const {
    return (matrix_ * job_.cols.parts + rowPart_) * job_.cols.length + left_;
  }

 private:
  const Job& job_;
  int64_t matrix_, rowPart_, panel_, top_, left_;
  int32_t rows_, cols_, tileRows_, bandRows_;
};

// Each tile loads while the one before is computed.
template <typename Sweep>
__aicore__ inline void StreamTiles(Sweep& sweep, const Block& block) {
  for (int32_t row = -block.TileRows(); row < block.Rows(); row += block.TileRows()) {
    if (row + block.TileRows() < block.Rows()) {
      sweep.Load(block, row + block.TileRows());
    }
    if (row >= 0) {
      sweep.Compute(block, row);
    }
  }
}

// Copies a band's first row to all others.
__aicore__ inline void FillBand(const Floats& values, const Block& block) {
  const Tile band = block.Band();
  for (int32_t rows = 1; rows < band.rows; rows *= 2) {
    const Tile copied{StepLength(rows, band.rows, rows), band.cols, band.pitch};
    ordered::Muls(values[rows * band.pitch], values, 1.0F, copied.Count());
  }
}

// Multiplies each band of a tile by the same values.
__aicore__ inline void ScaleByBand(const Floats& x, const Floats& values, const Tile& tile,
                                   const Block& block) {
  for (int32_t row = 0; row < tile.rows; row += block.Band().rows) {
    Mul(x[row * tile.pitch], x[row * tile.pitch], values, block.BandAt(row, tile).Count());
  }
  VectorBarrier();
}

// Adds each band of a tile to the sums.
__aicore__ inline void AddToBand(const Floats& sums, const Floats& x, const Tile& tile,
                                 const Block& block) {
  for (int32_t row = 0; row < tile.rows; row += block.Band().rows) {
    ordered::Add(sums, sums, x[row * tile.pitch], block.BandAt(row, tile).Count());
  }
}

// The same for the squares.
__aicore__ inline void AddSquaresToBand(const Floats& sums, const Floats& x, const Tile& tile,
                                        const Block& block) {
  for (int32_t row = 0; row < tile.rows; row += block.Band().rows) {
    const Floats band = x[row * tile.pitch];
    ordered::MulAddDst(sums, band, band, block.BandAt(row, tile).Count());
  }
}

// Stores the block's part of the columns' sums, from a band of the queue, which it frees.
__aicore__ inline void SendColSums(OutQueue& queue, const Floats& sums, uint64_t parts,
                                   const Block& block) {
  FoldRows(sums, block.Band());
  SendFloats(queue, sums, parts, block.ColPartIndex(), block.Band().cols);
}

}  // namespace came

#endif  // CAME_STEP_BLOCKS_H
