// The inner loops of the first two sweeps. Each takes strips of at most eight rows, so that what
// is done once a row is one vector operation for each strip.
#pragma once

#include "kernels/came_formula.h"
#include "kernels/row_order.h"
#include "simd/transpose.h"

namespace basalt::BASALT_ISA {

// A value for each row of some strips.
template <int kCount>
using RowValues = float[kCount][kLanes];

// Calls body(row within the strips, columns, sums) for all of the strips, and adds up what it
// leaves in the lanes of sums[strip]. Long rows come in segments, to keep a sum's rounding error
// small.
template <int kCount, class Body>
BASALT_INLINE void sum_by_row(Strips<kCount> strips, int64_t cols, RowValues<kCount>& row_sums,
                              Body body) {
  constexpr int64_t kSegmentCols = 4096;
  Floats lanes[kCount][kLanes];
  with_known_width(cols, [&](int64_t width) BASALT_LAMBDA {
    for (int row = 0; row < kLanes; ++row) {
      Floats sums[kCount] = {};
      if (row < strips.depth) body(row, Range{0, smaller(kSegmentCols, width)}, sums);
      for (int n = 0; n < kCount; ++n) lanes[n][row] = sums[n];
      for (int64_t j = kSegmentCols; j < width && row < strips.depth; j += kSegmentCols) {
        Floats more[kCount] = {};
        body(row, Range{j, smaller(j + kSegmentCols, width)}, more);
        for (int n = 0; n < kCount; ++n) lanes[n][row] = lanes[n][row] + more[n];
      }
    }
  });
  for (int n = 0; n < kCount; ++n) store(row_sums[n], sum_each(lanes[n]));
}

// Adds up the terms first: the next short row would wait for each add that comes after the load.
template <int kCount>
BASALT_INLINE void add_to(float* sums, const Floats (&terms)[kCount]) {
  Floats sum = terms[0];
  for (int n = 1; n < kCount; ++n) sum = sum + terms[n];
  store(sums, load(sums) + sum);
}

// Adds g^2 to col_sums, and writes its sums by row to row_sums.
template <int kCount, class G>
void sum_squares(const G* grad, Strips<kCount> strips, int64_t cols, RowValues<kCount>& row_sums,
                 float* col_sums) {
  const int64_t gap = strips.gap * cols;
  sum_by_row(strips, cols, row_sums, [&](int row, Range segment, Floats* sums) BASALT_LAMBDA {
    const G* g = grad + (strips.first + row) * cols;
    for_vectors(segment, [&](int64_t j, auto lanes) BASALT_LAMBDA {
      Floats squares[kCount];
      for (int n = 0; n < kCount; ++n) {
        const Floats x = load(g + n * gap + j, lanes);
        squares[n] = x * x;
        sums[n] = sums[n] + squares[n];
      }
      add_to(col_sums + j, squares);
    });
  });
}

// Adds (g * row_scale)^2 to scaled_col_sums.
template <int kCount, class G>
void sum_scaled_squares(const G* grad, Strips<kCount> strips, int64_t cols,
                        const RowValues<kCount>& row_scale, float* scaled_col_sums) {
  const int64_t gap = strips.gap * cols;
  with_known_width(cols, [&](int64_t width) BASALT_LAMBDA {
    for (int row = 0; row < strips.depth; ++row) {
      const G* g = grad + (strips.first + row) * width;
      Floats scale[kCount];
      for (int n = 0; n < kCount; ++n) scale[n] = splat(row_scale[n][row]);
      for_vectors({0, width}, [&](int64_t j, auto lanes) BASALT_LAMBDA {
        Floats squares[kCount];
        for (int n = 0; n < kCount; ++n) {
          const Floats scaled = load(g + n * gap + j, lanes) * scale[n];
          squares[n] = scaled * scaled;
        }
        add_to(scaled_col_sums + j, squares);
      });
    }
  });
}

// Moves the momentum towards the update, g * row_scale * col_scale. Adds the squared residuals to
// col_sums, and writes their sums by row to row_sums.
template <int kCount, class G, class M>
void update_momentum_rows(const G* grad, M* exp_avg, Strips<kCount> strips, int64_t cols,
                          const Momentum shared_momentum, const RowValues<kCount>& row_scale,
                          const float* col_scale, RowValues<kCount>& row_sums, float* col_sums) {
  const Momentum momentum = shared_momentum;
  const int64_t gap = strips.gap * cols;
  sum_by_row(strips, cols, row_sums, [&](int row, Range segment, Floats* sums) BASALT_LAMBDA {
    const G* g = grad + (strips.first + row) * cols;
    M* m = exp_avg + (strips.first + row) * cols;
    Floats scale[kCount];
    for (int n = 0; n < kCount; ++n) scale[n] = splat(row_scale[n][row]);
    for_vectors(segment, [&](int64_t j, auto lanes) BASALT_LAMBDA {
      const Floats col = load(col_scale + j);
      Floats next[kCount], squares[kCount];
      for (int n = 0; n < kCount; ++n) {
        // In this order: beside zero rows and columns, the product of the two scales overflows.
        const Floats update = load(g + n * gap + j, lanes) * scale[n] * col;
        next[n] = momentum(load(m + n * gap + j, lanes), update);
        const Floats residual = update - next[n];
        squares[n] = residual * residual;
        sums[n] = sums[n] + squares[n];
      }
      add_to(col_sums + j, squares);
      // After all the loads: rows often lie a multiple of 4 KiB apart, and a load then waits for
      // an earlier store that only seems to be to its address.
      for (int n = 0; n < kCount; ++n) store(m + n * gap + j, next[n], lanes);
    });
  });
}

}  // namespace basalt::BASALT_ISA
