// The phases of a step for one matrix of a parameter.
//
// With R and C the new second moments of rows and columns, the unclipped update is
//     u[i, j] = g[i, j] / sqrt(R[i]) * sqrt(mean(R) / C[j]),
// so its squared norm is mean(R) * sum_j (sum_i g[i, j]^2 / R[i]) / C[j]. R[i] is known as soon as
// row i has been read, so the inner sums (scaled_col_sums) need no second trip to memory.
#pragma once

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
    if (team_.rank != 0) return;
    float* inverse = scratch_;
    for_vectors({0, cols_}, [&](int64_t j, auto lanes) BASALT_LAMBDA {
      const Floats moment = new_col_moment(j, lanes);
      // The second term turns a sum that overflowed into NaN, so that the step sees it.
      store(inverse + j, splat(1.0f) / moment + moment * zeros());
    });
    const float* scaled_sums = job_.scaled_col_sums + col0_;
    const double sum = sum_in_double(
        cols_, [&](int64_t j) BASALT_LAMBDA { return double(scaled_sums[j]) * inverse[j]; });
    const double scale = norm_scale();
    const float mean = job_.sums.grad_mean[index_];
    const float state_check = mean * 0.0f + nan_unless_finite(job_.res_row + row0_, rows_) +
                              nan_unless_finite(job_.res_col + col0_, cols_);
    job_.norms[index_] = mean * sum * double(job_.blocks) / (scale * scale) + state_check;
  }

  void update_momentum(double clip) const {
    float* col_scale = scratch_ + 2 * job_.blocks * job_.pitch;
    float* col_bits = col_scale + job_.pitch;
    const uint64_t key = subkey(momentum_key(job_), uint64_t(index_));
    const Floats gain = splat(float(__builtin_sqrt(double(job_.sums.grad_mean[index_])) * clip));
    for_vectors(my_cols(), [&](int64_t j, auto lanes) BASALT_LAMBDA {
      const Floats moment = new_col_moment(j, lanes);
      store(job_.sq_col + col0_ + j, moment, lanes);
      store(col_scale + j, zeros());  // The padding must not turn a row's sum into NaN.
      store(col_scale + j, gain / sqrt(moment), lanes);
      if (job_.exp_avg.dtype != DType::kFloat32) {
        store(col_bits + j, from_bits(col_noise(subkey(key, 1), j)));
      }
    });
    team_.barrier();

    const MomentumSweep sweep{Momentum(job_.options), col_scale, col_bits, subkey(key, 0),
                              momentum_scales()};
    with_type(job_.grad.dtype, [&](auto* g) {
      with_momentum_type(job_.exp_avg.dtype, [&](auto* m) {
        sweep_momentum(this_matrix(g, job_.grad), this_matrix(m, job_.exp_avg), sweep);
      });
    });

    add_blocks(0, 1.0f, job_.sums.res_cols + col0_);
    if (team_.rank != 0) return;
    job_.sums.res_total[index_] = float(sum_in_double(job_.sums.res_rows + row0_, rows_));
    job_.sums.res_row_total[index_] = float(sum_in_double(job_.res_row + row0_, rows_));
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
    call.m_scales = momentum_scales();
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

  float* momentum_scales() const {
    return job_.exp_avg.dtype == DType::kInt8 ? job_.exp_avg_scale + row0_ * job_.scales_per_row()
                                              : nullptr;
  }

  Range my_cols() const { return team_.share(cols_, kLineFloats); }
  Range block_rows(int64_t block) const { return piece(block, job_.block_size, rows_); }

  // Each block has two rows of scratch for its column sums.
  float* block_sums(int64_t block, int which) const {
    return scratch_ + (2 * block + which) * job_.pitch;
  }

  float* cleared_block_sums(int64_t block, int which) const {
    return static_cast<float*>(
        __builtin_memset(block_sums(block, which), 0, size_t(job_.pitch) * sizeof(float)));
  }

  // Adds this thread's columns of all blocks' sums, in the order of the blocks.
  void add_blocks(int which, float factor, float* out) const {
    const int64_t blocks = job_.blocks;
    for_vectors(my_cols(), [&](int64_t j, auto lanes) BASALT_LAMBDA {
      Floats sum = zeros();
      for (int64_t block = 0; block < blocks; ++block) {
        sum = sum + splat(factor) * load(block_sums(block, which) + j);
      }
      store(out + j, sum, lanes);
    });
  }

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
    const float* sq_row = job_.sq_row + row0_;
    float* grad_rows = job_.sums.grad_rows + row0_;
    const auto row_scale = [=, moment = row_moment_, scale = splat(norm_scale())](
                               int64_t i, auto lanes) BASALT_LAMBDA {
      return scale / sqrt(moment(load(sq_row + i, lanes), load(grad_rows + i, lanes)));
    };
    team_.for_each(job_.blocks, /*backwards=*/false, [&](int64_t index) {
      const Block block{block_rows(index), cols_, rows_are_summed ? nullptr : grad_rows,
                        cleared_block_sums(index, 0)};
      float* scaled_sums = cleared_block_sums(index, 1);
      if (is_narrow(cols_)) {
        return sum_narrow_gradient_block(g, block, row_scale, scaled_sums, thread_scratch_);
      }
      sum_gradient_block(g, block, row_scale, scaled_sums);
    });
  }

  void sweep_gradient(bool rows_are_summed) const {
    with_type(job_.grad.dtype,
              [&](auto* g) { sweep_gradient(this_matrix(g, job_.grad), rows_are_summed); });
    if (!rows_are_summed) add_blocks(0, 1.0f, job_.sums.grad_cols + col0_);
    add_blocks(1, 1.0f / float(larger(job_.blocks, 1)), job_.scaled_col_sums + col0_);
  }

  template <class G, class M>
  void sweep_momentum(const G* g, M* m, const MomentumSweep& sweep) const {
    float* sq_row = job_.sq_row + row0_;
    const float* grad_rows = job_.sums.grad_rows + row0_;
    const auto row_scale = [=, moment = row_moment_](int64_t i, auto lanes) BASALT_LAMBDA {
      const Floats next = moment(load(sq_row + i, lanes), load(grad_rows + i, lanes));
      store(sq_row + i, next, lanes);
      return inverse_sqrt(next);
    };
    // Backwards: what the sweep before read last is still in the cache, and what this one writes
    // last is what the next reads first.
    team_.for_each(job_.blocks, /*backwards=*/true, [&](int64_t index) {
      const Block block{block_rows(index), cols_, job_.sums.res_rows + row0_,
                        cleared_block_sums(index, 0)};
      if constexpr (!kHasScales<M>) {
        if (is_narrow(cols_)) {
          return update_narrow_momentum_block(g, m, block, sweep, row_scale, thread_scratch_);
        }
      }
      update_momentum_block(g, m, block, sweep, row_scale);
    });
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
