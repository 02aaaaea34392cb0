// Gives the arithmetic a chunk of a tensor as float32, whatever its dtype and layout.
#pragma once

#include "kernels/came_formula.h"
#include "kernels/channels_last.h"
#include "kernels/narrow_codes.h"

namespace basalt::BASALT_ISA {

// A chunk, and room past its end for a vector, or for a last group of kLanes narrow rows.
constexpr int kChunkFloats = kMaxChunkSize + kLineFloats * kNarrowCols;

// Returns aligned float32 elements where they lie, and others as a copy in the buffer.
inline float* widen(Data from, int count, float* buffer) {
  if (from.dtype == DType::kFloat32 && uintptr_t(from.at) % alignof(float) == 0) {
    return static_cast<float*>(from.at);
  }
  with_type(from.dtype, [&](auto* type) {
    const auto* source = as(type, from.at);
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      store(buffer + at, load_stream(source + at, lanes));
    });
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

// Calls body(elements, scale) for each run of a chunk of int8 momentum, which must be whole runs.
template <class Body>
BASALT_INLINE void for_chunk_runs(const Job& job, int64_t first, int count, Body body) {
  int64_t col = first % job.cols;
  float* scale = job.exp_avg_scale + scale_index(first / job.cols, col, job.cols);
  for (int64_t at = 0; at < count; ++scale) {
    const int64_t size = smaller(job.cols - col, kScaleCols);
    body(Range{at, at + size}, *scale);
    at += size, col = col + size < job.cols ? col + size : 0;
  }
}

inline void load_code_chunk(const Job& job, int64_t first, int count, float* values) {
  const int8_t* codes = static_cast<const int8_t*>(job.exp_avg.at) + first;
  if (job.cols >= kNarrowCols) {
    return for_chunk_runs(job, first, count, [&](Range run, float scale) BASALT_LAMBDA {
      for_vectors(run, [&](int64_t at, auto lanes) BASALT_LAMBDA {
        store(values + at, load_momentum(codes + at, splat(scale), lanes), lanes);
      });
    });
  }
  const int cols = int(job.cols);
  const NarrowRows narrow(cols);
  const float* scales = job.exp_avg_scale + first / cols;
  for_vectors({0, count / cols}, [&](int64_t i, auto group) BASALT_LAMBDA {
    const Floats scale = load(scales + i, group);
    narrow.for_group(group.count, [&](int64_t offset, Words row, int, auto lanes) BASALT_LAMBDA {
      const int64_t at = i * cols + offset;
      store(values + at, load_momentum(codes + at, permute(scale, row), lanes));
    });
  });
}

inline void store_code_chunk(const Job& job, int64_t first, int count, float* values,
                             uint64_t key) {
  int8_t* codes = static_cast<int8_t*>(job.exp_avg.at) + first;
  if (job.cols >= kNarrowCols) {
    return for_chunk_runs(job, first, count, [&](Range run, float& scale) BASALT_LAMBDA {
      scale =
          store_run(codes + run.begin, values + run.begin, run.size(),
                    [&](int64_t at) BASALT_LAMBDA { return momentum_noise(key, run.begin + at); });
    });
  }
  const int cols = int(job.cols);
  const NarrowRows narrow(cols);
  float* scales = job.exp_avg_scale + first / cols;
  for_vectors({0, count / cols}, [&](int64_t i, auto group) BASALT_LAMBDA {
    store_narrow_runs(codes + i * cols, scales + i, values + i * cols, narrow, group,
                      [&](int64_t at, Words, int)
                          BASALT_LAMBDA { return momentum_noise(key, i * cols + at); });
  });
}

// Like widen. The buffer must have room for whole groups of kLanes narrow rows.
inline float* load_momentum_chunk(const Job& job, int64_t first, int count, float* buffer) {
  if (job.exp_avg.dtype != DType::kInt8) return widen(job.exp_avg + first, count, buffer);
  load_code_chunk(job, first, count, buffer);
  return buffer;
}

// Stores what load_momentum_chunk returned.
inline void store_momentum_chunk(const Job& job, int64_t first, int count, float* values) {
  if (values == (job.exp_avg + first).at) return;
  const uint64_t key = rounding_key(job, Rounded::kMomentum, first);
  with_momentum_type(job.exp_avg.dtype, [&](auto* type) {
    if constexpr (kHasScales<std::remove_pointer_t<decltype(type)>>) {
      store_code_chunk(job, first, count, values, key);
    } else {
      auto* m = as(type, job.exp_avg.at) + first;
      for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
        store_momentum(m + at, load(values + at, lanes), momentum_noise(key, at), lanes);
      });
    }
  });
}

// A chunk of the parameter, from element `first` on, moves by m times step(index, lanes).
template <class Step>
void update_param(const Job& job, const Part4Formula formula, int64_t first, int count,
                  Data elements, const float* m, Step step) {
  with_type(elements.dtype, [&](auto* type) {
    auto* param = as(type, elements.at);
    const auto next = [=](int64_t at, auto lanes) BASALT_LAMBDA {
      return formula.param_out(load(param + at, lanes), load(m + at, lanes), step(at, lanes));
    };
    if (sizeof *param == 2 && rounds_randomly(job)) {
      const uint64_t key = rounding_key(job, Rounded::kWeights, first);
      for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
        store_randomly(param + at, next(at, lanes), noise(key, at), lanes);
      });
    } else {
      for_vectors<4>({0, count}, [&](int64_t at, auto lanes)
                                     BASALT_LAMBDA { store(param + at, next(at, lanes), lanes); });
    }
  });
}

}  // namespace basalt::BASALT_ISA
