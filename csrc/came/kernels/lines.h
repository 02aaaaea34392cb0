// A batch of short matrices with one row, or with one column. A line has a second moment and an
// instability for each of its elements, so a chunk of lines is swept flat, as a vector is.
//
// A single row's factor is its own mean, and cancels. A single column's does so only if the state
// is one that steps have made, so the column's elements are scaled by what is left of it.
#pragma once

#include "kernels/chunks.h"
#include "kernels/row_sums.h"

namespace basalt::BASALT_ISA {

template <bool kIsColumn>
class Lines {
 public:
  explicit Lines(const Job& job)
      : job_(job),
        length_(int(job.record_size())),
        sq_line_(kIsColumn ? job.sq_col : job.sq_row),
        sq_long_(kIsColumn ? job.sq_row : job.sq_col),
        res_line_(kIsColumn ? job.res_col : job.res_row),
        res_long_(kIsColumn ? job.res_row : job.res_col),
        line_moment_(second_moment(job.options, length_)),
        long_moment_(second_moment(job.options, 1)),
        line_instability_(instability(job.options, length_)),
        long_instability_(instability(job.options, 1)),
        per_element_(splat(1.0f / float(length_))) {}

  // Products with zero turn a moment that overflowed into NaN, so that the step sees it.
  float squared_norm(int64_t first, int count, const float* g) const {
    alignas(kLineBytes) float squares[kChunkFloats], moments[kChunkFloats], terms[kChunkFloats];
    const float* sq = sq_long_ + first * length_;
    const MeanSquare long_moment = long_moment_;
    const Lookahead res(Data{res_long_ + first * length_});  // for the check that follows
    Octet norm{};
    for_vectors({0, count * length_}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      res.fetch(at);
      const Floats x = load_stream(g + at, lanes);
      const Floats moment = long_moment(load_stream(sq + at, lanes), x * x);
      store(squares + at, x * x);
      if constexpr (kIsColumn) {
        store(moments + at, moment);
        store(terms + at, x / moment * x);
      } else {
        norm = accumulate(norm, x / moment * x + moment * zeros());
      }
    });
    sum_lines(squares, count);
    if constexpr (kIsColumn) sum_lines(moments, count), sum_lines(terms, count);
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      const Floats moment =
          line_moment_(load_stream(sq_line_ + first + at, lanes), load(squares + at, lanes));
      Floats term = moment * zeros();
      if constexpr (kIsColumn)
        term = term + load(moments + at, lanes) * per_element_ / moment * load(terms + at, lanes);
      norm = accumulate(norm, term);
    });
    return total<float>(norm);
  }

  void advance(int64_t first, int count, Floats clip, const float* g, float* m, float* step) const {
    alignas(kLineBytes) float squares[kChunkFloats], factors[kChunkFloats], scales[kChunkFloats];
    const Range elements{0, count * length_};
    float *sq = sq_long_ + first * length_, *res = res_long_ + first * length_;
    const MeanSquare long_moment = long_moment_, long_instability = long_instability_;
    for_vectors(elements, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      const Floats x = load_stream(g + at, lanes);
      const Floats moment = long_moment(load_stream(sq + at, lanes), x * x);
      store(sq + at, moment, lanes);
      store(squares + at, x * x);
      store(step + at, x / sqrt(moment));  // the update waits here
      if constexpr (kIsColumn) store(factors + at, moment);
    });
    update_lines(line_moment_, sq_line_ + first, count, squares, factors, scales);

    const Momentum momentum(job_.options);
    const Floats lr = splat(float(job_.options.lr));
    const Lookahead param(job_.param + first * length_);
    for_vectors(elements, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      param.fetch(at);
      const Floats update = load(step + at) * (kIsColumn ? load(scales + at) * clip : clip);
      const Floats next = momentum(load_stream(m + at, lanes), update), residual = update - next;
      const Floats factor = long_instability(load_stream(res + at, lanes), residual * residual);
      store(m + at, next, lanes);
      store(res + at, factor, lanes);
      store(squares + at, residual * residual);
      store(step + at, lr / sqrt(factor));
      if constexpr (kIsColumn) store(factors + at, factor);
    });
    update_lines(line_instability_, res_line_ + first, count, squares, factors, scales);
    if constexpr (!kIsColumn) return;
    for_vectors(elements, [&](int64_t at, auto) BASALT_LAMBDA {
      store(step + at, load(step + at) * load(scales + at));
    });
  }

 private:
  // Leaves each line's sum at the start of the chunk.
  void sum_lines(float* values, int count) const { sum_rows(values, count, length_, values); }

  // Moves each line's factor towards the mean of its squares. For columns, also gives each element
  // the root of (the mean of the elements' factors / the line's). Uses up squares and factors.
  void update_lines(const MeanSquare mean_square, float* state, int count, float* squares,
                    float* factors, float* scales) const {
    sum_lines(squares, count);
    if constexpr (kIsColumn) sum_lines(factors, count);
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      const Floats factor = mean_square(load_stream(state + at, lanes), load(squares + at, lanes));
      store(state + at, factor, lanes);
      if constexpr (kIsColumn)
        store(factors + at, sqrt(load(factors + at, lanes) * per_element_) / sqrt(factor));
    });
    if constexpr (!kIsColumn) return;
    // Each line overwrites what the one before wrote past its end.
    for (int line = 0, length = length_; line < count; ++line) {
      const Floats scale = splat(factors[line]);
      for (int at = 0; at < length; at += kLanes) store(scales + line * length + at, scale);
    }
    store(scales + count * length_, zeros());
  }

  const Job& job_;
  const int length_;
  float *const sq_line_, *const sq_long_, *const res_line_, *const res_long_;
  const MeanSquare line_moment_, long_moment_, line_instability_, long_instability_;
  const Floats per_element_;
};

}  // namespace basalt::BASALT_ISA
