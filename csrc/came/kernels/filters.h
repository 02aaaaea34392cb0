// A batch of tiny matrices, such as a convolution's filters. A row of three would leave most lanes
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
        row_moment_(second_moment(job.options, job.cols)),
        col_moment_(second_moment(job.options, job.rows)),
        row_instability_(instability(job.options, job.cols)),
        col_instability_(instability(job.options, job.rows)),
        momentum_(job.options),
        lr_(splat(float(job.options.lr))),
        per_row_(splat(1.0f / float(job.rows))) {}

  float squared_norm(int64_t first, int count, const float* g) const {
    Octet norm{};
    in_whole_groups(first, count, g, nullptr, [&](const Arrays& arrays, int at, int filters) {
      norm = add_squared_norms(norm, arrays, first + at, filters);
    });
    return total<float>(norm);
  }

  void advance(int64_t first, int count, Floats clip, const float* g, float* m, float* step) const {
    in_whole_groups(first, count, g, m, [&](const Arrays& arrays, int at, int filters) {
      advance_groups(arrays, first + at, filters, clip, step + at * width());
    });
  }

 private:
  static constexpr int kMostSide = kSide ? kSide : kMaxFilterSide;
  static constexpr int kMostSize = kSide ? kSide * kSide : kMaxFilterSize;

  // Where the gradient and the state of some filters lie.
  struct Arrays {
    const float* g;
    float *m, *sq_row, *sq_col, *res_row, *res_col;
  };

  int rows() const { return known(rows_); }
  int cols() const { return known(cols_); }
  int width() const { return rows() * cols(); }

  BASALT_INLINE static int known(int side) {
    if (side < 2) __builtin_unreachable();  // such a matrix is a line
    return kSide ? kSide : side;
  }

  // The terms are (g / R) * (g * mean(R) / C), which need no root.
  __attribute__((noinline)) Octet add_squared_norms(Octet norm, const Arrays arrays, int64_t first,
                                                    int64_t count) const {
    const Lookahead grad = next_chunk(job_, job_.grad, first, job_.grad_channels_last);
    for (int64_t at = 0; at < count; at += kLanes) {
      grad.fetch(at * width(), kLanes * width());
      fetch_factors_ahead(arrays, at);
      Floats x[kMostSize], r[kMostSide], c[kMostSide];
      gather(arrays.g + at * width(), width(), x);
      blend(x, row_moment_, col_moment_, arrays.sq_row + at * rows(), arrays.sq_col + at * cols(),
            r, c);
      const Floats mean = sum(r, rows()) * per_row_;
      // This turns a column's sum that overflowed into NaN, so that the step sees it.
      Floats terms = sum(c, cols()) * zeros();
      for (int i = 0; i < rows(); ++i) r[i] = splat(1.0f) / r[i];
      for (int j = 0; j < cols(); ++j) c[j] = mean / c[j];
      for (int i = 0; i < rows(); ++i) {
        const Floats* row = x + i * cols();
        Floats row_terms = (row[0] * r[i]) * (row[0] * c[0]);
        for (int j = 1; j < cols(); ++j) row_terms = row_terms + (row[j] * r[i]) * (row[j] * c[j]);
        terms = terms + row_terms;
      }
      norm = accumulate(norm, terms);
    }
    return norm;
  }

  __attribute__((noinline)) void advance_groups(const Arrays arrays, int64_t first, int64_t count,
                                                Floats clip, float* step) const {
    const Lookahead grad = next_chunk(job_, job_.grad, first, job_.grad_channels_last);
    const Lookahead param = next_chunk(job_, job_.param, first, job_.param_channels_last);
    const Lookahead exp_avg = next_chunk(job_, job_.exp_avg, first);
    for (int64_t at = 0; at < count; at += kLanes) {
      const int64_t element = at * width(), row = at * rows(), col = at * cols();
      grad.fetch(element, kLanes * width());
      Floats x[kMostSize], next[kMostSize], r[kMostSide], c[kMostSide];
      gather(arrays.g + element, width(), x);
      blend(x, row_moment_, col_moment_, arrays.sq_row + row, arrays.sq_col + col, r, c);
      fetch_factors_ahead(arrays, at);
      scatter(arrays.sq_row + row, rows(), r);
      scatter(arrays.sq_col + col, cols(), c);
      to_scales(r, c, clip);

      exp_avg.fetch(element, kLanes * width());
      gather(arrays.m + element, width(), next);
      for_elements([&](int k, int i, int j) BASALT_LAMBDA {
        const Floats update = x[k] * r[i] * c[j];
        next[k] = momentum_(next[k], update);
        x[k] = update - next[k];
      });
      scatter(arrays.m + element, width(), next);

      param.fetch(element, kLanes * width());
      blend(x, row_instability_, col_instability_, arrays.res_row + row, arrays.res_col + col, r,
            c);
      scatter(arrays.res_row + row, rows(), r);
      scatter(arrays.res_col + col, cols(), c);
      to_scales(r, c, lr_);
      for_elements([&](int k, int i, int j) BASALT_LAMBDA { x[k] = r[i] * c[j]; });
      scatter(step + element, width(), x);
    }
  }

  // Calls body(arrays, first filter, filters) for a chunk's whole groups of kLanes filters, and
  // then for a padded copy of the rest. Without m, the body must change nothing.
  template <class Body>
  BASALT_INLINE void in_whole_groups(int64_t first, int count, const float* g, float* m,
                                     Body body) const {
    const auto from = [&](int at) {
      const int64_t row = (first + at) * rows(), col = (first + at) * cols();
      return Arrays{g + at * width(),   m ? m + at * width() : nullptr,
                    job_.sq_row + row,  job_.sq_col + col,
                    job_.res_row + row, job_.res_col + col};
    };
    const int left = count % kLanes, whole = count - left;
    body(from(0), 0, whole);
    if (left == 0) return;
    alignas(kLineBytes) float elements[2][kLanes * kMostSize], sides[4][kLanes * kMostSide];
    for (float* each : elements) cleared(each, kLanes * width());
    for (float* each : sides) cleared(each, kLanes * larger(rows(), cols()));
    const Arrays rest = from(whole);
    const Arrays copy{elements[0], elements[1], sides[0], sides[1], sides[2], sides[3]};
    __builtin_memcpy(elements[0], rest.g, size_t(left * width()) * sizeof(float));
    copy_state(rest, copy, left, m != nullptr);
    body(copy, whole, kLanes);
    if (m) copy_state(copy, rest, left, true);
  }

  __attribute__((cold)) void copy_state(Arrays from, Arrays to, int filters,
                                        bool with_momentum) const {
    const size_t bytes = size_t(filters) * sizeof(float);
    if (with_momentum) __builtin_memcpy(to.m, from.m, bytes * width());
    __builtin_memcpy(to.sq_row, from.sq_row, bytes * rows());
    __builtin_memcpy(to.sq_col, from.sq_col, bytes * cols());
    __builtin_memcpy(to.res_row, from.res_row, bytes * rows());
    __builtin_memcpy(to.res_col, from.res_col, bytes * cols());
  }

  // Asks for the factors of a later group, so that the memory is busy meanwhile.
  BASALT_INLINE void fetch_factors_ahead(const Arrays& arrays, int64_t at) const {
    constexpr int64_t kAheadBytes = 1536, kGroupBytes = sizeof(Floats);
    prefetch(arrays.sq_row + at * rows(), kAheadBytes, rows() * kGroupBytes);
    prefetch(arrays.sq_col + at * cols(), kAheadBytes, cols() * kGroupBytes);
    prefetch(arrays.res_row + at * rows(), kAheadBytes, rows() * kGroupBytes);
    prefetch(arrays.res_col + at * cols(), kAheadBytes, cols() * kGroupBytes);
  }

  // Calls body(element, row, column) for each element of a filter.
  template <class Body>
  BASALT_INLINE void for_elements(Body body) const {
    for (int i = 0; i < rows(); ++i) {
      for (int j = 0; j < cols(); ++j) body(i * cols() + j, i, j);
    }
  }

  BASALT_INLINE static Floats sum(const Floats* values, int count) {
    Floats result = values[0];
    for (int k = 1; k < count; ++k) result = result + values[k];
    return result;
  }

  // The sum of the squares of `count` values that lie `stride` apart.
  BASALT_INLINE static Floats sum_squares(const Floats* x, int count, int stride) {
    Floats result = x[0] * x[0];
    for (int k = 1; k < count; ++k) result = result + x[k * stride] * x[k * stride];
    return result;
  }

  // Gives the factors of rows and columns, with the squares of x blended in.
  BASALT_INLINE void blend(const Floats* x, const MeanSquare& row_mean, const MeanSquare& col_mean,
                           const float* old_rows, const float* old_cols, Floats* r,
                           Floats* c) const {
    gather(old_rows, rows(), r);
    gather(old_cols, cols(), c);
    for (int i = 0; i < rows(); ++i) r[i] = row_mean(r[i], sum_squares(x + i * cols(), cols(), 1));
    for (int j = 0; j < cols(); ++j) c[j] = col_mean(c[j], sum_squares(x + j, rows(), cols()));
  }

  // Turns factors into scales whose product is gain * sqrt(mean(r) / (r * c)).
  BASALT_INLINE void to_scales(Floats* r, Floats* c, Floats gain) const {
    gain = sqrt(sum(r, rows()) * per_row_) * gain;
    for (int i = 0; i < rows(); ++i) r[i] = inverse_sqrt(r[i]);
    for (int j = 0; j < cols(); ++j) c[j] = gain / sqrt(c[j]);
  }

  const Job& job_;
  const int rows_, cols_;
  const MeanSquare row_moment_, col_moment_, row_instability_, col_instability_;
  const Momentum momentum_;
  const Floats lr_, per_row_;
};

}  // namespace basalt::BASALT_ISA
