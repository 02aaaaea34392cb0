// The arithmetic of CAME, on tensors in the unified buffer. Every stage computes with these.
//
// With R and C the new second moments of rows and columns, the unclipped update is
//     u[i, j] = g[i, j] / sqrt(R[i]) * sqrt(mean(R) / C[j]).
// The two factors are applied one after the other: beside zero rows and columns their product
// overflows. The squared norm of column j of u is sum_i (g[i, j]^2 / R[i]) * mean(R) / C[j]. R[i]
// is known as soon as row i has been read, so that sum, the column's weight, needs no second sweep.
#ifndef CAME_STEP_FORMULA_H
#define CAME_STEP_FORMULA_H

#include "came_step_tile.h"

namespace came {

// Turns the sums of squares in x into the new second moments. It destroys the old ones.
__aicore__ inline void BlendMoment(const Floats& x, const Floats& old, const Job& job,
                                   const Side& side, int32_t count) {
  Muls(old, old, job.beta2, count);
  ordered::Muls(x, x, side.momentGain, count);
  ordered::Adds(x, x, job.momentFloor, count);
  ordered::Add(x, old, x, count);
}

// dst = numerator / sqrt(moments). On the 950 a moment of 2^126 or more gives infinity, so the
// norm counts it as one that overflowed.
__aicore__ inline void InverseRoot(const Floats& dst, float numerator, const Floats& moments,
                                   const Floats& scratch, int32_t count) {
  Duplicate(scratch, numerator, count);
  Root(dst, moments, count);
  Divide(dst, scratch, dst, count);
}

// Makes x NaN where a moment has overflowed, which would otherwise just scale the update to 0.
__aicore__ inline void MarkOverflow(const Floats& x, const Floats& moments, const Floats& scratch,
                                    int32_t count) {
  ordered::Muls(scratch, moments, 0.0F, count);
  ordered::Add(x, x, scratch, count);
}

// Gives the row sums of x^2, and adds its column sums to colSums. `work` may be x.
__aicore__ inline void SumSquares(const Floats& rowSums, const Floats& colSums, const Floats& x,
                                  const Tile& tile, const Floats& work, const Floats& scratch) {
  ordered::Mul(work, x, x, tile.Count());
  SumRows(rowSums, work, tile, scratch);
  AddCols(colSums, work, tile);
}

// Adds the column sums of (g * rowScales)^2 to colWeights. `work` may be g.
__aicore__ inline void AddWeights(const Floats& colWeights, const Floats& g,
                                  const Floats& rowScales, const Tile& tile, const Floats& work,
                                  const Floats& scratch) {
  ScaleRows(work, g, tile.pitch, rowScales, tile, scratch);
  ordered::Mul(work, work, work, tile.Count());
  AddCols(colWeights, work, tile);
}

// The sum of x^2 can pass float32's range. So dst[0] is that sum, and dst[1] is it times 2^-128.
__aicore__ inline void SquaredNorm(const Floats& dst, const Floats& x, const Floats& work,
                                   const Floats& scratch, int32_t count) {
  ordered::Mul(work, x, x, count);
  Sum(dst, work, count, scratch);
  ordered::Muls(work, x, 0x1p-64F, count);
  ordered::Mul(work, work, work, count);
  Sum(dst[1], work, count, scratch);
}

// Works out the clip from a SquaredNorm, on the vector unit, whose rounding is documented.
__aicore__ inline Clip DecideClip(const Floats& norm, const Job& job, const Floats& scratch) {
  constexpr int32_t MAGNITUDE = 0x7FFFFFFF;
  constexpr int32_t ONE = 0x3F800000;
  constexpr int32_t LARGE_NORM = 0x71800000;  // 2^100
  // From here on the squared residual could overflow, as it can with an infinite threshold.
  constexpr int32_t TOO_LONG = 0x5D800000;  // 2^60
  const Floats length = scratch;
  const Floats excess = scratch[BLOCK_FLOATS];
  const Floats scale = scratch[2 * BLOCK_FLOATS];

  Sync<HardEvent::V_S>();
  const bool large = (norm.ReinterpretCast<int32_t>().GetValue(0) & MAGNITUDE) >= LARGE_NORM;
  const float squares = norm.GetValue(large ? 1 : 0);
  Sync<HardEvent::S_V>();
  ordered::Duplicate(length, squares, 1);
  ordered::Muls(length, length, 0.25F, 1);  // Root takes nothing from 2^126 up.
  Root(length, length, 1);
  ordered::Muls(length, length, large ? 0x1p65F : 2.0F, 1);

  // As an integer, a NaN without its sign is larger than 1, so it stays.
  ordered::Muls(excess, length, job.clipGain, 1);
  ordered::Abs(excess, excess, 1);
  ordered::Maxs(excess.ReinterpretCast<int32_t>(), excess.ReinterpretCast<int32_t>(), ONE, 1);
  ordered::Duplicate(scale, job.direction, 1);
  Divide(scale, scale, excess, 1);
  ordered::Mul(length, length, scale, 1);
  const bool tooLong = (ReadResult(length.ReinterpretCast<int32_t>()) & MAGNITUDE) >= TOO_LONG;
  return Clip{ReadResult(scale), job.skipsNonfinite != 0 && tooLong ? 1U : 0U};
}

// dst = beta1 * old + (1 - beta1) * update. dst may be `old`.
__aicore__ inline void BlendMomentum(const Floats& dst, const Floats& old, const Floats& update,
                                     const Job& job, const Floats& work, int32_t count) {
  ordered::Muls(dst, old, job.beta1, count);
  if (job.flushesMomentum != 0) {
    // Without gradients a subnormal momentum would never reach 0. This sum rounds it away.
    ordered::Adds(dst, dst, 0x1p-101F, count);
    ordered::Adds(dst, dst, -0x1p-101F, count);
  }
  ordered::Muls(work, update, job.momentumGain, count);
  ordered::Add(dst, dst, work, count);
}

// Turns sums of squared residuals into the sums that ApplyCamePart4 takes. It works out 1 - beta3
// from a float32 beta3, which is off by 1.7e-4 at 0.9999; the sums make up for that.
__aicore__ inline void FinishResidualSums(const Floats& sums, float floor, const Job& job,
                                          int32_t count) {
  ordered::Adds(sums, sums, floor, count);
  ordered::Muls(sums, sums, job.resCorrection, count);
}

// ApplyCamePart4's r_out or c_out, in place. It destroys the sums.
__aicore__ inline void BlendInstability(const Floats& instability, const Floats& sums,
                                        const Job& job, const Side& side, int32_t count) {
  FinishResidualSums(sums, side.resFloor, job, count);
  BlendFactor(instability, instability, sums, job.beta3, side.resGain, sums, count);
}

// ApplyCamePart4's denominator, from the first elements of two tensors, which it destroys.
__aicore__ inline float InstabilityMean(const Floats& oldRowTotal, const Floats& resTotal,
                                        const Job& job, const Floats& scratch) {
  FinishResidualSums(resTotal, job.resTotalFloor, job, 1);
  Denominator(scratch, oldRowTotal, resTotal, job.beta3, job.instabilityGain, job.rows.globalLength,
              job.cols.globalLength, scratch[BLOCK_FLOATS]);
  return ReadResult(scratch);
}

// x = lr / sqrt(x / mean): the rows' factor of the step. The columns' is 1 / sqrt(c_out).
__aicore__ inline void RowSteps(const Floats& x, float mean, const Job& job, const Floats& scratch,
                                int32_t count) {
  ordered::Duplicate(scratch, mean, count);
  Divide(x, x, scratch, count);
  DivideByRoot(x, job.lr, scratch, count);
}

}  // namespace came

#endif  // CAME_STEP_FORMULA_H
