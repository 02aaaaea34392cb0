// The whole step of a matrix that is a single tile. Its gradient, momentum and weights are each
// read once, and no sum leaves the core.
#ifndef CAME_STEP_WHOLE_H
#define CAME_STEP_WHOLE_H

#include "came_step_formula.h"
#include "came_step_memory.h"

namespace came {

class WholeMatrix {
 public:
  __aicore__ inline WholeMatrix() : writer_(1, WHOLE_ELEMENTS) {
    InitQueue(tilesIn_, 2, WHOLE_ELEMENTS);
    InitQueue(factorsIn_, 2, FACTOR_CHUNK);
    InitQueue(factorsOut_, 2, FACTOR_CHUNK);
    rowValues_ = NewFloats(FACTOR_CHUNK);
    colValues_ = NewFloats(FACTOR_CHUNK);
    scalars_ = NewFloats(2 * BLOCK_FLOATS);
    scratch_ = NewFloats(SCRATCH_FLOATS);
  }

  __aicore__ inline void Run(const Job& job, const Clip&, Units, int64_t) {
    window_ = Window{TileOf(job.rows.length, job.cols.length), 0, job.cols.length};
    FetchTile(tilesIn_, job.grad, window_);
    Floats grad = tilesIn_.DeQue<float>();
    Floats rowScales = TakeFloats(factorsIn_, job.rows.moment, 0, window_.tile.rows);
    Floats colScales = TakeFloats(factorsIn_, job.cols.moment, 0, window_.tile.cols);
    FetchTile(tilesIn_, job.momentum, window_);

    const Floats update = writer_.Alloc();
    UnclippedUpdate(job, update, grad, rowScales, colScales);
    factorsIn_.FreeTensor(rowScales);
    const Clip clip = Decide(job, update, grad, colScales);
    StoreClip(factorsOut_, clip, job);
    factorsIn_.FreeTensor(colScales);

    // The gradient's buffer now serves as the other of two: one for the momentum, one for work.
    Floats stored = tilesIn_.DeQue<float>();
    Floats momentum = IsFloat(job.momentum) ? stored : grad;
    Floats work = IsFloat(job.momentum) ? grad : stored;
    if (clip.skipped != 0) {
      writer_.Discard(update);
      tilesIn_.FreeTensor(work);
    } else {
      StoreFloats(factorsOut_, rowValues_, job.rows.moment, 0, window_.tile.rows);
      StoreFloats(factorsOut_, colValues_, job.cols.moment, 0, window_.tile.cols);
      AsFloats(momentum, stored, job.momentum, window_.tile.Count());
      StepMomentum(job, momentum, update, clip.scale, work);
      tilesIn_.FreeTensor(work);
      StepParameter(job, momentum);
    }
    tilesIn_.FreeTensor(momentum);
  }

 private:
  // Leaves the new second moments in rowValues_ and colValues_. The two tensors of scales come in
  // holding the old ones.
  __aicore__ inline void UnclippedUpdate(const Job& job, const Floats& update, const Floats& grad,
                                         const Floats& rowScales, const Floats& colScales) {
    const Tile& tile = window_.tile;
    ordered::Duplicate(colValues_, 0.0F, tile.cols);
    SumSquares(rowValues_, colValues_, AsFloats(update, grad, job.grad, tile.Count()), tile, update,
               scratch_);
    BlendMoment(rowValues_, rowScales, job, job.rows, tile.rows);
    BlendMoment(colValues_, colScales, job, job.cols, tile.cols);
    Sum(scalars_, rowValues_, tile.rows, scratch_);
    ordered::Muls(scalars_, scalars_, job.inverseRows, 1);
    Root(scalars_, scalars_, 1);
    InverseRoot(rowScales, 1.0F, rowValues_, scratch_, tile.rows);
    InverseRoot(colScales, ReadResult(scalars_), colValues_, scratch_, tile.cols);
    MarkOverflow(colScales, colValues_, scratch_, tile.cols);
    ScaleRows(update, AsFloats(update, grad, job.grad, tile.Count()), tile.pitch, rowScales, tile,
              scratch_);
    ScaleCols(update, colScales, tile);
  }

