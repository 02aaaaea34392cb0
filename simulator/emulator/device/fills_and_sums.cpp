// Vector calls that make many values from few, or few from many, or that move values.
#include <algorithm>
#include <cmath>

#include "vector_call.h"

namespace emu {
namespace {

// The published cycles, for A2 and for the 950. A call without a figure has that of a similar one.
constexpr VectorKind FILL{{1, 25}, {1.2, 56}, VectorKind::NEVER};
// On A2 the scalar unit writes the first block, and each repeat is a call of its own.
constexpr VectorKind INDICES{{26, 25}, FILL.on950, VectorKind::NEVER};
constexpr VectorKind BLOCK_SUM{{1, 38}, {2, 64}, VectorKind::REDUCES};
constexpr VectorKind REPEAT_SUM{{7, 46}, {2, 64}, VectorKind::REDUCES};
// 5 elements a cycle on A2 and 16 on the 950. The rates count elements, of any size.
constexpr VectorKind GATHER{{64 / 5.0, 38}, {64 / 16.0, 64}, VectorKind::NEVER};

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

float Largest(const uint8_t* floats, int64_t count) {
  float largest = Get<float>(floats);
  for (int64_t i = 1; i < count; ++i) {
    const float value = Get<float>(floats, i);
    largest = value > largest || value != value ? value : largest;
  }
  return largest;
}

template <typename T>
void GatherAs(Span to, Span from, const uint8_t* offsets, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const Span element = from + Get<uint32_t>(offsets, i);
    Put(to.data, i, Get<T>(element.data));
    Put(to.arbitrary, i, Get<T>(element.arbitrary));
  }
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

void GatherElements(Call call, Type type, int64_t count, Local dst, Local src, Local offsets) {
  const uint64_t size = SizeOf(type);
  VectorCall vector(call, GATHER, {count}, sizeof(uint32_t));
  if (ThisCore().IsA2()) {  // The library makes one call of all whole repeats.
    CheckRange(Fault::INVALID_CALL, call, "count", count, 1, 256 * REPEAT_BYTES / size - 1);
  }
  const Footprint list = vector.FootprintOf({offsets}, sizeof(uint32_t));
  // The source is taken to reach as far as the largest offset.
  uint32_t last = 0;
  if (Core& core = ThisCore(); core.computes) {
    const Span words = core.ub.Check({call, V, 0}, list, false);
    if (std::memchr(words.arbitrary, 1, list.bytes) != nullptr) {
      Raise(Fault::UNWRITTEN_DATA, call, "an offset comes from memory that nothing wrote");
    }
    uint32_t anyBits = 0;
    for (int64_t i = 0; i < count; ++i) {
      last = std::max(last, Get<uint32_t>(words.data, i));
      anyBits |= Get<uint32_t>(words.data, i);
    }
    if (anyBits % size != 0) {
      Raise(Fault::MISALIGNED, call, "an offset is no multiple of " + Str(size));
    }
    CheckRange(Fault::INVALID_CALL, call, "an offset", last, 0, size == 2 ? 131071 : UINT32_MAX);
  }
  if (vector.Begin(vector.FootprintOf({dst}, size), {{src, last + size}, list})) {
    vector.ForEachRepeat([=](Span to, Span from, Span words) {
      (size == 2 ? GatherAs<uint16_t> : GatherAs<uint32_t>)(to, from, words.data, count);
    });
  }
}

void ReduceGroups(Call call, Op op, int64_t group, Extent extent, Operand dst, Operand src) {
  VectorCall vector(call, group == REPEAT_FLOATS ? REPEAT_SUM : BLOCK_SUM, extent, sizeof(float));
  // The 950 writes 0 or -inf for a block that is wholly masked out, and A2 leaves its place alone.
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
      float result = op == Op::MAX ? -INFINITY : 0;
      bool arbitrary = false;
      if (count > 0) {
        const Span terms = from + i * group * sizeof(float);
        result = op == Op::MAX ? Largest(terms.data, count) : PairwiseSum(terms.data, count);
        arbitrary = std::memchr(terms.arbitrary, 1, count * sizeof(float)) != nullptr;
      }
      Put(to.data, i, result);
      std::memset(to.arbitrary + i * sizeof(float), arbitrary, sizeof(float));
    }
  });
}

}  // namespace emu
