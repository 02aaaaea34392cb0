// The three sweeps over the blocks of a matrix. Each streams a block in tiles of whole rows.
#ifndef CAME_STEP_SWEEPS_H
#define CAME_STEP_SWEEPS_H

#include "came_step_formula.h"
#include "came_step_memory.h"

namespace came {

// Every call has a fixed cost, so tiles are as large as the chip's buffer allows: 184 KiB on A2/A3
// and 248 KiB on the 950. Sweep 1 streams one array, and the others three.
#if __NPU_ARCH__ == 2201
constexpr int32_t GRADIENT_TILE_FLOATS = 11520;
constexpr int32_t SCALED_TILE_FLOATS = 4096;
#else
constexpr int32_t GRADIENT_TILE_FLOATS = 16128;
constexpr int32_t SCALED_TILE_FLOATS = 6144;
#endif
static_assert(SCALED_TILE_FLOATS >= MAX_PANEL_COLS, "a tile holds at least one row");
static_assert(GRADIENT_TILE_FLOATS <= MAX_TILE_FLOATS, "the functions on tiles take no more");

// A sweep's unit of work.
class Block {
 public:
  __aicore__ inline Block(const Job& job, int64_t unit, int32_t tileFloats) : job_(job) {
    panel_ = unit % job.rows.parts;
    band_ = unit / job.rows.parts % job.cols.parts;
    matrix_ = unit / job.rows.parts / job.cols.parts;
    top_ = band_ * job.blockRows;
    left_ = panel_ * job.panelCols;
    rows_ = StepLength(top_, job.rows.length, job.blockRows);
    cols_ = StepLength(left_, job.cols.length, job.panelCols);
    const int32_t most = StepLength(0, tileFloats / TileOf(1, cols_).pitch, ROWS_PER_CALL);
    tileRows_ = CeilDiv(rows_, CeilDiv(rows_, most));
  }

  __aicore__ inline int32_t Rows() const { return rows_; }
  __aicore__ inline int32_t Cols() const { return cols_; }
  __aicore__ inline int32_t TileRows() const { return tileRows_; }

  // The tile that starts at one of the block's rows.
  __aicore__ inline Window TileAt(int32_t row) const {
    return Window{TileOf(StepLength(row, rows_, tileRows_), cols_),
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
    return (matrix_ * job_.cols.parts + band_) * job_.cols.length + left_;
  }

 private:
  const Job& job_;
  int64_t matrix_, band_, panel_, top_, left_;
  int32_t rows_, cols_, tileRows_;
};

// Each tile loads while the one before is computed.
template <typename Sweep>
__aicore__ inline void StreamTiles(Sweep& sweep, const Job& job, const Block& block) {
  sweep.Load(job, block, 0);
  for (int32_t row = 0; row < block.Rows(); row += block.TileRows()) {
    if (row + block.TileRows() < block.Rows()) {
      sweep.Load(job, block, row + block.TileRows());
    }
    sweep.Compute(job, block, row);
  }
}

// Sweep 1: the sums of the squared gradient, and the columns' weights. If no block holds whole
// rows, the weights are left to a second launch, which finds the rows' sums complete.
class GradientSweep {
 public:
  __aicore__ inline explicit GradientSweep(bool isSecond) : isSecond_(isSecond) {
    InitQueue(grads_, 2, TILE_FLOATS);
    InitQueue(oldMoments_, 2, ROWS_PER_CALL);
    InitQueue(knownSums_, 2, ROWS_PER_CALL);
    InitQueue(rowsOut_, 2, ROWS_PER_CALL);
    InitQueue(colsOut_, 2, MAX_PANEL_COLS);
    work_ = NewFloats(TILE_FLOATS);
    rowValues_ = NewFloats(ROWS_PER_CALL);
    scratch_ = NewFloats(SCRATCH_FLOATS);
  }

