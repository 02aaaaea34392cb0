// A batch of small matrices, such as a convolution's filters. A row of three would leave most lanes
// idle, so each lane takes a filter of its own.
#pragma once

#include "kernels/chunks.h"

namespace basalt::BASALT_ISA {

// kSide is the side of a square filter, so that its loops unroll, or 0 for any other shape.
template <int kSide>
class Filters {
 public:
  explicit Filters(const Job& job)
      : job_(job),
        rows_(int(job.rows)),
        cols_(int(job.cols)),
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
    for_groups(first, count, g, nullptr,
               [&](const Group& group, int at, int filters) BASALT_LAMBDA {
                 if (!job_.grad_channels_last) fetch_ahead(job_.grad, first + at, width());
                 fetch_factors_ahead(first + at, job_.options.skip_nonfinite);
                 Floats u[kMostSize], r[kMostSide], c[kMostSide];
                 second_moments(group, u, r, c);
                 // This turns a column sum that overflowed into NaN, so that the step sees it.
                 precondition(u, r, c, splat(1.0f) + sum(c, cols()) * zeros());
                 // Only the norm is wanted, so whole octets of filters need not be transposed back.
                 float* out = updates + at * width();
                 if (filters % kOctet) scatter(out, width(), u);
                 for (int n = 0; n < kLanes / kOctet && n < filters / kOctet; ++n) {
                   for (int k = 0; k < width(); ++k)
                     store(out + (n * width() + k) * kOctet, octet(u[k], n));
                 }
               });
  }

  float check_state(int64_t first, int count) const {
    return nan_unless_finite(job_.res_row + first * rows(), count * rows()) +
           nan_unless_finite(job_.res_col + first * cols(), count * cols());
  }

  void advance(int64_t first, int count, Floats clip, const float* g, float* m, float* step) const {
    for_groups(first, count, g, m, [&](const Group& group, int at, int) BASALT_LAMBDA {
      if (!job_.grad_channels_last) fetch_ahead(job_.grad, first + at, width());
      Floats u[kMostSize], next[kMostSize], r[kMostSide], c[kMostSide];
      second_moments(group, u, r, c);
      fetch_factors_ahead(first + at, true);
      scatter(group.sq_row, rows(), r);
      scatter(group.sq_col, cols(), c);
      precondition(u, r, c, clip);

      fetch_ahead(job_.exp_avg, first + at, width());
      gather(group.m, width(), next);
      for (int k = 0; k < width(); ++k) {
        next[k] = momentum_(next[k], u[k]);
        u[k] = u[k] - next[k];
      }
      scatter(group.m, width(), next);

      if (!job_.param_channels_last) fetch_ahead(job_.param, first + at, width());
      steps(group, u, r, c);
      scatter(step + at * width(), width(), u);
    });
  }

 private:
  static constexpr int kMostSide = kSide ? kSide : kMaxFilterSide;
  static constexpr int kMostSize = kSide ? kSide * kSide : kMaxFilterSize;

  // Where the gradient and the state of kLanes filters lie.
  struct Group {
    float *g, *m, *sq_row, *sq_col, *res_row, *res_col;
  };

  int rows() const { return kSide ? kSide : rows_; }
  int cols() const { return kSide ? kSide : cols_; }

  // Calls body(group, first filter, filters) for each group of a chunk. A last group of fewer than
  // kLanes filters is a padded copy. Without m, the body must change nothing.
  template <class Body>
  BASALT_INLINE void for_groups(int64_t first, int count, const float* g, float* m,
                                Body body) const {
    alignas(kLineBytes) float elements[2][kLanes * kMostSize], sides[4][kLanes * kMostSide];
    const Group copy{elements[0], elements[1], sides[0], sides[1], sides[2], sides[3]};
    for (int at = 0; at < count; at += kLanes) {
      const int filters = int(smaller(count - at, kLanes));
      const int64_t row = (first + at) * rows(), col = (first + at) * cols();
      const Group group{const_cast<float*>(g) + at * width(),
                        m ? m + at * width() : nullptr,
                        job_.sq_row + row,
                        job_.sq_col + col,
                        job_.res_row + row,
                        job_.res_col + col};
      if (filters < kLanes) {
        for (float* each : elements) cleared(each, kLanes * width());
        for (float* each : sides) cleared(each, kLanes * larger(rows(), cols()));
        __builtin_memcpy(copy.g, group.g, size_t(filters * width()) * sizeof(float));
        copy_state(group, copy, filters, m != nullptr);
      }
      body(filters < kLanes ? copy : group, at, filters);
      if (filters < kLanes && m) copy_state(copy, group, filters, true);
    }
  }

