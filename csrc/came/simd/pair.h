// The vector primitives as two registers of four lanes. See avx2.h for what each one means.
#pragma once

#ifdef BASALT_NEON
#include "simd/quad_neon.h"
#else
#include "simd/quad_portable.h"
#endif

namespace basalt::BASALT_ISA {

constexpr int kLanes = 8;
struct Floats {
  quad::Floats low, high;
};
struct Words {
  quad::Words low, high;
};

using Octet = Floats;

BASALT_INLINE Octet octet(Floats x, int /*index*/) { return x; }

#define BASALT_LANEWISE(Type, op) \
  BASALT_INLINE Type operator op(Type a, Type b) { return {a.low op b.low, a.high op b.high}; }
BASALT_LANEWISE(Floats, +)
BASALT_LANEWISE(Floats, -)
BASALT_LANEWISE(Floats, *)
BASALT_LANEWISE(Floats, /)
BASALT_LANEWISE(Words, +)
BASALT_LANEWISE(Words, *)
BASALT_LANEWISE(Words, &)
BASALT_LANEWISE(Words, |)
BASALT_LANEWISE(Words, ^)
#undef BASALT_LANEWISE

BASALT_INLINE Words operator~(Words x) { return {~x.low, ~x.high}; }
BASALT_INLINE Words operator>>(Words x, int bits) { return {x.low >> bits, x.high >> bits}; }

BASALT_INLINE Floats splat(float x) { return {quad::Floats{x, x, x, x}, quad::Floats{x, x, x, x}}; }
BASALT_INLINE Words splat_word(uint32_t x) { return {quad::Words{} + x, quad::Words{} + x}; }
BASALT_INLINE Words to_bits(Floats x) { return {quad::Words(x.low), quad::Words(x.high)}; }
BASALT_INLINE Floats from_bits(Words x) { return {quad::Floats(x.low), quad::Floats(x.high)}; }
BASALT_INLINE Floats sqrt(Floats x) { return {quad::sqrt(x.low), quad::sqrt(x.high)}; }
BASALT_INLINE Words less(Floats a, Floats b) {
  return {quad::Words(a.low < b.low), quad::Words(a.high < b.high)};
}
BASALT_INLINE Words is_nan(Floats x) {
  return {quad::Words(x.low != x.low), quad::Words(x.high != x.high)};
}

BASALT_INLINE Words min(Words a, Words b) {
  return {a.low < b.low ? a.low : b.low, a.high < b.high ? a.high : b.high};
}
BASALT_INLINE Words max(Words a, Words b) {
  return {a.low < b.low ? b.low : a.low, a.high < b.high ? b.high : a.high};
}
BASALT_INLINE Words truncate(Floats x) { return {quad::truncate(x.low), quad::truncate(x.high)}; }

BASALT_INLINE Floats permute(Floats x, Words from) {
  float lanes[kLanes];
  write(lanes, x);
  const auto pick = [&](quad::Words at) BASALT_LAMBDA {
    return quad::Floats{lanes[at[0]], lanes[at[1]], lanes[at[2]], lanes[at[3]]};
  };
  return {pick(from.low), pick(from.high)};
}

template <int I, int J, int K, int L>
BASALT_INLINE Floats shuffle(Floats a, Floats b) {
  return {quad::shuffle<I, J, K, L>(a.low, b.low), quad::shuffle<I, J, K, L>(a.high, b.high)};
}

BASALT_INLINE Floats load_quads(const float* p, int stride) {
  return {read<quad::Floats>(p), read<quad::Floats>(p + stride)};
}
BASALT_INLINE void store_quads(float* p, int stride, Floats x) {
  write(p, x.low);
  write(p + stride, x.high);
}
BASALT_INLINE Floats load(const float* p) { return load_quads(p, 4); }
BASALT_INLINE void store(float* p, Floats x) { store_quads(p, 4, x); }

BASALT_INLINE Floats load(const Half* p) {
  return {quad::widen_half(read<quad::Shorts>(p)), quad::widen_half(read<quad::Shorts>(p + 4))};
}
BASALT_INLINE void store(Half* p, Floats x) {
  write(p, quad::narrow_half(x.low));
  write(p + 4, quad::narrow_half(x.high));
}

BASALT_INLINE Floats load(const BFloat16* p) {
  return from_bits(
      {quad::widen_upper(read<quad::Shorts>(p)), quad::widen_upper(read<quad::Shorts>(p + 4))});
}
BASALT_INLINE void store_upper(BFloat16* p, Words x) {
  write(p, quad::narrow_upper(x.low));
  write(p + 4, quad::narrow_upper(x.high));
}

BASALT_INLINE Floats load(const int8_t* p) {
  return {quad::widen_bytes(read<quad::Bytes>(p)), quad::widen_bytes(read<quad::Bytes>(p + 4))};
}
BASALT_INLINE void store_upper(int8_t* p, Words x) {
  write(p, quad::narrow_to_bytes(x.low));
  write(p + 4, quad::narrow_to_bytes(x.high));
}

}  // namespace basalt::BASALT_ISA
