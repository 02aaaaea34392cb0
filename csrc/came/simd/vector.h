// The vector layer. Every instruction set has eight lanes and only correctly rounded operations,
// so one kernel source gives the same bits on all of them.
//
// This header is compiled once for each instruction set, in the namespace that BASALT_ISA names.
// In a shared namespace, the linker could hand an AVX2 copy of an inline function to every caller.
#pragma once

#include "types.h"

#ifdef BASALT_AVX2
#include "simd/avx2.h"
#else
#include "simd/pair.h"
#endif

#define BASALT_LAMBDA __attribute__((always_inline))

namespace basalt::BASALT_ISA {

BASALT_INLINE Floats zeros() { return splat(0.0f); }
BASALT_INLINE Floats abs(Floats x) { return from_bits(to_bits(x) & splat_word(0x7fffffff)); }
BASALT_INLINE Floats inverse_sqrt(Floats x) { return splat(1.0f) / sqrt(x); }

BASALT_INLINE Floats flush_subnormals(Floats x) {
  return from_bits(~less(abs(x), splat(0x1p-126f)) & to_bits(x));
}

BASALT_INLINE Words lane_numbers() {
  constexpr uint32_t kNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7};
  Words numbers;
  __builtin_memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

// The lanes added up in float64, in one fixed order.
BASALT_INLINE double total(Floats x) {
  float v[kLanes];
  store(v, x);
  return ((double(v[0]) + v[4]) + (double(v[2]) + v[6])) +
         ((double(v[1]) + v[5]) + (double(v[3]) + v[7]));
}

// Rounds to nearest even. A NaN's payload could carry into the sign, so NaN sets every bit.
BASALT_INLINE void store(BFloat16* p, Floats x) {
  const Words bits = to_bits(x);
  store_upper(p, (bits + splat_word(0x7fff) + ((bits >> 16) & splat_word(1))) | is_nan(x));
}

// How many lanes a load or store covers: all eight, or the first few at the end of a row.
struct Whole {};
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

// Copies fewer than eight elements, in at most three moves and without a call.
template <class T>
BASALT_INLINE void copy_few(T* to, const T* from, int count) {
  if (count & 4) __builtin_memcpy(to, from, 4 * sizeof(T));
  if (count & 2) __builtin_memcpy(to + (count & 4), from + (count & 4), 2 * sizeof(T));
  if (count & 1) __builtin_memcpy(to + (count & 6), from + (count & 6), sizeof(T));
}

// The other lanes read as zero.
template <class T>
BASALT_INLINE Floats load(const T* p, Part part) {
  T padded[kLanes] = {};
  copy_few(padded, p, part.count);
  return load(padded);
}

template <class T>
BASALT_INLINE void store(T* p, Floats x, Part part) {
  T padded[kLanes];
  store(padded, x);
  copy_few(p, padded, part.count);
}

// Calls body(index, Whole or Part) for each vector of a range.
template <class Body>
BASALT_INLINE void for_vectors(Range range, Body body) {
  int64_t at = range.begin;
  for (; at + kLanes <= range.end; at += kLanes) body(at, Whole{});
  if (at < range.end) body(at, Part{int(range.end - at)});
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

}  // namespace basalt::BASALT_ISA
