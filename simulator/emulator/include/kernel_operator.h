// Stands in for Ascend C's header. It has only calls, overloads and dtypes that have been checked
// against the vendor's headers and documents, so that any other does not compile.
//
// Every call takes its place in the source as a last, defaulted argument, for the reports.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

// CANN's compiler also makes a pass for the host, without __NPU_ARCH__. A check of syntax can
// imitate it with EMU_HOST_PASS. As in CANN 8.5, it then finds nothing that only one of the chips
// has.
#ifdef EMU_HOST_PASS
#define EMU_ARCHITECTURE 0
#elif __NPU_ARCH__ == 3510 || __NPU_ARCH__ == 2201
#define EMU_ARCHITECTURE __NPU_ARCH__
#else
#error "define __NPU_ARCH__ as 3510 for the 950, or as 2201 for A2 and A3"
#endif

// In CUDA's device mode clang checks what only CANN's compiler would: that device code calls only
// __aicore__ functions, and that a pointer into global memory says so.
#ifdef __CUDA__
#define __global__ __attribute__((device, annotate("entry")))
#define __aicore__ __attribute__((device))
#define __gm__ __attribute__((address_space(1)))
#define __vector__ __attribute__((annotate("kernel type")))
#pragma clang force_cuda_host_device begin
#else
#define __global__
#define __aicore__
#define __gm__
#define __vector__
#endif
#define GM_ADDR __gm__ uint8_t*

#define ASSERT(condition) emu::Assert({"ASSERT", emu::Site::Here()}, (condition), #condition)

#define KERNEL_TASK_TYPE_DEFAULT(type) static_assert(type == KERNEL_TYPE_AIV_ONLY, "kernel type")
// Tiling data can be read only after its type has been registered.
#define REGISTER_TILING_DEFAULT(Struct) using RegisteredTilingData = Struct
#define GET_TILING_DATA(name, address) \
  RegisteredTilingData name = emu::ReadTilingData<RegisteredTilingData>(address)
#define GET_TILING_DATA_WITH_STRUCT(Struct, name, address)           \
  static_assert(std::is_trivially_copyable_v<RegisteredTilingData>); \
  Struct name = emu::ReadTilingData<Struct>(address)

#define EMU_SITE emu::Site site = emu::Site::Here()
// The calls depend on these macros, and one program may hold kernels that set them differently.
#if __NPU_ARCH__ == 2201
#define EMU_CHIP_NAMESPACE ascend_a2
#elif defined(NO_OVERLAP_IN_MULTI_REPEAT)
#define EMU_CHIP_NAMESPACE ascend_950_without_overlap
#else
#define EMU_CHIP_NAMESPACE ascend_950
#endif

#include "../device/calls.h"

enum { KERNEL_TYPE_AIV_ONLY };
enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5 };
enum pipe_t {
  PIPE_V = emu::V,
  PIPE_MTE2 = emu::MTE2,
  PIPE_MTE3 = emu::MTE3,
  PIPE_ALL = emu::PIPE_COUNT
};

// These have no arithmetic: the scalar unit is not trusted with 16 bits.
struct half {
  half() = default;
  half(float value) : bits(emu::HalfBits(value)) {}
  explicit operator float() const { return emu::HalfValue(bits); }
  uint16_t bits;
};
struct bfloat16_t {
  uint16_t bits;
};

namespace emu {

template <typename Struct>
Struct ReadTilingData(GM_ADDR address, EMU_SITE) {
  static_assert(std::is_trivially_copyable_v<Struct>);
  Struct data;
  ReadArgument({"GET_TILING_DATA", site}, {reinterpret_cast<uintptr_t>(address)}, &data,
               sizeof data);
  return data;
}

}  // namespace emu

#ifndef EMU_HOST_PASS
// The compiler's own access to the whole CTRL register. Only bit 48 is modelled.
inline int64_t get_ctrl() { return emu::Saturates() ? 0 : int64_t{1} << 48; }
inline void set_ctrl(int64_t value, EMU_SITE) {
  emu::Assert({"set_ctrl", site}, (value & ~(int64_t{1} << 48)) == 0, "\"only bit 48 changes\"");
  emu::SetSaturates({"set_ctrl", site}, value == 0);
}
#endif

// clang-format off
#include "kernel_tensors.h"
#include "kernel_copies.h"
#include "kernel_vector.h"
// clang-format on

namespace AscendC {
inline namespace EMU_CHIP_NAMESPACE {

inline int64_t GetBlockIdx() { return emu::CoreIndex(); }
inline int64_t GetBlockNum() { return emu::CoreCount(); }

template <HardEvent EVENT>
void SetFlag(int32_t id, EMU_SITE) {
  emu::SetFlag({"SetFlag", site}, emu::Pipe(int(EVENT) >> 4), emu::Pipe(int(EVENT) & 0xF), id);
}

template <HardEvent EVENT>
void WaitFlag(int32_t id, EMU_SITE) {
  emu::WaitFlag({"WaitFlag", site}, emu::Pipe(int(EVENT) >> 4), emu::Pipe(int(EVENT) & 0xF), id);
}

template <pipe_t PIPE>
void PipeBarrier() {
  emu::Barrier(static_cast<emu::Pipe>(PIPE));
}

#ifndef EMU_HOST_PASS
// A2 has these two only from CANN 9.1.
template <int8_t FIRST, int8_t LAST>
int64_t GetCtrlSpr() {
  static_assert(FIRST == 48 && LAST == 48);
  return emu::Saturates() ? 0 : 1;
}

template <int8_t FIRST, int8_t LAST>
void SetCtrlSpr(int64_t value, EMU_SITE) {
  static_assert(FIRST == 48 && LAST == 48);
  emu::SetSaturates({"SetCtrlSpr", site}, value == 0);
}
#endif

}  // namespace EMU_CHIP_NAMESPACE
}  // namespace AscendC

#ifdef __CUDA__
#pragma clang force_cuda_host_device end
#endif
