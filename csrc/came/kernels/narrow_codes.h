// int8 momentum of narrow rows. Each row is one run with a scale of its own, so a group of kLanes
// rows has one vector of scales. The codes are those that store_run would give row by row.
#pragma once

#include "kernels/narrow_rows.h"
#include "kernels/stored_momentum.h"
#include "simd/transpose.h"

namespace basalt::BASALT_ISA {

// Lane n of the result is the largest |value| of row n.
BASALT_INLINE Floats largest_by_row(const float* values, int cols) {
  Floats fields[kNarrowCols];
  gather(values, cols, fields);
  Words most = splat_word(0);
  for (int col = 0; col < cols; ++col) most = max_magnitudes(most, fields[col]);
  return from_bits(most);
}

// Stores a group of rows and their scales. `values` must have room for kLanes rows, and
// random(index, row of each lane, column of the first lane) gives the noise.
template <class Lanes, class Random>
BASALT_INLINE void store_narrow_runs(int8_t* codes, float* scales, const float* values,
                                     const NarrowRows& narrow, Lanes group, Random random) {
  const RunScales run(largest_by_row(values, narrow.cols()));
  store(scales, run.scale, group);
  narrow.for_group(group.count, [&](int64_t at, Words row, int col, auto lanes) BASALT_LAMBDA {
    const Floats factor = permute(run.to_fixed_point, row);
    const Floats usable = from_bits(to_bits(load(values + at)) & less(zeros(), factor));
    store_codes(codes + at, usable, factor, random(at, row, col), lanes);
  });
}

}  // namespace basalt::BASALT_ISA
