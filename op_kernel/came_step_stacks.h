// The step of matrices that fit the buffer whole, as many at a time as do. No sum leaves the core
// but the norm, so one pass finds that and a second does the rest. A tensor that is a single stack
// needs no second pass: its gradient, momentum and weights are each read once.
#ifndef CAME_STEP_STACKS_H
#define CAME_STEP_STACKS_H

#include "came_step_decision.h"
#include "came_step_formats.h"
#include "came_step_formula.h"
#include "came_step_stack_axes.h"

namespace came {

// The calls always take a full stack. The last one's missing matrices are arbitrary values, which
// reach neither the norm nor memory.
class StackStages {
 public:
  __aicore__ inline StackStages(Task& task, const WorkItem& item)
      : task_(task),
        job_(task.job),
        stage_(item.stage),
        scratch_(NewFloats(SCRATCH_FLOATS)),
        axes_(task, scratch_),
        narrower_(task, NoiseSegment(job_, stage_ != Stage::STACK_NORMS),
                  job_.stack.matrices * job_.rows.length * RowScaleFloats(job_)) {
    InitQueue(tilesIn_, 2, job_.stack.tileFloats);
    InitQueue(sidesIn_, 1, 2 * job_.stack.sideFloats);
    scales_ = NewFloats(job_.stack.sideFloats + job_.stack.spareFloats);
    InitQueue(sidesOut_, 1, job_.stack.sideFloats);
    InitQueue(tileOut_, 1, job_.stack.tileFloats);
  }

  __aicore__ inline void Run(int64_t unit) {
    first_ = unit * job_.stack.matrices;
    matrices_ = StepLength(first_, job_.batch, job_.stack.matrices);
    const Tile tile{matrices_ * static_cast<int32_t>(job_.rows.length),
                    static_cast<int32_t>(job_.cols.length), job_.pitch};
    window_ = Window{tile, first_ * job_.rows.length * job_.cols.length, job_.cols.length};
    FetchTile(tilesIn_, job_.grad, window_);
    Floats sides = TakeSides();
    const Floats instability = sides[job_.stack.sideFloats];
    if (stage_ != Stage::STACK_NORMS) {
      FetchTile(tilesIn_, job_.momentum, window_);
    }

    // Once the gradient has moved to the outgoing buffer, its own is free for work.
    Floats work = tilesIn_.DeQue<float>();
    const Floats update = tileOut_.AllocTensor<float>();
    if (IsFloat(job_.grad)) {
      ordered::Muls(update, work, 1.0F, tile.Count());
    }
    AsFloats(update, work, job_.grad, tile.Count());
    const Floats moments = NewMeans(update, sides, SecondMoment(task_.numbers), work);
    FindScales(moments, sides);
    MarkNonfinite(scales_, moments, axes_.MeansAt());
    if (stage_ != Stage::STACK_STEP && job_.skipsNonfinite != 0) {
      MarkNonfinite(scales_, instability, axes_.MeansAt());  // A loaded state may hold such values.
    }
    axes_.Scale(update, scales_, work);

    if (stage_ != Stage::STACK_STEP) {
      ordered::Duplicate(scales_, 0.0F, NORM_TERM_FLOATS);
      SquaredNorm(scales_, update, tile, work, scratch_);
    }
    if (stage_ == Stage::WHOLE_STACK) {
      Decide(task_, scales_, scratch_);
    }
    if (stage_ != Stage::STACK_NORMS && task_.Steps()) {
      SendSides(moments, job_.rows.moment, job_.cols.moment);
      Finish(update, instability, work);
    } else {
      Abandon(unit, update, moments, work);
    }
    sidesIn_.FreeTensor(sides);
  }

 private:
  // Loads the second moments of rows and columns, and after them their instabilities.
  __aicore__ inline Floats TakeSides() {
    const Floats sides = sidesIn_.AllocTensor<float>();
    CopySides<true>(sides, job_.rows.moment, job_.cols.moment);
    if (stage_ != Stage::STACK_NORMS || job_.skipsNonfinite != 0) {
      CopySides<true>(sides[job_.stack.sideFloats], job_.rows.instability, job_.cols.instability);
    }
    return HandOver(sidesIn_, sides);
  }

  __aicore__ inline void SendSides(const Floats& sides, uint64_t rows, uint64_t cols) {
    Floats ready = HandOver(sidesOut_, sides);
    CopySides<false>(ready, rows, cols);
    sidesOut_.FreeTensor(ready);
  }

