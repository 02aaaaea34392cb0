// Vector calls that make many values from few, or few from many.
#include <algorithm>

#include "vector_call.h"

namespace emu {
namespace {

// The published cycles, for A2 and for the 950. A call without a figure has that of a similar one.
constexpr VectorKind FILL{{1, 25}, {1.2, 56}, VectorKind::NEVER};
// On A2 the scalar unit writes the first block, and each repeat is a call of its own.
constexpr VectorKind INDICES{{26, 25}, FILL.on950, VectorKind::NEVER};
constexpr VectorKind BLOCK_SUM{{1, 38}, {2, 64}, VectorKind::REDUCES};
constexpr VectorKind REPEAT_SUM{{7, 46}, {2, 64}, VectorKind::REDUCES};

constexpr int64_t REPEAT_BLOCKS = REPEAT_BYTES / BLOCK;
constexpr int64_t REPEAT_FLOATS = REPEAT_BYTES / sizeof(float);

// Writes `count` copies of an element of 2 or 4 bytes.
void Repeat(uint8_t* dst, const void* element, uint64_t size, int64_t count) {
  const auto fill = [=](auto value) {
    for (int64_t i = 0; i < count; ++i) {
      Put(dst, i, value);
    }
  };
  size == 2 ? fill(Get<uint16_t>(element)) : fill(Get<uint32_t>(element));
}

// A tree of adjacent pairs. An element without a partner moves up as it is.
float PairwiseSum(const uint8_t* floats, int64_t count) {
  float values[REPEAT_FLOATS];
  std::memcpy(values, floats, count * sizeof(float));
  for (; count > 1; count = (count + 1) / 2) {
    for (int64_t i = 0; i < count; i += 2) {
      values[i / 2] = i + 1 < count ? values[i] + values[i + 1] : values[i];
    }
  }
  return values[0];
}

}  // namespace

void Fill(Call call, Type type, Extent extent, Operand dst, const void* value) {
  const uint64_t size = SizeOf(type);
  VectorCall vector(call, FILL, extent, size);
  if (vector.Begin(vector.FootprintOf(dst, size), {})) {
    vector.ForEachRepeat([&](Span to, Span, Span) {
      Repeat(to.data, value, size, extent.elements);
      std::memset(to.arbitrary, 0, extent.elements * size);
    });
  }
}

void FillWithIndices(Call call, Local dst, int32_t first, int64_t count) {
  CheckRange(Fault::INVALID_CALL, call, "the last index", first + count - 1, INT32_MIN, INT32_MAX);
  VectorCall vector(call, INDICES, {count}, sizeof first);
  if (ThisCore().IsA2()) {
    ThisCore().ub.Check({call, S, 0}, {dst, BLOCK}, true);
  }
  if (vector.Begin(vector.FootprintOf({dst}, sizeof first), {})) {
    vector.ForEachRepeat([&](Span to, Span, Span) {
      for (int64_t i = 0; i < count; ++i) {
        Put(to.data, i, static_cast<int32_t>(first + i));
      }
      std::memset(to.arbitrary, 0, count * sizeof first);
    });
  }
}

void BroadcastToBlocks(Call call, Type type, int64_t repeats, Operand dst, Local src) {
  const uint64_t size = SizeOf(type);
  VectorCall vector(call, FILL, {static_cast<int64_t>(REPEAT_BYTES / size), repeats, Extent::MASK},
                    size);
  const uint64_t sourceBytes = REPEAT_BLOCKS * size;
  const Footprint source{src, sourceBytes, static_cast<uint64_t>(repeats), sourceBytes};
  if (vector.Begin(vector.FootprintOf(dst, size), {source})) {
    vector.ForEachRepeat([size](Span to, Span from, Span) {
      for (int64_t i = 0; i < REPEAT_BLOCKS; ++i) {
        Repeat(to.data + i * BLOCK, from.data + i * size, size, BLOCK / size);
        Repeat(to.arbitrary + i * BLOCK, from.arbitrary + i * size, size, BLOCK / size);
      }
    });
  }
}

void SumGroups(Call call, int64_t group, Extent extent, Operand dst, Operand src) {
  VectorCall vector(call, group == REPEAT_FLOATS ? REPEAT_SUM : BLOCK_SUM, extent, sizeof(float));
  // The 950 writes 0 for a block that is wholly masked out, and A2 leaves its place alone.
  const int64_t places = REPEAT_FLOATS / group;
  const int64_t sums = ThisCore().IsA2() ? (extent.elements + group - 1) / group : places;
  Footprint results = vector.FootprintOf(dst, sizeof(float));
  results.bytes = sums * sizeof(float);
  results.alignment = places * sizeof(float);
  results.pitch = dst.repeatStride * results.alignment;
  if (!vector.Begin(results, {vector.FootprintOf(src, sizeof(float))})) {
    return;
  }
  vector.ForEachRepeat([&](Span to, Span from, Span) {
    for (int64_t i = 0; i < sums; ++i) {
      const int64_t count = std::min(group, extent.elements - i * group);
      float sum = 0;
      bool arbitrary = false;
      if (count > 0) {
        const Span terms = from + i * group * sizeof(float);
        sum = PairwiseSum(terms.data, count);
        arbitrary = std::memchr(terms.arbitrary, 1, count * sizeof(float)) != nullptr;
      }
      Put(to.data, i, sum);
      std::memset(to.arbitrary + i * sizeof(float), arbitrary, sizeof(float));
    }
  });
}

}  // namespace emu
