// What all of the step's device code uses: buffers of floats, and vector calls in a fixed order.
#ifndef CAME_STEP_CALLS_H
#define CAME_STEP_CALLS_H

#include "apply_came_part4_common.h"
#include "came_step_table.h"

namespace came {

using Floats = LocalTensor<float>;
using InQueue = TQue<TPosition::VECIN, 2>;
using OutQueue = TQue<TPosition::VECOUT, 1>;

constexpr int32_t BLOCK_FLOATS = BLOCK_BYTES / sizeof(float);
constexpr int32_t REPEAT_FLOATS = 64;
constexpr int32_t REPEAT_BLOCKS = REPEAT_FLOATS / BLOCK_FLOATS;
// The buffer's banks repeat after this many floats. Every buffer starts on such a period.
constexpr int32_t PERIOD_FLOATS = 128;

template <typename T>
__aicore__ inline T CeilDiv(T value, int32_t divisor) {
  return (value + divisor - 1) / divisor;
}

__aicore__ inline int32_t RoundUp(int32_t value, int32_t unit) {
  return CeilDiv(value, unit) * unit;
}

template <typename To, typename From>
__aicore__ inline To BitCast(From from) {
  const union {
    From from;
    To to;
  } both{from};
  return both.to;
}

// Reserves a buffer of floats until the end of the work item.
__aicore__ inline Floats NewFloats(int32_t count) {
  TBuf<TPosition::VECCALC> buffer;
  GetTPipePtr()->InitBuffer(buffer, RoundUp(count, PERIOD_FLOATS) * sizeof(float));
  return buffer.Get<float>();
}

// The same, half a period further on. A2/A3 read this and any other buffer at the same time.
__aicore__ inline Floats NewStaggeredFloats(int32_t count) {
  return NewFloats(count + PERIOD_FLOATS / 2)[PERIOD_FLOATS / 2];
}

template <typename Queue>
__aicore__ inline void InitQueue(Queue& queue, uint8_t buffers, int32_t floats) {
  GetTPipePtr()->InitBuffer(queue, buffers, RoundUp(floats, PERIOD_FLOATS) * sizeof(float));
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
CAME_ORDERED_CALL(And)
CAME_ORDERED_CALL(Axpy)
CAME_ORDERED_CALL(Cast)
CAME_ORDERED_CALL(Duplicate)
CAME_ORDERED_CALL(Gather)
CAME_ORDERED_CALL(Maxs)
CAME_ORDERED_CALL(Mins)
CAME_ORDERED_CALL(Mul)
CAME_ORDERED_CALL(MulAddDst)
CAME_ORDERED_CALL(Muls)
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