  // The update is at hand, so its norm comes straight from it, once for each of the two scales.
  __aicore__ inline Clip Decide(const Job& job, const Floats& update, const Floats& work,
                                const Floats& colSums) {
    const Tile& tile = window_.tile;
    for (int32_t scaled = 0; scaled < 2; ++scaled) {
      if (scaled != 0) {
        ordered::Muls(work, update, 0x1p-64F, tile.Count());
      }
      const Floats x = scaled != 0 ? work : update;
      ordered::Mul(work, x, x, tile.Count());
      ordered::Duplicate(colSums, 0.0F, tile.cols);
      AddCols(colSums, work, tile);
      Sum(scalars_[scaled], colSums, tile.cols, scratch_);
    }
    if (job.skipsNonfinite != 0) {
      MarkNonfinite(job.rows, work);
      MarkNonfinite(job.cols, work);
    }
    return DecideClip(scalars_, job, scratch_);
  }

  // Makes the norm NaN if a loaded state has an instability that is not finite.
  __aicore__ inline void MarkNonfinite(const Side& side, const Floats& work) {
    const int32_t count = side.length;
    Floats factors = TakeFloats(factorsIn_, side.instability, 0, count);
    ordered::Muls(factors, factors, 0.0F, count);
    Sum(work, factors, count, scratch_);
    factorsIn_.FreeTensor(factors);
    ordered::Adds(scalars_, scalars_, ReadResult(work), 2);
  }

  // Sends the momentum through the update's buffer, and leaves the sums of the squared residual in
  // rowValues_ and colValues_.
  __aicore__ inline void StepMomentum(const Job& job, const Floats& momentum, const Floats& update,
                                      float clipScale, const Floats& work) {
    const Tile& tile = window_.tile;
    ordered::Muls(update, update, clipScale, tile.Count());
    BlendMomentum(momentum, momentum, update, job, work, tile.Count());
    ordered::Sub(update, update, momentum, tile.Count());
    ordered::Duplicate(colValues_, 0.0F, tile.cols);
    SumSquares(rowValues_, colValues_, update, tile, update, scratch_);
    writer_.Store(update, momentum, job.momentum, window_, work);
  }

  __aicore__ inline void StepParameter(const Job& job, const Floats& momentum) {
    const Tile& tile = window_.tile;
    Floats rowSteps = TakeFloats(factorsIn_, job.rows.instability, 0, tile.rows);
    Floats colSteps = TakeFloats(factorsIn_, job.cols.instability, 0, tile.cols);
    FetchTile(tilesIn_, job.param, window_);

    const Floats oldRowTotal = scalars_;
    const Floats total = scalars_[BLOCK_FLOATS];
    Sum(oldRowTotal, rowSteps, tile.rows, scratch_);
    Sum(total, rowValues_, tile.rows, scratch_);
    BlendInstability(rowSteps, rowValues_, job, job.rows, tile.rows);
    BlendInstability(colSteps, colValues_, job, job.cols, tile.cols);
    StoreFloats(factorsOut_, rowSteps, job.rows.instability, 0, tile.rows);
    StoreFloats(factorsOut_, colSteps, job.cols.instability, 0, tile.cols);
    RowSteps(rowSteps, InstabilityMean(oldRowTotal, total, job, scratch_), job, scratch_,
             tile.rows);
    DivideByRoot(colSteps, 1.0F, scratch_, tile.cols);

    // The weights move to the outgoing buffer, so that theirs is free for the step's scale.
    const Floats out = writer_.Alloc();
    Floats work = tilesIn_.DeQue<float>();
    ToFloats(out, work, job.param, tile.Count());
    ScaleRows(work, colSteps, 0, rowSteps, tile, scratch_);
    factorsIn_.FreeTensor(rowSteps);
    factorsIn_.FreeTensor(colSteps);
    const Floats result = IsFloat(job.param) ? out : momentum;
    UpdateParameter(result, out, momentum, work, job.decay, tile.Count());
    writer_.Send(out, result, job.param, window_, work);
    tilesIn_.FreeTensor(work);
  }

  Window window_;
  InQueue tilesIn_, factorsIn_;
  OutQueue factorsOut_;
  TileWriter writer_;
  Floats rowValues_, colValues_, scalars_, scratch_;
};

}  // namespace came

#endif  // CAME_STEP_WHOLE_H
