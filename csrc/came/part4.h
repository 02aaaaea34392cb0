// One call of ApplyCamePart4 on checked, contiguous operands.
#pragma once

#include "types.h"

namespace basalt {

struct Part4 {
  int64_t rows, cols;  // an empty shard still updates the factor that it has
  int64_t global_rows, global_cols;
  Data param_in, m, r_in, c_in;
  Data param_out, r_out, c_out;  // each is its input, or overlaps no other operand
  const float *sum_u_r, *sum_u_c;
  float weight_decay, lr, beta3, sum_u_rc;
  bool has_sum_r;
  float sum_r;
  const float* m_scales = nullptr;  // for the optimizer's int8 momentum
  // For the optimizer: round a 16-bit param_out up or down at random, from this stream.
  bool stochastic = false;
  uint64_t noise_key = 0;
  Lookahead ahead;
};

constexpr int kSumLanes = 256;

// What the sweep reads for each row and column. Tables are padded to whole cache lines.
struct Part4Tables {
  float *row_sign, *row_step, *row_noise;
  float *col_step, *negated_col_step, *col_noise;
  float* sum_lanes;

  BASALT_INLINE static int64_t floats(int64_t rows, int64_t cols) {
    return 3 * (round_up(rows, kLineFloats) + round_up(cols, kLineFloats)) + kSumLanes;
  }

  BASALT_INLINE static Part4Tables in(float* scratch, int64_t rows, int64_t cols) {
    const int64_t r = round_up(rows, kLineFloats), c = round_up(cols, kLineFloats);
    float* columns = scratch + 3 * r;
    return {scratch,     scratch + r,     scratch + 2 * r, columns,
            columns + c, columns + 2 * c, columns + 3 * c};
  }
};

// Runs the operator on up to `threads` threads.
void apply_came_part4(const Part4& call, int threads);

}  // namespace basalt
