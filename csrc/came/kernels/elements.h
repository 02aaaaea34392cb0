// A parameter of rank 0 or 1: a second moment for each element, and no confidence.
#pragma once

#include "kernels/chunks.h"

namespace basalt::BASALT_ISA {

class Elements {
 public:
  explicit Elements(const Job& job)
      : exp_avg_sq_(job.sq_col),
        moment_(job.options, 1),
        momentum_(job.options),
        lr_(splat(float(job.options.lr))) {}

  static int width() { return 1; }

  void updates(int64_t first, int count, const float* g, float* u) const {
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      const Floats x = load_stream(g + at, lanes),
                   moment = moment_(load_stream(exp_avg_sq_ + first + at, lanes), x * x);
      // The second term turns a square that overflowed into NaN, so that the step sees it.
      store(u + at, x / sqrt(moment) + moment * zeros());
    });
  }

  static float check_state(int64_t, int) { return 0; }

  void advance(int64_t first, int count, Floats clip, const float* g, float* m, float* step) const {
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      const Floats x = load_stream(g + at, lanes),
                   moment = moment_(load_stream(exp_avg_sq_ + first + at, lanes), x * x);
      store(exp_avg_sq_ + first + at, moment, lanes);
      store(m + at, momentum_(load_stream(m + at, lanes), x / sqrt(moment) * clip), lanes);
      store(step + at, lr_);
    });
  }

 private:
  float* exp_avg_sq_;
  SecondMoment moment_;
  Momentum momentum_;
  Floats lr_;
};

}  // namespace basalt::BASALT_ISA
