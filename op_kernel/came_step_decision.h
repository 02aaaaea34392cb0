// What follows from a parameter's norm and count: the clip, the skip, bias correction, the noise
// and the flush. One core decides for each parameter, and raises its count.
#ifndef CAME_STEP_DECISION_H
#define CAME_STEP_DECISION_H

#include "came_step_rounding.h"
#include "came_step_task.h"

namespace came {

// How many steps pass between two that clear subnormal momentum.
constexpr int64_t FLUSH_PERIOD = 64;

// 1 - (1 - gain)^steps. Working on the complement keeps it exact where the power is close to 1.
__aicore__ inline float GainOver(float gain, uint64_t steps) {
  float total = 0;
  for (; steps != 0; steps >>= 1) {
    if ((steps & 1) != 0) {
      total += gain * (1 - total);
    }
    gain *= 2 - gain;
  }
  return total;
}

__aicore__ inline float CorrectedRate(const Task& task, const Floats& scratch) {
  const Numbers& numbers = task.numbers;
  if (numbers.biasCorrection == 0) {
    return numbers.lr;
  }
  const uint64_t step = static_cast<uint64_t>(task.steps) + 1;
  ordered::Duplicate(scratch, task.job.isFactored != 0 ? GainOver(numbers.gain3, step) : 1.0F, 1);
  Root(scratch, scratch, 1);
  return numbers.lr * (ReadResult(scratch) / GainOver(numbers.gain1, step));
}

// Sets the clip's scale, and whether to skip. This uses the vector unit, whose treatment of NaNs
// and infinities is documented.
__aicore__ inline void DecideClip(Task& task, const int32_t (&norm)[2], const Floats& scratch) {
  constexpr int32_t MAGNITUDE = 0x7FFFFFFF;
  constexpr int32_t ONE = 0x3F800000;
  constexpr int32_t LARGE_NORM = 0x71800000;  // 2^100
  // From here on the squared residual could overflow, as it can with an infinite threshold.
  constexpr int32_t TOO_LONG = 0x5D800000;  // 2^60
  const Floats length = scratch;
  const Floats excess = scratch[BLOCK_FLOATS];
  const Floats scale = scratch[2 * BLOCK_FLOATS];

  const bool large = (norm[0] & MAGNITUDE) >= LARGE_NORM;
  ordered::Duplicate(length.ReinterpretCast<int32_t>(), norm[large ? 1 : 0], 1);
  ordered::Muls(length, length, 0.25F, 1);  // Root takes nothing from 2^126 up.
  Root(length, length, 1);
  ordered::Muls(length, length, large ? 0x1p65F : 2.0F, 1);

  const float threshold = task.numbers.clipThreshold;
  const float gain = task.job.inverseRootSize / (threshold > 0x1p-126F ? threshold : 0x1p-126F);
  ordered::Muls(excess, length, gain, 1);
  // As an integer, a NaN without its sign is larger than 1, so it stays.
  ordered::Abs(excess, excess, 1);
  ordered::Maxs(excess.ReinterpretCast<int32_t>(), excess.ReinterpretCast<int32_t>(), ONE, 1);
  ordered::Duplicate(scale, task.numbers.direction, 1);
  Divide(scale, scale, excess, 1);
  ordered::Mul(length, length, scale, 1);
  const bool tooLong = (ReadResult(length.ReinterpretCast<int32_t>()) & MAGNITUDE) >= TOO_LONG;
  task.decision.clipScale = ReadResult(scale);
  task.decision.skips = task.job.skipsNonfinite != 0 && tooLong;
}

// Stores the decision for the later launches, and the count that it raises.
__aicore__ inline void StoreDecision(const Task& task) {
  constexpr int32_t COUNT_WORD = BLOCK_BYTES / sizeof(int64_t);
  const bool skips = task.decision.skips != 0;
  OutQueue queue;
  InitQueue(queue, 1, 2 * BLOCK_FLOATS);
  const Floats out = queue.AllocTensor<float>();
  const LocalTensor<int64_t> words = out.ReinterpretCast<int64_t>();
  for (int32_t i = 0; i < RECORD_WORDS<Decision>; ++i) {
    words.SetValue(i, static_cast<int64_t>(reinterpret_cast<const RecordWord*>(&task.decision)[i]));
  }
  const uint64_t count = skips ? task.skips : task.steps;
  words.SetValue(COUNT_WORD, static_cast<int64_t>(count + 1));
  Sync<HardEvent::S_MTE3>();

  Floats ready = HandOver(queue, out);
  constexpr int32_t FLOATS = sizeof(Decision) / sizeof(float);
  StoreFloats(ready, task.header.decisions, int64_t{task.index} * FLOATS, FLOATS);
  const StepArrays& arrays = task.header.arrays;
  StoreFloats(ready[BLOCK_FLOATS], skips ? arrays.skips : arrays.steps, int64_t{task.index} * 2, 2);
  queue.FreeTensor(ready);
}

// Makes and stores the task's decision, from the two floats of the update's squared norm.
__aicore__ inline void Decide(Task& task, const Floats& norm, const Floats& scratch) {
  Sync<HardEvent::V_S>();
  const LocalTensor<int32_t> words = norm.ReinterpretCast<int32_t>();
  const int32_t bits[2] = {words.GetValue(0), words.GetValue(1)};
  Sync<HardEvent::S_V>();
  DecideClip(task, bits, scratch);
  Decision& decision = task.decision;
  decision.rate = CorrectedRate(task, scratch);
  decision.flushesMomentum = task.steps % FLUSH_PERIOD == FLUSH_PERIOD - 1;
  decision.noiseKey = Subkey(Subkey(Subkey(task.job.noiseKey, task.steps), bits[0]), bits[1]);
  StoreDecision(task);
}

}  // namespace came

#endif  // CAME_STEP_DECISION_H