  __aicore__ inline void Run(const Job& job, const Clip&, Units, int64_t unit) {
    const Block block(job, unit, TILE_FLOATS);
    weighs_ = isSecond_ || job.readsGradientTwice == 0;
    if (!isSecond_) {
      colSums_ = AllocZeros(colsOut_, block.Cols());
    }
    if (weighs_) {
      colWeights_ = AllocZeros(colsOut_, block.Cols());
    }
    StreamTiles(*this, job, block);
    if (!isSecond_) {
      SendFloats(colsOut_, colSums_, job.cols.gradParts, block.ColPartIndex(), block.Cols());
    }
    if (weighs_) {
      SendFloats(colsOut_, colWeights_, job.colWeights, block.ColPartIndex(), block.Cols());
    }
  }

  __aicore__ inline void Load(const Job& job, const Block& block, int32_t row) {
    const Window window = block.TileAt(row);
    FetchTile(grads_, job.grad, window);
    if (weighs_) {
      FetchFloats(oldMoments_, job.rows.moment, block.RowIndex(row), window.tile.rows);
    }
    if (isSecond_) {
      FetchFloats(knownSums_, job.rows.gradSums, block.RowIndex(row), window.tile.rows);
    }
  }

  __aicore__ inline void Compute(const Job& job, const Block& block, int32_t row) {
    const Tile tile = block.TileAt(row).tile;
    Floats grad = grads_.DeQue<float>();
    if (isSecond_) {
      Floats sums = knownSums_.DeQue<float>();
      ordered::Muls(rowValues_, sums, 1.0F, tile.rows);
      knownSums_.FreeTensor(sums);
    } else {
      const Floats g = AsFloats(work_, grad, job.grad, tile.Count());
      SumSquares(rowValues_, colSums_, g, tile, work_, scratch_);
      StoreFloats(rowsOut_, rowValues_, job.rows.gradParts, block.RowPartIndex(row), tile.rows);
    }
    if (weighs_) {
      Floats scales = oldMoments_.DeQue<float>();
      BlendMoment(rowValues_, scales, job, job.rows, tile.rows);
      InverseRoot(scales, job.weightScale, rowValues_, scratch_, tile.rows);
      if (isSecond_) {
        // A row whose parts are all finite can overflow when they are added, unseen by the mean.
        MarkOverflow(scales, rowValues_, scratch_, tile.rows);
      }
      const Floats g = AsFloats(work_, grad, job.grad, tile.Count());
      AddWeights(colWeights_, g, scales, tile, work_, scratch_);
      oldMoments_.FreeTensor(scales);
    }
    grads_.FreeTensor(grad);
  }

 private:
  static constexpr int32_t TILE_FLOATS = GRADIENT_TILE_FLOATS;

  const bool isSecond_;
  bool weighs_ = false;
  InQueue grads_, oldMoments_, knownSums_;
  OutQueue rowsOut_, colsOut_;
  Floats colSums_, colWeights_, work_, rowValues_, scratch_;
};

// The buffers of a sweep that reads two arrays and the scales of rows and columns, and writes one.
class ScaledSweep {
 protected:
  static constexpr int32_t TILE_FLOATS = SCALED_TILE_FLOATS;

  __aicore__ inline ScaledSweep() : writer_(2, TILE_FLOATS) {
    InitQueue(momenta_, 2, TILE_FLOATS);
    InitQueue(others_, 2, TILE_FLOATS);
    InitQueue(rowScales_, 2, ROWS_PER_CALL);
    InitQueue(colsIn_, 1, MAX_PANEL_COLS);
    work_ = NewFloats(TILE_FLOATS);
    wide_ = NewFloats(TILE_FLOATS);
    scratch_ = NewFloats(SCRATCH_FLOATS);
  }

  __aicore__ inline void LoadWith(const Array& other, const Job& job, const Block& block,
                                  int32_t row) {
    const Window window = block.TileAt(row);
    FetchFloats(rowScales_, job.rows.scales, block.RowIndex(row), window.tile.rows);
    FetchTile(others_, other, window);
    FetchTile(momenta_, job.momentum, window);
  }

