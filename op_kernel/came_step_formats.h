// Turns tiles of weights, gradients and momentum into floats, and back into their own dtypes.
#ifndef CAME_STEP_FORMATS_H
#define CAME_STEP_FORMATS_H

#include "came_step_rounding.h"
#include "came_step_task.h"

namespace came {

// Gives a loaded tile that has no codes as floats: in `room` if it needs a cast, else where it is.
__aicore__ inline Floats AsFloats(const Floats& room, const Floats& stored, const Array& array,
                                  int32_t count) {
  if (IsFloat(array)) {
    return stored;
  }
  if (array.dtype == Dtype::FLOAT16) {
    ordered::Cast(room, stored.ReinterpretCast<half>(), RoundMode::CAST_NONE, count);
  } else {
    ordered::Cast(room, stored.ReinterpretCast<bfloat16_t>(), RoundMode::CAST_NONE, count);
  }
  return room;
}

// A tile of int8 codes, seen as tiles in which each row is a run with one scale. There is one of
// those, unless the matrix has several panels. Then each row's scales start on a block of their
// own.
class Runs {
 public:
  __aicore__ inline explicit Runs(const Window& window)
      : codes_(window.tile),
        scales_(ScalesOf(window).tile),
        hasOneRun_(window.stride <= SCALE_COLS),
        isDense_(scales_.cols == scales_.pitch && scales_.cols * SCALE_COLS >= codes_.pitch) {}

  __aicore__ inline int32_t ScaleCount() const { return scales_.Count(); }

  // dst = x, with each run multiplied by its value.
  __aicore__ inline void Scale(const Floats& dst, const Floats& x, const Floats& values,
                               const Floats& scratch) const {
    for (int32_t part = 0; part < Parts(); ++part) {
      const int32_t start = part * codes_.pitch;
      ScaleRows(dst[start], x[start], Part().pitch, values[part * scales_.pitch], Part(), scratch);
    }
  }

  // dst = the largest size in each run of x.
  __aicore__ inline void FindLargest(const Floats& dst, const Floats& x, const Floats& work,
                                     const Floats& scratch) const {
    if (hasOneRun_ || codes_.cols % SCALE_COLS == 0) {
      ordered::Abs(work, x, codes_.Count());
    } else {
      // Zeros fill up the last run of each row.
      ordered::Duplicate(work, 0.0F, codes_.rows * codes_.pitch);
      for (int32_t start = 0; start < codes_.Count(); start += codes_.pitch) {
        Abs(work[start], x[start], codes_.cols);
      }
      VectorBarrier();
    }
    for (int32_t part = 0; part < Parts(); ++part) {
      ReduceRows<Reduction::MAX>(dst[part * scales_.pitch], work[part * codes_.pitch], Part(),
                                 scratch);
    }
  }

 private:
  __aicore__ inline int32_t Parts() const { return isDense_ ? 1 : codes_.rows; }
  __aicore__ inline Tile Part() const {
    const int32_t runs = scales_.cols * (isDense_ ? codes_.rows : 1);
    return hasOneRun_ ? codes_ : Tile{runs, SCALE_COLS, SCALE_COLS};
  }

