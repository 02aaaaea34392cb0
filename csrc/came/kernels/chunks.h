// The two passes over a vector or a batch of filters. Neither has sums that span the tensor, apart
// from the norm, so one pass finds that and a second does everything else, a chunk at a time.
//
// A chunk is widened to float32 on the stack, which keeps dtypes out of the arithmetic. A kind of
// parameter gives, for chunks of its records (elements or filters):
//   width()                            elements of one record
//   updates(first, count, g)           replaces g with the unclipped update; changes no state
//   advance(first, count, clip, g, m)  updates the state and m, and replaces g with the step
#pragma once

#include "kernels/came_formula.h"
#include "kernels/rounding.h"

namespace basalt::BASALT_ISA {

constexpr int kChunkFloats = 576;  // eight groups of 3×3 filters; at least one of the largest
static_assert(kChunkFloats >= kLanes * kMaxFilterSide * kMaxFilterSide);

// Calls body(first record, records) for each chunk of a block.
template <class Body>
BASALT_INLINE void for_chunks(const Job& job, int64_t block, int width, Body body) {
  const Range records = piece(block, job.block_size, job.size() / width);
  const int most = kChunkFloats / width / kLanes * kLanes;
  for (int64_t first = records.begin; first < records.end; first += most) {
    body(first, int(smaller(most, records.end - first)));
  }
}

inline void widen(Data from, int count, float* to) {
  with_type(from.dtype, [&](auto* type) {
    const auto* source = as(type, from.at);
    for_vectors({0, count}, [&](int64_t at, auto lanes)
                                BASALT_LAMBDA { store(to + at, load(source + at, lanes)); });
  });
}

// Stores a chunk, and leaves in it the values as they were stored.
inline void narrow(float* from, int count, Data to) {
  with_type(to.dtype, [&](auto* type) {
    auto* target = as(type, to.at);
    for_vectors({0, count}, [&](int64_t at, auto lanes)
                                BASALT_LAMBDA { store(target + at, load(from + at), lanes); });
  });
  if (to.dtype != DType::kFloat32) widen(to, count, from);
}

inline double sum_squares(const float* values, int count) {
  Floats sum = zeros();
  for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
    const Floats x = load(values + at, lanes);
    sum = sum + x * x;
  });
  const double quick = total(sum);
  if (__builtin_isfinite(quick)) return quick;
  return sum_in_double(count, [&](int64_t at) { return double(values[at]) * values[at]; });
}

inline void update_param(const Job& job, const Part4Formula formula, int64_t first, int count,
                         const float* m, const float* step) {
  const bool stochastic = rounds_randomly(job);
  const uint64_t key = subkey(job.noise_key, uint64_t(first));
  with_type(job.param.dtype, [&](auto* type) {
    auto* param = as(type, job.param.at) + first;
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      const Floats next = formula.param_out(load(param + at, lanes), load(m + at), load(step + at));
      if (stochastic) {
        store_randomly(param + at, next, noise(key, at), lanes);
      } else {
        store(param + at, next, lanes);
      }
    });
  });
}

template <class Records>
void sum_update_squares(const Job& job, const Records& records, Team team) {
  const int width = records.width();
  const Range blocks = team.share(job.blocks);
  for (int64_t block = blocks.begin; block < blocks.end; ++block) {
    double norm = 0;
    for_chunks(job, block, width, [&](int64_t first, int count) {
      alignas(kLineBytes) float g[kChunkFloats];
      widen(job.grad + first * width, count * width, g);
      records.updates(first, count, g);
      norm += sum_squares(g, count * width);
    });
    job.norms[block] = norm;
  }
  team.barrier();
}

template <class Records>
void update_chunks(const Job& job, const Records& records, Team team) {
  const int width = records.width();
  const Floats clip = splat(float(clip_scale(job)));
  const Part4Formula formula = part4_formula(job);
  const Range blocks = team.share(job.blocks);
  for (int64_t block = blocks.end; block-- > blocks.begin;) {
    for_chunks(job, block, width, [&](int64_t first, int count) {
      alignas(kLineBytes) float g[kChunkFloats], m[kChunkFloats];
      const int64_t at = first * width;
      widen(job.grad + at, count * width, g);
      widen(job.exp_avg + at, count * width, m);
      records.advance(first, count, clip, g, m);
      narrow(m, count * width, job.exp_avg + at);
      update_param(job, formula, at, count * width, m, g);
    });
  }
}

}  // namespace basalt::BASALT_ISA
