// Partial loads and stores for instruction sets that have no masks. See avx512.h for their meaning.
#pragma once

#include "simd/unaligned.h"

namespace basalt::BASALT_ISA {

// The first bytes at p, at most eight, in the low end of a word.
BASALT_INLINE uint64_t read_few(const char* p, int bytes) {
  if (bytes >= 8) return read<uint64_t>(p);
  uint64_t word = bytes & 1 ? read<uint8_t>(p + (bytes & 6)) : 0;
  if (bytes & 2) word = word << 16 | read<uint16_t>(p + (bytes & 4));
  if (bytes & 4) word = word << 32 | read<uint32_t>(p);
  return word;
}

// These two are not inlined: a copy at the end of every loop would double the time to compile.
// The vector is put together in registers, since loading it from several small stores would stall.
template <int kWholeBytes>
__attribute__((noinline)) void load_bytes(void* whole, const void* p, int bytes) {
  using Longs = uint64_t __attribute__((vector_size(16)));
  const auto word = [&](int at) BASALT_LAMBDA {
    return at < bytes ? read_few(static_cast<const char*>(p) + at, bytes - at) : 0;
  };
  if constexpr (kWholeBytes == 8) write(whole, word(0));
  for (int at = 0; at + 16 <= kWholeBytes; at += 16) {
    write(static_cast<char*>(whole) + at, Longs{word(at), word(at + 8)});
  }
}

template <int kWholeBytes>
__attribute__((noinline)) void store_bytes(void* p, const void* whole, int bytes) {
  for (int size = kWholeBytes / 2; size >= kWholeBytes / kOctet; size /= 2) {
    const int at = bytes & -(2 * size);
    if (bytes & size) {
      __builtin_memcpy(static_cast<char*>(p) + at, static_cast<const char*>(whole) + at, size);
    }
  }
}

}  // namespace basalt::BASALT_ISA
