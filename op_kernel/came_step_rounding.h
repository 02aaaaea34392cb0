// Random rounding to bfloat16, float16 and int8, and the random bits that it needs.
//
// Integer products wrap around here. NoSaturation sees to that on A2/A3, and the 950 does it
// anyway.
#ifndef CAME_STEP_ROUNDING_H
#define CAME_STEP_ROUNDING_H

#include "came_step_memory.h"

namespace came {

// A key for part number `index` of a random stream: SplitMix64's output function.
__aicore__ inline uint64_t Subkey(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

// Rounds floats up or down, so that the expected result is the value itself.
//
// The noise takes one call for each segment of a tile: each element has its own fixed odd word,
// which is multiplied by the segment's random odd number. So an element's noise is exactly uniform
// over the odd numbers, and that of any two is as good as independent.
class RandomRounding {
 public:
  // `segment` is at most NOISE_WORDS, or 0 if nothing will be rounded.
  __aicore__ inline RandomRounding(uint64_t roundingWords, int32_t segment)
      : words_(roundingWords, segment == 0 ? 0 : NOISE + segment), segment_(segment) {}

  // Adds noise where the type has no bits, and then clears those places.
  __aicore__ inline void ToBfloat16(const Floats& out, const Floats& x, uint64_t key,
                                    const Floats& work, int32_t count) {
    const LocalTensor<int32_t> bits = work.ReinterpretCast<int32_t>();
    FillNoise<int16_t>(work, key, count);
    ordered::Add(bits, bits, x.ReinterpretCast<int32_t>(), count);
    KeepBits(work, work, BFLOAT16_BITS, count);
    // The noise can carry out of a NaN. This brings it back, and changes no number.
    ordered::Axpy(work, x, 0x1p-40F, count);
    ordered::Cast(out.ReinterpretCast<bfloat16_t>(), work, RoundMode::CAST_RINT, count);
  }

  // Moves x away from 0 by a random part of float16's step there, and then truncates. A finite x
  // stops at the largest float16. It destroys x, and `spare` may be `out`.
  __aicore__ inline void ToHalf(const Floats& out, const Floats& x, uint64_t key,
                                const Floats& work, const Floats& spare, int32_t count) {
    constexpr float LARGEST = 65504;
    constexpr int32_t SIGN = INT32_MIN;
    constexpr int32_t MINUS_SMALLEST_NORMAL = SIGN + 0x38800000;  // -2^-14
    ordered::Mins(work, x, LARGEST, count);
    ordered::Maxs(work, work, -LARGEST, count);
    ordered::Muls(x, x, 0x1p-126F, count);  // Only an infinity or a NaN is left of it.
    ordered::Add(x, x, work, count);

    // The negated power of two below x, but at least 2^-14 in size. As integers, negative floats
    // grow with their size and lie below all positive ones.
    const LocalTensor<int32_t> power = work.ReinterpretCast<int32_t>();
    KeepBits(work, x, SIGN_AND_EXPONENT, count);
    ordered::Maxs(power, power, MINUS_SMALLEST_NORMAL, count);
    ordered::Adds(power, power, SIGN, count);
    ordered::Maxs(power, power, MINUS_SMALLEST_NORMAL, count);

    // The sum is itself rounded to 13 bits below the step, so the noise stops one of those short.
    FillNoise<int16_t>(spare, key, count);
    ordered::Cast(spare, spare.ReinterpretCast<int32_t>(), RoundMode::CAST_RINT, count);
    ordered::Mul(work, work, spare, count);
    ordered::Axpy(x, work, -0x1p-26F * (1 - 0x1p-13F), count);
    ordered::Cast(out.ReinterpretCast<half>(), x, RoundMode::CAST_TRUNC, count);
  }

  // Adds noise from -1/2 to 1/2, and rounds to nearest. It destroys x, which may be `out`.
  __aicore__ inline void ToInt8(const Floats& out, const Floats& x, uint64_t key,
                                const Floats& work, int32_t count) {
    FillNoise<int32_t>(work, key, count);
    ordered::Cast(work, work.ReinterpretCast<int32_t>(), RoundMode::CAST_RINT, count);
    ordered::Axpy(x, work, 0x1p-32F, count);
    // A2/A3 reach int8 only through half. Rounding to odd on the way does not change the result.
    ordered::Cast(work.ReinterpretCast<half>(), x, RoundMode::CAST_ODD, count);
    ordered::Cast(out.ReinterpretCast<int8_t>(), work.ReinterpretCast<half>(), RoundMode::CAST_RINT,
                  count);
  }

 private:
  // Where the members of RoundingWords start.
  enum Word : int32_t { BFLOAT16_BITS = 0, SIGN_AND_EXPONENT = 8, NOISE = 16 };

  // Gives each 32-bit word of dst noise as wide as T. With 16 bits the upper half is 0.
  template <typename T>
  __aicore__ inline void FillNoise(const Floats& dst, uint64_t key, int32_t count) {
    constexpr int32_t PARTS = sizeof(float) / sizeof(T);
    for (int32_t start = 0; start < count; start += segment_) {
      Muls(dst[start].ReinterpretCast<T>(), words_.From<T>(NOISE),
           static_cast<T>(Subkey(key, start) | 1), PARTS * StepLength(start, count, segment_));
    }
    VectorBarrier();
  }

  // dst = x & mask, in whole repeats. A2/A3 have the call only for 16 bits.
  __aicore__ inline void KeepBits(const Floats& dst, const Floats& x, Word mask, int32_t count) {
    ordered::And(dst.ReinterpretCast<uint16_t>(), x.ReinterpretCast<uint16_t>(),
                 words_.From<uint16_t>(mask), uint64_t{2 * REPEAT_FLOATS},
                 static_cast<uint8_t>(CeilDiv(count, REPEAT_FLOATS)),
                 BinaryRepeatParams(1, 1, 0, REPEAT_BLOCKS, REPEAT_BLOCKS, 0));
  }

  Constants words_;
  const int32_t segment_;
};

}  // namespace came

#endif  // CAME_STEP_ROUNDING_H
