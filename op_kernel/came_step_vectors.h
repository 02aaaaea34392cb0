// The step of a parameter that is not factored. Only the norm spans such a tensor, so one pass
// finds that and a second does the rest, a chunk at a time. A single chunk needs no second pass.
#ifndef CAME_STEP_VECTORS_H
#define CAME_STEP_VECTORS_H

#include "came_step_decision.h"
#include "came_step_formats.h"
#include "came_step_formula.h"

namespace came {

class VectorStages {
 public:
  __aicore__ inline VectorStages(Task& task, const WorkItem& item)
      : task_(task),
        job_(task.job),
        stage_(item.stage),
        narrower_(task, NoiseSegment(job_, stage_ != Stage::VECTOR_NORMS), 0) {
    InitQueue(in_, 4, VECTOR_CHUNK);
    InitQueue(out_, 2, VECTOR_CHUNK);
    update_ = NewStaggeredFloats(VECTOR_CHUNK);
    moments_ = NewFloats(VECTOR_CHUNK);
    momentum_ = NewFloats(VECTOR_CHUNK);
    work_ = NewFloats(VECTOR_CHUNK);
    norm_ = NewFloats(NORM_TERM_FLOATS);
    scratch_ = NewFloats(SCRATCH_FLOATS);
  }

  __aicore__ inline void Run(int64_t unit) {
    const int64_t start = unit * VECTOR_CHUNK;
    const int32_t count = StepLength(start, job_.cols.length, VECTOR_CHUNK);
    const Window window{OneRow(count), start, job_.cols.length};
    UnclippedUpdate(window);
    if (stage_ != Stage::VECTOR_STEP) {
      MarkNonfinite(update_, moments_, count);
      ordered::Duplicate(norm_, 0.0F, NORM_TERM_FLOATS);
      SquaredNorm(norm_, update_, window.tile, work_, scratch_);
    }
    if (stage_ == Stage::VECTOR_NORMS) {
      SendCopy(out_, norm_, job_.normTerms, unit * NORM_TERM_FLOATS, NORM_TERM_FLOATS);
      return;
    }
    if (stage_ == Stage::WHOLE_VECTOR) {
      Decide(task_, norm_, scratch_);
    }
    if (task_.Steps()) {
      Finish(window);
    }
  }

 private:
  __aicore__ inline void UnclippedUpdate(const Window& window) {
    const int32_t count = window.tile.cols;
    FetchTile(in_, job_.grad, window);
    Floats grad = in_.DeQue<float>();
    Floats old = TakeFloats(in_, job_.cols.moment, window.offset, count);
    const Floats g = AsFloats(momentum_, grad, job_.grad, count);
    ordered::Mul(moments_, g, g, count);
    BlendMoment(moments_, moments_, old, task_.numbers, job_.cols, count);
    InverseRoot(update_, 1.0F, moments_, work_, count);
    ordered::Mul(update_, update_, g, count);
    in_.FreeTensor(grad);
    in_.FreeTensor(old);
  }

  __aicore__ inline void Finish(const Window& window) {
    const int32_t count = window.tile.cols;
    FetchTile(in_, job_.momentum, window);
    FetchTile(in_, job_.param, window);
    SendCopy(out_, moments_, job_.cols.moment, window.offset, count);

    ordered::Muls(update_, update_, task_.decision.clipScale, count);
    Floats old = in_.DeQue<float>();
    Floats out = out_.AllocTensor<float>();
    const Floats momentum = IsFloat(job_.momentum) ? out : momentum_;
    BlendMomentum(momentum, AsFloats(momentum, old, job_.momentum, count), update_, task_, count);
    in_.FreeTensor(old);
    ordered::Muls(update_, momentum, task_.decision.rate, count);
    narrower_.Momentum(out, momentum, window, work_, momentum, scratch_);
    SendTile(out_, out, job_.momentum, window);

    Floats param = in_.DeQue<float>();
    out = out_.AllocTensor<float>();
    const Floats result = IsFloat(job_.param) ? out : momentum_;
    StepWeights(result, AsFloats(result, param, job_.param, count), update_, task_.numbers, result,
                count);
    in_.FreeTensor(param);
    narrower_.Weights(out, result, window, work_, out);
    SendTile(out_, out, job_.param, window);
  }

  Task& task_;
  const Job& job_;
  const Stage stage_;
  Narrower narrower_;
  InQueue in_;
  OutQueue out_;
  Floats update_, moments_, momentum_, work_, norm_, scratch_;
};

}  // namespace came

#endif  // CAME_STEP_VECTORS_H
