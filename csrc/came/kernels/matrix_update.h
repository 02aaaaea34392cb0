// The last two phases for one matrix: its momentum, and then its parameter.
#pragma once

#include "kernels/matrix.h"
#include "kernels/matrix_cuts.h"
#include "kernels/narrow_sweeps.h"
#include "kernels/part4_sweep.h"

namespace basalt::BASALT_ISA {

class MatrixUpdate {
 public:
  explicit MatrixUpdate(const Job& job)
      : job_(job),
        clip_(clip_scale(job)),
        momentum_(job.options),
        row_sum_(job.options, job.global_cols),
        col_sum_(job.options, job.global_rows),
        total_sum_(job.options, job.global_rows * job.global_cols) {}

  void update_momentum(const Matrix& x) const {
    with_type(job_.grad.dtype, [&](auto* g) {
      with_momentum_type(job_.exp_avg.dtype, [&](auto* m) {
        sweep(x, as(g, x.elements(job_.grad).at), as(m, x.elements(job_.exp_avg).at));
      });
    });
    // Each of these sums is one thread's, to keep its order.
    if (x.team.rank == 0) *x.sums.res_total = float(sum_in_double(x.sums.res_rows, job_.rows));
    if (x.team.rank == x.team.size - 1) {
      *x.sums.res_row_total = float(sum_in_double(x.res_row, job_.rows));
    }
  }

  void update_parameter(const Matrix& x) const {
    // The same shares as the operator takes, so that no thread waits in between.
    finish_sums(x.sums.res_rows, x.my_rows(), row_sum_);
    finish_sums(x.sums.res_cols, x.my_cols(), col_sum_);

    Part4 call;
    call.rows = job_.rows, call.cols = job_.cols;
    call.global_rows = job_.global_rows, call.global_cols = job_.global_cols;
    call.param_in = call.param_out = x.elements(job_.param);
    call.m = x.elements(job_.exp_avg), call.m_scales = x.momentum_scales(0);
    call.r_in = call.r_out = {x.res_row};
    call.c_in = call.c_out = {x.res_col};
    call.weight_decay = float(job_.options.weight_decay);
    call.lr = float(job_.options.lr), call.beta3 = float(job_.options.beta3);
    call.sum_u_r = x.sums.res_rows, call.sum_u_c = x.sums.res_cols;
    call.sum_u_rc = first_lane(total_sum_(splat(*x.sums.res_total)));
    call.has_sum_r = true, call.sum_r = *x.sums.res_row_total;
    call.stochastic = rounds_randomly(job_);
    call.noise_key = rounding_key(job_, Rounded::kWeights, x.index);
    call.ahead = x.ahead(job_.pairs_phases() ? x.next(job_.exp_avg) : job_.next_grad);
    run_part4(call, x.scratch, x.team);
  }

 private:
  static constexpr int kRowNoise = 0, kColNoise = 1;

  uint64_t noise_key(const Matrix& x, int axis) const {
    return rounding_key(job_, Rounded::kMomentum, 2 * x.index + axis);
  }

  // Updates the second moments of some columns, and writes their scales and their noise.
  void update_cols(const Matrix& x, Range cols, float* col_scale, float* col_bits) const {
    const Floats gain = splat(float(__builtin_sqrt(double(*x.sums.grad_mean)) * clip_));
    for_vectors(cols, [&](int64_t j, auto lanes) BASALT_LAMBDA {
      const Floats moment = x.new_col_moment(j, lanes);
      store(x.sq_col + j, moment, lanes);
      // The padding is zero, so that it cannot turn a row's sum into NaN.
      store(col_scale + (j - cols.begin), zero_unused(gain / sqrt(moment), lanes));
    });
    if (job_.exp_avg.dtype == DType::kFloat32) return;
    const uint64_t key = noise_key(x, kColNoise);
    for (int64_t j = cols.begin; j < cols.end; j += kLanes) {
      store(col_bits + (j - cols.begin), from_bits(momentum_noise(key, j)));
    }
  }

  template <class G, class M>
  void sweep(const Matrix& x, const G* g, M* m) const {
    const RowScales scales{x.row_moment, splat(1.0f), x.sq_row, x.sums.grad_rows};
    const uint64_t row_key = noise_key(x, kRowNoise);
    if (job_.segments > 1) {
      const ColumnSegments segments(job_, x.scratch, x.team);
      segments.sweep(x.sums.res_rows, x.sums.res_cols, [&](Block block, int64_t col) {
        alignas(kLineBytes) float col_scale[kSegmentCols], col_bits[kSegmentCols];
        update_cols(x, {col, col + block.cols}, col_scale, col_bits);
        update_momentum_block(
            g + col, m + col, block,
            {momentum_, scales, col_scale, col_bits, row_key, x.momentum_scales(col), {}});
      });
      scales.store_moments(x.my_rows());
      return;
    }
    const RowBlocks blocks(job_, x.scratch, x.team);
    float *col_scale = blocks.shared_row(0), *col_bits = blocks.shared_row(1);
    const Range mine = x.my_cols();
    update_cols(x, mine, col_scale + mine.begin, col_bits + mine.begin);
    x.team.barrier();
    const MomentumSweep shared{momentum_,
                               scales,
                               col_scale,
                               col_bits,
                               row_key,
                               x.momentum_scales(0),
                               x.ahead(x.elements(job_.param))};
    // Backwards: what the sweep before read last is still in the cache, and what this one writes
    // last is what the next reads first.
    blocks.sweep(/*backwards=*/true, x.sums.res_rows, [&](Block block, int64_t) {
      if (is_narrow(job_.cols)) {
        update_narrow_momentum_block(g, m, block, shared, x.thread_scratch);
      } else {
        update_momentum_block(g, m, block, shared);
      }
      scales.store_moments(block.rows);
    });
    blocks.add_col_sums(0, 1.0f, x.sums.res_cols);
  }

  static void finish_sums(float* sums, Range range, const OperatorSum operator_sum) {
    for_vectors(range, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      store(sums + at, operator_sum(load(sums + at, lanes)), lanes);
    });
  }

  const Job& job_;
  const double clip_;
  const Momentum momentum_;
  const OperatorSum row_sum_, col_sum_, total_sum_;
};

}  // namespace basalt::BASALT_ISA
