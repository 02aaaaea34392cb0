// The vector primitives on AVX2 and F16C: eight lanes in one register.
#pragma once

#include <immintrin.h>

#include "simd/unmasked.h"

namespace basalt::BASALT_ISA {

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Octet = Floats;

// Lanes 8 * index to 8 * index + 7.
BASALT_INLINE Octet octet(Floats x, int /*index*/) { return x; }

BASALT_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
BASALT_INLINE Words splat_word(uint32_t x) { return Words(_mm256_set1_epi32(int(x))); }
BASALT_INLINE Words to_bits(Floats x) { return Words(x); }
BASALT_INLINE Floats from_bits(Words x) { return Floats(x); }
BASALT_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
BASALT_INLINE Words less(Floats a, Floats b) { return Words(a < b); }
BASALT_INLINE Words is_nan(Floats x) { return Words(_mm256_cmp_ps(x, x, _CMP_UNORD_Q)); }
BASALT_INLINE Words min(Words a, Words b) { return a < b ? a : b; }
BASALT_INLINE Words max(Words a, Words b) { return a < b ? b : a; }
// Rounds towards zero, to a signed integer that must fit.
BASALT_INLINE Words truncate(Floats x) { return Words(_mm256_cvttps_epi32(x)); }

// Lane n of the result is lane from[n] of x.
BASALT_INLINE Floats permute(Floats x, Words from) {
  return _mm256_permutevar8x32_ps(x, __m256i(from));
}

// Within each quad of four lanes: {a[I], a[J], b[K], b[L]}.
template <int I, int J, int K, int L>
BASALT_INLINE Floats shuffle(Floats a, Floats b) {
  return _mm256_shuffle_ps(a, b, I | J << 2 | K << 4 | L << 6);
}

BASALT_INLINE Floats load(const float* p) { return _mm256_loadu_ps(p); }
BASALT_INLINE void store(float* p, Floats x) { _mm256_storeu_ps(p, x); }

// The quads of the vector lie `stride` floats apart.
BASALT_INLINE Floats load_quads(const float* p, int stride) {
  return _mm256_loadu2_m128(p + stride, p);
}
BASALT_INLINE void store_quads(float* p, int stride, Floats x) {
  _mm256_storeu2_m128(p + stride, p, x);
}

BASALT_INLINE Floats load(const Half* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
BASALT_INLINE void store(Half* p, Floats x) {
  write(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

BASALT_INLINE Floats load(const BFloat16* p) {
  // With all eight in both halves of the register, one shuffle puts each in its place.
  const __m256i both = _mm256_broadcastsi128_si256(read<__m128i>(p));
  const Words places = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x0100ffff;
  return Floats(_mm256_shuffle_epi8(both, __m256i(places)));
}

// The upper 16 bits of each lane.
BASALT_INLINE __m128i pack_upper(Words x) {
  const __m256i low = __m256i(x >> 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
BASALT_INLINE void store_upper(BFloat16* p, Words x) { write(p, pack_upper(x)); }

BASALT_INLINE Floats load(const int8_t* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(p)));
}
// The upper 8 bits of each lane.
BASALT_INLINE void store_upper(int8_t* p, Words x) {
  const __m128i shorts = pack_upper(x >> 8);
  _mm_storeu_si64(p, _mm_packus_epi16(shorts, shorts));
}

// AVX2 can mask a load of float32, but of nothing narrower.
template <>
BASALT_INLINE void load_bytes<sizeof(Floats)>(void* whole, const void* p, int bytes) {
  const __m256i mask =
      _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
  write(whole, _mm256_maskload_ps(static_cast<const float*>(p), mask));
}

}  // namespace basalt::BASALT_ISA
