// The first two sweeps over a block of a narrow matrix. They leave the block's squares in a buffer,
// and then add them up by row and by column.
#pragma once

#include "kernels/matrix_sweeps.h"
#include "kernels/narrow_codes.h"

namespace basalt::BASALT_ISA {

BASALT_INLINE bool is_narrow(int64_t cols) {
  return cols > 0 && cols < kNarrowCols && cols != kAdapterRank;
}

// Uses up the squares. The lanes past the last column run on into the next row, and nothing uses
// their sums.
inline void sum_narrow_cols(float* squares, int64_t rows, int cols, float* col_sums) {
  // The strips of for_strips are first added into the first one. The rows left over come last.
  const int64_t gap = rows / kStrips * cols;
  for_vectors({0, gap}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
    Floats sum = load(squares + at);
    for (int n = 1; n < kStrips; ++n) sum = sum + load(squares + n * gap + at);
    store(squares + at, sum, lanes);
  });
  for (int j = 0; j < cols; j += kOctet) {
    Octet sum{};
    for (int64_t at = 0; at < gap; at += cols) sum = sum + read<Octet>(squares + at + j);
    for (int64_t at = kStrips * gap; at < rows * cols; at += cols)
      sum = sum + read<Octet>(squares + at + j);
    store(col_sums + j, sum);
  }
}

// As sum_gradient_block.
template <class G>
void sum_narrow_gradient_block(const G* grad, const Block block, const RowScales row_scale,
                               float* scaled_col_sums, Lookahead ahead, float* squares) {
  const int cols = int(block.cols);
  const int64_t rows = block.rows.size();
  const G* g = grad + block.rows.begin * cols;
  if (block.row_sums) {
    for_vectors({0, rows * cols}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      const Floats x = load_stream(g + at, lanes);
      store(squares + at, x * x);
    });
    sum_rows(squares, rows, cols, block.row_sums + block.rows.begin);
    sum_narrow_cols(squares, rows, cols, block.col_sums);
  }
  const NarrowRows narrow(cols);
  for_vectors({0, rows}, [&](int64_t i, auto group) BASALT_LAMBDA {
    const Floats scale = row_scale(block.rows.begin + i, group);
    narrow.for_group(group.count, [&](int64_t at, Words row, int, auto lanes) BASALT_LAMBDA {
      ahead.fetch((block.rows.begin + i) * cols + at);
      const Floats scaled = load(g + i * cols + at, lanes) * permute(scale, row);
      store(squares + i * cols + at, scaled * scaled);
    });
  });
  sum_narrow_cols(squares, rows, cols, scaled_col_sums);
}

// As update_momentum_block.
template <class G, class M>
void update_narrow_momentum_block(const G* grad, M* exp_avg, const Block block,
                                  const MomentumSweep sweep, float* squares) {
  const int cols = int(block.cols);
  const int64_t first = block.rows.begin, rows = block.rows.size();
  const G* g = grad + first * cols;
  M* m = exp_avg + first * cols;
  const NarrowRows narrow(cols);
  const RepeatedCols col_scale(sweep.col_scale, cols), col_bits(sweep.col_noise, cols);
  for_vectors({0, rows}, [&](int64_t i, auto group) BASALT_LAMBDA {
    const Floats scale = sweep.row_scales(first + i, group);
    const Floats row_bits = from_bits(momentum_noise(sweep.row_key, first + i));
    const auto random = [&](int64_t, Words row, int col) BASALT_LAMBDA {
      return to_bits(permute(row_bits, row)) ^ to_bits(col_bits.from(col));
    };
    const Floats m_scale = kHasScales<M> ? load(sweep.m_scales + first + i, group) : zeros();
    // int8 rows wait here until their largest values, and so their new scales, are known.
    alignas(kLineBytes) float unrounded[kLanes * kNarrowCols];
    narrow.for_group(group.count, [&](int64_t offset, Words row, int col,
                                      auto lanes) BASALT_LAMBDA {
      const int64_t at = i * cols + offset;
      sweep.ahead.fetch(first * cols + at);
      const Floats update = load_stream(g + at, lanes) * permute(scale, row) * col_scale.from(col);
      const Floats next =
          sweep.momentum(load_momentum(m + at, permute(m_scale, row), lanes), update);
      const Floats residual = update - next;
      if constexpr (kHasScales<M>) {
        store(unrounded + offset, next);
      } else {
        store_momentum(m + at, next, random(offset, row, col), lanes);
      }
      store(squares + at, residual * residual);
    });
    if constexpr (kHasScales<M>) {
      store_narrow_runs(m + i * cols, sweep.m_scales + first + i, unrounded, narrow, group, random);
    }
  });
  sum_rows(squares, rows, cols, block.row_sums + first);
  sum_narrow_cols(squares, rows, cols, block.col_sums);
}

}  // namespace basalt::BASALT_ISA
