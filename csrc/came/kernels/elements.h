// A parameter of rank 0 or 1: a second moment for each element, and no confidence.
#pragma once

#include "kernels/chunks.h"

namespace basalt::BASALT_ISA {

class Elements {
 public:
  explicit Elements(const Job& job)
      : param_(job.param),
        exp_avg_sq_(job.sq_col),
        moment_(second_moment(job.options, 1)),
        momentum_(job.options),
        lr_(splat(float(job.options.lr))) {}

  float squared_norm(int64_t first, int count, const float* g) const {
    Octet norm{};
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      const Floats x = load_stream(g + at, lanes),
                   moment = moment_(load_stream(exp_avg_sq_ + first + at, lanes), x * x);
      // The second term turns a square that overflowed into NaN, so that the step sees it.
      norm = accumulate(norm, x / moment * x + moment * zeros());
    });
    return total<float>(norm);
  }

  void advance(int64_t first, int count, Floats clip, const float* g, float* m, float* step) const {
    const Lookahead param(param_ + first);
    for_vectors({0, count}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      param.fetch(at);
      const Floats x = load_stream(g + at, lanes),
                   moment = moment_(load_stream(exp_avg_sq_ + first + at, lanes), x * x);
      store(exp_avg_sq_ + first + at, moment, lanes);
      store(m + at, momentum_(load_stream(m + at, lanes), x / sqrt(moment) * clip), lanes);
      store(step + at, lr_);
    });
  }

 private:
  Data param_;
  float* exp_avg_sq_;
  MeanSquare moment_;
  Momentum momentum_;
  Floats lr_;
};

}  // namespace basalt::BASALT_ISA
