// The phases of a step for one matrix of a parameter.
//
// With R and C the new second moments of rows and columns, the unclipped update is
//     u[i, j] = g[i, j] / sqrt(R[i]) * sqrt(mean(R) / C[j]),
// so its squared norm is mean(R) * sum_j (sum_i g[i, j]^2 / R[i]) / C[j]. R[i] is known as soon as
// row i has been read, so the inner sums (scaled_col_sums) need no second trip to memory.
#pragma once

#include "kernels/matrix_cuts.h"
#include "kernels/narrow_sweeps.h"
#include "kernels/part4_sweep.h"

namespace basalt::BASALT_ISA {

class Matrix {
 public:
  Matrix(const Job& job, int64_t index, float* scratch, float* thread_scratch, Team team)
      : job_(job),
        team_(team),
        index_(index),
        rows_(job.rows),
        cols_(job.cols),
        row0_(index * job.rows),
        col0_(index * job.cols),
        scratch_(scratch),
        thread_scratch_(thread_scratch),
        row_moment_(job.options, job.global_cols),
        col_moment_(job.options, job.global_rows) {}

  void sum_gradient() const {
    sweep_gradient(/*rows_are_summed=*/false);
    if (team_.rank != 0) return;
    // This shard's share of mean(R). It is linear in the row sums, so the shares add up.
    const Options& o = job_.options;
    const double old = o.beta2 * sum_in_double(job_.sq_row + row0_, rows_);
    const double floor = (1 - o.beta2) * o.grad_eps * double(rows_);
    const double added = (1 - o.beta2) * sum_in_double(job_.sums.grad_rows + row0_, rows_);
    job_.sums.grad_mean[index_] = float(((old + floor) * double(cols_) + added) /
                                        (double(job_.global_rows) * double(job_.global_cols)));
  }

  void sum_update_squares() const {
    // A shard that holds only part of each row learns R only now, and must read g again.
    if (cols_ != job_.global_cols) {
      sweep_gradient(/*rows_are_summed=*/true);
      team_.barrier();
    }
    float* inverse = scratch_;
    for_vectors(my_cols(), [&](int64_t j, auto lanes) BASALT_LAMBDA {
      const Floats moment = new_col_moment(j, lanes),
                   res_col = load(job_.res_col + col0_ + j, lanes);
      // The products with zero turn what is not finite into NaN, so that the step sees it.
      store(inverse + j, splat(1.0f) / moment + (moment * zeros() + res_col * zeros()));
    });
    team_.barrier();
    if (team_.rank != 0) return;
    const float* scaled_sums = job_.scaled_col_sums + col0_;
    const double sum = sum_in_double(
        cols_, [&](int64_t j) BASALT_LAMBDA { return double(scaled_sums[j]) * inverse[j]; });
    const double scale = norm_scale();
    const float mean = job_.sums.grad_mean[index_];
    const float state_check = mean * 0.0f + nan_unless_finite(job_.res_row + row0_, rows_);
    job_.norms[index_] = mean * sum * double(job_.blocks) / (scale * scale) + state_check;
  }

  void update_momentum(double clip) const {
    const float gain = float(__builtin_sqrt(double(job_.sums.grad_mean[index_])) * clip);
    with_type(job_.grad.dtype, [&](auto* g) {
      with_momentum_type(job_.exp_avg.dtype, [&](auto* m) {
        sweep_momentum(this_matrix(g, job_.grad), this_matrix(m, job_.exp_avg), gain);
      });
    });
    // Each of these sums is one thread's, to keep its order.
    if (team_.rank == 0) {
      job_.sums.res_total[index_] = float(sum_in_double(job_.sums.res_rows + row0_, rows_));
    }
    if (team_.rank == team_.size - 1) {
      job_.sums.res_row_total[index_] = float(sum_in_double(job_.res_row + row0_, rows_));
    }
  }

