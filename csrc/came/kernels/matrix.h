// What the phases of a step know about one matrix of a parameter, and the loop over its matrices.
#pragma once

#include "kernels/came_formula.h"
#include "kernels/matrix_shares.h"

namespace basalt::BASALT_ISA {

struct Matrix {
  const Job& job;
  const Team team;
  float *const scratch, *const thread_scratch;
  const MeanSquare row_moment, col_moment;
  int64_t index = 0;
  // The matrix's own part of the job's arrays.
  float *sq_row = nullptr, *sq_col = nullptr, *res_row = nullptr, *res_col = nullptr;
  Sums sums = {};
  float* scaled_col_sums = nullptr;

  Matrix(const Job& whole, const MatrixShare& share)
      : job(whole),
        team(share.team()),
        scratch(share.scratch()),
        thread_scratch(share.thread_scratch()),
        row_moment(second_moment(job.options, job.global_cols)),
        col_moment(second_moment(job.options, job.global_rows)) {}

  // Moves on to matrix number `next`. The sums that are used up within one pass take the place of
  // matrix number `reused`, which is still in the cache.
  void select(int64_t next, int64_t reused) {
    index = next;
    const int64_t row = index * job.rows, col = index * job.cols;
    sq_row = job.sq_row + row, res_row = job.res_row + row;
    sq_col = job.sq_col + col, res_col = job.res_col + col;
    sums.grad_rows = job.sums.grad_rows + row, sums.grad_cols = job.sums.grad_cols + col;
    sums.grad_mean = job.sums.grad_mean + index;
    sums.res_total = job.sums.res_total + index;
    sums.res_row_total = job.sums.res_row_total + index;
    const int64_t place = job.pairs_phases() ? reused : index;
    sums.res_rows = job.sums.res_rows + place * job.rows;
    sums.res_cols = job.sums.res_cols + place * job.cols;
    scaled_col_sums = job.scaled_col_sums + place * job.cols;
  }

  Data elements(Data tensor) const { return tensor + index * job.rows * job.cols; }

  Data next(Data tensor) const { return elements(tensor) + job.rows * job.cols; }

  // What is fetched for a large matrix, or by another thread, would be gone before it is used.
  Lookahead ahead(Data data) const {
    constexpr int64_t kMostElements = 1 << 16;
    const bool stays = team.size == 1 && job.rows * job.cols <= kMostElements;
    return stays && data.at ? Lookahead(data) : Lookahead();
  }

  // Null unless the momentum is int8.
  float* momentum_scales(int64_t first_col) const {
    if (job.exp_avg.dtype != DType::kInt8) return nullptr;
    return job.exp_avg_scale + index * job.rows * job.scales_per_row() + first_col / kScaleCols;
  }

  Range my_rows() const { return team.share(job.rows, kLineFloats); }
  Range my_cols() const { return team.share(job.cols, kLineFloats); }

  template <class Lanes>
  BASALT_INLINE Floats new_col_moment(int64_t j, Lanes lanes) const {
    return col_moment(load(sq_col + j, lanes), load(sums.grad_cols + j, lanes));
  }
};

// Calls body(matrix) for each matrix of the parameter, and returns when all of them are done.
template <class Body>
void for_matrices(const Job& job, float* scratch, Team team, Body body) {
  const MatrixShare share(job, scratch, team);
  Matrix matrix(job, share);
  share.for_each([&](int64_t index) {
    matrix.select(index, share.first());
    body(matrix);
  });
}

}  // namespace basalt::BASALT_ISA
