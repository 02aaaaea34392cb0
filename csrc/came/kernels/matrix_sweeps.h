// The first two sweeps over a block of rows. They take strips of at most kLanes rows, so that what
// is done once a row is one vector operation for each strip.
#pragma once

#include "kernels/came_formula.h"
#include "kernels/row_order.h"
#include "kernels/row_sums.h"
#include "kernels/stored_momentum.h"

namespace basalt::BASALT_ISA {

constexpr int kStrips = 4;

template <int kCount, class Body>
BASALT_INLINE void with_known_width(int64_t width, Body body) {
  if (kCount == kStrips && width == kAdapterRank) return body(kAdapterRank);
  body(width);
}

// Some rows of a matrix, or one segment of them, and where a sweep leaves its sums of squares.
// Pointers to elements and to columns' values start at the block's first column.
struct Block {
  Range rows;
  int64_t cols, stride;  // the columns of the block and of the matrix
  float* col_sums;       // the block's own: zeros at first, and padded to whole cache lines
  float* row_sums;       // indexed by the matrix's rows
  bool is_segment;       // then row_sums gets each row's octet, not its total
};

// What a sweep multiplies each row of the gradient by: gain / sqrt(the row's new second moment).
struct RowScales {
  MeanSquare moment;
  Floats gain;
  float* sq_row;
  const float* grad_rows;

  template <class Lanes>
  BASALT_INLINE Floats new_moment(int64_t row, Lanes lanes) const {
    return moment(load(sq_row + row, lanes), load(grad_rows + row, lanes));
  }

  template <class Lanes>
  BASALT_INLINE Floats operator()(int64_t row, Lanes lanes) const {
    return gain / sqrt(new_moment(row, lanes));
  }

