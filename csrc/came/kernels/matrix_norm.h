// The first two phases for one matrix: the gradient's sums, and from them the update's norm.
//
// With R and C the new second moments of rows and columns, the unclipped update is
//     u[i, j] = g[i, j] / sqrt(R[i]) * sqrt(mean(R) / C[j]),
// so its squared norm is mean(R) * sum_j (sum_i g[i, j]^2 / R[i]) / C[j]. R[i] is known as soon as
// row i has been read, so the inner sums (scaled_col_sums) need no second trip to memory.
#pragma once

#include "kernels/matrix.h"
#include "kernels/matrix_cuts.h"
#include "kernels/narrow_sweeps.h"

namespace basalt::BASALT_ISA {

class MatrixNorm {
 public:
  explicit MatrixNorm(const Job& job)
      : job_(job), scale_(norm_scale(job.options, job.global_cols)) {}

  void sum_gradient(const Matrix& x) const {
    sweep(x, /*rows_are_summed=*/false);
    if (x.team.rank != 0) return;
    // This shard's share of mean(R). It is linear in the row sums, so the shares add up.
    const Options& o = job_.options;
    const double old = o.beta2 * sum_in_double(x.sq_row, job_.rows);
    const double floor = (1 - o.beta2) * o.grad_eps * double(job_.rows);
    const double added = (1 - o.beta2) * sum_in_double(x.sums.grad_rows, job_.rows);
    *x.sums.grad_mean = float(((old + floor) * double(job_.cols) + added) /
                              (double(job_.global_rows) * double(job_.global_cols)));
  }

  // Products with zero turn state that is not finite into NaN, so that the step sees it.
  void sum_update_squares(const Matrix& x) const {
    // A shard that holds only part of each row learns R only now, and must read g again.
    if (job_.cols != job_.global_cols) {
      sweep(x, /*rows_are_summed=*/true);
      x.team.barrier();
    }
    float* inverse = x.scratch;
    for_vectors(x.my_cols(), [&](int64_t j, auto lanes) BASALT_LAMBDA {
      const Floats moment = x.new_col_moment(j, lanes);
      const Floats check = moment * zeros() + load(x.res_col + j, lanes) * zeros();
      store(inverse + j, splat(1.0f) / moment + check);
    });
    x.team.barrier();
    if (x.team.rank != 0) return;
    const double sum = sum_in_double(job_.cols, [&](int64_t j) BASALT_LAMBDA {
      return double(x.scaled_col_sums[j]) * inverse[j];
    });
    const float mean = *x.sums.grad_mean;
    const float check = mean * 0.0f + nan_unless_finite(x.res_row, job_.rows);
    job_.norms[x.index] = mean * sum * double(job_.blocks) / (double(scale_) * scale_) + check;
  }

 private:
  void sweep(const Matrix& x, bool rows_are_summed) const {
    with_type(job_.grad.dtype,
              [&](auto* type) { sweep(x, as(type, x.elements(job_.grad).at), rows_are_summed); });
  }

  template <class G>
  void sweep(const Matrix& x, const G* g, bool rows_are_summed) const {
    const RowScales scales{x.row_moment, splat(scale_), x.sq_row, x.sums.grad_rows};
    if (job_.segments > 1) {
      const ColumnSegments segments(job_, x.scratch, x.team);
      if (!rows_are_summed) {
        segments.sweep(x.sums.grad_rows, x.sums.grad_cols,
                       [&](Block block, int64_t col) { sum_squares_block(g + col, block); });
      }
      segments.sweep(nullptr, x.scaled_col_sums, [&](Block block, int64_t col) {
        sum_gradient_block(g + col, block, scales, block.col_sums, {});
      });
      return;
    }
    const RowBlocks blocks(job_, x.scratch, x.team);
    float* row_sums = rows_are_summed ? nullptr : x.sums.grad_rows;
    const Lookahead ahead =
        x.ahead(job_.pairs_phases() ? x.next(job_.grad) : x.elements(job_.exp_avg));
    blocks.sweep(/*backwards=*/false, row_sums, [&](Block block, int64_t index) {
      float* scaled_sums = blocks.cleared_col_sums(index, 1);
      if (is_narrow(job_.cols)) {
        sum_narrow_gradient_block(g, block, scales, scaled_sums, ahead, x.thread_scratch);
      } else {
        sum_gradient_block(g, block, scales, scaled_sums, ahead);
      }
    });
    if (!rows_are_summed) blocks.add_col_sums(0, 1.0f, x.sums.grad_cols);
    blocks.add_col_sums(1, 1.0f / float(larger(job_.blocks, 1)), x.scaled_col_sums);
  }

  const Job& job_;
  const float scale_;
};

}  // namespace basalt::BASALT_ISA
