// The copies, casts and arithmetic that ApplyCamePart4 shares with the whole CAME step, for the 950
// and for A2. A function that makes vector calls ends with a VectorBarrier.
//
// CANN also compiles a kernel for the host, where __NPU_ARCH__ is undefined and what only one chip
// has may be undeclared. So code that needs such a name tests for that chip, not against the other.
#ifndef APPLY_CAME_PART4_COMMON_H
#define APPLY_CAME_PART4_COMMON_H

#include "apply_came_part4_tiling_data.h"
#include "kernel_operator.h"

namespace came {

using namespace AscendC;

template <typename T>
constexpr bool IS_FLOAT = sizeof(T) == sizeof(float);

// How much of [start, end) the next step of at most `limit` covers.
__aicore__ inline int32_t StepLength(int64_t start, int64_t end, int32_t limit) {
  return end - start < limit ? static_cast<int32_t>(end - start) : limit;
}

template <typename T>
__aicore__ inline GlobalTensor<T> Global(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

// Makes the event's second pipe wait for all that its first pipe has been given.
template <HardEvent EVENT>
__aicore__ inline void Sync() {
  const int32_t id = GetTPipePtr()->FetchEventID(EVENT);
  SetFlag<EVENT>(id);
  WaitFlag<EVENT>(id);
}

// Goes between two vector calls of which one writes what the other uses. The 950 needs none.
__aicore__ inline void VectorBarrier() {
#if __NPU_ARCH__ == 2201
  PipeBarrier<PIPE_V>();
#endif
}

// Unless CTRL bit 48 is set, casts to 16 bits turn infinities into the largest number and NaNs into
// zero, and on A2 integers do not wrap around. The next kernel inherits the bit, so it is put back.
// Create this after the TPipe.
class NoSaturation {
 public:
  __aicore__ inline NoSaturation() : inherited_(ExchangeCtrlBit48(1)) {}
  __aicore__ inline ~NoSaturation() {
    PipeBarrier<PIPE_ALL>();
    ExchangeCtrlBit48(inherited_);
  }

 private:
  // Sets the bit to `value`, and gives what it was.
  __aicore__ static inline int64_t ExchangeCtrlBit48(int64_t value) {
#if __NPU_ARCH__ == 2201
    // A2 has SetCtrlSpr only from CANN 9.1, and the compiler's intrinsics in earlier versions too.
    const int64_t ctrl = get_ctrl();
    set_ctrl((ctrl & ~(int64_t{1} << 48)) | value << 48);
    return ctrl >> 48 & 1;
#elif __NPU_ARCH__ == 3510
    const int64_t old = GetCtrlSpr<48, 48>();
    SetCtrlSpr<48, 48>(value);
    return old;
#else
    return value;  // The host never runs this.
#endif
  }

  int64_t inherited_;
};

template <typename T>
__aicore__ inline DataCopyExtParams Contiguous(int32_t count) {
  return DataCopyExtParams{1, static_cast<uint32_t>(count * sizeof(T)), 0, 0, 0};
}

template <typename T>
__aicore__ inline void CopyToLocal(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                                   const DataCopyExtParams& params) {
  DataCopyPad(dst, src, params, DataCopyPadExtParams<T>{});
}

template <typename T, typename Queue>
__aicore__ inline void Fetch(Queue& queue, const GlobalTensor<T>& src,
                             const DataCopyExtParams& params) {
  LocalTensor<T> local = queue.template AllocTensor<T>();
  CopyToLocal(local, src, params);
  queue.EnQue(local);
}

// Gives `src` as floats: in `scratch` if it needs a cast, else where it is.
template <typename T>
__aicore__ inline LocalTensor<float> Widen(const LocalTensor<float>& scratch,
                                           const LocalTensor<T>& src, int32_t count) {
  if constexpr (IS_FLOAT<T>) {
    return src;
  } else {
    Cast(scratch, src, RoundMode::CAST_NONE, count);
    VectorBarrier();
    return scratch;
  }
}

// Where to compute floats that Narrow will put in `dst`.
template <typename T>
__aicore__ inline LocalTensor<float> Staging(const LocalTensor<float>& scratch,
                                             const LocalTensor<T>& dst) {
  if constexpr (IS_FLOAT<T>) {
    return dst;
  } else {
    return scratch;
  }
}

template <typename T>
__aicore__ inline void Narrow(const LocalTensor<T>& dst, const LocalTensor<float>& staged,
                              int32_t count) {
  if constexpr (!IS_FLOAT<T>) {
    Cast(dst, staged, RoundMode::CAST_RINT, count);
    VectorBarrier();
  }
}

#if __NPU_ARCH__ != 3510
// A2 has one Div and one Sqrt, and neither is known to round correctly.
__aicore__ inline void Divide(const LocalTensor<float>& dst, const LocalTensor<float>& a,
                              const LocalTensor<float>& b, int32_t count) {
  Div(dst, a, b, count);
  VectorBarrier();
}

__aicore__ inline void Root(const LocalTensor<float>& dst, const LocalTensor<float>& a,
                            int32_t count) {
  Sqrt(dst, a, count);
  VectorBarrier();
}

__aicore__ inline void RootOfAnySize(const LocalTensor<float>& x, const LocalTensor<float>&,
                                     int32_t count) {
  Root(x, x, count);
}
#else
// The default modes are off by up to 1 ulp and flush subnormals.
constexpr DivConfig EXACT_DIV{DivAlgo::PRECISION_0ULP_FTZ_FALSE};
constexpr SqrtConfig EXACT_SQRT{SqrtAlgo::PRECISION_0ULP_FTZ_FALSE};

// Correctly rounded, except that a subnormal quotient may be 1 ulp off.
__aicore__ inline void Divide(const LocalTensor<float>& dst, const LocalTensor<float>& a,
                              const LocalTensor<float>& b, int32_t count) {
  Div<float, EXACT_DIV>(dst, a, b, count);
}

// Correctly rounded below 2^126, and 0 from there on.
__aicore__ inline void Root(const LocalTensor<float>& dst, const LocalTensor<float>& a,
                            int32_t count) {
  Sqrt<float, EXACT_SQRT>(dst, a, count);
}

// x = sqrt(x). Values too large for Root are divided by 4 and their roots doubled, which is exact.
// Small values must be left alone: they would lose bits. The scale is made from the bit pattern
// with integer calls, to which NaNs and subnormals are numbers like any other.
__aicore__ inline void RootOfAnySize(const LocalTensor<float>& x, const LocalTensor<float>& scale,
                                     int32_t count) {
  constexpr int32_t LARGE = 0x7D000000;  // 2^123
  constexpr int32_t ONE = 0x3F800000;
  constexpr int32_t EXPONENT_STEP = 0x00800000;
  const LocalTensor<int32_t> bits = scale.ReinterpretCast<int32_t>();
  Maxs(bits, x.ReinterpretCast<int32_t>(), LARGE, count);
  Mins(bits, bits, LARGE + 1, count);
  Adds(bits, bits, -LARGE, count);
  Muls(bits, bits, -EXPONENT_STEP, count);
  Adds(bits, bits, ONE, count);  // The scale is now 1/2 where x is large, and 1 elsewhere.

  Mul(x, x, scale, count);
  Mul(x, x, scale, count);
  Root(x, x, count);
  Muls(bits, bits, -1, count);
  Adds(bits, bits, 2 * ONE, count);  // Mirroring the exponent about that of 1 inverts the scale.
  Mul(x, x, scale, count);
}
#endif

// x = numerator / sqrt(x)
__aicore__ inline void DivideByRoot(const LocalTensor<float>& x, float numerator,
                                    const LocalTensor<float>& scratch, int32_t count) {
  RootOfAnySize(x, scratch, count);
  Duplicate(scratch, numerator, count);
  VectorBarrier();
  Divide(x, scratch, x, count);
}

// dst = beta3 * in + gain * sums. dst may be in, and scratch may be sums.
__aicore__ inline void BlendFactor(const LocalTensor<float>& dst, const LocalTensor<float>& in,
                                   const LocalTensor<float>& sums, float beta3, float gain,
                                   const LocalTensor<float>& scratch, int32_t count) {
  Muls(dst, in, beta3, count);
  Muls(scratch, sums, gain, count);
  VectorBarrier();
  Add(dst, dst, scratch, count);
  VectorBarrier();
}

// dst = beta3 * sumR / rows + k * sumURC / (cols * rows), for one element, where k is 1 - beta3.
// It overwrites sumR and sumURC, and dst may be either.
__aicore__ inline void Denominator(const LocalTensor<float>& dst, const LocalTensor<float>& sumR,
                                   const LocalTensor<float>& sumURC, float beta3, float k,
                                   float rows, float cols, const LocalTensor<float>& scratch) {
  Muls(sumR, sumR, beta3, 1);
  Muls(sumURC, sumURC, k, 1);
  Duplicate(scratch, rows, 1);
  VectorBarrier();
  Divide(sumR, sumR, scratch, 1);
  Muls(scratch, scratch, cols, 1);
  VectorBarrier();
  Divide(sumURC, sumURC, scratch, 1);
  Add(dst, sumR, sumURC, 1);
  VectorBarrier();
}

// dst = decay * param - m * scale. It overwrites scale. 16-bit operands are widened into dst; if
// both are floats, dst may be either.
template <typename P, typename M>
__aicore__ inline void UpdateParameter(const LocalTensor<float>& dst, const LocalTensor<P>& param,
                                       const LocalTensor<M>& m, const LocalTensor<float>& scale,
                                       float decay, int32_t count) {
  Mul(scale, Widen(dst, m, count), scale, count);
  VectorBarrier();
  Muls(dst, Widen(dst, param, count), decay, count);
  VectorBarrier();
  Sub(dst, dst, scale, count);
  VectorBarrier();
}

}  // namespace came

#endif  // APPLY_CAME_PART4_COMMON_H
