// The vector primitives on AVX-512: sixteen lanes in one register. See avx2.h for what each means.
#pragma once

// GCC 12's own intrinsics trip these warnings (GCC bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "simd/unaligned.h"

namespace basalt::BASALT_ISA {

constexpr int kLanes = 16;
using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Octet = float __attribute__((vector_size(32)));

BASALT_INLINE Octet octet(Floats x, int index) {
  return index == 0 ? _mm512_castps512_ps256(x) : _mm512_extractf32x8_ps(x, 1);
}

BASALT_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
BASALT_INLINE Words splat_word(uint32_t x) { return Words(_mm512_set1_epi32(int(x))); }
BASALT_INLINE Words to_bits(Floats x) { return Words(x); }
BASALT_INLINE Floats from_bits(Words x) { return Floats(x); }
BASALT_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
BASALT_INLINE Words less(Floats a, Floats b) { return Words(a < b); }
BASALT_INLINE Words is_nan(Floats x) { return Words(x != x); }
BASALT_INLINE Words min(Words a, Words b) { return a < b ? a : b; }
BASALT_INLINE Words max(Words a, Words b) { return a < b ? b : a; }
BASALT_INLINE Words truncate(Floats x) { return Words(_mm512_cvttps_epi32(x)); }
BASALT_INLINE Floats permute(Floats x, Words from) {
  return _mm512_permutexvar_ps(__m512i(from), x);
}

template <int I, int J, int K, int L>
BASALT_INLINE Floats shuffle(Floats a, Floats b) {
  return _mm512_shuffle_ps(a, b, I | J << 2 | K << 4 | L << 6);
}

BASALT_INLINE Floats load(const float* p) { return _mm512_loadu_ps(p); }
BASALT_INLINE void store(float* p, Floats x) { _mm512_storeu_ps(p, x); }
BASALT_INLINE void store(float* p, Octet x) { _mm256_storeu_ps(p, x); }

BASALT_INLINE Floats load_quads(const float* p, int stride) {
  const __m256 low = _mm256_loadu2_m128(p + stride, p);
  const __m256 high = _mm256_loadu2_m128(p + 3 * stride, p + 2 * stride);
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}
BASALT_INLINE void store_quads(float* p, int stride, Floats x) {
  _mm256_storeu2_m128(p + stride, p, octet(x, 0));
  _mm256_storeu2_m128(p + 3 * stride, p + 2 * stride, octet(x, 1));
}

BASALT_INLINE Floats load(const Half* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
BASALT_INLINE void store(Half* p, Floats x) {
  write(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

constexpr Words kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

BASALT_INLINE Floats load(const BFloat16* p) {
  const __m512i shorts = _mm512_castsi256_si512(read<__m256i>(p));
  return Floats(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(kLaneNumbers << 16), shorts));
}
BASALT_INLINE void store_upper(BFloat16* p, Words x) {
  const Words odd_shorts = kLaneNumbers * 0x00040004 + 0x00030001;
  write(p, _mm512_castsi512_si256(_mm512_permutexvar_epi16(__m512i(odd_shorts), __m512i(x))));
}

BASALT_INLINE Floats load(const int8_t* p) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(p)));
}
BASALT_INLINE void store_upper(int8_t* p, Words x) {
  write(p, _mm512_cvtepi32_epi8(__m512i(x >> 24)));
}

// Copy the first bytes of a vector's worth of elements. `whole` has room for all of them, and
// load_bytes fills the rest with zeros.
template <int kWholeBytes>
BASALT_INLINE void load_bytes(void* whole, const void* p, int bytes) {
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (kWholeBytes == 64)
    write(whole, _mm512_maskz_loadu_epi32(__mmask16((1 << bytes / 4) - 1), p));
  if constexpr (kWholeBytes == 32) write(whole, _mm256_maskz_loadu_epi8(__mmask32(mask), p));
  if constexpr (kWholeBytes == 16) write(whole, _mm_maskz_loadu_epi8(__mmask16(mask), p));
}

template <int kWholeBytes>
BASALT_INLINE void store_bytes(void* p, const void* whole, int bytes) {
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (kWholeBytes == 64)
    _mm512_mask_storeu_epi32(p, __mmask16((1 << bytes / 4) - 1), read<__m512i>(whole));
  if constexpr (kWholeBytes == 32)
    _mm256_mask_storeu_epi8(p, __mmask32(mask), read<__m256i>(whole));
  if constexpr (kWholeBytes == 16) _mm_mask_storeu_epi8(p, __mmask16(mask), read<__m128i>(whole));
}

// Lane n of the result is lane from[n] of the 48 in a, b and c.
BASALT_INLINE Floats permute(Floats a, Floats b, Floats c, Words from) {
  const Words second = from < 32 ? kLaneNumbers : from - 16;
  return _mm512_permutex2var_ps(_mm512_permutex2var_ps(a, __m512i(from), b), __m512i(second), c);
}

// Records of three floats, in three vectors, become a vector for each field, and back.
BASALT_INLINE void split_triples(const Floats* records, Floats* fields, int stride) {
  for (uint32_t n = 0; n < 3; ++n) {
    fields[n * stride] = permute(records[0], records[1], records[2], 3 * kLaneNumbers + n);
  }
}
BASALT_INLINE void join_triples(const Floats* fields, int stride, Floats* records) {
  for (uint32_t n = 0; n < 3; ++n) {
    const Words at = kLaneNumbers + 16 * n;
    records[n] = permute(fields[0], fields[stride], fields[2 * stride], at % 3 * 16 + at / 3);
  }
}

}  // namespace basalt::BASALT_ISA
