// Reads and writes a value at any address.
#pragma once

#include "types.h"

#define BASALT_LAMBDA __attribute__((always_inline))

namespace basalt::BASALT_ISA {

template <class T>
BASALT_INLINE T read(const void* p) {
  T x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}

template <class T>
BASALT_INLINE void write(void* p, T x) {
  __builtin_memcpy(p, &x, sizeof x);
}

}  // namespace basalt::BASALT_ISA
