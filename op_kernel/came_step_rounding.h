// Stochastic rounding to 16 bits, and the random bits that it needs.
//
// No integer call here overflows, because A2/A3 may saturate where the 950 wraps.
#ifndef CAME_STEP_ROUNDING_H
#define CAME_STEP_ROUNDING_H

#include "came_step_calls.h"

namespace came {

// A key for part number `index` of a random stream: SplitMix64's output function.
__aicore__ inline uint64_t Subkey(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

// x = the `width` bits of x that lie below bit number `top`.
__aicore__ inline void TakeBits(const Floats& x, uint32_t top, uint32_t width, int32_t count) {
  const LocalTensor<uint32_t> bits = x.ReinterpretCast<uint32_t>();
  ordered::ShiftLeft(bits, bits, 32 - top, count);
  ordered::ShiftRight(bits, bits, 32 - width, count);
}

// Fills dst with integers of `width` random bits: the middle of (a * i + b)^2 + c for element i,
// with a, b and c from the key. Through c, each element on its own is exactly uniform.
__aicore__ inline void MakeNoise(const Floats& dst, uint64_t key, uint32_t width, int32_t count) {
  constexpr uint32_t LINE_BITS = 17;
  constexpr uint32_t SQUARE_BITS = 19;
  static_assert(int64_t{WHOLE_ELEMENTS + 1} << LINE_BITS <= INT32_MAX, "a * i + b must fit");
  const int32_t a = static_cast<int32_t>(key % (1U << LINE_BITS)) | 1;
  const int32_t b = static_cast<int32_t>((key >> 20) % (1U << LINE_BITS));
  const int32_t c = static_cast<int32_t>((key >> 40) % (1U << SQUARE_BITS));
  const LocalTensor<int32_t> x = dst.ReinterpretCast<int32_t>();
  ordered::CreateVecIndex(x, 0, static_cast<uint32_t>(count));
  ordered::Muls(x, x, a, count);
  ordered::Adds(x, x, b, count);
  TakeBits(dst, LINE_BITS, 15, count);
  ordered::Mul(x, x, x, count);
  ordered::Adds(x, x, c, count);
  TakeBits(dst, SQUARE_BITS, width, count);
}

// Rounds x up or down to floats that `dtype` holds, so that the expected result is x. It adds
// random bits where the type has none, and then clears those places.
__aicore__ inline void RoundRandomly(const Floats& x, Dtype dtype, uint64_t key, const Floats& kept,
                                     const Floats& scratch, int32_t count) {
  constexpr int32_t QUIET_NAN = 0x7FC00000;
  constexpr int32_t SMALLEST_NORMAL_HALF = 0x38800000;  // 2^-14
  const bool isHalf = dtype == Dtype::FLOAT16;
  const uint32_t dropped = isHalf ? 13 : 16;
  const LocalTensor<int32_t> bits = x.ReinterpretCast<int32_t>();
  const LocalTensor<int32_t> sign = kept.ReinterpretCast<int32_t>();
  const LocalTensor<int32_t> other = scratch.ReinterpretCast<int32_t>();
  const LocalTensor<uint32_t> unsignedBits = x.ReinterpretCast<uint32_t>();
  const LocalTensor<uint32_t> unsignedSign = kept.ReinterpretCast<uint32_t>();
  const LocalTensor<uint32_t> unsignedOther = scratch.ReinterpretCast<uint32_t>();

  ordered::ShiftRight(unsignedSign, unsignedBits, 31U, count);
  ordered::ShiftLeft(unsignedSign, unsignedSign, 31U, count);
  ordered::Abs(x, x, count);
  if (isHalf) {
    // Below 2^-14, float16 steps as it does just above. Such values move up there and back, and
    // the amount waits beside the sign bit.
    ordered::Mins(other, bits, SMALLEST_NORMAL_HALF, count);
    ordered::Adds(other, other, -SMALLEST_NORMAL_HALF, count);
    ordered::ShiftRight(unsignedOther, unsignedOther, 31U, count);
    ordered::Muls(other, other, SMALLEST_NORMAL_HALF, count);
    ordered::Add(x, x, scratch, count);
    ordered::Add(sign, sign, other, count);
  }
  ordered::Mins(bits, bits, QUIET_NAN, count);  // Or the noise could carry out of a NaN.
  MakeNoise(scratch, key, dropped, count);
  ordered::Add(bits, bits, other, count);
  ordered::ShiftRight(unsignedBits, unsignedBits, dropped, count);
  ordered::ShiftLeft(unsignedBits, unsignedBits, dropped, count);
  if (isHalf) {
    ordered::Abs(scratch, kept, count);
    ordered::Sub(x, x, scratch, count);
    ordered::Sub(sign, sign, other, count);
  }
  ordered::Add(bits, bits, sign, count);
}

}  // namespace came

#endif  // CAME_STEP_ROUNDING_H
