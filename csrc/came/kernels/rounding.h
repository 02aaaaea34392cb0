// Stochastic rounding to 16 bits, and the random bits that it needs.
#pragma once

#include "simd/vector.h"

namespace basalt::BASALT_ISA {

// A key for part number `index` of a stream: SplitMix64's output function.
BASALT_INLINE uint64_t subkey(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15u;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

// Random words for the positions from `first` on. They are a hash of key and position, so it does
// not matter which thread asks, or when.
BASALT_INLINE Words noise(uint64_t key, int64_t first) {
  Words x = lane_numbers() + splat_word(uint32_t(key) + uint32_t(first));
  x = (x ^ (x >> 16)) * splat_word(0x21f0aaad);
  x = (x ^ (x >> 15) ^ splat_word(uint32_t(key >> 32))) * splat_word(0x735a2d97);
  return x ^ (x >> 15);
}

// An element's 16 random bits, from its row's word and its column's, for a third of a hash's cost.
// They are uniform, and independent for any two elements. Without the multiply, the rounding errors
// of a matrix would be close to a matrix of low rank.
BASALT_INLINE Words cross(Words row, Words col) {
  return ((row ^ col) * splat_word(0x9e3779b1)) >> 16;
}

// Adds random bits where `dropped` has ones, then clears them: that rounds away from zero with a
// probability equal to the fraction that is dropped.
BASALT_INLINE Floats add_noise_and_truncate(Floats x, Words random, uint32_t dropped) {
  return from_bits((to_bits(x) + (random & splat_word(dropped))) & splat_word(~dropped));
}

// Each gives a float32 that the type holds exactly, or that is beyond the type's range.
BASALT_INLINE Floats round_randomly(const float*, Floats x, Words) { return x; }

BASALT_INLINE Floats round_randomly(const Half*, Floats x, Words random) {
  // Below 2^-14, float16 steps as it does just above. Move such values up there and back.
  const Floats size = abs(x), smallest_normal = splat(0x1p-14f);
  const Floats lift = from_bits(less(size, smallest_normal) & to_bits(smallest_normal));
  const Floats rounded = add_noise_and_truncate(size + lift, random, 0x1fff) - lift;
  return from_bits(to_bits(rounded) | (to_bits(x) ^ to_bits(size)) | is_nan(x));
}

template <class T, class Lanes>
BASALT_INLINE void store_randomly(T* p, Floats x, Words random, Lanes lanes) {
  store(p, round_randomly(p, x, random), lanes);
}

// Storing the upper half of each lane is the truncation.
template <class Lanes>
BASALT_INLINE void store_randomly(BFloat16* p, Floats x, Words random, Lanes lanes) {
  store_upper(p, (to_bits(x) + (random & splat_word(0xffff))) | is_nan(x), lanes);
}

}  // namespace basalt::BASALT_ISA
