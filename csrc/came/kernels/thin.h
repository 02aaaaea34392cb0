// Matrices with a single column, or with so few rows that the state for their long side is about
// as large as their weights. Either is a few lines in memory, and the lanes go along those.
//
// All sums across the lines are known on the spot. So the factors of the long side are updated in
// the same loop as the momentum, and nothing is kept for each position between the sweeps.
#pragma once

#include "kernels/chunk_io.h"
#include "kernels/matrix_shares.h"

namespace basalt::BASALT_ISA {

template <int kLines>
class ThinMatrices {
 public:
  explicit ThinMatrices(const Job& job)
      : job_(job),
        is_column_(job.cols == 1),
        length_(job.rows * job.cols / kLines),
        sq_line_(is_column_ ? job.sq_col : job.sq_row),
        sq_long_(is_column_ ? job.sq_row : job.sq_col),
        res_line_(is_column_ ? job.res_col : job.res_row),
        res_long_(is_column_ ? job.res_row : job.res_col),
        line_moment_(second_moment(job.options, length_)),
        long_moment_(second_moment(job.options, kLines)),
        line_instability_(instability(job.options, length_)),
        long_instability_(instability(job.options, kLines)),
        part4_(part4_formula(job)) {}

  // The norm comes from one sweep, as in matrix_norm.h. Products with zero turn state that is not
  // finite into NaN, so that the step sees it.
  void sum_update_squares(int64_t matrix, float* scratch, Team team) const {
    const float scale = norm_scale(job_.options, kLines);
    const auto sums = sum_blocks<2 * kLines + 2>(scratch, team, [&](Range chunk, Octet* octets) {
      sum_gradient(matrix, chunk, splat(scale), octets);
    });
    if (team.rank != 0) return;
    double norm = 0, line_moments = 0, line_res = 0;
    for (int line = 0; line < kLines; ++line) {
      const int64_t at = matrix * kLines + line;
      job_.sums.grad_rows[at] = float(sums[line]);
      const double moment = new_line_moment(at);
      norm += sums[kLines + line] / moment;
      line_moments += moment, line_res += res_line_[at];
    }
    const double long_moments = sums[2 * kLines], long_res = sums[2 * kLines + 1];
    const float mean = float((is_column_ ? long_moments : line_moments) / double(job_.rows));
    job_.sums.grad_mean[matrix] = mean;
    job_.sums.res_row_total[matrix] = float(is_column_ ? long_res : line_res);
    const double check = (line_moments + line_res + long_moments + long_res) * 0;
    job_.norms[matrix] = mean * norm / (double(scale) * scale) + check;
  }

  void update(int64_t matrix, double clip, float* scratch, Team team) const {
    const int64_t first = matrix * kLines;
    const float gain = float(__builtin_sqrt(double(job_.sums.grad_mean[matrix])) * clip);
    float moments[kLines], scales[kLines], res[kLines], steps[kLines];
    for (int line = 0; line < kLines; ++line) {
      moments[line] = new_line_moment(first + line), res[line] = res_line_[first + line];
      scales[line] = gain / __builtin_sqrtf(moments[line]);
    }
    const auto squares = sum_blocks<kLines>(scratch, team, [&](Range chunk, Octet* octets) {
      update_momentum(matrix, chunk, scales, octets);
    });

    double all_squares = 0;
    for (int line = 0; line < kLines; ++line) all_squares += squares[line];
    const Floats row_mean = instability(job_.options, kLines * length_)(
        splat(job_.sums.res_row_total[matrix] / float(job_.rows)), splat(float(all_squares)));
    for (int line = 0; line < kLines; ++line) {
      const Floats factor = line_instability_(splat(res[line]), splat(float(squares[line])));
      steps[line] = first_lane(part4_.row_step(factor / row_mean));
      if (team.rank != 0) continue;
      sq_line_[first + line] = moments[line], res_line_[first + line] = first_lane(factor);
    }
    const Range blocks = team.share(job_.blocks);
    for (int64_t block = blocks.end; block-- > blocks.begin;) {
      for_chunks(block, [&](Range chunk) { update_parameter(matrix, chunk, steps); });
    }
  }

 private:
  static constexpr int64_t kChunk = 4 * kScaleCols;

  template <int kCount>
  struct Totals {
    double values[kCount];

    double operator[](int at) const { return values[at]; }
  };

  float new_line_moment(int64_t at) const {
    return first_lane(line_moment_(splat(sq_line_[at]), splat(job_.sums.grad_rows[at])));
  }

  int64_t element(int64_t matrix, int line, int64_t position) const {
    return (matrix * kLines + line) * length_ + position;
  }

  template <class Body>
  BASALT_INLINE void for_chunks(int64_t block, Body body) const {
    const Range all = piece(block, job_.block_size, length_);
    for (int64_t at = all.begin; at < all.end; at += kChunk) {
      body(Range{at, smaller(at + kChunk, all.end)});
    }
  }

  // Calls body(chunk, octets) for each chunk, and gives every thread the totals of the octets.
  template <int kCount, class Body>
  BASALT_INLINE Totals<kCount> sum_blocks(float* scratch, Team team, Body body) const {
    static_assert(sizeof(Totals<kCount>) <= kLineBytes);
    const Range blocks = team.share(job_.blocks);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      Totals<kCount> sums{};
      for_chunks(block, [&](Range chunk) BASALT_LAMBDA {
        Octet octets[kCount] = {};
        body(chunk, octets);
        for (int n = 0; n < kCount; ++n) sums.values[n] += total<float>(octets[n]);
      });
      write(scratch + block * kLineFloats, sums);
    }
    team.barrier();
    Totals<kCount> sums{};
    for (int64_t block = 0; block < job_.blocks; ++block) {
      const auto terms = read<Totals<kCount>>(scratch + block * kLineFloats);
      for (int n = 0; n < kCount; ++n) sums.values[n] += terms[n];
    }
    return sums;
  }

