// Gives the arithmetic a chunk of a tensor as float32, whatever its dtype and layout.
#pragma once

#include "kernels/came_formula.h"
#include "kernels/channels_last.h"
#include "kernels/stored_momentum.h"

namespace basalt::BASALT_ISA {

constexpr int kChunkFloats = kLineFloats * kMaxFilterSize;

// Returns aligned float32 elements where they lie, and others as a copy in the buffer.
inline float* widen(Data from, int count, float* buffer) {
  if (from.dtype == DType::kFloat32 && uintptr_t(from.at) % alignof(float) == 0) {
    return static_cast<float*>(from.at);
  }
  with_type(from.dtype, [&](auto* type) {
    const auto* source = as(type, from.at);
    for_vectors({0, count}, [&](int64_t at, auto lanes)
                                BASALT_LAMBDA { store(buffer + at, load(source + at, lanes)); });
  });
  return buffer;
}

inline const float* load_gradient_chunk(const Job& job, Range records, int width, float* buffer) {
  const int count = int(records.size()) * width;
  if (!job.grad_channels_last) return widen(job.grad + records.begin * width, count, buffer);
  if (job.grad.dtype == DType::kFloat32) {
    copy_channels<Copy::kToContiguous>(job, job.grad, records, buffer);
  } else {
    alignas(kLineBytes) BFloat16 narrow[kChunkFloats];
    copy_channels<Copy::kToContiguous>(job, job.grad, records, narrow);
    widen({narrow, job.grad.dtype}, count, buffer);
  }
  return buffer;
}

// Calls body(elements) to change a chunk of the parameter in place.
template <class Body>
BASALT_INLINE void with_param_chunk(const Job& job, Range records, int width, float* buffer,
                                    Body body) {
  if (!job.param_channels_last) return body(job.param + records.begin * width);
  copy_channels<Copy::kToContiguous>(job, job.param, records, buffer);
  body(Data{buffer, job.param.dtype});
  copy_channels<Copy::kToChannelsLast>(job, job.param, records, buffer);
}

// A chunk of int8 momentum is whole rows of filters, and each of those rows is one run.
static_assert(kMaxFilterSize <= kScaleCols);

inline float* load_momentum_chunk(const Job& job, int64_t first, int count, float* buffer) {
  if (job.exp_avg.dtype != DType::kInt8) return widen(job.exp_avg + first, count, buffer);
  const int8_t* codes = static_cast<const int8_t*>(job.exp_avg.at) + first;
  const float* scale = job.exp_avg_scale + first / job.cols;
  for (int64_t row = 0; row < count; row += job.cols, ++scale) {
    for_vectors({row, row + job.cols}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      store(buffer + at, load_momentum(codes + at, splat(*scale), lanes), lanes);
    });
  }
  return buffer;
}

// Stores what load_momentum_chunk returned, and leaves in it the values as they were stored.
inline void store_momentum_chunk(const Job& job, int64_t first, int count, float* values) {
  if (values == (job.exp_avg + first).at) return;
  const uint64_t key = subkey(momentum_key(job), uint64_t(first));
  with_momentum_type(job.exp_avg.dtype, [&](auto* type) {
    auto* m = as(type, job.exp_avg.at) + first;
    if constexpr (kHasScales<std::remove_pointer_t<decltype(type)>>) {
      float* scale = job.exp_avg_scale + first / job.cols;
      for (int64_t row = 0; row < count; row += job.cols, ++scale) {
        *scale = store_run(m + row, values + row, job.cols,
                           [&](int64_t at) BASALT_LAMBDA { return row_noise(key, row + at); });
      }
    } else {
      for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
        store_momentum(m + at, load(values + at, lanes), row_noise(key, at), lanes);
      });
    }
  });
  load_momentum_chunk(job, first, count, values);
}

}  // namespace basalt::BASALT_ISA
