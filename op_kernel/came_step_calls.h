// What all of the step's device code uses: buffers of floats, and vector calls in a fixed order.
#ifndef CAME_STEP_CALLS_H
#define CAME_STEP_CALLS_H

#include "apply_came_part4_common.h"
#include "came_step_table.h"

namespace came {

using Floats = LocalTensor<float>;

// Reserves a buffer of floats for as long as the pipe lives.
__aicore__ inline Floats NewFloats(int32_t count) {
  TBuf<TPosition::VECCALC> buffer;
  GetTPipePtr()->InitBuffer(buffer, count * sizeof(float));
  return buffer.Get<float>();
}

// The vector calls on which the next one may depend. A2/A3 need a barrier after each.
#if __NPU_ARCH__ != 2201
namespace ordered = AscendC;
#else
namespace ordered {

#define CAME_ORDERED_CALL(Name)                      \
  template <typename... Args>                        \
  __aicore__ inline void Name(const Args&... args) { \
    AscendC::Name(args...);                          \
    VectorBarrier();                                 \
  }

CAME_ORDERED_CALL(Abs)
CAME_ORDERED_CALL(Add)
CAME_ORDERED_CALL(Adds)
CAME_ORDERED_CALL(Cast)
CAME_ORDERED_CALL(CreateVecIndex)
CAME_ORDERED_CALL(Duplicate)
CAME_ORDERED_CALL(Maxs)
CAME_ORDERED_CALL(Mins)
CAME_ORDERED_CALL(Mul)
CAME_ORDERED_CALL(Muls)
CAME_ORDERED_CALL(ShiftLeft)
CAME_ORDERED_CALL(ShiftRight)
CAME_ORDERED_CALL(Sub)

#undef CAME_ORDERED_CALL

}  // namespace ordered
#endif

// The first element of a result, for the scalar unit.
template <typename T>
__aicore__ inline T ReadResult(const LocalTensor<T>& x) {
  Sync<HardEvent::V_S>();
  const T value = x.GetValue(0);
  Sync<HardEvent::S_V>();
  return value;
}

}  // namespace came

#endif  // CAME_STEP_CALLS_H
