// basalt's generator: xorshift64 with shifts 13, 7 and 17, started at `seed | 1`.
//
// One draw depends on the last, so a plain loop waits on six operations an element. A step is
// linear over GF(2), though: any number of steps is one 64 x 64 bit matrix. With those, lanes and
// threads start in the middle of the stream, and the output is that of the plain loop.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/threads.h"

namespace basalt::xorshift {

inline uint64_t step(uint64_t x) {
  x ^= x << 13;
  x ^= x >> 7;
  return x ^ (x << 17);
}

// The top 24 bits as a float in [0, 1), which is exact.
inline float unit(uint64_t x) {
  return static_cast<float>(static_cast<int32_t>(x >> 40)) * 0x1p-24f;
}

// Entry i is the image of bit i.
using BitMatrix = std::array<uint64_t, 64>;

inline uint64_t multiply(const BitMatrix& matrix, uint64_t x) {
  uint64_t image = 0;
  for (int bit = 0; bit < 64; ++bit) image ^= matrix[bit] & (0 - ((x >> bit) & 1));
  return image;
}

// The state `steps` draws after x.
inline uint64_t skip(uint64_t x, uint64_t steps) {
  static const auto powers = [] {  // powers[k] takes 2^k steps
    std::array<BitMatrix, 64> table;
    for (int bit = 0; bit < 64; ++bit) table[0][bit] = step(uint64_t{1} << bit);
    for (int k = 1; k < 64; ++k) {
      for (int bit = 0; bit < 64; ++bit) table[k][bit] = multiply(table[k - 1], table[k - 1][bit]);
    }
    return table;
  }();
  for (int k = 0; steps != 0; ++k, steps >>= 1) {
    if (steps & 1) x = multiply(powers[k], x);
  }
  return x;
}

constexpr int kLanes = 4;
constexpr int64_t kLaneLength = 1024;
constexpr int64_t kBlock = kLanes * kLaneLength;
// Below this, waking a thread costs more than the thread saves.
constexpr int64_t kPerThread = 8 * kBlock;

// out[i] = value(u) for the i-th draw u after state x. The map runs over a finished block, while
// that is in the cache, so that it is vectorised and has no branch to mispredict.
template <class Value>
void fill_from(uint64_t x, float* out, int64_t count, Value value) {
  for (; count >= kBlock; count -= kBlock, out += kBlock) {
    uint64_t lanes[kLanes] = {x};
    for (int lane = 1; lane < kLanes; ++lane) lanes[lane] = skip(lanes[lane - 1], kLaneLength);
    for (int64_t i = 0; i < kLaneLength; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        lanes[lane] = step(lanes[lane]);
        out[lane * kLaneLength + i] = unit(lanes[lane]);
      }
    }
    x = lanes[kLanes - 1];
    std::transform(out, out + kBlock, out, value);
  }
  for (int64_t i = 0; i < count; ++i) out[i] = unit(x = step(x));
  std::transform(out, out + count, out, value);
}

template <class Value>
void fill(uint64_t seed, float* out, int64_t count, int threads, Value value) {
  const int parts = static_cast<int>(std::clamp<int64_t>(count / kPerThread, 1, threads));
  const int64_t share = count / parts / kBlock * kBlock;
  parallel_for(parts, parts, [&](int64_t part) {
    const int64_t first = part * share;
    const int64_t length = part + 1 < parts ? share : count - first;
    fill_from(skip(seed | 1, static_cast<uint64_t>(first)), out + first, length, value);
  });
}

}  // namespace basalt::xorshift
