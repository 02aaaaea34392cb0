// The two passes over a vector or a batch of small matrices. Neither has sums that span the tensor,
// apart from the norm, so one pass finds that and a second does everything else, a chunk at a time.
//
// A kind of parameter gives, for chunks of its records (elements or matrices):
//   squared_norm(first, count, g)            of the unclipped update; changes no state. It is not
//                                            finite if a second moment is not, or if it overflows.
//   advance(first, count, clip, g, m, step)  updates the state and m, and writes each step
#pragma once

#include "kernels/chunk_io.h"

namespace basalt::BASALT_ISA {

// Calls body(first record, records) for each chunk of a block.
template <class Body>
BASALT_INLINE void for_chunks(const Job& job, int64_t block, Body body) {
  const Range records = piece(block, job.block_size, job.size() / job.record_size());
  for (int64_t first = records.begin; first < records.end; first += job.chunk_size) {
    body(first, int(smaller(job.chunk_size, records.end - first)));
  }
}

// Fetches a tensor's next chunk, element for element with this one, which starts at record `first`.
// A channels-last chunk lies in pieces, which copy_channels fetches.
BASALT_INLINE Lookahead next_chunk(const Job& job, Data tensor, int64_t first,
                                   bool channels_last = false) {
  if (channels_last) return Lookahead();
  return Lookahead(tensor + (first + job.chunk_size) * job.record_size());
}

// The squared norm of one matrix's update, for when float32 cannot hold its terms. It is NaN if a
// sum that the second moments need would overflow.
__attribute__((cold)) inline double squared_norm_in_double(const Job& job, int64_t matrix,
                                                           const float* g) {
  const Options& o = job.options;
  const auto checked = [](double sum) { return sum < 0x1.ffp127 ? sum : __builtin_nan(""); };
  const auto moment = [&](float old, const float* x, int64_t count, int64_t stride) {
    const double squares =
        sum_in_double(count, [&](int64_t at) { return double(x[at * stride]) * x[at * stride]; });
    return checked(o.beta2 * old + (1 - o.beta2) * (checked(squares) / double(count) + o.grad_eps));
  };
  double cols[kMaxChunkCols], all_rows = 0, norm = 0;
  for (int64_t j = 0; j < job.cols; ++j)
    cols[j] = moment(job.sq_col[matrix * job.cols + j], g + j, job.rows, job.cols);
  for (int64_t i = 0; i < job.rows; ++i, g += job.cols) {
    const double row = moment(job.sq_row[matrix * job.rows + i], g, job.cols, 1);
    norm += sum_in_double(job.cols, [&](int64_t j) { return double(g[j]) * g[j] / cols[j]; }) / row;
    all_rows += row;
  }
  return norm * checked(all_rows) / double(job.rows);
}

template <class Records>
double chunk_squared_norm(const Job& job, const Records& records, int64_t first, int count) {
  const int width = int(job.record_size());
  alignas(kLineBytes) float buffer[kChunkFloats];
  const float* g = load_gradient_chunk(job, {first, first + count}, width, buffer);
  double norm = records.squared_norm(first, count, g);
  if (job.kind == Kind::kVector) return norm;
  if (!__builtin_isfinite(norm)) {
    norm = 0;
    for (int at = 0; at < count && !__builtin_isnan(norm); ++at)
      norm += squared_norm_in_double(job, first + at, g + at * width);
  }
  // The instability has no part in the norm, but a step must see if it is not finite.
  return norm + nan_unless_finite(job.res_row + first * job.rows, count * job.rows) +
         nan_unless_finite(job.res_col + first * job.cols, count * job.cols);
}

template <class Records>
void sum_update_squares(const Job& job, const Records& records, Team team) {
  team.for_each(job.blocks, /*backwards=*/false, [&](int64_t block) {
    double norm = 0;
    for_chunks(job, block, [&](int64_t first, int count) {
      norm += chunk_squared_norm(job, records, first, count);
    });
    job.norms[block] = norm;
  });
}

template <class Records>
void update_chunks(const Job& job, const Records& records, Team team) {
  const int width = int(job.record_size());
  const Floats clip = splat(float(clip_scale(job)));
  const Part4Formula formula = part4_formula(job);
  team.for_each(job.blocks, /*backwards=*/true, [&](int64_t block) {
    for_chunks(job, block, [&](int64_t first, int count) {
      alignas(kLineBytes) float g_buffer[kChunkFloats], m_buffer[kChunkFloats], step[kChunkFloats];
      const int64_t start = first * width;
      const float* g = load_gradient_chunk(job, {first, first + count}, width, g_buffer);
      float* m = load_momentum_chunk(job, start, count * width, m_buffer);
      records.advance(first, count, clip, g, m, step);
      store_momentum_chunk(job, start, count * width, m);
      load_momentum_chunk(job, start, count * width, m_buffer);  // as it was rounded
      with_param_chunk(job, {first, first + count}, width, g_buffer, [&](Data param) {
        update_param(job, formula, start, count * width, param, m,
                     [&step](int64_t at, auto) BASALT_LAMBDA { return load(step + at); });
      });
    });
  });
}

}  // namespace basalt::BASALT_ISA
