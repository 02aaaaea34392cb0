// Copies parts of a channels-last tensor to and from the order of its shape.
#pragma once

#include "job.h"
#include "simd/transpose.h"

namespace basalt::BASALT_ISA {

enum class Copy { kToContiguous, kToChannelsLast };

// Moves `count` channels of one output, at most kLanes. T is float, or BFloat16 for any 16 bits.
template <Copy kCopy, class T>
BASALT_INLINE void copy_channel_group(T* strided, int64_t stride, int positions, int count,
                                      T* contiguous) {
  const auto store_bits = [](T* p, Floats x, auto lanes) BASALT_LAMBDA {
    if constexpr (sizeof(T) == 2) {
      store_upper(p, to_bits(x), lanes);
    } else {
      store(p, x, lanes);
    }
  };
  Floats fields[kMaxFilterSize];
  alignas(kLineBytes) float buffer[kLanes * kMaxFilterSize];
  const bool direct = sizeof(T) == sizeof(float) && count == kLanes;
  float* records = direct ? reinterpret_cast<float*>(contiguous) : buffer;
  const Range elements{0, direct ? 0 : count * positions};
  if constexpr (kCopy == Copy::kToContiguous) {
    for (int k = 0; k < positions; ++k) {
      fields[k] =
          count == kLanes ? load(strided + k * stride) : load(strided + k * stride, Part{count});
    }
    scatter(records, positions, fields);
    for_vectors(elements, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      store_bits(contiguous + at, load(buffer + at), lanes);
    });
  } else {
    for_vectors(elements, [&](int64_t at, auto lanes)
                              BASALT_LAMBDA { store(buffer + at, load(contiguous + at, lanes)); });
    gather(records, positions, fields);
    for (int k = 0; k < positions; ++k) {
      count == kLanes ? store_bits(strided + k * stride, fields[k], Whole{})
                      : store_bits(strided + k * stride, fields[k], Part{count});
    }
  }
}

template <Copy kCopy, class T>
void copy_channels(T* tensor, int64_t channels, int64_t positions, Range range, T* contiguous) {
  int64_t output = range.begin / channels, channel = range.begin % channels;
  for (int64_t left = range.size(); left > 0;) {
    const int count = int(smaller(smaller(left, channels - channel), kLanes));
    T* strided = tensor + output * positions * channels + channel;
    // The same channels of the next output.
    for (int64_t k = 0; k < positions; ++k)
      prefetch(strided, (positions + k) * channels * int64_t(sizeof(T)));
    if (positions == 9) {
      copy_channel_group<kCopy>(strided, channels, 9, count, contiguous);
    } else if (positions <= kMaxFilterSize) {
      copy_channel_group<kCopy>(strided, channels, int(positions), count, contiguous);
    } else {
      for (int64_t k = 0; k < positions; ++k) {
        for (int n = 0; n < count; ++n) {
          T *a = strided + k * channels + n, *b = contiguous + n * positions + k;
          kCopy == Copy::kToContiguous ? write(b, read<T>(a)) : write(a, read<T>(b));
        }
      }
    }
    left -= count, channel += count, contiguous += count * positions;
    if (channel == channels) channel = 0, ++output;
  }
}

// The range counts the channels of all outputs, and `contiguous` holds just that range.
template <Copy kCopy>
void copy_channels(const Job& job, Data tensor, Range range, void* contiguous) {
  const auto copy = [&](auto* type) {
    copy_channels<kCopy>(as(type, tensor.at), job.channels, job.positions, range,
                         as(type, contiguous));
  };
  if (range.size() == 0) return;
  tensor.dtype == DType::kFloat32 ? copy(static_cast<float*>(nullptr))
                                  : copy(static_cast<BFloat16*>(nullptr));
}

// The team copies a whole tensor, and waits until that is done.
template <Copy kCopy>
void copy_tensor(const Job& job, Data tensor, void* contiguous, Team team) {
  const Range mine = team.share(job.size() / larger(job.positions, 1), kLineFloats);
  copy_channels<kCopy>(job, tensor, mine,
                       (Data{contiguous, tensor.dtype} + mine.begin * job.positions).at);
  team.barrier();
}

}  // namespace basalt::BASALT_ISA
