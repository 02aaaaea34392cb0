// The arithmetic of CAME, on tensors in the unified buffer. Every stage computes with these.
//
// With R and C the new second moments of rows and columns, the unclipped update is
//     u[i, j] = g[i, j] / sqrt(R[i]) * sqrt(mean(R) / C[j]).
// The two factors are applied one after the other: beside zero rows and columns their product
// overflows. The squared norm of column j of u is sum_i (g[i, j]^2 / R[i]) * mean(R) / C[j]. R[i]
// is known as soon as row i has been read, so that scaled column sum needs no second sweep.
#ifndef CAME_STEP_FORMULA_H
#define CAME_STEP_FORMULA_H

#include "came_step_task.h"

namespace came {

// The numbers of a running mean of squares: the second moment, or the instability.
struct RunningMean {
  float beta;
  float gain;
  float eps;
};

__aicore__ inline RunningMean SecondMoment(const Numbers& numbers) {
  return RunningMean{numbers.beta2, numbers.gain2, numbers.gradEps};
}

__aicore__ inline RunningMean Instability(const Numbers& numbers) {
  return RunningMean{numbers.beta3, numbers.gain3, numbers.residualEps};
}

// Turns x, which is the gain times this step's mean squares, into the new running means.
__aicore__ inline void AddOldMeans(const Floats& x, const Floats& old, const RunningMean& mean,
                                   int32_t count) {
  ordered::Adds(x, x, mean.gain * mean.eps, count);
  ordered::Axpy(x, old, mean.beta, count);
}

// dst = a side's new second moments, from its sums of the squared gradient. dst may be `sums`.
__aicore__ inline void BlendMoment(const Floats& dst, const Floats& sums, const Floats& old,
                                   const Numbers& numbers, const Side& side, int32_t count) {
  ordered::Muls(dst, sums, numbers.gain2 / side.terms, count);
  AddOldMeans(dst, old, SecondMoment(numbers), count);
}

// dst = numerator / sqrt(x), for any normal x, with multiplications alone. The guess halves and
// negates the exponent, Newton's step brings it within 7e-4, and one of third order does the rest.
// Constant factors are left for the end.
__aicore__ inline void IterateInverseRoot(const Floats& dst, float numerator, const Floats& x,
                                          const Floats& t, int32_t count) {
  constexpr double K = 0.703952253;  // The first step's factor
  constexpr float MIDDLE = 5 / (3 * K * K);
  constexpr float HEIGHT = 20 / (9 * K * K * K * K);
  constexpr float FACTOR = -3 * K * K * K * K * K / 8;
  const LocalTensor<int32_t> bits = dst.ReinterpretCast<int32_t>();
  ShiftRight(bits, x.ReinterpretCast<int32_t>(), 1, count);
  Muls(bits, bits, -1, count);
  Adds(bits, bits, 0x5F1FFFF9, count);

  Mul(t, x, dst, count);
  Mul(t, t, dst, count);
  Adds(t, t, -2.38924456F, count);
  Mul(dst, dst, t, count);

  Mul(t, x, dst, count);
  Mul(t, t, dst, count);
  Adds(t, t, -MIDDLE, count);
  Mul(t, t, t, count);
  Adds(t, t, HEIGHT, count);
  Mul(dst, dst, t, count);
  Muls(dst, dst, numerator * FACTOR, count);
}

// dst = numerator / sqrt(x). None of the three tensors is another.
__aicore__ inline void InverseRoot(const Floats& dst, float numerator, const Floats& x,
                                   const Floats& scratch, int32_t count) {
#if __NPU_ARCH__ == 3510
  // The 950's exact calls take 160 instructions for 64 values, and the bits of its quick ones are
  // not published. The iteration is as reproducible as the first, but needs more calls.
  if (count > 4 * REPEAT_FLOATS) {
    return IterateInverseRoot(dst, numerator, x, scratch, count);
  }
  Muls(dst, x, 0.25F, count);  // Root takes nothing from 2^126 up.
  Root(dst, dst, count);
  Duplicate(scratch, 0.5F * numerator, count);
#else
  Duplicate(scratch, numerator, count);
  Root(dst, x, count);
#endif
  Divide(dst, scratch, dst, count);
}

// Makes x NaN where `other` is not finite. A moment that has overflowed would otherwise just scale
// the update to 0.
__aicore__ inline void MarkNonfinite(const Floats& x, const Floats& other, int32_t count) {
  ordered::Axpy(x, other, 0.0F, count);
}

// g^2 / R is at most cols / (1 - beta2), but it still counts at 1e-60 in a column that is otherwise
// zero. With g times this power of two, a scaled column sum reaches up to about 2^124.
__aicore__ inline float NormScale(const Task& task) {
  const Side& rows = task.job.rows;
  const int32_t bits = BitCast<int32_t>(task.numbers.gain2 / (rows.globalLength * rows.terms));
  const int32_t exponent = (bits >> 23) - 127;
  return BitCast<float>((127 + 62 + (exponent >> 1)) << 23);
}

// The sum of a tile's squares can pass float32's range. So dst[0] is that sum, and dst[1] is it
// times 2^-128.
__aicore__ inline void SquaredNorm(const Floats& dst, const Floats& x, const Tile& tile,
                                   const Floats& work, const Floats& scratch) {
  const bool hasGaps = tile.cols != tile.pitch;
  for (int32_t scaled = 0; scaled < 2; ++scaled) {
    if (scaled != 0) {
      ordered::Muls(work, x, 0x1p-64F, tile.Count());
    }
    const Floats terms = scaled != 0 ? work : x;
    ordered::Mul(work, terms, terms, tile.Count());
    if (hasGaps) {
      FoldRows(work, tile);
    }
    Sum(dst[scaled], work, hasGaps ? tile.cols : tile.Count(), scratch);
  }
}

// dst = beta1 * old + (1 - beta1) * update. dst may be `old`.
__aicore__ inline void BlendMomentum(const Floats& dst, const Floats& old, const Floats& update,
                                     const Task& task, int32_t count) {
  ordered::Muls(dst, old, task.numbers.beta1, count);
  if (task.decision.flushesMomentum != 0) {
    // Without gradients a subnormal momentum would never reach 0. This sum rounds it away.
    ordered::Adds(dst, dst, 0x1p-101F, count);
    ordered::Adds(dst, dst, -0x1p-101F, count);
  }
  ordered::Axpy(dst, update, task.numbers.gain1, count);
}

// dst = keep * weights - step, rounded as ApplyCamePart4 does. It works in `room`, which may be the
// weights or dst.
__aicore__ inline void StepWeights(const Floats& dst, const Floats& weights, const Floats& step,
                                   const Numbers& numbers, const Floats& room, int32_t count) {
  const float keep = 1.0F - numbers.lr * numbers.weightDecay;
  if (keep != 1.0F) {
    ordered::Muls(room, weights, keep, count);
  }
  ordered::Sub(dst, keep != 1.0F ? room : weights, step, count);
}

}  // namespace came

#endif  // CAME_STEP_FORMULA_H