  __attribute__((cold)) void copy_state(Group from, Group to, int filters,
                                        bool with_momentum) const {
    const size_t bytes = size_t(filters) * sizeof(float);
    if (with_momentum) __builtin_memcpy(to.m, from.m, bytes * width());
    __builtin_memcpy(to.sq_row, from.sq_row, bytes * rows());
    __builtin_memcpy(to.sq_col, from.sq_col, bytes * cols());
    __builtin_memcpy(to.res_row, from.res_row, bytes * rows());
    __builtin_memcpy(to.res_col, from.res_col, bytes * cols());
  }

  // Asks for the same filters of the next chunk, so that the memory is busy meanwhile.
  BASALT_INLINE void fetch_ahead(Data data, int64_t filter, int size) const {
    const int64_t bytes = size * size_of(data.dtype);
    prefetch(data.at, (filter + 2 * span_records(width())) * bytes, kLanes * bytes);
  }

  BASALT_INLINE void fetch_factors_ahead(int64_t filter, bool with_instability) const {
    fetch_ahead({job_.sq_row}, filter, rows()), fetch_ahead({job_.sq_col}, filter, cols());
    if (!with_instability) return;
    fetch_ahead({job_.res_row}, filter, rows()), fetch_ahead({job_.res_col}, filter, cols());
  }

  BASALT_INLINE static Floats sum(const Floats* values, int count) {
    Floats result = zeros();
    for (int k = 0; k < count; ++k) result = result + values[k];
    return result;
  }

  // The sum of the squares of `count` values that lie `stride` apart.
  BASALT_INLINE static Floats sum_squares(const Floats* x, int count, int stride) {
    Floats result = x[0] * x[0];
    for (int k = 1; k < count; ++k) result = result + x[k * stride] * x[k * stride];
    return result;
  }

  BASALT_INLINE Floats row_squares(const Floats* x, int i) const {
    return sum_squares(x + i * cols(), cols(), 1);
  }
  BASALT_INLINE Floats col_squares(const Floats* x, int j) const {
    return sum_squares(x + j, rows(), cols());
  }

  // Loads the gradient, and works out the new second moments of rows and columns.
  BASALT_INLINE void second_moments(const Group& group, Floats* g, Floats* r, Floats* c) const {
    gather(group.g, width(), g);
    gather(group.sq_row, rows(), r);
    gather(group.sq_col, cols(), c);
    for (int i = 0; i < rows(); ++i) r[i] = row_moment_(r[i], row_squares(g, i));
    for (int j = 0; j < cols(); ++j) c[j] = col_moment_(c[j], col_squares(g, j));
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

  // ApplyCamePart4 up to each element's step, which replaces the residual in x. The factors, which
  // go through r and c, are sums of squares, so every sign in the formula is 1.
  BASALT_INLINE void steps(const Group& group, Floats* x, Floats* r, Floats* c) const {
    gather(group.res_row, rows(), r);
    gather(group.res_col, cols(), c);
    const Floats sum_r = sum(r, rows());
    Floats all_squares = zeros();
    for (int i = 0; i < rows(); ++i) {
      const Floats squares = row_squares(x, i);
      all_squares = all_squares + squares;
      r[i] = part4_.r_out(r[i], row_instability_(squares));
    }
    const Floats denom = part4_.denom(sum_r, instability_(all_squares));
    for (int j = 0; j < cols(); ++j) c[j] = part4_.c_out(c[j], col_instability_(col_squares(x, j)));
    scatter(group.res_row, rows(), r);
    scatter(group.res_col, cols(), c);
    for (int j = 0; j < cols(); ++j) c[j] = part4_.col_step(c[j]);
    for (int i = 0; i < rows(); ++i) r[i] = part4_.row_step(r[i] / denom);
    for (int i = 0; i < rows(); ++i) {
      for (int j = 0; j < cols(); ++j) x[i * cols() + j] = r[i] * c[j];
    }
  }

  const Job& job_;
  const int rows_, cols_;
  const SecondMoment row_moment_, col_moment_;
  const Momentum momentum_;
  const Instability row_instability_, col_instability_, instability_;
  const Part4Formula part4_;
  const Floats per_row_;
};

}  // namespace basalt::BASALT_ISA
