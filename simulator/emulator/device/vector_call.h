// What all vector calls share: their checks, their time, and the walk over their repeats.
#pragma once

#include <cstring>
#include <initializer_list>

#include "core.h"

namespace emu {

constexpr uint64_t REPEAT_BYTES = 256;

inline uint64_t SizeOf(Type type) {
  const bool isShort =
      type == Type::HALF || type == Type::BFLOAT16 || type == Type::INT16 || type == Type::UINT16;
  return isShort ? 2 : type == Type::INT8 ? 1 : type == Type::INT64 ? 8 : 4;
}

template <typename T>
T Get(const void* bytes, int64_t i = 0) {
  T value;
  std::memcpy(&value, static_cast<const uint8_t*>(bytes) + i * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void Put(uint8_t* bytes, int64_t i, T value) {
  std::memcpy(bytes + i * sizeof(T), &value, sizeof(T));
}

// The cycles of a call: so many for each 256 bytes, and a fixed part.
struct Rate {
  double perRepeat;
  double fixed;
};

struct VectorKind {
  Rate onA2;
  Rate on950;
  // How the destination may meet a source, besides being exactly that source.
  enum Overlap { ELEMENTWISE, ACCUMULATES, REDUCES, NEVER } overlap = ELEMENTWISE;
};

class VectorCall {
 public:
  // `widestBytes` is the size of the call's widest element type.
  VectorCall(Call call, const VectorKind& kind, Extent extent, uint64_t widestBytes);

  Footprint FootprintOf(Operand operand, uint64_t elementBytes) const;
  // Checks, records and times the call, which has up to two sources. False if the core does not
  // compute.
  bool Begin(const Footprint& dst, std::initializer_list<Footprint> sources);

  // Calls body(dst, a, b) for each repeat, with the bytes of each operand next to each other.
  template <typename Body>
  void ForEachRepeat(Body body) {
    for (int64_t repeat = 0; repeat < extent_.repeats; ++repeat) {
      body(Gather(0, repeat), Gather(1, repeat), Gather(2, repeat));
      Scatter(repeat);
    }
  }

 private:
  Cost CostOf() const;
  void CheckOverlap(size_t source) const;
  Span Gather(size_t operand, int64_t repeat);
  void Scatter(int64_t repeat);

  Core& core_;
  Call call_;
  const VectorKind& kind_;
  Extent extent_;
  uint64_t widestBytes_;
  // The destination is operand 0.
  size_t operands_ = 0;
  Footprint footprints_[3];
  Span spans_[3];
  uint8_t gathered_[3][2][REPEAT_BYTES];  // The data and the marks.
};

}  // namespace emu
