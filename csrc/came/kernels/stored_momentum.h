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

// The stream for one part of a parameter's momentum. Its weights take the subkeys from zero
// upwards. An odd step takes the noise of the step before and mirrors it, so that the two cancel.
// That halves the variance that builds up. The key's lowest bit asks for the mirror image.
BASALT_INLINE uint64_t momentum_key(const Job& job, uint64_t part) {
  const uint64_t odd = uint64_t(job.steps_taken) & 1;
  return subkey(subkey(job.noise_key - odd, ~uint64_t{1}), part) << 1 | odd;
}

// The noise for an element is one of 4096 evenly spaced fractions of 2^16, from 8 to 65528. The
// margin keeps the largest element's code at exactly ±127, whatever error its division has. In a
// matrix it is the exclusive or of a row's and a column's, independent for any two elements.
BASALT_INLINE Words col_noise(uint64_t key, int64_t first) {
  return noise(key >> 1, first) & splat_word(0xfff0);
}
BASALT_INLINE Words row_noise(uint64_t key, int64_t first) {
  return col_noise(key, first) ^ splat_word(key & 1 ? 0xfff8 : 8);
}

template <class Lanes>
BASALT_INLINE void store_momentum(float* p, Floats x, Words /*random*/, Lanes lanes) {
  store(p, x, lanes);
}

// A value that moves by four steps of the format or more is rounded to nearest, which cannot stall
// it. With a lower limit, a steady decay would be rounded the same way each time.
template <class Lanes>
BASALT_INLINE void store_momentum(BFloat16* p, Floats x, Words random, Lanes lanes) {
  const Floats old = load(p, lanes);
  const Floats limit = from_bits(to_bits(old) & splat_word(0x7f800000)) * splat(0x1p-5f);
  const Words slow = less(abs(x - old), limit), half = splat_word(0x8000);
  store_randomly(p, x, (slow & random) | (~slow & half), lanes);
}

// What a run is stored with, from its largest |value|.
struct RunScales {
  Floats scale;
  Floats to_fixed_point;  // with 16 fractional bits; zero if all codes are to be

  BASALT_INLINE explicit RunScales(Floats most) {
    // Smaller values move no weight, and the inverse of their scale could overflow.
    const Words tiny = less(most, splat(0x1p-100f)), finite = less(most, splat(__builtin_inff()));
    const Words usable = finite & ~tiny, nan = to_bits(splat(__builtin_nanf("")));
    scale = from_bits((usable & to_bits(most / splat(127.0f))) | (~finite & nan));
    to_fixed_point = from_bits(usable & to_bits(splat(127 * 0x1p16f) / most));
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
