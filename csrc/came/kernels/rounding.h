// Stochastic rounding to 16 bits, and the random bits that it needs.
#pragma once

#include "job.h"
#include "simd/vector.h"

namespace basalt::BASALT_ISA {

// A key for part number `index` of a stream: SplitMix64's output function.
BASALT_INLINE uint64_t subkey(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15u;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

enum class Rounded { kWeights, kMomentum };

// The key for one part of what a step rounds. The complete norm stands in for a seed: replicas
// have the same one, and different tensors do not. Each step's noise is independent of the last's.
// Noise that cancels from step to step would depend on the value that it rounds, and be biased.
BASALT_INLINE uint64_t rounding_key(const Job& job, Rounded what, int64_t part) {
  const uint64_t step = subkey(job.noise_key, 2 * uint64_t(job.steps_taken) + uint64_t(what));
  return subkey(subkey(step, read<uint64_t>(job.sums.norm)), uint64_t(part));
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

// Each gives a float32 that the type holds exactly.
BASALT_INLINE Floats round_randomly(const float*, Floats x, Words) { return x; }

// A finite value stops at float16's largest.
BASALT_INLINE Floats round_randomly(const Half*, Floats x, Words random) {
  const Floats size = from_bits(min(to_bits(abs(x)), to_bits(splat(65504.0f))));
  // Below 2^-14, float16 steps as it does just above. Move such values up there and back.
  const Floats smallest_normal = splat(0x1p-14f);
  const Floats lift = from_bits(less(size, smallest_normal) & to_bits(smallest_normal));
  const Floats rounded = add_noise_and_truncate(size + lift, random, 0x1fff) - lift;
  const Words taken = less(abs(x), splat(__builtin_inff())) >> 1;  // never the sign
  return from_bits((taken & to_bits(rounded)) | (~taken & to_bits(x)));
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