  void update_parameter() const {
    const Options& options = job_.options;
    float *sum_u_r = job_.sums.res_rows + row0_, *sum_u_c = job_.sums.res_cols + col0_;
    // The same shares as the operator takes, so that no thread waits in between.
    finish_sums(sum_u_r, team_.share(rows_, kLineFloats), job_.global_cols);
    finish_sums(sum_u_c, my_cols(), job_.global_rows);
    float sum_u_rc = job_.sums.res_total[index_];
    finish_sums(&sum_u_rc, {0, 1}, job_.global_rows * job_.global_cols);

    Part4 call;
    call.rows = rows_, call.cols = cols_;
    call.global_rows = job_.global_rows, call.global_cols = job_.global_cols;
    call.param_in = call.param_out = job_.param + row0_ * cols_;
    call.m = job_.exp_avg + row0_ * cols_;
    call.m_scales = momentum_scales(0);
    call.r_in = call.r_out = {job_.res_row + row0_};
    call.c_in = call.c_out = {job_.res_col + col0_};
    call.weight_decay = float(options.weight_decay);
    call.lr = float(options.lr), call.beta3 = float(options.beta3);
    call.sum_u_r = sum_u_r, call.sum_u_c = sum_u_c, call.sum_u_rc = sum_u_rc;
    call.has_sum_r = true, call.sum_r = job_.sums.res_row_total[index_];
    call.stochastic = rounds_randomly(job_);
    call.noise_key = subkey(job_.noise_key, uint64_t(index_));
    run_part4(call, scratch_, team_);
  }

 private:
  template <class T>
  T* this_matrix(T* type, Data data) const {
    return as(type, data.at) + row0_ * cols_;
  }

  float* momentum_scales(int64_t first_col) const {
    return job_.exp_avg.dtype == DType::kInt8
               ? job_.exp_avg_scale + scale_index(row0_, first_col, cols_)
               : nullptr;
  }

  uint64_t momentum_noise_key(int axis) const {
    return subkey(subkey(momentum_key(job_), uint64_t(index_)), uint64_t(axis));
  }

  Range my_cols() const { return team_.share(cols_, kLineFloats); }

  template <class Lanes>
  BASALT_INLINE Floats new_col_moment(int64_t j, Lanes lanes) const {
    return col_moment_(load(job_.sq_col + col0_ + j, lanes),
                       load(job_.sums.grad_cols + col0_ + j, lanes));
  }

  // g^2 / R is at most cols / (1 - beta2), but it still counts at 1e-60 in a column that is
  // otherwise zero. This scale puts the top of that range at 2^112, where a block cannot overflow.
  float norm_scale() const {
    return float(0x1p56 * __builtin_sqrt((1 - job_.options.beta2) / double(job_.global_cols)));
  }

  template <class G>
  void sweep_gradient(const G* g, bool rows_are_summed) const {
    float *grad_rows = job_.sums.grad_rows + row0_, *grad_cols = job_.sums.grad_cols + col0_;
    float* scaled_cols = job_.scaled_col_sums + col0_;
    const RowScales scales{row_moment_, splat(norm_scale()), job_.sq_row + row0_, grad_rows};
    if (job_.segments > 1) {
      const ColumnSegments segments(job_, scratch_, team_);
      if (!rows_are_summed) {
        segments.sweep(grad_rows, grad_cols,
                       [&](Block block, int64_t col) { sum_squares_block(g + col, block); });
      }
      segments.sweep(nullptr, scaled_cols, [&](Block block, int64_t col) {
        sum_gradient_block(g + col, block, scales, block.col_sums);
      });
      return;
    }
    const RowBlocks blocks(job_, scratch_, team_);
    blocks.sweep(/*backwards=*/false, rows_are_summed ? nullptr : grad_rows,
                 [&](Block block, int64_t index) {
                   float* scaled_sums = blocks.cleared_col_sums(index, 1);
                   if (is_narrow(cols_))
                     return sum_narrow_gradient_block(g, block, scales, scaled_sums,
                                                      thread_scratch_);
                   sum_gradient_block(g, block, scales, scaled_sums);
                 });
    if (!rows_are_summed) blocks.add_col_sums(0, 1.0f, grad_cols);
    blocks.add_col_sums(1, 1.0f / float(larger(job_.blocks, 1)), scaled_cols);
  }

  void sweep_gradient(bool rows_are_summed) const {
    with_type(job_.grad.dtype,
              [&](auto* g) { sweep_gradient(this_matrix(g, job_.grad), rows_are_summed); });
  }

