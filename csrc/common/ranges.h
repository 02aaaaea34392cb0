// Arithmetic on sizes and ranges, safe to use in code for any instruction set.
#pragma once

#include <stddef.h>
#include <stdint.h>

// No out-of-line copy may exist of a function that is compiled for several instruction sets.
#define BASALT_INLINE inline __attribute__((always_inline))

namespace basalt {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

BASALT_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
BASALT_INLINE int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }
BASALT_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
BASALT_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;

  BASALT_INLINE int64_t size() const { return end - begin; }
};

// Piece number `index` of [0, count), cut into pieces of `size`.
BASALT_INLINE Range piece(int64_t index, int64_t size, int64_t count) {
  return {smaller(index * size, count), smaller((index + 1) * size, count)};
}

}  // namespace basalt
