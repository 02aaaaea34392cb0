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

// Random bits for the elements of a tile: the top of (a * word + c) mod 2^17. Each element of a
// segment has its own fixed word, each segment its own random a, and the tile one random c. So an
// element's bits are exactly uniform, and those of any two are as good as independent.
class Noise {
 public:
  __aicore__ inline Noise() : words_(NewFloats(SEGMENT)) {}

  // Fills dst, which has room for a segment at least, with integers of `width` bits.
  __aicore__ inline void Fill(const Floats& dst, uint64_t key, uint32_t width, int32_t count) {
    const LocalTensor<int32_t> x = dst.ReinterpretCast<int32_t>();
    if (!hasWords_) {
      MakeWords(x);
    }
    for (int32_t start = 0; start < count; start += SEGMENT) {
      Muls(x[start], words_.ReinterpretCast<int32_t>(), TopOf(Subkey(key, start)),
           StepLength(start, count, SEGMENT));
    }
    VectorBarrier();
    ordered::Adds(x, x, TopOf(key), count);
    TakeBits(dst, MODULUS_BITS, width, count);
  }

 private:
  static constexpr int32_t SEGMENT = 1024;
  static constexpr uint32_t WORD_BITS = 13;
  static constexpr uint32_t MODULUS_BITS = 17;

  __aicore__ inline static int32_t TopOf(uint64_t key) {
    return static_cast<int32_t>(key >> (64 - MODULUS_BITS));
  }

  // Scrambles 1 to SEGMENT with x * (2x + 1) and rotations, so that no two words are equal and none
  // is 0. It is done once, because CreateVecIndex takes a call for each repeat on A2/A3.
  __aicore__ inline void MakeWords(const LocalTensor<int32_t>& scratch) {
    const LocalTensor<int32_t> words = words_.ReinterpretCast<int32_t>();
    ordered::CreateVecIndex(words, 1, static_cast<uint32_t>(SEGMENT));
    for (int32_t round = 0; round < 3; ++round) {
      ordered::Muls(scratch, words, 2, SEGMENT);
      ordered::Adds(scratch, scratch, 1, SEGMENT);
      ordered::Mul(words, words, scratch, SEGMENT);
      TakeBits(words_, WORD_BITS, WORD_BITS, SEGMENT);
      ordered::Muls(words, words, (1 << WORD_BITS) + 1, SEGMENT);  // The word, twice in a row.
      TakeBits(words_, WORD_BITS + 6, WORD_BITS, SEGMENT);
    }
    hasWords_ = true;
  }

  Floats words_;
  bool hasWords_ = false;
};

// Rounds x up or down to floats that `dtype` holds, so that the expected result is x. It adds
// random bits where the type has none, and then clears those places.
__aicore__ inline void RoundRandomly(const Floats& x, Dtype dtype, Noise& noise, uint64_t key,
                                     const Floats& kept, const Floats& scratch, int32_t count) {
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
  noise.Fill(scratch, key, dropped, count);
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