  template <bool LOAD>
  __aicore__ inline void CopySides(const Floats& sides, uint64_t rows, uint64_t cols) const {
    CopyWindow<LOAD>(sides, rows, sizeof(float), WindowOf(job_.rows), false);
    CopyWindow<LOAD>(sides[axes_.ColsAt()], cols, sizeof(float), WindowOf(job_.cols), false);
  }

  __aicore__ inline Window WindowOf(const Side& side) const {
    return Window{OneRow(matrices_ * side.length), first_ * side.length, 0};
  }

  // Gives the rows' and columns' new running means of x^2, in an outgoing buffer.
  __aicore__ inline Floats NewMeans(const Floats& x, const Floats& old, const RunningMean& mean,
                                    const Floats& work) {
    const Floats means = sidesOut_.AllocTensor<float>();
    axes_.MeanSquares(means, mean.gain, x, job_, work);
    AddOldMeans(means, old, mean, axes_.MeansAt());
    axes_.AverageRows(means, job_, work);
    return means;
  }

  // Leaves in scales_ the three factors of 1 / sqrt(row * col / mean).
  __aicore__ inline void FindScales(const Floats& means, const Floats& spare) {
    const int32_t at = axes_.MeansAt();
    InverseRoot(scales_, 1.0F, means, spare, axes_.End());
    ordered::Mul(scales_[at], scales_[at], means[at], job_.stack.matrices);
  }

  // Frees the buffers of a stack that takes no step, after sending its norm if that is wanted.
  __aicore__ inline void Abandon(int64_t unit, const Floats& update, const Floats& moments,
                                 Floats& work) {
    tilesIn_.FreeTensor(work);
    Discard(tileOut_, update);
    Discard(sidesOut_, moments);
    if (stage_ == Stage::STACK_NORMS) {
      SendCopy(sidesOut_, scales_, job_.normTerms, unit * NORM_TERM_FLOATS, NORM_TERM_FLOATS);
    } else {
      Floats momentum = tilesIn_.DeQue<float>();
      tilesIn_.FreeTensor(momentum);
    }
  }

  // Of the two inbound buffers, one now holds the momentum as floats and the other serves for work.
  __aicore__ inline void Finish(const Floats& update, const Floats& oldInstability,
                                const Floats& free) {
    const int32_t count = window_.tile.Count();
    const Floats stored = tilesIn_.DeQue<float>();
    Floats momentum = MomentumAsFloats(free, stored, job_.momentum, window_,
                                       stored[job_.stack.tileFloats / 2], scratch_);
    Floats work = IsFloat(job_.momentum) ? free : stored;
    ordered::Muls(update, update, task_.decision.clipScale, count);
    BlendMomentum(momentum, momentum, update, task_, count);
    ordered::Sub(update, update, momentum, count);
    const Floats instability = NewMeans(update, oldInstability, Instability(task_.numbers), work);

    // The momentum leaves through the update's buffer.
    if (IsFloat(job_.momentum)) {
      ordered::Muls(update, momentum, 1.0F, count);
    }
    narrower_.Momentum(update, momentum, window_, work, update, scratch_);
    SendTile(tileOut_, update, job_.momentum, window_);
    tilesIn_.FreeTensor(work);
    FetchTile(tilesIn_, job_.param, window_);

    FindScales(instability, oldInstability);
    SendSides(instability, job_.rows.instability, job_.cols.instability);
    ordered::Muls(scales_, scales_, task_.decision.rate, axes_.ColsAt());
    const Floats out = tileOut_.AllocTensor<float>();
    axes_.Scale(momentum, scales_, out);

    work = tilesIn_.DeQue<float>();
    const Floats result = IsFloat(job_.param) ? out : momentum;
    StepWeights(result, AsFloats(out, work, job_.param, count), momentum, task_.numbers, out,
                count);
    narrower_.Weights(out, result, window_, work, out);
    tilesIn_.FreeTensor(work);
    tilesIn_.FreeTensor(momentum);
    SendTile(tileOut_, out, job_.param, window_);
  }

  Task& task_;
  const Job& job_;
  const Stage stage_;
  const Floats scratch_;
  const StackAxes axes_;
  Narrower narrower_;
  InQueue tilesIn_, sidesIn_;
  OutQueue tileOut_, sidesOut_;
  Floats scales_;
  // The unit of work
  int64_t first_ = 0;
  int32_t matrices_ = 0;
  Window window_{};
};

}  // namespace came

#endif  // CAME_STEP_STACKS_H
