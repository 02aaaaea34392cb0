// Everything that is computed once per call, per row or per column.
//
// Every core works out the factors it needs from the inputs, so no core waits for another. That is
// why r_out and c_out must not share memory with r_in and c_in.
#ifndef APPLY_CAME_PART4_FACTORS_H
#define APPLY_CAME_PART4_FACTORS_H

#include "apply_came_part4_common.h"

namespace came {

// The operator's tensors, in the order of the kernel's entry. An absent input is null.
struct Addresses {
  GM_ADDR paramIn;
  GM_ADDR m;
  GM_ADDR rIn;
  GM_ADDR cIn;
  GM_ADDR weightDecay;
  GM_ADDR lr;
  GM_ADDR beta3;
  GM_ADDR sumUR;
  GM_ADDR sumUC;
  GM_ADDR sumURC;
  GM_ADDR sumR;
  GM_ADDR globalShape;
  GM_ADDR paramOut;
  GM_ADDR rOut;
  GM_ADDR cOut;
};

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
    pipe.InitBuffer(slotQueue_, 1, SCALAR_SLOTS * BLOCK_BYTES);

    slots_ = slotQueue_.AllocTensor<float>();
    LoadScalars(at, tiling);
    ComputeScalars();
    slotQueue_.FreeTensor(slots_);
  }

  // 1 - lr * weight_decay
  __aicore__ inline float Decay() const { return decay_; }

  // Prepares 1 / sqrt(s * c_out) for both signs s, and writes c_out if `store`.
  __aicore__ inline void PrepareCols(int64_t start, int32_t count, bool store) {
    const LocalTensor<float> scales = colScales_.Get<float>();
    Blend(scales, cols_, start, count, store);
    ScalesOfBothSigns(scales, scales, 1.0F, count);
  }

  // Prepares lr / sqrt(s * q) for both signs s, and writes r_out if `store`.
  __aicore__ inline void PrepareRows(int64_t start, int32_t count, bool store) {
    const LocalTensor<float> q = quotients_.Get<float>();
    const LocalTensor<float> denom = scratch_.Get<float>();
    Sync<HardEvent::S_V>();  // OuterRow has read the batch before.
    Blend(q, rows_, start, count, store);
    Duplicate(denom, denom_, count);
    VectorBarrier();
    Divide(q, q, denom, count);
    ScalesOfBothSigns(rowScales_.Get<float>(), q, lr_, count);
    Sync<HardEvent::V_S>();
  }

  // What multiplies m in one of the prepared rows, for the prepared columns.
  __aicore__ inline void OuterRow(const LocalTensor<float>& dst, int32_t row, int32_t count) {
    // q < 0, read from the bits because the scalar unit may take a subnormal for zero.
    constexpr uint32_t MINUS_ZERO = 0x80000000U;
    const int32_t side = quotients_.Get<uint32_t>().GetValue(row) > MINUS_ZERO ? batch_ : 0;
    const float rowScale = rowScales_.Get<float>().GetValue(side + row);
    Muls(dst, colScales_.Get<float>()[side], rowScale, count);
  }

 private:
  struct Axis {
    GlobalTensor<F> in;
    GlobalTensor<float> sums;
    GlobalTensor<F> out;
    float gain;  // (1 - beta3) over the length of the other axis
  };

  enum Slot : int32_t {
    WEIGHT_DECAY,
    LR,
    BETA3,
    SUM_U_RC,
    SUM_R,
    SHAPE_AS_INT,
    SHAPE,
    ROWS,
    COLS,
    K,
    ROW_GAIN,
    COL_GAIN,
    DENOM,
    DECAY,
    TERM,
    SCRATCH,
    SLOT_COUNT
  };
  static_assert(SLOT_COUNT == SCALAR_SLOTS, "the host reserves SCALAR_SLOTS blocks");

  __aicore__ inline LocalTensor<float> At(Slot slot) {
    return slots_[slot * (BLOCK_BYTES / sizeof(float))];
  }

  __aicore__ inline void LoadScalar(Slot slot, GM_ADDR address) {
    CopyToLocal(At(slot), Global<float>(address), Contiguous<float>(1));
  }

  __aicore__ inline void LoadScalars(const Addresses& at, const ApplyCamePart4TilingData& tiling) {
    const LocalTensor<int64_t> shape = At(SHAPE_AS_INT).template ReinterpretCast<int64_t>();
    LoadScalar(WEIGHT_DECAY, at.weightDecay);
    LoadScalar(LR, at.lr);
    LoadScalar(BETA3, at.beta3);
    LoadScalar(SUM_U_RC, at.sumURC);
    if (at.sumR != nullptr) {
      LoadScalar(SUM_R, at.sumR);
    }
    if (at.globalShape != nullptr) {
      CopyToLocal(shape, Global<int64_t>(at.globalShape), Contiguous<int64_t>(2));
    }
    slotQueue_.EnQue(slots_);
    slots_ = slotQueue_.DeQue<float>();

    float rows = tiling.rowsAsFloat;
    float cols = tiling.colsAsFloat;
    if (at.globalShape != nullptr) {
      Cast(At(SHAPE), shape, RoundMode::CAST_RINT, 2);
      Sync<HardEvent::V_S>();
      rows = At(SHAPE).GetValue(0);
      cols = At(SHAPE).GetValue(1);
    }
    Duplicate(At(ROWS), rows, 1);
    Duplicate(At(COLS), cols, 1);
    if (at.sumR == nullptr) {
      SumRows(tiling.rows);
    }
  }

  // Element i joins lane i % SUM_LANES, and the lanes are then folded in halves. ReduceSum would be
  // shorter, but its order changes with the count and the SoC.
  __aicore__ inline void SumRows(int64_t rows) {
    const LocalTensor<float> lanes = lanes_.Get<float>();
    const LocalTensor<float> scratch = scratch_.Get<float>();
    Duplicate(lanes, 0.0F, SUM_LANES);
    VectorBarrier();
    for (int64_t start = 0; start < rows; start += batch_) {
      const int32_t count = StepLength(start, rows, batch_);
      Fetch(factorQueue_, rows_.in[start], Contiguous<F>(count));
      LocalTensor<F> in = factorQueue_.DeQue<F>();
      const LocalTensor<float> values = Widen(scratch, in, count);
      const LocalTensor<float> sums = lanes[static_cast<uint32_t>(start % SUM_LANES)];
      for (int32_t i = 0; i < count; i += SUM_LANES) {
        Add(sums, sums, values[i], StepLength(i, count, SUM_LANES));
        VectorBarrier();
      }
      factorQueue_.FreeTensor(in);
    }

    constexpr int32_t BLOCK_FLOATS = BLOCK_BYTES / sizeof(float);
    for (int32_t width = SUM_LANES / 2; width >= BLOCK_FLOATS; width /= 2) {
      Add(lanes, lanes, lanes[width], width);
      VectorBarrier();
    }
    // From here on the upper half starts inside a block, so the scalar unit moves it to a boundary.
    for (int32_t width = BLOCK_FLOATS / 2; width >= 1; width /= 2) {
      Sync<HardEvent::V_S>();
      for (int32_t i = 0; i < width; ++i) {
        scratch.SetValue(i, lanes.GetValue(width + i));
      }
      Sync<HardEvent::S_V>();
      Add(width == 1 ? At(SUM_R) : lanes, lanes, scratch, width);
    }
  }

  // On the vector unit, whose rounding is documented; that of the scalar unit is not.
  __aicore__ inline void ComputeScalars() {
    Duplicate(At(DECAY), 1.0F, 1);
    Mul(At(TERM), At(LR), At(WEIGHT_DECAY), 1);
    VectorBarrier();
    Sub(At(K), At(DECAY), At(BETA3), 1);
    VectorBarrier();
    Sub(At(DECAY), At(DECAY), At(TERM), 1);
    Divide(At(ROW_GAIN), At(K), At(COLS), 1);
    Divide(At(COL_GAIN), At(K), At(ROWS), 1);

    Sync<HardEvent::V_S>();
    beta3_ = At(BETA3).GetValue(0);
    Denominator(At(DENOM), At(SUM_R), At(SUM_U_RC), beta3_, At(K).GetValue(0), At(ROWS).GetValue(0),
                At(COLS).GetValue(0), At(SCRATCH));

    Sync<HardEvent::V_S>();
    lr_ = At(LR).GetValue(0);
    decay_ = At(DECAY).GetValue(0);
    denom_ = At(DENOM).GetValue(0);
    rows_.gain = At(ROW_GAIN).GetValue(0);
    cols_.gain = At(COL_GAIN).GetValue(0);
  }

  // dst = round(beta3 * in + gain * sums)
  __aicore__ inline void Blend(const LocalTensor<float>& dst, const Axis& axis, int64_t start,
                               int32_t count, bool store) {
    Fetch(factorQueue_, axis.in[start], Contiguous<F>(count));
    Fetch(sumQueue_, axis.sums[start], Contiguous<float>(count));
    LocalTensor<F> in = factorQueue_.DeQue<F>();
    LocalTensor<float> sums = sumQueue_.DeQue<float>();
    LocalTensor<F> out = outQueue_.AllocTensor<F>();
    const LocalTensor<float> blended = Staging(dst, out);
    BlendFactor(blended, Widen(dst, in, count), sums, beta3_, axis.gain, scratch_.Get<float>(),
                count);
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

  // numerator / sqrt(x) in the first half of dst, and numerator / sqrt(-x) in the second.
  __aicore__ inline void ScalesOfBothSigns(const LocalTensor<float>& dst,
                                           const LocalTensor<float>& x, float numerator,
                                           int32_t count) {
    Muls(dst[batch_], x, -1.0F, count);
    VectorBarrier();
    Muls(dst, x, 1.0F, count);
    VectorBarrier();
    DivideByRoot(dst, numerator, scratch_.Get<float>(), count);
    DivideByRoot(dst[batch_], numerator, scratch_.Get<float>(), count);
  }

  TQue<TPosition::VECIN, 1> factorQueue_;
  TQue<TPosition::VECIN, 1> sumQueue_;
  TQue<TPosition::VECOUT, 1> outQueue_;
  TBuf<TPosition::VECCALC> scratch_;
  TBuf<TPosition::VECCALC> quotients_;
  TBuf<TPosition::VECCALC> rowScales_;
  TBuf<TPosition::VECCALC> colScales_;
  TBuf<TPosition::VECCALC> lanes_;
  TQue<TPosition::VECIN, 1> slotQueue_;
  LocalTensor<float> slots_;
  Axis rows_;
  Axis cols_;
  int32_t batch_;
  float lr_;
  float beta3_;
  float decay_;
  float denom_;
};

}  // namespace came

#endif  // APPLY_CAME_PART4_FACTORS_H
