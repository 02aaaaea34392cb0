// The parts of DLPack's ABI that we read. A test holds them to the header that ships with torch.
#pragma once

#include <stdint.h>

namespace basalt::dlpack {

// The start of what a DLPack capsule points to.
struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

// The start of the exchange table, which describes a tensor without allocating anything.
struct Exchange {
  uint32_t major_version, minor_version;
  void *previous, *allocate, *to_managed, *from_managed;
  int (*describe)(void* object, Tensor* out);
};

constexpr uint32_t kMajorVersion = 1;
constexpr int kCpu = 1, kPinnedCuda = 3, kPinnedRocm = 11;
constexpr int kInt = 0, kFloat = 2, kBFloat = 4;

}  // namespace basalt::dlpack