  // Loads a vector of each line, and returns the new second moments of those positions.
  template <class Lanes>
  BASALT_INLINE static Floats load_gradient(const float* const* g, const float* sq_long,
                                            const MeanSquare& moment, int64_t at, Lanes lanes,
                                            Floats* x) {
    for (int line = 0; line < kLines; ++line) x[line] = load_stream(g[line] + at, lanes);
    Floats squares = x[0] * x[0];
    for (int line = 1; line < kLines; ++line) squares = squares + x[line] * x[line];
    return moment(load_stream(sq_long + at, lanes), squares);
  }

  // The sums are those of g^2 for each line, of g^2 * scale^2 / (the long side's moment) for each
  // line, of those moments, and of the long side's instability.
  BASALT_INLINE void sum_gradient(int64_t matrix, Range chunk, Floats scale, Octet* sums) const {
    alignas(kLineBytes) float buffers[kLines][kChunk];
    const float* g[kLines];
    for (int line = 0; line < kLines; ++line) {
      g[line] =
          widen(job_.grad + element(matrix, line, chunk.begin), int(chunk.size()), buffers[line]);
    }
    const int64_t first = matrix * length_ + chunk.begin;
    const float *sq = sq_long_ + first, *res = res_long_ + first;
    for_vectors({0, chunk.size()}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      Floats x[kLines];
      const Floats moment = load_gradient(g, sq, long_moment_, at, lanes, x);
      const Floats long_scale = zero_unused(scale / sqrt(moment), lanes);
      for (int line = 0; line < kLines; ++line) {
        const Floats scaled = x[line] * long_scale;
        sums[line] = accumulate(sums[line], x[line] * x[line]);
        sums[kLines + line] = accumulate(sums[kLines + line], scaled * scaled);
      }
      sums[2 * kLines] = accumulate(sums[2 * kLines], zero_unused(moment, lanes));
      sums[2 * kLines + 1] = accumulate(sums[2 * kLines + 1], load_stream(res + at, lanes));
    });
  }

  // Also updates both factors of the long side, and sums each line's squared residual.
  BASALT_INLINE void update_momentum(int64_t matrix, Range chunk, const float* line_scales,
                                     Octet* sums) const {
    alignas(kLineBytes) float g_buffers[kLines][kChunk], m_buffers[kLines][kChunk];
    const int count = int(chunk.size());
    const float* g[kLines];
    float* m[kLines];
    for (int line = 0; line < kLines; ++line) {
      const int64_t start = element(matrix, line, chunk.begin);
      g[line] = widen(job_.grad + start, count, g_buffers[line]);
      m[line] = load_momentum_chunk(job_, start, count, m_buffers[line]);
    }
    const int64_t first = matrix * length_ + chunk.begin;
    float *sq = sq_long_ + first, *res = res_long_ + first;
    const Momentum momentum(job_.options);
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      Floats x[kLines], next[kLines], squares = zeros();
      const Floats moment = load_gradient(g, sq, long_moment_, at, lanes, x);
      const Floats long_scale = zero_unused(inverse_sqrt(moment), lanes);
      for (int line = 0; line < kLines; ++line) {
        const Floats update = x[line] * long_scale * splat(line_scales[line]);
        next[line] = momentum(load_stream(m[line] + at, lanes), update);
        const Floats residual = update - next[line];
        squares = squares + residual * residual;
        sums[line] = accumulate(sums[line], residual * residual);
      }
      store(res + at, long_instability_(load_stream(res + at, lanes), squares), lanes);
      store(sq + at, moment, lanes);
      for (int line = 0; line < kLines; ++line) store(m[line] + at, next[line], lanes);
    });
    for (int line = 0; line < kLines; ++line) {
      store_momentum_chunk(job_, element(matrix, line, chunk.begin), count, m[line]);
    }
  }

  void update_parameter(int64_t matrix, Range chunk, const float* line_steps) const {
    alignas(kLineBytes) float long_steps[kChunk], m_buffer[kChunk];
    const int count = int(chunk.size());
    const float* res = res_long_ + matrix * length_ + chunk.begin;
    for (int line = 0; line < kLines; ++line) {
      const int64_t start = element(matrix, line, chunk.begin);
      const Floats line_step = splat(line_steps[line]);
      const Lookahead param(job_.param + start + kChunk / 2), m(job_.exp_avg + start + kChunk / 2);
      update_param(job_, part4_, start, count, job_.param + start,
                   load_momentum_chunk(job_, start, count, m_buffer),
                   [&](int64_t at, auto lanes) BASALT_LAMBDA {
                     param.fetch(at), m.fetch(at);
                     if (line == 0)
                       store(long_steps + at, part4_.col_step(load_stream(res + at, lanes)));
                     return line_step * load(long_steps + at);
                   });
    }
  }

  const Job& job_;
  const bool is_column_;
  const int64_t length_;
  float *const sq_line_, *const sq_long_, *const res_line_, *const res_long_;
  const MeanSquare line_moment_, long_moment_, line_instability_, long_instability_;
  const Part4Formula part4_;
};

}  // namespace basalt::BASALT_ISA