  InQueue momenta_, others_, rowScales_, colsIn_;
  TileWriter writer_;
  Floats colScales_, work_, wide_, scratch_;
};

// Sweep 2: the momentum, and the sums of the squared residual.
class MomentumSweep : ScaledSweep {
 public:
  __aicore__ inline MomentumSweep() {
    InitQueue(rowsOut_, 2, ROWS_PER_CALL);
    InitQueue(colsOut_, 1, MAX_PANEL_COLS);
  }

  __aicore__ inline void Run(const Job& job, const Clip&, Units, int64_t unit) {
    const Block block(job, unit, TILE_FLOATS);
    colScales_ = TakeFloats(colsIn_, job.cols.scales, block.ColIndex(), block.Cols());
    colSums_ = AllocZeros(colsOut_, block.Cols());
    StreamTiles(*this, job, block);
    SendFloats(colsOut_, colSums_, job.cols.resParts, block.ColPartIndex(), block.Cols());
    colsIn_.FreeTensor(colScales_);
  }

  __aicore__ inline void Load(const Job& job, const Block& block, int32_t row) {
    LoadWith(job.grad, job, block, row);
  }

  __aicore__ inline void Compute(const Job& job, const Block& block, int32_t row) {
    const Window window = block.TileAt(row);
    const Tile& tile = window.tile;
    const int32_t count = tile.Count();

    const Floats update = work_;
    Floats rowScales = rowScales_.DeQue<float>();
    Floats grad = others_.DeQue<float>();
    ScaleRows(update, AsFloats(update, grad, job.grad, count), tile.pitch, rowScales, tile,
              scratch_);
    others_.FreeTensor(grad);
    rowScales_.FreeTensor(rowScales);
    ScaleCols(update, colScales_, tile);

    const Floats out = writer_.Alloc();
    const Floats momentum = IsFloat(job.momentum) ? out : wide_;
    Floats old = momenta_.DeQue<float>();
    BlendMomentum(momentum, AsFloats(wide_, old, job.momentum, count), update, job,
                  IsFloat(job.momentum) ? wide_ : out, count);
    momenta_.FreeTensor(old);

    const Floats rowSums = rowsOut_.AllocTensor<float>();
    ordered::Sub(update, update, momentum, count);
    SumSquares(rowSums, colSums_, update, tile, update, scratch_);
    writer_.Send(out, momentum, job.momentum, window, work_);
    SendFloats(rowsOut_, rowSums, job.rows.resParts, block.RowPartIndex(row), tile.rows);
  }

 private:
  OutQueue rowsOut_, colsOut_;
  Floats colSums_;
};

// Sweep 3: ApplyCamePart4's update of the parameter, in place.
class ParameterSweep : ScaledSweep {
 public:
  __aicore__ inline ParameterSweep() {}

  __aicore__ inline void Run(const Job& job, const Clip&, Units, int64_t unit) {
    const Block block(job, unit, TILE_FLOATS);
    colScales_ = TakeFloats(colsIn_, job.cols.scales, block.ColIndex(), block.Cols());
    StreamTiles(*this, job, block);
    colsIn_.FreeTensor(colScales_);
  }

  __aicore__ inline void Load(const Job& job, const Block& block, int32_t row) {
    LoadWith(job.param, job, block, row);
  }

  __aicore__ inline void Compute(const Job& job, const Block& block, int32_t row) {
    const Window window = block.TileAt(row);
    const int32_t count = window.tile.Count();

    Floats rowScales = rowScales_.DeQue<float>();
    ScaleRows(work_, colScales_, 0, rowScales, window.tile, scratch_);
    rowScales_.FreeTensor(rowScales);

    const Floats out = writer_.Alloc();
    const Floats result = IsFloat(job.param) ? out : wide_;
    Floats param = others_.DeQue<float>();
    Floats momentum = momenta_.DeQue<float>();
    UpdateParameter(result, AsFloats(out, param, job.param, count),
                    AsFloats(wide_, momentum, job.momentum, count), work_, job.decay, count);
    others_.FreeTensor(param);
    momenta_.FreeTensor(momentum);
    writer_.Send(out, result, job.param, window, work_);
  }
};

}  // namespace came

#endif  // CAME_STEP_SWEEPS_H
