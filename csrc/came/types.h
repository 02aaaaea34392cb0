// Plain types that the bindings and the kernels of every instruction set share.
#pragma once

#include "common/team.h"

namespace basalt {

// A float32 sum is kept in eight lanes, an octet, however wide the instruction set's vectors are.
constexpr int kOctet = 8;

// A matrix with fewer columns than this is narrow: one vector may then span several rows.
constexpr int kNarrowCols = 32;

// Starting a loop for a short row costs as much as the row, so the usual rank of adapters gets a
// copy of each loop in which the width is a constant.
constexpr int kAdapterRank = 16;

// int8 momentum has one float32 scale for each run of this many columns of a row.
constexpr int64_t kScaleCols = 256;

enum class DType { kFloat32, kFloat16, kBFloat16, kInt8 };  // only momentum can be int8
enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

BASALT_INLINE int64_t size_of(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kInt8 ? 1 : 2;
}

// Contiguous elements of one dtype. Weights that are mapped from a safetensors file can start at
// any byte, so elements are only ever touched by the vector layer's unaligned loads and stores.
struct Data {
  void* at = nullptr;
  DType dtype = DType::kFloat32;

  BASALT_INLINE Data operator+(int64_t elements) const {
    return {static_cast<char*>(at) + elements * size_of(dtype), dtype};
  }
};

// An array that a sweep fetches for the one after it, element for element with its own. A tensor
// that fits the cache would otherwise take turns at waiting for memory and at computing.
class Lookahead {
 public:
  Lookahead() = default;  // fetches nothing new
  BASALT_INLINE explicit Lookahead(Data data)
      : address_(uintptr_t(data.at)), element_bytes_(uintptr_t(size_of(data.dtype))) {}

  // Asks for as many cache lines as `count` float32 elements take, from `element` on. They may lie
  // outside the array; a prefetch never faults.
  BASALT_INLINE void fetch(int64_t element, int count = 1) const {
    const uintptr_t address = address_ + uintptr_t(element) * element_bytes_;
    for (int at = 0; at < count; at += kLineFloats)
      __builtin_prefetch(reinterpret_cast<const void*>(address + at * sizeof(float)), 0, 2);
  }

 private:
  static constexpr char kIdle = 0;
  uintptr_t address_ = uintptr_t(&kIdle), element_bytes_ = 0;
};

}  // namespace basalt