  const Tile codes_, scales_;
  const bool hasOneRun_, isDense_;
};

// The floats that the scales of one row of a job's tiles can take.
__aicore__ inline int32_t RowScaleFloats(const Job& job) {
  const int32_t runs = HasCodes(job.momentum) ? CeilDiv(job.pitch, SCALE_COLS) : 0;
  return job.rows.parts > 1 ? RoundUp(runs, BLOCK_FLOATS) : runs;
}

// Gives a loaded tile of momentum as floats: in `room` if it needs a cast, else where it is. Codes
// need half a tile of `work`.
__aicore__ inline Floats MomentumAsFloats(const Floats& room, const Floats& stored,
                                          const Array& array, const Window& window,
                                          const Floats& work, const Floats& scratch) {
  const int32_t count = window.tile.Count();
  if (!HasCodes(array)) {
    return AsFloats(room, stored, array, count);
  }
  ordered::Cast(work.ReinterpretCast<half>(), stored.ReinterpretCast<int8_t>(),
                RoundMode::CAST_NONE, count);
  ordered::Cast(room, work.ReinterpretCast<half>(), RoundMode::CAST_NONE, count);
  Runs(window).Scale(room, room, ScalesIn(stored, window.tile), scratch);
  return room;
}

// The segment of RandomRounding for a stage that has little room, and may write both arrays.
__aicore__ inline int32_t NoiseSegment(const Job& job, bool writes) {
  return writes && (job.param.roundsRandomly != 0 || job.momentum.roundsRandomly != 0) ? 1024 : 0;
}

// Rounds tiles of floats to the dtypes of a task's weights and momentum, into the buffer `out`.
// Float32 values must be there already.
class Narrower {
 public:
  // `segment` is for RandomRounding. `scaleFloats` is the most scales of int8 codes in a tile.
  __aicore__ inline Narrower(const Task& task, int32_t segment, int32_t scaleFloats)
      : task_(task), rounding_(task.table + task.header.roundingWords, segment) {
    if (scaleFloats != 0) {
      largest_ = NewFloats(scaleFloats);
    }
  }

  // It destroys x. Only float16 that is rounded at random needs `spare`, which may be `out`.
  __aicore__ inline void Weights(const Floats& out, const Floats& x, const Window& window,
                                 const Floats& work, const Floats& spare) {
    const Array& param = task_.job.param;
    const int32_t count = window.tile.Count();
    const bool isHalf = param.dtype == Dtype::FLOAT16;
    if (param.roundsRandomly != 0 && isHalf) {
      rounding_.ToHalf(out, x, KeyOf(0, window), work, spare, count);
    } else if (param.roundsRandomly != 0) {
      rounding_.ToBfloat16(out, x, KeyOf(0, window), work, count);
    } else if (isHalf) {
      ordered::Cast(out.ReinterpretCast<half>(), x, RoundMode::CAST_RINT, count);
    } else if (!IsFloat(param)) {
      ordered::Cast(out.ReinterpretCast<bfloat16_t>(), x, RoundMode::CAST_RINT, count);
    }
  }

  // Only codes need `spare`, which may be x or `out`.
  __aicore__ inline void Momentum(const Floats& out, const Floats& x, const Window& window,
                                  const Floats& work, const Floats& spare, const Floats& scratch) {
    constexpr float LARGEST_CODE = 127;
    const Array& momentum = task_.job.momentum;
    const int32_t count = window.tile.Count();
    if (momentum.dtype == Dtype::BFLOAT16) {
      rounding_.ToBfloat16(out, x, KeyOf(1, window), work, count);
    } else if (HasCodes(momentum)) {
      // A run with a NaN or an infinity has such a scale, which brings it back whatever its codes.
      const Runs runs(window);
      const int32_t scales = runs.ScaleCount();
      runs.FindLargest(largest_, x, work, scratch);
      // A tiny run decays to 0. The margin keeps any noise from taking a code past the largest.
      Maxs(work, largest_, 0x1p-100F, scales);
      ordered::Duplicate(scratch, LARGEST_CODE * (1 - 0x1p-21F), scales);
      Divide(work, scratch, work, scales);
      runs.Scale(spare, x, work, scratch);
      rounding_.ToInt8(out, spare, KeyOf(1, window), work, count);
      ordered::Muls(ScalesIn(out, window.tile), largest_, 1 / LARGEST_CODE, scales);
    }
  }

 private:
  __aicore__ inline uint64_t KeyOf(uint64_t array, const Window& window) const {
    return Subkey(Subkey(task_.decision.noiseKey, array), window.offset);
  }

  const Task& task_;
  RandomRounding rounding_;
  Floats largest_;
};

}  // namespace came

#endif  // CAME_STEP_FORMATS_H
