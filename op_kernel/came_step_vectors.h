// The step of a parameter that is not factored. Only the norm spans such a tensor, so one pass
// finds that and a second does the rest, a chunk at a time. A single chunk needs no second pass.
#ifndef CAME_STEP_VECTORS_H
#define CAME_STEP_VECTORS_H

#include "came_step_formula.h"
#include "came_step_memory.h"

namespace came {

class VectorStages {
 public:
  __aicore__ inline explicit VectorStages(Stage stage) : stage_(stage), writer_(1, VECTOR_CHUNK) {
    InitQueue(in_, 4, VECTOR_CHUNK);
    InitQueue(out_, 1, VECTOR_CHUNK);
    update_ = NewFloats(VECTOR_CHUNK);
    moments_ = NewFloats(VECTOR_CHUNK);
    momentum_ = NewFloats(VECTOR_CHUNK);
    work_ = NewFloats(VECTOR_CHUNK);
    norm_ = NewFloats(NORM_TERM_FLOATS);
    scratch_ = NewFloats(SCRATCH_FLOATS);
  }

  __aicore__ inline void Run(const Job& job, Clip clip, Units, int64_t unit) {
    const int64_t start = unit * VECTOR_CHUNK;
    const int32_t count = StepLength(start, job.cols.length, VECTOR_CHUNK);
    const Window window{TileOf(1, count), start, job.cols.length};
    UnclippedUpdate(job, window);
    if (stage_ != Stage::VECTOR_STEP) {
      MarkOverflow(update_, moments_, work_, count);
      ordered::Duplicate(norm_, 0.0F, NORM_TERM_FLOATS);
      SquaredNorm(norm_, update_, work_, scratch_, count);
    }
    if (stage_ == Stage::VECTOR_NORMS) {
      StoreFloats(out_, norm_, job.normTerms, unit * NORM_TERM_FLOATS, NORM_TERM_FLOATS);
      return;
    }
    if (stage_ == Stage::WHOLE_VECTOR) {
      clip = DecideClip(norm_, job, scratch_);
      StoreClip(out_, clip, job);
    }
    if (clip.skipped == 0) {
      Finish(job, window, clip.scale);
    }
  }

 private:
  __aicore__ inline void UnclippedUpdate(const Job& job, const Window& window) {
    const int32_t count = window.tile.cols;
    FetchTile(in_, job.grad, window);
    Floats grad = in_.DeQue<float>();
    Floats old = TakeFloats(in_, job.cols.moment, window.offset, count);
    const Floats g = AsFloats(update_, grad, job.grad, count);
    ordered::Mul(moments_, g, g, count);
    BlendMoment(moments_, old, job, job.cols, count);
    Root(work_, moments_, count);
    Divide(update_, g, work_, count);
    in_.FreeTensor(grad);
    in_.FreeTensor(old);
  }

  __aicore__ inline void Finish(const Job& job, const Window& window, float clipScale) {
    const int32_t count = window.tile.cols;
    FetchTile(in_, job.momentum, window);
    FetchTile(in_, job.param, window);
    StoreFloats(out_, moments_, job.cols.moment, window.offset, count);

    ordered::Muls(update_, update_, clipScale, count);
    Floats old = in_.DeQue<float>();
    BlendMomentum(momentum_, AsFloats(momentum_, old, job.momentum, count), update_, job, work_,
                  count);
    in_.FreeTensor(old);
    writer_.Store(writer_.Alloc(), momentum_, job.momentum, window, work_);

    Floats param = in_.DeQue<float>();
    ordered::Duplicate(work_, job.lr, count);
    UpdateParameter(update_, AsFloats(update_, param, job.param, count), momentum_, work_,
                    job.decay, count);
    in_.FreeTensor(param);
    writer_.Store(writer_.Alloc(), update_, job.param, window, work_);
  }

  const Stage stage_;
  InQueue in_;
  OutQueue out_;
  TileWriter writer_;
  Floats update_, moments_, momentum_, work_, norm_, scratch_;
};

}  // namespace came

#endif  // CAME_STEP_VECTORS_H
