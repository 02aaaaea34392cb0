// A batch of tiny matrices, such as a convolution's filters. A row of three would leave most lanes
// idle, so each lane takes a filter of its own.
#pragma once

#include <initializer_list>

#include "kernels/chunks.h"
#include "simd/transpose.h"

namespace basalt::BASALT_ISA {

// kSide is the side of a square filter, so that its loops unroll, or 0 for any other shape.
template <int kSide>
class Filters {
 public:
  explicit Filters(const Job& job)
      : job_(job),
        row_moment_(job.options, job.cols),
        col_moment_(job.options, job.rows),
        momentum_(job.options),
        row_instability_(job.options, job.cols),
        col_instability_(job.options, job.rows),
        instability_(job.options, job.rows * job.cols),
        part4_(part4_formula(job)),
        per_row_(splat(1.0f / float(job.rows))) {}

  int width() const { return rows() * cols(); }

  void updates(int64_t first, int count, const float* g, float* updates) const {
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      fetch_ahead(job_.grad, first + at, width());
      Floats u[kMostSize], r[kMostSide], c[kMostSide];
      gather(g + at * width(), width(), u, lanes);
      second_moments(first + at, u, r, c, lanes);
      // This turns a column sum that overflowed into NaN, so that the step sees it.
      precondition(u, r, c, splat(1.0f) + sum(c, cols()) * zeros());
      // Only the norm is wanted, so whole octets of filters need not be transposed back.
      float* out = updates + at * width();
      if (lanes.count % kOctet) scatter(out, width(), u, lanes);
      for (int n = 0; n < lanes.count / kOctet; ++n) {
        for (int k = 0; k < width(); ++k) store(out + (n * width() + k) * kOctet, octet(u[k], n));
      }
    });
  }

  float check_state(int64_t first, int count) const {
    return nan_unless_finite(job_.res_row + first * rows(), count * rows()) +
           nan_unless_finite(job_.res_col + first * cols(), count * cols());
  }

  void advance(int64_t first, int count, Floats clip, const float* g, float* m, float* step) const {
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      const int64_t filter = first + at;
      for (Data data : {job_.grad, job_.exp_avg, job_.param}) fetch_ahead(data, filter, width());
      Floats u[kMostSize], next[kMostSize], r[kMostSide], c[kMostSide];
      gather(g + at * width(), width(), u, lanes);
      second_moments(filter, u, r, c, lanes);
      scatter(job_.sq_row + filter * rows(), rows(), r, lanes);
      scatter(job_.sq_col + filter * cols(), cols(), c, lanes);
      precondition(u, r, c, clip);

      gather(m + at * width(), width(), next, lanes);
      for (int k = 0; k < width(); ++k) {
        next[k] = momentum_(next[k], u[k]);
        u[k] = u[k] - next[k];
      }
      scatter(m + at * width(), width(), next, lanes);

      steps(filter, u, lanes);
      scatter(step + at * width(), width(), u, lanes);
    });
  }

 private:
  static constexpr int kMostSide = kSide ? kSide : kMaxFilterSize;
  static constexpr int kMostSize = kSide ? kSide * kSide : kMaxFilterSize;

  int rows() const { return kSide ? kSide : int(job_.rows); }
  int cols() const { return kSide ? kSide : int(job_.cols); }

  // Chunks are read in bursts; asking for the next one meanwhile keeps the memory busy.
  BASALT_INLINE static void fetch_ahead(Data data, int64_t filter, int width) {
    const int64_t bytes = size_of(data.dtype);
    prefetch(data.at, (filter * width + 2 * kSpanFloats) * bytes, kLanes * width * bytes);
  }

  BASALT_INLINE static Floats sum(const Floats* values, int count) {
    Floats result = zeros();
    for (int k = 0; k < count; ++k) result = result + values[k];
    return result;
  }

  BASALT_INLINE void sum_squares(const Floats* x, Floats* by_row, Floats* by_col) const {
    for (int i = 0; i < rows(); ++i) {
      for (int j = 0; j < cols(); ++j) {
        const Floats square = x[i * cols() + j] * x[i * cols() + j];
        by_row[i] = j ? by_row[i] + square : square;
        by_col[j] = i ? by_col[j] + square : square;
      }
    }
  }

  template <class Lanes>
  BASALT_INLINE void second_moments(int64_t filter, const Floats* g, Floats* r, Floats* c,
                                    Lanes lanes) const {
    Floats by_row[kMostSide], by_col[kMostSide];
    sum_squares(g, by_row, by_col);
    gather(job_.sq_row + filter * rows(), rows(), r, lanes);
    gather(job_.sq_col + filter * cols(), cols(), c, lanes);
    for (int i = 0; i < rows(); ++i) r[i] = row_moment_(r[i], by_row[i]);
    for (int j = 0; j < cols(); ++j) c[j] = col_moment_(c[j], by_col[j]);
  }

  // Turns the gradient into the update, times `factor`. Uses up r and c.
  BASALT_INLINE void precondition(Floats* g, Floats* r, Floats* c, Floats factor) const {
    const Floats gain = sqrt(sum(r, rows()) * per_row_) * factor;
    for (int i = 0; i < rows(); ++i) r[i] = inverse_sqrt(r[i]);
    for (int j = 0; j < cols(); ++j) c[j] = gain / sqrt(c[j]);
    for (int i = 0; i < rows(); ++i) {
      for (int j = 0; j < cols(); ++j) g[i * cols() + j] = g[i * cols() + j] * r[i] * c[j];
    }
  }

  // ApplyCamePart4 up to each element's step, which replaces the residual in x. The factors are
  // sums of squares, so every sign in the formula is 1.
  template <class Lanes>
  BASALT_INLINE void steps(int64_t filter, Floats* x, Lanes lanes) const {
    Floats by_row[kMostSide], by_col[kMostSide], r[kMostSide], c[kMostSide];
    float *res_row = job_.res_row + filter * rows(), *res_col = job_.res_col + filter * cols();
    sum_squares(x, by_row, by_col);
    gather(res_row, rows(), r, lanes);
    gather(res_col, cols(), c, lanes);
    const Floats denom = part4_.denom(sum(r, rows()), instability_(sum(by_row, rows())));
    for (int i = 0; i < rows(); ++i) r[i] = part4_.r_out(r[i], row_instability_(by_row[i]));
    for (int j = 0; j < cols(); ++j) c[j] = part4_.c_out(c[j], col_instability_(by_col[j]));
    scatter(res_row, rows(), r, lanes);
    scatter(res_col, cols(), c, lanes);
    for (int i = 0; i < rows(); ++i) r[i] = part4_.row_step(r[i] / denom);
    for (int j = 0; j < cols(); ++j) c[j] = part4_.col_step(c[j]);
    for (int i = 0; i < rows(); ++i) {
      for (int j = 0; j < cols(); ++j) x[i * cols() + j] = r[i] * c[j];
    }
  }

  const Job& job_;
  const SecondMoment row_moment_, col_moment_;
  const Momentum momentum_;
  const Instability row_instability_, col_instability_, instability_;
  const Part4Formula part4_;
  const Floats per_row_;
};

}  // namespace basalt::BASALT_ISA