  // Updates the second moments of some columns, and writes their scales and their noise.
  void update_cols(Range cols, float gain, float* col_scale, float* col_bits) const {
    const uint64_t key = momentum_noise_key(1);
    const bool rounds = job_.exp_avg.dtype != DType::kFloat32;
    for_vectors(cols, [&](int64_t j, auto lanes) BASALT_LAMBDA {
      const Floats moment = new_col_moment(j, lanes);
      const int64_t at = j - cols.begin;
      store(job_.sq_col + col0_ + j, moment, lanes);
      // The padding is zero, so that it cannot turn a row's sum into NaN.
      store(col_scale + at, zero_unused(splat(gain) / sqrt(moment), lanes));
      if (rounds) store(col_bits + at, from_bits(col_noise(key, j)));
    });
  }

  template <class G, class M>
  void sweep_momentum(const G* g, M* m, float gain) const {
    float *res_rows = job_.sums.res_rows + row0_, *res_cols = job_.sums.res_cols + col0_;
    const RowScales scales{row_moment_, splat(1.0f), job_.sq_row + row0_,
                           job_.sums.grad_rows + row0_};
    const auto sweep_with = [&](const float* col_scale, const float* col_bits, int64_t col) {
      return MomentumSweep{
          Momentum(job_.options), scales, col_scale, col_bits, momentum_noise_key(0),
          momentum_scales(col)};
    };
    if (job_.segments > 1) {
      ColumnSegments(job_, scratch_, team_)
          .sweep(res_rows, res_cols, [&](Block block, int64_t col) {
            alignas(kLineBytes) float col_scale[kSegmentCols], col_bits[kSegmentCols];
            update_cols({col, col + block.cols}, gain, col_scale, col_bits);
            update_momentum_block(g + col, m + col, block, sweep_with(col_scale, col_bits, col));
          });
      scales.store_moments(team_.share(rows_));
      return;
    }
    const RowBlocks blocks(job_, scratch_, team_);
    float *col_scale = blocks.shared_row(0), *col_bits = blocks.shared_row(1);
    update_cols(my_cols(), gain, col_scale + my_cols().begin, col_bits + my_cols().begin);
    team_.barrier();
    const MomentumSweep sweep = sweep_with(col_scale, col_bits, 0);
    // Backwards: what the sweep before read last is still in the cache, and what this one writes
    // last is what the next reads first.
    blocks.sweep(/*backwards=*/true, res_rows, [&](Block block, int64_t) {
      if constexpr (kHasScales<M>) {
        update_momentum_block(g, m, block, sweep);
      } else {
        is_narrow(cols_) ? update_narrow_momentum_block(g, m, block, sweep, thread_scratch_)
                         : update_momentum_block(g, m, block, sweep);
      }
      scales.store_moments(block.rows);
    });
    blocks.add_col_sums(0, 1.0f, res_cols);
  }

  void finish_sums(float* sums, Range range, int64_t terms) const {
    const Instability instability(job_.options, terms);
    for_vectors(range, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      store(sums + at, instability(load(sums + at, lanes)), lanes);
    });
  }

  const Job& job_;
  const Team team_;
  const int64_t index_, rows_, cols_, row0_, col0_;
  float *const scratch_, *const thread_scratch_;
  const SecondMoment row_moment_, col_moment_;
};

// Calls body(matrix) for each matrix of the parameter, and returns when all of them are done.
template <class Body>
void for_matrices(const Job& job, float* scratch, Team team, Body body) {
  float* thread_scratch = scratch + team.rank * job.thread_scratch();
  scratch += team.size * job.thread_scratch();
  if (job.splits_by_matrix(team.size)) {
    const Range mine = team.share(job.batch);
    for (int64_t index = mine.begin; index < mine.end; ++index) {
      body(Matrix(job, index, scratch + team.rank * job.matrix_scratch(), thread_scratch, Team{}));
    }
    team.barrier();
  } else {
    for (int64_t index = 0; index < job.batch; ++index) {
      body(Matrix(job, index, scratch, thread_scratch, team));
      team.barrier();
    }
  }
}

}  // namespace basalt::BASALT_ISA
