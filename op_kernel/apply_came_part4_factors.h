// Everything that is computed once per row or per column.
//
// Every core works out the factors it needs from the inputs, so no core waits for another. That is
// why r_out and c_out must not share memory with r_in and c_in.
#ifndef APPLY_CAME_PART4_FACTORS_H
#define APPLY_CAME_PART4_FACTORS_H

#include "apply_came_part4_scalars.h"

namespace came {

template <typename F>
class Factors {
 public:
  __aicore__ inline void Init(TPipe& pipe, const Addresses& at,
                              const ApplyCamePart4TilingData& tiling) {
    batch_ = tiling.batch;
    rows_ = Axis{Global<F>(at.rIn), Global<float>(at.sumUR), Global<F>(at.rOut), 0.0F};
    cols_ = Axis{Global<F>(at.cIn), Global<float>(at.sumUC), Global<F>(at.cOut), 0.0F};

    // BufferBytes in the host's tiling adds up the same sizes.
    const uint32_t floats = batch_ * sizeof(float);
    pipe.InitBuffer(factorQueue_, 2, batch_ * sizeof(F));
    pipe.InitBuffer(sumQueue_, 1, floats);
    pipe.InitBuffer(outQueue_, 1, batch_ * sizeof(F));
    pipe.InitBuffer(scratch_, floats);
    pipe.InitBuffer(quotients_, floats);
    pipe.InitBuffer(rowScales_, 2 * floats);
    pipe.InitBuffer(colScales_, 2 * floats);
    pipe.InitBuffer(lanes_, SUM_LANES * sizeof(float));

    scalarStage_.Init(pipe, factorQueue_, lanes_.Get<float>(), scratch_.Get<float>());
    scalars_ = scalarStage_.Run(at, tiling);
    rows_.gain = scalars_.rowGain;
    cols_.gain = scalars_.colGain;
  }

  // 1 - lr * weight_decay
  __aicore__ inline float Decay() const { return scalars_.decay; }

  // Prepares 1 / sqrt(c_out), and writes c_out if `store`.
  __aicore__ inline void PrepareCols(int64_t start, int32_t count, bool store) {
    const LocalTensor<float> scales = colScales_.Get<float>();
    Blend(scales, cols_, start, count, store);
    Muls(scales[batch_], scales, -1.0F, count);
    VectorBarrier();
    DivideByRoot(scales, 1.0F, scratch_.Get<float>(), count);
    negatedColsPending_ = count;
  }

  // Prepares lr / sqrt(q), where q = r_out / denom, and writes r_out if `store`.
  __aicore__ inline void PrepareRows(int64_t start, int32_t count, bool store) {
    const LocalTensor<float> q = quotients_.Get<float>();
    const LocalTensor<float> scales = rowScales_.Get<float>();
    const LocalTensor<float> scratch = scratch_.Get<float>();
    Sync<HardEvent::S_V>();  // OuterProduct has read the batch before.
    Blend(q, rows_, start, count, store);
    Duplicate(scratch, scalars_.denom, count);
    VectorBarrier();
    Divide(q, q, scratch, count);
    Muls(scales, q, 1.0F, count);
    VectorBarrier();
    DivideByRoot(scales, scalars_.lr, scratch, count);

    // A negative q and a negative c_out have a product with a root, so such a row takes the roots
    // of -q and -c_out. Training never gets there, so they are computed only when needed.
    hasNegativeRow_ = AnySignBit(q, count);
    if (hasNegativeRow_) {
      Muls(scales[batch_], q, -1.0F, count);
      VectorBarrier();
      DivideByRoot(scales[batch_], scalars_.lr, scratch, count);
      if (negatedColsPending_ != 0) {
        DivideByRoot(colScales_.Get<float>()[batch_], 1.0F, scratch, negatedColsPending_);
        negatedColsPending_ = 0;
      }
      Sync<HardEvent::V_S>();
    }
  }

  // What multiplies m in some of the prepared rows, for the prepared columns. The rows of dst are
  // `pitch` elements apart.
  __aicore__ inline void OuterProduct(const LocalTensor<float>& dst, int32_t pitch,
                                      int32_t firstRow, int32_t rows, int32_t cols) {
    if (cols <= MAX_NARROW_COLS && batch_ >= REPEAT_FLOATS && !hasNegativeRow_) {
      NarrowOuterProduct(dst, pitch, firstRow, firstRow + rows, cols);
      return;
    }
    for (int32_t row = firstRow; row < firstRow + rows; ++row) {
      // q < 0, read from the bits because the scalar unit may take a subnormal for zero.
      constexpr uint32_t MINUS_ZERO = 0x80000000U;
      const bool negative =
          hasNegativeRow_ && quotients_.Get<uint32_t>().GetValue(row) > MINUS_ZERO;
      const int32_t side = negative ? batch_ : 0;
      const float rowScale = rowScales_.Get<float>().GetValue(side + row);
      Muls(dst[(row - firstRow) * pitch], colScales_.Get<float>()[side], rowScale, cols);
    }
    VectorBarrier();
  }

 private:
  static constexpr int32_t REPEAT_FLOATS = 64;
  // Up to this width, strided calls are estimated to beat a call for each row even if the 950 puts
  // a memory barrier in each of their repeats.
  static constexpr int32_t MAX_NARROW_COLS = 128;

