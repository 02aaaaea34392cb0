// Compiles only if our DLPack structs and constants agree with the header that ships with torch.
#include <ATen/dlpack.h>

#include <cstddef>

#include "bindings/dlpack.h"

namespace ours = basalt::dlpack;

#define SAME_FIELD(Ours, mine, Theirs, theirs)                     \
  static_assert(offsetof(Ours, mine) == offsetof(Theirs, theirs)); \
  static_assert(sizeof(Ours{}.mine) == sizeof(Theirs{}.theirs))

static_assert(sizeof(ours::Tensor) == sizeof(DLTensor));
SAME_FIELD(ours::Tensor, data, DLTensor, data);
SAME_FIELD(ours::Tensor, device_type, DLTensor, device.device_type);
SAME_FIELD(ours::Tensor, device_id, DLTensor, device.device_id);
SAME_FIELD(ours::Tensor, ndim, DLTensor, ndim);
SAME_FIELD(ours::Tensor, type_code, DLTensor, dtype.code);
SAME_FIELD(ours::Tensor, type_bits, DLTensor, dtype.bits);
SAME_FIELD(ours::Tensor, type_lanes, DLTensor, dtype.lanes);
SAME_FIELD(ours::Tensor, shape, DLTensor, shape);
SAME_FIELD(ours::Tensor, strides, DLTensor, strides);
SAME_FIELD(ours::Tensor, byte_offset, DLTensor, byte_offset);
static_assert(offsetof(DLManagedTensor, dl_tensor) == 0);

static_assert(ours::kMajorVersion == DLPACK_MAJOR_VERSION);
static_assert(ours::kCpu == kDLCPU && ours::kPinnedCuda == kDLCUDAHost);
static_assert(ours::kPinnedRocm == kDLROCMHost);
static_assert(ours::kInt == kDLInt && ours::kFloat == kDLFloat && ours::kBFloat == kDLBfloat);

#if DLPACK_MINOR_VERSION >= 2  // Older releases of torch have no exchange table.
SAME_FIELD(ours::Exchange, major_version, DLPackExchangeAPI, header.version.major);
SAME_FIELD(ours::Exchange, minor_version, DLPackExchangeAPI, header.version.minor);
SAME_FIELD(ours::Exchange, describe, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
#endif
