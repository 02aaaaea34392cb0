// The phases of a step for one matrix of a parameter.
//
// With R and C the new second moments of rows and columns, the unclipped update is
//     u[i, j] = g[i, j] / sqrt(R[i]) * sqrt(mean(R) / C[j]),
// so its squared norm is mean(R) * sum_j (sum_i g[i, j]^2 / R[i]) / C[j]. R[i] is known as soon as
// row i has been read, so the inner sums (scaled_col_sums) need no second trip to memory.
#pragma once

#include "kernels/matrix_sweeps.h"
#include "kernels/part4_sweep.h"

namespace basalt::BASALT_ISA {

class Matrix {
 public:
  Matrix(const Job& job, int64_t index, float* scratch, Team team)
      : job_(job),
        team_(team),
        index_(index),
        rows_(job.rows),
        cols_(job.cols),
        row0_(index * job.rows),
        col0_(index * job.cols),
        scratch_(scratch),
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
    job_.norms[index_] = job_.sums.grad_mean[index_] * sum * double(job_.blocks) / (scale * scale);
  }

  void update_momentum(double clip) const {
    float* col_scale = scratch_ + 2 * job_.blocks * job_.pitch;
    const Floats gain = splat(float(__builtin_sqrt(double(job_.sums.grad_mean[index_])) * clip));
    for_vectors(my_cols(), [&](int64_t j, auto lanes) BASALT_LAMBDA {
      const Floats moment = new_col_moment(j, lanes);
      store(job_.sq_col + col0_ + j, moment, lanes);
      store(col_scale + j, gain / sqrt(moment));
    });
    team_.barrier();

    with_type(job_.grad.dtype, [&](auto* g) {
      if (job_.exp_avg.dtype == DType::kFloat32) {
        sweep_momentum(this_matrix(g, job_.grad), this_matrix<float>(nullptr, job_.exp_avg),
                       col_scale);
      } else {
        sweep_momentum(this_matrix(g, job_.grad), this_matrix<BFloat16>(nullptr, job_.exp_avg),
                       col_scale);
      }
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
  static constexpr int kStrips = 4;

  template <class T>
  T* this_matrix(T* type, Data data) const {
    return as(type, data.at) + row0_ * cols_;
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

  // Calls body(strip, row, lanes) once for each strip, whose rows fit one vector.
  template <int kCount, class Body>
  BASALT_INLINE static void for_row_vectors(Strips<kCount> strips, Body body) {
    for (int n = 0; n < kCount; ++n) {
      const int64_t row = strips.top(n);
      strips.depth == kLanes ? body(n, row, Whole{}) : body(n, row, Part{int(strips.depth)});
    }
  }

  template <class G>
  void sweep_gradient(const G* g, bool rows_are_summed) const {
    // The strips are read twice, so they should fit the first-level cache.
    constexpr int64_t kStripElements = 4096;
    const int64_t depth = smaller(larger(kStripElements / (kStrips * larger(cols_, 1)), 1), kLanes);
    const Floats scale = splat(norm_scale());
    float* grad_rows = job_.sums.grad_rows + row0_;
    team_.for_each(job_.blocks, /*backwards=*/false, [&](int64_t block) {
      float *sums = cleared_block_sums(block, 0), *scaled_sums = cleared_block_sums(block, 1);
      for_strips<kStrips>(block_rows(block), depth, [&](auto strips) {
        RowValues<decltype(strips)::count> values;
        if (!rows_are_summed) sum_squares(g, strips, cols_, values, sums);
        for_row_vectors(strips, [&](int n, int64_t i, auto lanes) BASALT_LAMBDA {
          const Floats row_sums = rows_are_summed ? load(grad_rows + i, lanes) : load(values[n]);
          store(grad_rows + i, row_sums, lanes);
          store(values[n],
                scale / sqrt(row_moment_(load(job_.sq_row + row0_ + i, lanes), row_sums)));
        });
        sum_scaled_squares(g, strips, cols_, values, scaled_sums);
      });
    });
  }

  void sweep_gradient(bool rows_are_summed) const {
    with_type(job_.grad.dtype,
              [&](auto* g) { sweep_gradient(this_matrix(g, job_.grad), rows_are_summed); });
    if (!rows_are_summed) add_blocks(0, 1.0f, job_.sums.grad_cols + col0_);
    add_blocks(1, 1.0f / float(larger(job_.blocks, 1)), job_.scaled_col_sums + col0_);
  }

  template <class G, class M>
  void sweep_momentum(const G* g, M* m, const float* col_scale) const {
    const Momentum momentum(job_.options);
    // Backwards: what the sweep before read last is still in the cache, and what this one writes
    // last is what the next reads first.
    team_.for_each(job_.blocks, /*backwards=*/true, [&](int64_t block) {
      float* sums = cleared_block_sums(block, 0);
      for_strips<kStrips>(block_rows(block), kLanes, [&](auto strips) {
        RowValues<decltype(strips)::count> row_scale, row_sums;
        for_row_vectors(strips, [&](int n, int64_t i, auto lanes) BASALT_LAMBDA {
          float* sq_row = job_.sq_row + row0_ + i;
          const Floats moment =
              row_moment_(load(sq_row, lanes), load(job_.sums.grad_rows + row0_ + i, lanes));
          store(sq_row, moment, lanes);
          store(row_scale[n], inverse_sqrt(moment));
        });
        update_momentum_rows(g, m, strips, cols_, momentum, row_scale, col_scale, row_sums, sums);
        for_row_vectors(strips, [&](int n, int64_t i, auto lanes) BASALT_LAMBDA {
          store(job_.sums.res_rows + row0_ + i, load(row_sums[n]), lanes);
        });
      });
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
  float* const scratch_;
  const SecondMoment row_moment_, col_moment_;
};

// Calls body(matrix) for each matrix of the parameter, and returns when all of them are done.
template <class Body>
void for_matrices(const Job& job, float* scratch, Team team, Body body) {
  if (job.splits_by_matrix(team.size)) {
    const Range mine = team.share(job.batch);
    for (int64_t index = mine.begin; index < mine.end; ++index) {
      body(Matrix(job, index, scratch + team.rank * job.matrix_scratch(), Team{}));
    }
    team.barrier();
  } else {
    for (int64_t index = 0; index < job.batch; ++index) {
      body(Matrix(job, index, scratch, team));
      team.barrier();
    }
  }
}

}  // namespace basalt::BASALT_ISA
