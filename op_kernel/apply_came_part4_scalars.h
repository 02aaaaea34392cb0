// Everything that is computed once per call.
#ifndef APPLY_CAME_PART4_SCALARS_H
#define APPLY_CAME_PART4_SCALARS_H

#include "apply_came_part4_common.h"

namespace came {

constexpr int32_t BLOCK_FLOATS = BLOCK_BYTES / sizeof(float);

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

struct Scalars {
  float lr;
  float beta3;
  float decay;  // 1 - lr * weight_decay
  float denom;
  float rowGain;  // (1 - beta3) over the number of columns
  float colGain;  // (1 - beta3) over the number of rows
};

// F is the dtype of the factors r and c.
template <typename F>
class ScalarStage {
 public:
  // To sum r_in it borrows a queue and scratch space for a batch, and SUM_LANES floats.
  __aicore__ inline void Init(TPipe& pipe, TQue<TPosition::VECIN, 1>& factorQueue,
                              const LocalTensor<float>& lanes, const LocalTensor<float>& scratch) {
    factorQueue_ = &factorQueue;
    lanes_ = lanes;
    scratch_ = scratch;
    pipe.InitBuffer(slotQueue_, 1, SCALAR_SLOTS * BLOCK_BYTES);
  }

  __aicore__ inline Scalars Run(const Addresses& at, const ApplyCamePart4TilingData& tiling) {
    slots_ = slotQueue_.AllocTensor<float>();
    LoadScalars(at, tiling);
    const Scalars scalars = ComputeScalars();
    slotQueue_.FreeTensor(slots_);
    return scalars;
  }

 private:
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

  __aicore__ inline LocalTensor<float> At(Slot slot) { return slots_[slot * BLOCK_FLOATS]; }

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
      SumRows(Global<F>(at.rIn), tiling.rows, tiling.batch);
    }
  }

  // Element i joins lane i % SUM_LANES, and the lanes are then folded in halves. ReduceSum would be
  // shorter, but its order changes with the count and the SoC.
  __aicore__ inline void SumRows(const GlobalTensor<F>& r, int64_t rows, int32_t batch) {
    Duplicate(lanes_, 0.0F, SUM_LANES);
    VectorBarrier();
    for (int64_t start = 0; start < rows; start += batch) {
      const int32_t count = StepLength(start, rows, batch);
      Fetch(*factorQueue_, r[start], Contiguous<F>(count));
      LocalTensor<F> in = factorQueue_->DeQue<F>();
      const LocalTensor<float> values = Widen(scratch_, in, count);
      const LocalTensor<float> sums = lanes_[static_cast<uint32_t>(start % SUM_LANES)];
      for (int32_t i = 0; i < count; i += SUM_LANES) {
        Add(sums, sums, values[i], StepLength(i, count, SUM_LANES));
        VectorBarrier();
      }
      factorQueue_->FreeTensor(in);
    }

    for (int32_t width = SUM_LANES / 2; width >= BLOCK_FLOATS; width /= 2) {
      Add(lanes_, lanes_, lanes_[width], width);
      VectorBarrier();
    }
    // From here on the upper half starts inside a block, so the scalar unit moves it to a boundary.
    for (int32_t width = BLOCK_FLOATS / 2; width >= 1; width /= 2) {
      Sync<HardEvent::V_S>();
      for (int32_t i = 0; i < width; ++i) {
        scratch_.SetValue(i, lanes_.GetValue(width + i));
      }
      Sync<HardEvent::S_V>();
      Add(width == 1 ? At(SUM_R) : lanes_, lanes_, scratch_, width);
    }
  }

  // On the vector unit, whose rounding is documented; that of the scalar unit is not.
  __aicore__ inline Scalars ComputeScalars() {
    Duplicate(At(DECAY), 1.0F, 1);
    Mul(At(TERM), At(LR), At(WEIGHT_DECAY), 1);
    VectorBarrier();
    Sub(At(K), At(DECAY), At(BETA3), 1);
    VectorBarrier();
    Sub(At(DECAY), At(DECAY), At(TERM), 1);
    Divide(At(ROW_GAIN), At(K), At(COLS), 1);
    Divide(At(COL_GAIN), At(K), At(ROWS), 1);

    Sync<HardEvent::V_S>();
    const float beta3 = At(BETA3).GetValue(0);
    Denominator(At(DENOM), At(SUM_R), At(SUM_U_RC), beta3, At(K).GetValue(0), At(ROWS).GetValue(0),
                At(COLS).GetValue(0), At(SCRATCH));

    Sync<HardEvent::V_S>();
    return Scalars{At(LR).GetValue(0),       beta3,
                   At(DECAY).GetValue(0),    At(DENOM).GetValue(0),
                   At(ROW_GAIN).GetValue(0), At(COL_GAIN).GetValue(0)};
  }

  TQue<TPosition::VECIN, 1>* factorQueue_;
  LocalTensor<float> lanes_;
  LocalTensor<float> scratch_;
  TQue<TPosition::VECIN, 1> slotQueue_;
  LocalTensor<float> slots_;
};

}  // namespace came

#endif  // APPLY_CAME_PART4_SCALARS_H
