// How momentum is loaded and stored: as float32, as bfloat16, or as int8 codes with a float32 scale
// for each run of kScaleCols columns of a row. The narrow formats are rounded stochastically, since
// rounding to nearest would drop every change of less than half a step, and momentum would stall.
#pragma once

#include <type_traits>

#include "job.h"
#include "kernels/rounding.h"

namespace basalt::BASALT_ISA {

template <class M>
constexpr bool kHasScales = std::is_same_v<std::remove_const_t<M>, int8_t>;

// Calls body with a null pointer to the type in which the optimizer stores its momentum.
template <class Body>
BASALT_INLINE void with_momentum_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(static_cast<float*>(nullptr));
  if (dtype == DType::kBFloat16) return body(static_cast<BFloat16*>(nullptr));
  body(static_cast<int8_t*>(nullptr));
}

// Calls body(columns) for each run of a range that starts where a run does. Momentum that has no
// scales is one run.
template <class M, class Body>
BASALT_INLINE void for_runs(Range cols, Body body) {
  if constexpr (!kHasScales<M>) return body(cols);
  for (int64_t j = cols.begin; j < cols.end; j += kScaleCols) {
    body(Range{j, smaller(j + kScaleCols, cols.end)});
  }
}

// Where the scale of element (row, col) lies, in a matrix of `cols` columns.
BASALT_INLINE int64_t scale_index(int64_t row, int64_t col, int64_t cols) {
  return row * ceil_div(cols, kScaleCols) + col / kScaleCols;
}

template <class M, class Lanes>
BASALT_INLINE Floats load_momentum(const M* p, Floats scale, Lanes lanes) {
  return kHasScales<M> ? load_stream(p, lanes) * scale : load_stream(p, lanes);
}

// Uniform fractions of 24 bits. An element of a matrix takes the exclusive or of its row's and its
// column's, which is independent for any two elements. With 16 bits, the change in one step of an
// int8 entry at 1e-5 of its run's largest would be below the last bit.
BASALT_INLINE Words momentum_noise(uint64_t key, int64_t first) { return noise(key, first) >> 8; }

template <class Lanes>
BASALT_INLINE void store_momentum(float* p, Floats x, Words /*random*/, Lanes lanes) {
  store(p, x, lanes);
}

template <class Lanes>
BASALT_INLINE void store_momentum(BFloat16* p, Floats x, Words random, Lanes lanes) {
  store_randomly(p, x, random, lanes);
}

// What a run is stored with, from its largest |value|.
struct RunScales {
  Floats scale;
  Floats to_fixed_point;  // with 24 fractional bits; zero if all codes are to be

  BASALT_INLINE explicit RunScales(Floats most) {
    // Smaller values move no weight, and the inverse of their scale could overflow.
    const Words tiny = less(most, splat(0x1p-96f)), finite = less(most, splat(__builtin_inff()));
    const Words usable = finite & ~tiny, nan = to_bits(splat(__builtin_nanf("")));
    scale = from_bits((usable & to_bits(most / splat(127.0f))) | (~finite & nan));
    // The margin keeps the largest code within ±127, whatever error the division has.
    constexpr float kLargest = 127 * 0x1p24f * (1 - 0x1p-22f);
    to_fixed_point = from_bits(usable & to_bits(splat(kLargest) / most));
  }
};

// Adds the noise in fixed point, and drops the fraction. x must be finite.
template <class Lanes>
BASALT_INLINE void store_codes(int8_t* codes, Floats x, Floats to_fixed_point, Words random,
                               Lanes lanes) {
  store_upper(codes, truncate(x * to_fixed_point) + random, lanes);
}

// Readies one run for store_codes. `most_by_lane` comes from max_magnitudes.
BASALT_INLINE RunScales prepare_run(float* values, int64_t count, Words most_by_lane) {
  const float most = largest_lane(most_by_lane);
  if (__builtin_expect(!__builtin_isfinite(most), false)) cleared(values, count);
  return RunScales(splat(most));
}

// Stores one run as int8 and returns its scale. random(index) gives the noise from there on.
template <class Random>
BASALT_INLINE float store_run(int8_t* codes, float* values, int64_t count, Random random) {
  const RunScales run = prepare_run(values, count, max_magnitudes(values, count));
  for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
    store_codes(codes + at, load(values + at, lanes), run.to_fixed_point, random(at), lanes);
  });
  return first_lane(run.scale);
}

}  // namespace basalt::BASALT_ISA
