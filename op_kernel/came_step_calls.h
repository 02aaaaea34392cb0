// Vector calls that the next call may depend on. A2/A3 need a barrier between such calls.
#ifndef CAME_STEP_CALLS_H
#define CAME_STEP_CALLS_H

#include "apply_came_part4_common.h"
#include "came_step_table.h"

namespace came {

using Floats = LocalTensor<float>;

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
