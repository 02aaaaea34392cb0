// The first two sweeps over a block of rows. They take strips of at most kLanes rows, so that what
// is done once a row is one vector operation for each strip.
#pragma once

#include "kernels/came_formula.h"
#include "kernels/row_order.h"
#include "kernels/stored_momentum.h"

namespace basalt::BASALT_ISA {

constexpr int kStrips = 4;

// Some rows of a matrix, and where a sweep leaves its sums of squares.
struct Block {
  Range rows;
  int64_t cols;
  float* row_sums;  // indexed by the matrix's rows
  float* col_sums;  // the block's own: zeros at first, and padded to whole cache lines
};

// What all blocks of the second sweep share.
struct MomentumSweep {
  Momentum momentum;
  const float *col_scale, *col_noise;  // padded to whole cache lines
  uint64_t row_key;
  float* scales;  // of int8 momentum
};

// A value for each row of some strips.
template <int kCount>
using RowValues = float[kCount][kLanes];

// Sets values[strip] to value(first row, lanes).
template <int kCount, class Value>
BASALT_INLINE void fill_row_values(Strips<kCount> strips, RowValues<kCount>& values, Value value) {
  for (int n = 0; n < kCount; ++n) {
    const int64_t row = strips.top(n);
    store(values[n],
          strips.depth == kLanes ? value(row, Whole{}) : value(row, Part{int(strips.depth)}));
  }
}

// Calls body(row within the strips, columns, sums) for all of the strips, and writes the totals of
// what it leaves in sums[strip]. Long rows come in segments, to keep a sum's rounding error small.
template <int kCount, class Body>
BASALT_INLINE void sum_by_row(Strips<kCount> strips, int64_t cols, float* row_sums, Body body) {
  constexpr int64_t kSegmentCols = 4096;
  static_assert(kSegmentCols % kScaleCols == 0);
  Octet octets[kCount][kLanes];
  with_known_width(cols, [&](int64_t width) BASALT_LAMBDA {
    for (int row = 0; row < strips.depth; ++row) {
      int64_t j = 0;
      do {
        Octet sums[kCount] = {};
        body(row, Range{j, smaller(j + kSegmentCols, width)}, sums);
        for (int n = 0; n < kCount; ++n) octets[n][row] = j ? octets[n][row] + sums[n] : sums[n];
      } while ((j += kSegmentCols) < width);
    }
  });
  for (int n = 0; n < kCount; ++n) {
    float* out = row_sums + strips.top(n);
    if (strips.depth == kLanes) {
      store(out, sum_records<kOctet>(reinterpret_cast<const float*>(octets[n]), kOctet));
    } else {
      for (int row = 0; row < strips.depth; ++row) out[row] = total<float>(octets[n][row]);
    }
  }
}

// Adds up the terms first: the next short row would wait for each add that comes after the load.
template <int kCount>
BASALT_INLINE void add_to(float* sums, const Floats (&terms)[kCount]) {
  Floats sum = terms[0];
  for (int n = 1; n < kCount; ++n) sum = sum + terms[n];
  store(sums, load(sums) + sum);
}

template <int kCount, class G>
void sum_squares(const G* grad, Strips<kCount> strips, const Block block) {
  const int64_t cols = block.cols, gap = strips.gap * cols;
  sum_by_row(strips, cols, block.row_sums, [&](int row, Range segment, Octet* sums) BASALT_LAMBDA {
    const G* g = grad + (strips.first + row) * cols;
    for_vectors(segment, [&](int64_t j, auto lanes) BASALT_LAMBDA {
      Floats squares[kCount];
      for (int n = 0; n < kCount; ++n) {
        const Floats x = load(g + n * gap + j, lanes);
        squares[n] = x * x;
        sums[n] = accumulate(sums[n], squares[n]);
      }
      add_to(block.col_sums + j, squares);
    });
  });
}

template <int kCount, class G>
void sum_scaled_squares(const G* grad, Strips<kCount> strips, int64_t cols,
                        const RowValues<kCount>& row_scale, float* scaled_col_sums) {
  const int64_t gap = strips.gap * cols, ahead = strips.depth * cols * int64_t(sizeof(G));
  with_known_width(cols, [&](int64_t width) BASALT_LAMBDA {
    for (int row = 0; row < strips.depth; ++row) {
      const G* g = grad + (strips.first + row) * width;
      Floats scale[kCount];
      for (int n = 0; n < kCount; ++n) scale[n] = splat(row_scale[n][row]);
      for_vectors({0, width}, [&](int64_t j, auto lanes) BASALT_LAMBDA {
        Floats squares[kCount];
        for (int n = 0; n < kCount; ++n) {
          // This loop reads only the cache, so the memory can fetch the next strips meanwhile.
          prefetch(g + n * gap + j, ahead);
          const Floats scaled = load(g + n * gap + j, lanes) * scale[n];
          squares[n] = scaled * scaled;
        }
        add_to(scaled_col_sums + j, squares);
      });
    }
  });
}

// Sums g^2 by row and by column, unless block.row_sums is null. Then adds up (g * row scale)^2 by
// column, where row_scale(first row, lanes) may read the sums of those rows.
template <class G, class RowScale>
void sum_gradient_block(const G* grad, const Block block, RowScale row_scale,
                        float* scaled_col_sums) {
  // The strips are read twice, so they should fit the first-level cache.
  constexpr int64_t kStripElements = 4096;
  const int64_t depth =
      smaller(larger(kStripElements / (kStrips * larger(block.cols, 1)), 1), kLanes);
  for_strips<kStrips>(block.rows, depth, [&](auto strips) {
    if (block.row_sums) sum_squares(grad, strips, block);
    RowValues<decltype(strips)::count> scales;
    fill_row_values(strips, scales, row_scale);
    sum_scaled_squares(grad, strips, block.cols, scales, scaled_col_sums);
  });
}

template <int kCount, class G, class M>
void update_momentum_strips(const G* grad, M* exp_avg, Strips<kCount> strips, const Block block,
                            const MomentumSweep& shared_sweep, const RowValues<kCount>& row_scale) {
  const MomentumSweep sweep = shared_sweep;  // a copy, which the stores below cannot alias
  const int64_t cols = block.cols, gap = strips.gap * cols;
  uint32_t row_bits[kCount][kLanes];
  for (int n = 0; n < kCount; ++n) write(row_bits[n], row_noise(sweep.row_key, strips.top(n)));

  sum_by_row(strips, cols, block.row_sums, [&](int row, Range segment, Octet* sums) BASALT_LAMBDA {
    const G* g = grad + (strips.first + row) * cols;
    M* m = exp_avg + (strips.first + row) * cols;
    const auto random = [&](int n, int64_t j) BASALT_LAMBDA {
      return splat_word(row_bits[n][row]) ^ to_bits(load(sweep.col_noise + j));
    };
    for_runs<M>(segment, [&](Range run) BASALT_LAMBDA {
      const auto run_scale = [&](int n) BASALT_LAMBDA -> float& {
        return sweep.scales[scale_index(strips.top(n) + row, run.begin, cols)];
      };
      // An int8 run waits here until its largest value, and so its new scale, is known.
      alignas(kLineBytes) float unrounded[kCount][kScaleCols];
      Floats scale[kCount], m_scale[kCount];
      for (int n = 0; n < kCount; ++n) {
        scale[n] = splat(row_scale[n][row]);
        m_scale[n] = splat(kHasScales<M> ? run_scale(n) : 1.0f);
      }
      for_vectors(run, [&](int64_t j, auto lanes) BASALT_LAMBDA {
        const Floats col = load(sweep.col_scale + j);
        Floats next[kCount], squares[kCount];
        for (int n = 0; n < kCount; ++n) {
          // In this order: beside zero rows and columns, the product of the two scales overflows.
          const Floats update = load(g + n * gap + j, lanes) * scale[n] * col;
          next[n] = sweep.momentum(load_momentum(m + n * gap + j, m_scale[n], lanes), update);
          const Floats residual = update - next[n];
          squares[n] = residual * residual;
          sums[n] = accumulate(sums[n], squares[n]);
        }
        add_to(block.col_sums + j, squares);
        // After all the loads: rows often lie a multiple of 4 KiB apart, and a load then waits for
        // an earlier store that only seems to be to its address.
        for (int n = 0; n < kCount; ++n) {
          if constexpr (kHasScales<M>) {
            store(unrounded[n] + (j - run.begin), next[n]);
          } else {
            store_randomly(m + n * gap + j, next[n], random(n, j), lanes);
          }
        }
      });
      if constexpr (kHasScales<M>) {
        for (int n = 0; n < kCount; ++n) {
          run_scale(n) =
              store_run(m + n * gap + run.begin, unrounded[n], run.size(),
                        [&](int64_t at) BASALT_LAMBDA { return random(n, run.begin + at); });
        }
      }
    });
  });
}

// Moves the momentum towards the update, g * row scale * column scale, and sums the squared
// residual by row and by column. row_scale(first row, lanes) is called once for each row.
template <class G, class M, class RowScale>
void update_momentum_block(const G* grad, M* exp_avg, const Block block, const MomentumSweep& sweep,
                           RowScale row_scale) {
  for_strips<kStrips>(block.rows, kLanes, [&](auto strips) {
    RowValues<decltype(strips)::count> scales;
    fill_row_values(strips, scales, row_scale);
    update_momentum_strips(grad, exp_avg, strips, block, sweep, scales);
  });
}

}  // namespace basalt::BASALT_ISA