  struct Axis {
    GlobalTensor<F> in;
    GlobalTensor<float> sums;
    GlobalTensor<F> out;
    float gain;  // (1 - beta3) over the length of the other axis
  };

  // dst = round(beta3 * in + gain * sums)
  __aicore__ inline void Blend(const LocalTensor<float>& dst, const Axis& axis, int64_t start,
                               int32_t count, bool store) {
    Fetch(factorQueue_, axis.in[start], Contiguous<F>(count));
    Fetch(sumQueue_, axis.sums[start], Contiguous<float>(count));
    LocalTensor<F> in = factorQueue_.DeQue<F>();
    LocalTensor<float> sums = sumQueue_.DeQue<float>();
    LocalTensor<F> out = outQueue_.AllocTensor<F>();
    const LocalTensor<float> blended = Staging(dst, out);
    BlendFactor(blended, Widen(dst, in, count), sums, scalars_.beta3, axis.gain,
                scratch_.Get<float>(), count);
    factorQueue_.FreeTensor(in);
    sumQueue_.FreeTensor(sums);
    Narrow(out, blended, count);
    // The update is defined on the stored factor, which can be half a step from the float one.
    if constexpr (IS_FLOAT<F>) {
      Muls(dst, out, 1.0F, count);
    } else {
      Cast(dst, out, RoundMode::CAST_NONE, count);
    }
    VectorBarrier();
    outQueue_.EnQue(out);
    out = outQueue_.DeQue<F>();
    if (store) {
      DataCopyPad(axis.out[start], out, Contiguous<F>(count));
    }
    outQueue_.FreeTensor(out);
  }

  // A shift fills each element with its sign bit, which makes 0 or a NaN, and a sum keeps a NaN.
  // Afterwards the scalar unit may read all that the vector unit has written.
  __aicore__ inline bool AnySignBit(const LocalTensor<float>& x, int32_t count) {
    const LocalTensor<float> signs = scratch_.Get<float>();
    const LocalTensor<float> sums = lanes_.Get<float>();
    const int32_t mask = StepLength(0, count, REPEAT_FLOATS);
    const int32_t repeats = (count + mask - 1) / mask;
    Duplicate(signs, 0.0F, repeats * mask);
    VectorBarrier();
    ShiftRight(signs.ReinterpretCast<int32_t>(), x.ReinterpretCast<int32_t>(), 31, count);
    VectorBarrier();
    WholeReduceSum(sums, signs, mask, repeats, 1, 1, REPEAT_FLOATS / BLOCK_FLOATS);
    VectorBarrier();
    WholeReduceSum(signs, sums, repeats, 1, 1, 1, 0);
    Sync<HardEvent::V_S>();
    const bool found = signs.ReinterpretCast<uint32_t>().GetValue(0) != 0;
    Sync<HardEvent::S_V>();
    return found;
  }

  // Brcb turns each row's scale into a block of copies, and a Mul then takes one row in each
  // repeat.
  __aicore__ inline void NarrowOuterProduct(const LocalTensor<float>& dst, int32_t pitch,
                                            int32_t firstRow, int32_t endRow, int32_t cols) {
    const LocalTensor<float> blocks = scratch_.Get<float>();
    const BinaryRepeatParams strides{1, 1, 0, static_cast<uint8_t>(pitch / BLOCK_FLOATS), 0, 1};
    // Brcb's source must start on a block, so the first group may start before the first row.
    const int32_t groupRows = batch_ / BLOCK_FLOATS;
    for (int32_t group = firstRow / BLOCK_FLOATS * BLOCK_FLOATS; group < endRow;
         group += groupRows) {
      const int32_t length = StepLength(group, endRow, groupRows);
      const int32_t skipped = group < firstRow ? firstRow - group : 0;
      Brcb(blocks, rowScales_.Get<float>()[group], (length + BLOCK_FLOATS - 1) / BLOCK_FLOATS,
           {1, BLOCK_FLOATS});
      VectorBarrier();
      for (int32_t col = 0; col < cols; col += REPEAT_FLOATS) {
        Mul(dst[(group + skipped - firstRow) * pitch + col], colScales_.Get<float>()[col],
            blocks[skipped * BLOCK_FLOATS], StepLength(col, cols, REPEAT_FLOATS), length - skipped,
            strides);
      }
      VectorBarrier();
    }
  }

  TQue<TPosition::VECIN, 1> factorQueue_;
  TQue<TPosition::VECIN, 1> sumQueue_;
  TQue<TPosition::VECOUT, 1> outQueue_;
  TBuf<TPosition::VECCALC> scratch_;
  TBuf<TPosition::VECCALC> quotients_;
  // Each has a batch of scales, and then a batch for the negated factors.
  TBuf<TPosition::VECCALC> rowScales_;
  TBuf<TPosition::VECCALC> colScales_;
  TBuf<TPosition::VECCALC> lanes_;
  ScalarStage<F> scalarStage_;
  Scalars scalars_;
  Axis rows_;
  Axis cols_;
  int32_t batch_;
  int32_t negatedColsPending_;  // How many of -c_out still need their roots taken.
  bool hasNegativeRow_;
};

}  // namespace came

#endif  // APPLY_CAME_PART4_FACTORS_H
