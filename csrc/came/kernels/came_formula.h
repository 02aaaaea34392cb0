// The arithmetic of CAME up to ApplyCamePart4, for every kind of parameter.
#pragma once

#include "job.h"
#include "kernels/part4_formula.h"
#include "simd/sums.h"

namespace basalt::BASALT_ISA {

// A running mean of squares, each of which has eps added to it.
class MeanSquare {
 public:
  MeanSquare(double beta, double eps, int64_t terms)
      : beta_(splat(float(beta))),
        gain_(splat(float((1 - beta) / double(terms)))),
        floor_(splat(float((1 - beta) * eps))) {}

  BASALT_INLINE Floats operator()(Floats old, Floats sum_of_squares) const {
    return beta_ * old + (gain_ * sum_of_squares + floor_);
  }

 private:
  Floats beta_, gain_, floor_;
};

// Of `terms` elements of the gradient, and of the residual.
inline MeanSquare second_moment(const Options& options, int64_t terms) {
  return {options.beta2, options.grad_eps, terms};
}
inline MeanSquare instability(const Options& options, int64_t terms) {
  return {options.beta3, options.residual_eps, terms};
}

class Momentum {
 public:
  explicit Momentum(const Options& options)
      : beta1_(splat(float(options.beta1))), gain_(splat(float(1 - options.beta1))) {}

  BASALT_INLINE Floats operator()(Floats old, Floats update) const {
    return beta1_ * old + gain_ * update;
  }

  BASALT_INLINE Octet of_octet(Octet old, Octet update) const {
    return octet(beta1_, 0) * old + octet(gain_, 0) * update;
  }

 private:
  Floats beta1_, gain_;
};

// Turns a sum of squared residuals into the sum that the operator takes. The operator works out
// 1 - beta3 from a float32 beta3, which is off by 1.7e-4 at 0.9999; the sums make up for that.
class OperatorSum {
 public:
  OperatorSum(const Options& options, int64_t terms)
      : floor_(splat(float(options.residual_eps * double(terms)))),
        correction_(splat(float((1 - options.beta3) / double(1.0f - float(options.beta3))))) {}

  BASALT_INLINE Floats operator()(Floats sum_of_squares) const {
    return (sum_of_squares + floor_) * correction_;
  }

 private:
  Floats floor_, correction_;
};

// What the unclipped update is multiplied by. Not a number if its norm is none.
inline double clip_scale(const Job& job) {
  const float* norm = job.sums.norm;
  const double squares = __builtin_isfinite(norm[0]) ? double(norm[0]) : double(norm[1]) * 0x1p128;
  const double excess =
      __builtin_sqrt(squares / double(job.global_size)) / job.options.clip_threshold;
  return (job.options.maximize ? -1 : 1) / (excess < 1 ? 1 : excess);
}

// The norm is summed from g^2 / R, where R is a second moment over `terms` elements. That is at
// most terms / (1 - beta2), but it still counts at 1e-60 in a column that is otherwise zero. This
// scale for g puts the top of that range at 2^112, where a block cannot overflow.
inline float norm_scale(const Options& options, int64_t terms) {
  return float(0x1p56 * __builtin_sqrt((1 - options.beta2) / double(terms)));
}

inline Part4Formula part4_formula(const Job& job) {
  const Options& o = job.options;
  return {float(o.weight_decay), float(o.lr), float(o.beta3), job.global_rows, job.global_cols};
}

inline bool rounds_randomly(const Job& job) {
  return job.options.stochastic_rounding && job.param.dtype != DType::kFloat32;
}

// Zero, or NaN if any of the values is not finite. Added to the norm, it lets the step see them.
inline float nan_unless_finite(const float* values, int64_t count) {
  return largest_lane(max_magnitudes(values, count)) * 0.0f;
}

}  // namespace basalt::BASALT_ISA
