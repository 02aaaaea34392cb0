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
    const auto start = [&](Group& group, int at, int filters) BASALT_LAMBDA {
      if (!job_.grad_channels_last) fetch_ahead(job_.grad, first + at, width());
      fetch_factors_ahead(first + at);
      second_moments(group, first + at, filters, g + at * width());
      // This turns a column sum that overflowed into NaN, so that the step sees it.
      update_scales(group, splat(1.0f) + sum(group.by_col, cols()) * zeros());
    };
    const auto finish = [&](Group& group, int at, int filters) BASALT_LAMBDA {
      for_elements([&](int k, int i, int j) BASALT_LAMBDA {
        group.x[k] = group.x[k] * group.by_row[i] * group.by_col[j];
      });
      // Only the norm is wanted, so whole octets of filters need not be transposed back.
      float* out = updates + at * width();
      if (filters % kOctet) scatter(out, width(), group.x);
      for (int n = 0; n < kLanes / kOctet && n < filters / kOctet; ++n) {
        for (int k = 0; k < width(); ++k)
          store(out + (n * width() + k) * kOctet, octet(group.x[k], n));
      }
    };
    pipeline(count, start, finish);
  }

  float check_state(int64_t first, int count) const {
    return nan_unless_finite(job_.res_row + first * rows(), count * rows()) +
           nan_unless_finite(job_.res_col + first * cols(), count * cols());
  }

  void advance(int64_t first, int count, Floats clip, const float* g, float* m, float* step) const {
    const auto start = [&](Group& group, int at, int filters) BASALT_LAMBDA {
      if (!job_.grad_channels_last) fetch_ahead(job_.grad, first + at, width());
      fetch_factors_ahead(first + at);
      second_moments(group, first + at, filters, g + at * width());
      store_factors(group, job_.sq_row, job_.sq_col, first + at, filters);
      update_scales(group, clip);
    };
    const auto move_momentum = [&](Group& group, int at, int filters) BASALT_LAMBDA {
      fetch_ahead(job_.exp_avg, first + at, width());
      Floats next[kMostSize];
      gather_some<kMostSize>(m + at * width(), width(), filters, next);
      for_elements([&](int k, int i, int j) BASALT_LAMBDA {
        const Floats update = group.x[k] * group.by_row[i] * group.by_col[j];
        next[k] = momentum_(next[k], update);
        group.x[k] = update - next[k];
      });
      scatter_some<kMostSize>(m + at * width(), width(), filters, next);
      step_scales(group, first + at, filters);
    };
    const auto finish = [&](Group& group, int at, int) BASALT_LAMBDA {
      if (!job_.param_channels_last) fetch_ahead(job_.param, first + at, width());
      Floats steps[kMostSize];
      for_elements([&](int k, int i, int j)
                       BASALT_LAMBDA { steps[k] = group.by_row[i] * group.by_col[j]; });
      scatter(step + at * width(), width(), steps);
    };
    pipeline(count, start, move_momentum, finish);
  }

 private:
  static constexpr int kMostSide = kSide ? kSide : kMaxFilterSize;
  static constexpr int kMostSize = kSide ? kSide * kSide : kMaxFilterSize;

  // A filter in each lane: its gradient or residual, and a value for each row and column.
  struct Group {
    Floats x[kMostSize], by_row[kMostSide], by_col[kMostSide];
  };

  int rows() const { return kSide ? kSide : rows_; }
  int cols() const { return kSide ? kSide : cols_; }

  // Calls each stage(group, first filter, filters) in turn on each group of a chunk. A stage ends
  // with roots and divisions, which are slow. So the next stage runs one group behind, and the
  // processor has other work while it waits for them. A larger filter has enough work of its own.
  template <class... Stages>
  BASALT_INLINE static void pipeline(int count, Stages... stages) {
    constexpr int kLag = kSide ? 1 : 0, kDepth = kLag * (int(sizeof...(stages)) - 1);
    constexpr unsigned kGroups = kSide ? 4 : 1;
    static_assert(kDepth < kGroups);
    Group groups[kGroups];
    for (int newest = 0; (newest - kDepth) * kLanes < count; ++newest) {
      int index = newest;
      const auto run = [&](auto stage) BASALT_LAMBDA {
        const int at = index * kLanes;
        if (at >= 0 && at < count)
          stage(groups[unsigned(index) % kGroups], at, int(smaller(count - at, kLanes)));
        index -= kLag;
      };
      (run(stages), ...);
    }
  }

  // Calls body(element, row, column) for each element of a filter.
  template <class Body>
  BASALT_INLINE void for_elements(Body body) const {
    const int height = rows(), length = cols();
    for (int i = 0; i < height; ++i) {
      for (int j = 0; j < length; ++j) body(i * length + j, i, j);
    }
  }

  // Chunks are read in bursts; asking for the next one meanwhile keeps the memory busy.
  BASALT_INLINE void fetch_ahead(Data data, int64_t filter, int size) const {
    const int64_t bytes = size * size_of(data.dtype);
    prefetch(data.at, (filter + 2 * span_records(width())) * bytes, kLanes * bytes);
  }

  BASALT_INLINE void fetch_factors_ahead(int64_t filter) const {
    fetch_ahead({job_.sq_row}, filter, rows()), fetch_ahead({job_.sq_col}, filter, cols());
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

  BASALT_INLINE Floats row_squares(const Group& group, int i) const {
    return sum_squares(group.x + i * cols(), cols(), 1);
  }
  BASALT_INLINE Floats col_squares(const Group& group, int j) const {
    return sum_squares(group.x + j, rows(), cols());
  }

  BASALT_INLINE void load_factors(Group& group, const float* row, const float* col, int64_t first,
                                  int filters) const {
    gather_some<kMostSide>(row + first * rows(), rows(), filters, group.by_row);
    gather_some<kMostSide>(col + first * cols(), cols(), filters, group.by_col);
  }

  BASALT_INLINE void store_factors(const Group& group, float* row, float* col, int64_t first,
                                   int filters) const {
    scatter_some<kMostSide>(row + first * rows(), rows(), filters, group.by_row);
    scatter_some<kMostSide>(col + first * cols(), cols(), filters, group.by_col);
  }

  // Loads the gradient, and works out the new second moments.
  BASALT_INLINE void second_moments(Group& group, int64_t first, int filters,
                                    const float* g) const {
    Floats *r = group.by_row, *c = group.by_col;
    gather_some<kMostSize>(g, width(), filters, group.x);
    load_factors(group, job_.sq_row, job_.sq_col, first, filters);
    for (int i = 0; i < rows(); ++i) r[i] = row_moment_(r[i], row_squares(group, i));
    for (int j = 0; j < cols(); ++j) c[j] = col_moment_(c[j], col_squares(group, j));
  }

  // Turns the second moments into the scales that make the gradient the update, times `factor`.
  BASALT_INLINE void update_scales(Group& group, Floats factor) const {
    Floats *r = group.by_row, *c = group.by_col;
    const Floats gain = sqrt(sum(r, rows()) * per_row_) * factor;
    for (int i = 0; i < rows(); ++i) r[i] = inverse_sqrt(r[i]);
    for (int j = 0; j < cols(); ++j) c[j] = gain / sqrt(c[j]);
  }

  // ApplyCamePart4, from the residual up to the two factors of each element's step. The instability
  // is a sum of squares, so every sign in the formula is 1.
  BASALT_INLINE void step_scales(Group& group, int64_t first, int filters) const {
    Floats *r = group.by_row, *c = group.by_col;
    load_factors(group, job_.res_row, job_.res_col, first, filters);
    const Floats sum_r = sum(r, rows());
    Floats all_squares = zeros();
    for (int i = 0; i < rows(); ++i) {
      const Floats squares = row_squares(group, i);
      all_squares = all_squares + squares;
      r[i] = part4_.r_out(r[i], row_instability_(squares));
    }
    const Floats denom = part4_.denom(sum_r, instability_(all_squares));
    for (int j = 0; j < cols(); ++j)
      c[j] = part4_.c_out(c[j], col_instability_(col_squares(group, j)));
    store_factors(group, job_.res_row, job_.res_col, first, filters);
    for (int j = 0; j < cols(); ++j) c[j] = part4_.col_step(c[j]);
    for (int i = 0; i < rows(); ++i) r[i] = part4_.row_step(r[i] / denom);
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
