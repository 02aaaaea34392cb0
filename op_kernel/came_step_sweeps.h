// The three sweeps over the blocks of a matrix. Each streams a block in tiles of whole rows.
#ifndef CAME_STEP_SWEEPS_H
#define CAME_STEP_SWEEPS_H

#include "came_step_blocks.h"
#include "came_step_formats.h"
#include "came_step_formula.h"

namespace came {

// Sweep 1: the sums of the squared gradient, and the scaled column sums. If no block holds whole
// rows, the latter are left to a second launch, which finds the rows' sums complete.
class GradientSweep {
 public:
  // An element takes two inbound buffers and work_, and wide_ if those are half as large.
  __aicore__ inline GradientSweep(const Task& task, const WorkItem& item)
      : task_(task),
        job_(task.job),
        isSecond_(item.stage == Stage::SECOND_GRADIENT_SWEEP),
        scales_(isSecond_ || job_.readsGradientTwice == 0),
        size_(job_, {12, 8, 2, GRADIENT_BAND_FLOATS, 0}),
        momentsAt_(size_.Stored(job_.grad)),
        sumsAt_(momentsAt_ + size_.RowFloats()) {
    InitQueue(in_, 2, sumsAt_ + size_.RowFloats());
    InitQueue(rowsOut_, 2, size_.RowFloats());
    InitQueue(colsOut_, 2, size_.BandFloats());
    work_ = NewStaggeredFloats(size_.Floats());
    if (!IsFloat(job_.grad)) {
      wide_ = NewFloats(size_.Floats());
    }
    moments_ = NewFloats(size_.RowFloats());
    rowScales_ = NewFloats(size_.RowFloats());
    scratch_ = NewFloats(SCRATCH_FLOATS);
  }

  __aicore__ inline void Run(int64_t unit) {
    const Block block(job_, unit, size_);
    if (!isSecond_) {
      colSums_ = AllocZeros(colsOut_, block.Band().Count());
    }
    if (scales_) {
      scaledColSums_ = AllocZeros(colsOut_, block.Band().Count());
    }
    StreamTiles(*this, block);
    if (!isSecond_) {
      SendColSums(colsOut_, colSums_, job_.cols.gradParts, block);
    }
    if (scales_) {
      SendColSums(colsOut_, scaledColSums_, job_.scaledColSums, block);
    }
  }

  __aicore__ inline void Load(const Block& block, int32_t row) {
    const Window window = block.TileAt(row);
    const Floats in = in_.AllocTensor<float>();
    LoadTile(in, job_.grad, window);
    if (scales_) {
      LoadFloats(in[momentsAt_], job_.rows.moment, block.RowIndex(row), window.tile.rows);
    }
    if (isSecond_) {
      LoadFloats(in[sumsAt_], job_.rows.gradSums, block.RowIndex(row), window.tile.rows);
    }
    in_.EnQue(in);
  }

  __aicore__ inline void Compute(const Block& block, int32_t row) {
    const Tile tile = block.TileAt(row).tile;
    Floats in = in_.DeQue<float>();
    const Floats g = AsFloats(wide_, in, job_.grad, tile.Count());
    const Floats sums = isSecond_ ? in[sumsAt_] : rowsOut_.AllocTensor<float>();
    if (!isSecond_) {
      ordered::Mul(work_, g, g, tile.Count());
      SumRows(sums, work_, tile, scratch_);
      AddToBand(colSums_, work_, tile, block);
    }
    if (scales_) {
      BlendMoment(moments_, sums, in[momentsAt_], task_.numbers, job_.rows, tile.rows);
      InverseRoot(rowScales_, NormScale(task_), moments_, scratch_, tile.rows);
      if (isSecond_) {
        // A row whose parts are all finite can overflow when they are added, unseen by the mean.
        MarkNonfinite(rowScales_, moments_, tile.rows);
      }
      ScaleRows(work_, g, tile.pitch, rowScales_, tile, scratch_);
    }
    in_.FreeTensor(in);
    if (!isSecond_) {
      SendFloats(rowsOut_, sums, job_.rows.gradParts, block.RowPartIndex(row), tile.rows);
    }
    if (scales_) {
      AddSquaresToBand(scaledColSums_, work_, tile, block);
    }
  }

 private:
  const Task& task_;
  const Job& job_;
  const bool isSecond_;
  const bool scales_;
  const TileSize size_;
  const int32_t momentsAt_, sumsAt_;  // in an inbound buffer, after the gradient
  InQueue in_;
  OutQueue rowsOut_, colsOut_;
  Floats colSums_, scaledColSums_, work_, wide_, moments_, rowScales_, scratch_;
};

// A sweep that reads the momentum, another array and the scales of rows and columns, and writes one
// of the two arrays.
class ScaledSweep {
 public:
  __aicore__ inline void Load(const Block& block, int32_t row) {
    const Window window = block.TileAt(row);
    const Floats in = in_.AllocTensor<float>();
    LoadFloats(in[rowScalesAt_], job_.rows.scales, block.RowIndex(row), window.tile.rows);
    LoadTile(in, job_.momentum, window);
    LoadTile(in[otherAt_], other_, window);
    in_.EnQue(in);
  }

