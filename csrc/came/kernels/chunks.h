// The two passes over a vector or a batch of filters. Neither has sums that span the tensor, apart
// from the norm, so one pass finds that and a second does everything else, a chunk at a time.
//
// A kind of parameter gives, for chunks of its records (elements or filters):
//   width()                                  elements of one record
//   updates(first, count, g, u)              writes the unclipped update u; changes no state
//   check_state(first, count)                NaN for state that is not finite and not seen in u
//   advance(first, count, clip, g, m, step)  updates the state and m, and writes each step
#pragma once

#include "kernels/chunk_io.h"

namespace basalt::BASALT_ISA {

// A span of records has one float32 sum for the norm, and one key for the weights' noise. It is
// whole octets of records, so a chunk of two spans is whole vectors of them.
constexpr int kSpanFloats = 576;  // eight octets of 3×3 filters
static_assert(kChunkFloats >= 2 * kSpanFloats && kChunkFloats >= 2 * kOctet * kMaxFilterSize);

BASALT_INLINE int span_records(int width) {
  return int(larger(kSpanFloats / width / kOctet, 1)) * kOctet;
}

// Calls body(first record, records) for each chunk of a block.
template <class Body>
BASALT_INLINE void for_chunks(const Job& job, int64_t block, int width, Body body) {
  const Range records = piece(block, job.block_size, job.size() / width);
  const int most = 2 * span_records(width);
  for (int64_t first = records.begin; first < records.end; first += most) {
    body(first, int(smaller(most, records.end - first)));
  }
}

// Calls body(first element, elements) for each span of a chunk.
template <class Body>
BASALT_INLINE void for_spans(int records, int width, Body body) {
  const int most = span_records(width);
  for (int first = 0; first < records; first += most) {
    body(first * width, int(smaller(most, records - first)) * width);
  }
}

inline double sum_squares(const float* values, int count) {
  Octet sum{};
  for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
    const Floats x = load(values + at, lanes);
    sum = accumulate(sum, x * x);
  });
  const double quick = total<double>(sum);
  if (__builtin_isfinite(quick)) return quick;
  return sum_in_double(count, [&](int64_t at) { return double(values[at]) * values[at]; });
}

template <class Records>
void sum_update_squares(const Job& job, const Records& records, Team team) {
  const int width = records.width();
  team.for_each(job.blocks, /*backwards=*/false, [&](int64_t block) {
    double norm = 0;
    for_chunks(job, block, width, [&](int64_t first, int count) {
      alignas(kLineBytes) float g_buffer[kChunkFloats], u[kChunkFloats];
      records.updates(first, count,
                      load_gradient_chunk(job, {first, first + count}, width, g_buffer), u);
      for_spans(count, width, [&](int at, int size) { norm += sum_squares(u + at, size); });
      // This is more to read, and only a step that can be called off has any use for it.
      if (job.options.skip_nonfinite) norm += records.check_state(first, count);
    });
    job.norms[block] = norm;
  });
}

template <class Records>
void update_chunks(const Job& job, const Records& records, Team team) {
  const int width = records.width();
  const Floats clip = splat(float(clip_scale(job)));
  const Part4Formula formula = part4_formula(job);
  team.for_each(job.blocks, /*backwards=*/true, [&](int64_t block) {
    for_chunks(job, block, width, [&](int64_t first, int count) {
      alignas(kLineBytes) float g_buffer[kChunkFloats], m_buffer[kChunkFloats], step[kChunkFloats];
      const int64_t start = first * width;
      const float* g = load_gradient_chunk(job, {first, first + count}, width, g_buffer);
      float* m = load_momentum_chunk(job, start, count * width, m_buffer);
      records.advance(first, count, clip, g, m, step);
      store_momentum_chunk(job, start, count * width, m);
      load_momentum_chunk(job, start, count * width, m_buffer);  // as it was rounded
      with_param_chunk(job, {first, first + count}, width, g_buffer, [&](Data param) {
        for_spans(count, width, [&](int at, int size) {
          update_param(job, formula, start + at, size, param + at, m + at,
                       [&](int64_t next, auto lanes)
                           BASALT_LAMBDA { return load(step + at + next, lanes); });
        });
      });
    });
  });
}

}  // namespace basalt::BASALT_ISA
