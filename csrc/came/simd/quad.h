// Four lanes in the compiler's own vector types, which every 128-bit instruction set can hold.
#pragma once

#include "simd/unaligned.h"

namespace basalt::BASALT_ISA::quad {

using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Bytes = int8_t __attribute__((vector_size(4)));
using Shorts = uint16_t __attribute__((vector_size(8)));

BASALT_INLINE Words truncate(Floats x) { return Words(__builtin_convertvector(x, Ints)); }
BASALT_INLINE Floats widen_bytes(Bytes x) {
  return __builtin_convertvector(__builtin_convertvector(x, Ints), Floats);
}
BASALT_INLINE Bytes narrow_to_bytes(Words x) { return __builtin_convertvector(x >> 24, Bytes); }

template <int I, int J, int K, int L>
BASALT_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I, J, K + 4, L + 4);
#else
  return __builtin_shuffle(a, b, Words{I, J, K + 4, L + 4});
#endif
}

}  // namespace basalt::BASALT_ISA::quad