  // Updates the state. The scales of these rows cannot be asked for afterwards.
  void store_moments(Range rows) const {
    const RowScales self = *this;
    for_vectors(rows, [&](int64_t row, auto lanes) BASALT_LAMBDA {
      store(self.sq_row + row, self.new_moment(row, lanes), lanes);
    });
  }
};

// What all blocks of the second sweep share.
struct MomentumSweep {
  Momentum momentum;
  RowScales row_scales;
  const float *col_scale, *col_noise;  // padded to whole cache lines
  uint64_t row_key;
  float* m_scales;  // of int8 momentum
  Lookahead ahead;
};

// A value for each row of some strips.
template <int kCount>
using RowValues = float[kCount][kLanes];

template <int kCount>
void fill_row_scales(Strips<kCount> strips, const RowScales& scales, RowValues<kCount>& values) {
  for (int n = 0; n < kCount; ++n) {
    const int64_t row = strips.top(n);
    store(values[n],
          strips.depth == kLanes ? scales(row, Whole{}) : scales(row, Part{int(strips.depth)}));
  }
}

inline void store_row_sums(const Block& block, int64_t first, int64_t rows, const Octet* octets) {
  if (block.is_segment) {
    __builtin_memcpy(block.row_sums + first * kOctet, octets, size_t(rows) * sizeof(Octet));
  } else {
    store_totals(block.row_sums + first, rows,
                 [&](int64_t row) BASALT_LAMBDA { return octets[row]; });
  }
}

// Calls body(row within the strips, columns, sums) for all of the strips, and writes the totals of
// what it leaves in sums[strip].
template <int kCount, class Body>
BASALT_INLINE void sum_by_row(Strips<kCount> strips, const Block& block, Body body) {
  Octet octets[kCount][kLanes];
  with_known_width<kCount>(block.cols, [&](int64_t width) BASALT_LAMBDA {
    for (int row = 0; row < strips.depth; ++row) {
      int64_t j = 0;
      do {
        Octet sums[kCount] = {};
        body(row, Range{j, smaller(j + kSegmentCols, width)}, sums);
        for (int n = 0; n < kCount; ++n) octets[n][row] = j ? octets[n][row] + sums[n] : sums[n];
      } while ((j += kSegmentCols) < width);
    }
  });
  for (int n = 0; n < kCount; ++n) store_row_sums(block, strips.top(n), strips.depth, octets[n]);
}

// Adds up the terms first: the next short row would wait for each add that comes after the load.
template <int kCount>
BASALT_INLINE void add_to(float* sums, const Floats (&terms)[kCount]) {
  Floats sum = terms[0];
  for (int n = 1; n < kCount; ++n) sum = sum + terms[n];
  store(sums, load(sums) + sum);
}

template <int kCount, class G>
void sum_squares(const G* grad, Strips<kCount> strips, const Block block, const Lookahead ahead) {
  const int64_t stride = block.stride, gap = strips.gap * stride;
  sum_by_row(strips, block, [&](int row, Range segment, Octet* sums) BASALT_LAMBDA {
    const G* g = grad + (strips.first + row) * stride;
    for_vectors(segment, [&](int64_t j, auto lanes) BASALT_LAMBDA {
      Floats squares[kCount];
      for (int n = 0; n < kCount; ++n) {
        ahead.fetch((strips.first + row) * stride + n * gap + j);
        const Floats x = load_stream(g + n * gap + j, lanes);
        squares[n] = x * x;
        sums[n] = accumulate(sums[n], squares[n]);
      }
      add_to(block.col_sums + j, squares);
    });
  });
}

template <int kCount, class G>
void sum_scaled_squares(const G* grad, Strips<kCount> strips, const Block block,
                        const RowValues<kCount>& row_scale, float* scaled_col_sums) {
  const int64_t stride = block.stride, gap = strips.gap * stride;
  with_known_width<kCount>(block.cols, [&](int64_t width) BASALT_LAMBDA {
    for (int row = 0; row < strips.depth; ++row) {
      const G* g = grad + (strips.first + row) * stride;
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

// The strips are read twice, so they should fit the first-level cache.
BASALT_INLINE int64_t gradient_strip_depth(int64_t cols) {
  constexpr int64_t kStripElements = 8192;
  return smaller(larger(kStripElements / (kStrips * larger(cols, 1)), 1), kLanes);
}

// Sums g^2 by row and by column.
template <class G>
void sum_squares_block(const G* grad, const Block block) {
  for_strips<kStrips>(block.rows, kLanes,
                      [&](auto strips) { sum_squares(grad, strips, block, {}); });
}

// Does the same, unless block.row_sums is null, and then sums (g * row scale)^2 by column.
template <class G>
void sum_gradient_block(const G* grad, const Block block, const RowScales& row_scales,
                        float* scaled_col_sums, Lookahead ahead) {
  for_strips<kStrips>(block.rows, gradient_strip_depth(block.cols), [&](auto strips) {
    if (block.row_sums) sum_squares(grad, strips, block, ahead);
    RowValues<decltype(strips)::count> scales;
    fill_row_scales(strips, row_scales, scales);
    sum_scaled_squares(grad, strips, block, scales, scaled_col_sums);
  });
}

template <int kCount, class G, class M>
void update_momentum_strips(const G* grad, M* exp_avg, Strips<kCount> strips, const Block block,
                            const MomentumSweep& shared_sweep) {
  const MomentumSweep sweep = shared_sweep;  // a copy, which the stores below cannot alias
  const int64_t stride = block.stride, gap = strips.gap * stride;
  RowValues<kCount> row_scale;
  fill_row_scales(strips, shared_sweep.row_scales, row_scale);
  uint32_t row_bits[kCount][kLanes];
  for (int n = 0; n < kCount; ++n) write(row_bits[n], momentum_noise(sweep.row_key, strips.top(n)));

  sum_by_row(strips, block, [&](int row, Range segment, Octet* sums) BASALT_LAMBDA {
    const G* g = grad + (strips.first + row) * stride;
    M* m = exp_avg + (strips.first + row) * stride;
    for_runs<M>(segment, [&](Range run) BASALT_LAMBDA {
      const auto run_scale = [&](int n) BASALT_LAMBDA -> float& {
        return sweep.m_scales[scale_index(strips.top(n) + row, run.begin, stride)];
      };
      // An int8 run waits here until its largest value, and so its new scale, is known.
      alignas(kLineBytes) float unrounded[kCount][kScaleCols];
      Floats scale[kCount], m_scale[kCount];
      Words row_word[kCount], most[kCount] = {};
      for (int n = 0; n < kCount; ++n) {
        scale[n] = splat(row_scale[n][row]);
        m_scale[n] = splat(kHasScales<M> ? run_scale(n) : 1.0f);
        row_word[n] = splat_word(row_bits[n][row]);
      }
      const auto random = [&](int n, int64_t j) BASALT_LAMBDA {
        return row_word[n] ^ to_bits(load(sweep.col_noise + j));
      };
      for_vectors(run, [&](int64_t j, auto lanes) BASALT_LAMBDA {
        const Floats col = load(sweep.col_scale + j);
        Floats next[kCount], squares[kCount];
        for (int n = 0; n < kCount; ++n) {
          sweep.ahead.fetch((strips.first + row) * stride + n * gap + j);
          // In this order: beside zero rows and columns, the product of the two scales overflows.
          const Floats update = load_stream(g + n * gap + j, lanes) * scale[n] * col;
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
            most[n] = max_magnitudes(most[n], next[n]);
          } else {
            store_momentum(m + n * gap + j, next[n], random(n, j), lanes);
          }
        }
      });
      if constexpr (kHasScales<M>) {
        for (int n = 0; n < kCount; ++n) {
          const RunScales scales = prepare_run(unrounded[n], run.size(), most[n]);
          run_scale(n) = first_lane(scales.scale), scale[n] = scales.to_fixed_point;
        }
        for_vectors(run, [&](int64_t j, auto lanes) BASALT_LAMBDA {
          Words bits[kCount];
          for (int n = 0; n < kCount; ++n) bits[n] = random(n, j);
          for (int n = 0; n < kCount; ++n) {
            store_codes(m + n * gap + j, load(unrounded[n] + (j - run.begin)), scale[n], bits[n],
                        lanes);
          }
        });
      }
    });
  });
}

// Moves the momentum towards the update, g * row scale * column scale, and sums the squared
// residual by row and by column.
template <class G, class M>
void update_momentum_block(const G* grad, M* exp_avg, const Block block,
                           const MomentumSweep& sweep) {
  for_strips<kStrips>(block.rows, kLanes, [&](auto strips) {
    update_momentum_strips(grad, exp_avg, strips, block, sweep);
  });
}

}  // namespace basalt::BASALT_ISA
