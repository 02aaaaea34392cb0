// The vector layer. Every instruction set has only correctly rounded operations, and keeps each sum
// in eight lanes (see sums.h), so one kernel source gives the same bits on all of them.
//
// This header is compiled once for each instruction set, in the namespace that BASALT_ISA names.
// In a shared namespace, the linker could hand an AVX2 copy of an inline function to every caller.
#pragma once

#include "types.h"

#if defined(BASALT_AVX512)
#include "simd/avx512.h"
#elif defined(BASALT_AVX2)
#include "simd/avx2.h"
#else
#include "simd/pair.h"
#include "simd/unmasked.h"
#endif

namespace basalt::BASALT_ISA {

BASALT_INLINE Floats zeros() { return splat(0.0f); }
BASALT_INLINE Octet splat_octet(float x) { return octet(splat(x), 0); }
BASALT_INLINE Floats abs(Floats x) { return from_bits(to_bits(x) & splat_word(0x7fffffff)); }
BASALT_INLINE Floats inverse_sqrt(Floats x) { return splat(1.0f) / sqrt(x); }

BASALT_INLINE Floats flush_subnormals(Floats x) {
  return from_bits(~less(abs(x), splat(0x1p-126f)) & to_bits(x));
}

BASALT_INLINE Words lane_numbers() {
  constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Words>(kNumbers);
}

BASALT_INLINE float first_lane(Floats x) { return read<float>(&x); }

BASALT_INLINE uint32_t max_lane(Words x) {
  uint32_t lanes[kLanes], most = 0;
  write(lanes, x);
  for (uint32_t lane : lanes) most = most < lane ? lane : most;
  return most;
}

// Rounds to nearest even. A NaN's payload could carry into the sign, so NaN sets every bit.
BASALT_INLINE void store(BFloat16* p, Floats x) {
  const Words bits = to_bits(x);
  store_upper(p, (bits + splat_word(0x7fff) + ((bits >> 16) & splat_word(1))) | is_nan(x));
}

// How many lanes a load or store covers: all, or the first few at the end of a row.
struct Whole {
  static constexpr int count = kLanes;
};
struct Part {
  int count;
};

template <class T>
BASALT_INLINE Floats load(const T* p, Whole) {
  return load(p);
}

template <class T>
BASALT_INLINE void store(T* p, Floats x, Whole) {
  store(p, x);
}

// The other lanes read as zero.
template <class T>
BASALT_INLINE Floats load(const T* p, Part part) {
  T whole[kLanes];
  load_bytes<sizeof whole>(whole, p, part.count * int(sizeof(T)));
  return load(whole);
}

template <class T>
BASALT_INLINE void store(T* p, Floats x, Part part) {
  T whole[kLanes];
  store(whole, x);
  store_bytes<sizeof whole>(p, whole, part.count * int(sizeof(T)));
}

template <class T>
BASALT_INLINE void store_upper(T* p, Words x, Whole) {
  store_upper(p, x);
}

template <class T>
BASALT_INLINE void store_upper(T* p, Words x, Part part) {
  T whole[kLanes];
  store_upper(whole, x);
  store_bytes<sizeof whole>(p, whole, part.count * int(sizeof(T)));
}

BASALT_INLINE Floats zero_unused(Floats x, Whole) { return x; }
BASALT_INLINE Floats zero_unused(Floats x, Part part) {
  float lanes[kLanes];
  store(lanes, x);
  return load(lanes, part);
}

// Calls body(index, Whole or Part) for each vector of a range. A very short body is worth
// unrolling.
template <int kUnroll = 1, class Body>
BASALT_INLINE void for_vectors(Range range, Body body) {
  int64_t at = range.begin;
  for (; kUnroll > 1 && at + kUnroll * kLanes <= range.end; at += kUnroll * kLanes) {
    for (int n = 0; n < kUnroll; ++n) body(at + n * kLanes, Whole{});
  }
  for (; at + kLanes <= range.end; at += kLanes) body(at, Whole{});
  if (at < range.end) body(at, Part{int(range.end - at)});
}

BASALT_INLINE float* cleared(float* values, int64_t count) {
  return static_cast<float*>(__builtin_memset(values, 0, size_t(count) * sizeof(float)));
}

// The largest |value| in each lane so far, as bits. NaN counts as larger than infinity.
BASALT_INLINE Words max_magnitudes(Words most, Floats x) { return max(most, to_bits(abs(x))); }

BASALT_INLINE Words max_magnitudes(const float* values, int64_t count) {
  Words most = splat_word(0);
  for_vectors<4>({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
    most = max_magnitudes(most, load(values + at, lanes));
  });
  return most;
}

BASALT_INLINE float largest_lane(Words magnitudes) {
  const uint32_t bits = max_lane(magnitudes);
  return read<float>(&bits);
}

// Calls body with a null pointer to the floating-point type that a dtype stands for.
template <class Body>
BASALT_INLINE void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(static_cast<float*>(nullptr));
    case DType::kFloat16:
      return body(static_cast<Half*>(nullptr));
    case DType::kBFloat16:
      return body(static_cast<BFloat16*>(nullptr));
    case DType::kInt8:
      return;
  }
}

template <class T>
BASALT_INLINE T* as(T*, void* data) {
  return static_cast<T*>(data);
}

// Asks for the cache lines of `bytes` bytes, `offset` bytes past p. The address may lie outside
// the array, which is why it is worked out as an integer; a prefetch never faults.
BASALT_INLINE void prefetch(const void* p, int64_t offset, int64_t bytes = kLineBytes) {
  for (int64_t line = 0; line < bytes; line += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(p) + uintptr_t(offset + line)), 0,
                       2);
  }
}

// A load from an array that a loop streams through. The processor's own prefetcher stops at the end
// of every page, and a loop with much arithmetic has few loads of its own under way.
template <class T, class Lanes>
BASALT_INLINE Floats load_stream(const T* p, Lanes lanes) {
  constexpr uintptr_t kAheadBytes = 2048;
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(p) + kAheadBytes));
  return load(p, lanes);
}

}  // namespace basalt::BASALT_ISA