 protected:
  // The subclass needs `spareBytes` for each element of a tile, and `bands` buffers for columns.
  __aicore__ inline ScaledSweep(const Task& task, const Array& other, const Array& written,
                                int32_t spareBytes, int32_t bands, int32_t bandFloats)
      : task_(task),
        job_(task.job),
        other_(other),
        isWide_(!IsFloat(job_.momentum) || !IsFloat(written)),
        segment_(written.roundsRandomly != 0 ? NOISE_WORDS : 0),
        size_(job_,
              {2 * (ElementBytes(job_.momentum) + ElementBytes(other) + ElementBytes(written)) +
                   (isWide_ ? 8 : 4) + spareBytes,
               4 + 5 * RowScaleFloats(job_), bands, bandFloats, segment_}),
        otherAt_(size_.Stored(job_.momentum)),
        rowScalesAt_(otherAt_ + size_.Stored(other)),
        rowSumsAt_(size_.Stored(written)),
        narrower_(task, segment_, HasCodes(written) ? size_.ScaleFloats() : 0) {
    InitQueue(in_, 2, rowScalesAt_ + size_.RowFloats());
    InitQueue(out_, 2, rowSumsAt_ + size_.RowFloats());
    InitQueue(colsIn_, 1, size_.BandFloats());
    work_ = NewStaggeredFloats(size_.Floats());
    if (isWide_) {
      wide_ = NewFloats(size_.Floats());
    }
    scratch_ = NewFloats(SCRATCH_FLOATS);
  }

  const Task& task_;
  const Job& job_;
  const Array& other_;
  const bool isWide_;
  const int32_t segment_;
  const TileSize size_;
  const int32_t otherAt_, rowScalesAt_;  // in an inbound buffer, after the momentum
  const int32_t rowSumsAt_;              // in an outbound buffer, after the tile
  Narrower narrower_;
  InQueue in_, colsIn_;
  OutQueue out_;
  Floats colScales_, work_, wide_, scratch_;
};

// Sweep 2: the momentum, and the sums of the squared residual.
class MomentumSweep : public ScaledSweep {
 public:
  __aicore__ inline MomentumSweep(const Task& task, const WorkItem&)
      : ScaledSweep(task, task.job.grad, task.job.momentum, 0, 2, MOMENTUM_BAND_FLOATS) {
    InitQueue(colsOut_, 1, size_.BandFloats());
  }

  __aicore__ inline void Run(int64_t unit) {
    const Block block(job_, unit, size_);
    colScales_ = TakeFloats(colsIn_, job_.cols.scales, block.ColIndex(), block.Band().cols);
    FillBand(colScales_, block);
    colSums_ = AllocZeros(colsOut_, block.Band().Count());
    StreamTiles(*this, block);
    SendColSums(colsOut_, colSums_, job_.cols.resParts, block);
    colsIn_.FreeTensor(colScales_);
  }

  __aicore__ inline void Compute(const Block& block, int32_t row) {
    const Window window = block.TileAt(row);
    const Tile& tile = window.tile;
    const int32_t count = tile.Count();

    Floats in = in_.DeQue<float>();
    const Floats old = MomentumAsFloats(wide_, in, job_.momentum, window, work_, scratch_);
    const Floats update = work_;
    ScaleRows(update, AsFloats(update, in[otherAt_], job_.grad, count), tile.pitch,
              in[rowScalesAt_], tile, scratch_);
    ScaleByBand(update, colScales_, tile, block);
    const Floats out = out_.AllocTensor<float>();
    const Floats momentum = IsFloat(job_.momentum) ? out : wide_;
    BlendMomentum(momentum, old, update, task_, count);
    in_.FreeTensor(in);

    ordered::Sub(work_, update, momentum, count);
    ordered::Mul(work_, work_, work_, count);
    SumRows(out[rowSumsAt_], work_, tile, scratch_);
    AddToBand(colSums_, work_, tile, block);
    narrower_.Momentum(out, momentum, window, work_, momentum, scratch_);

    Floats ready = HandOver(out_, out);
    StoreTile(ready, job_.momentum, window);
    StoreFloats(ready[rowSumsAt_], job_.rows.resParts, block.RowPartIndex(row), tile.rows);
    out_.FreeTensor(ready);
  }

 private:
  OutQueue colsOut_;
  Floats colSums_;
};

// Sweep 3: ApplyCamePart4's update of the parameter, in place.
class ParameterSweep : public ScaledSweep {
 public:
  __aicore__ inline ParameterSweep(const Task& task, const WorkItem&)
      : ScaledSweep(task, task.job.param, task.job.param, NeedsSpare(task.job.param) ? 4 : 0, 1,
                    0) {
    if (NeedsSpare(job_.param)) {
      spare_ = NewFloats(size_.Floats());
    }
  }

  __aicore__ inline void Run(int64_t unit) {
    const Block block(job_, unit, size_);
    colScales_ = TakeFloats(colsIn_, job_.cols.scales, block.ColIndex(), block.Band().cols);
    StreamTiles(*this, block);
    colsIn_.FreeTensor(colScales_);
  }

  __aicore__ inline void Compute(const Block& block, int32_t row) {
    const Window window = block.TileAt(row);
    const int32_t count = window.tile.Count();

    Floats in = in_.DeQue<float>();
    const Floats momentum = MomentumAsFloats(wide_, in, job_.momentum, window, work_, scratch_);
    ScaleRows(work_, colScales_, 0, in[rowScalesAt_], window.tile, scratch_);
    ordered::Mul(work_, momentum, work_, count);

    const Floats out = out_.AllocTensor<float>();
    const Floats result = IsFloat(job_.param) ? out : wide_;
    StepWeights(result, AsFloats(result, in[otherAt_], job_.param, count), work_, task_.numbers,
                result, count);
    in_.FreeTensor(in);
    narrower_.Weights(out, result, window, work_, spare_);
    SendTile(out_, out, job_.param, window);
  }

 private:
  __aicore__ inline static bool NeedsSpare(const Array& param) {
    return param.dtype == Dtype::FLOAT16 && param.roundsRandomly != 0;
  }

  Floats spare_;
};

}  // namespace came

#endif  // CAME_STEP_SWEEPS_H
