// What ridge's two solvers share: Cholesky in ridge.cpp, and QR in ridge_qr.cpp.
#pragma once

#include <limits>
#include <numeric>
#include <vector>

#include "kernels.h"

namespace basalt::core {

constexpr double kEpsilon = std::numeric_limits<double>::epsilon();

// [X y] less its column means and times its column scales. A scale is a power of two, which rounds
// nothing, or 0 for a constant column of X.
struct Centred {
  Table<double> x;
  Span<double> y;
  std::vector<double> means;
  std::vector<double> scales;

  double raw(Index i, Index j) const { return j < x.columns ? x.row(i)[j] : y[i]; }
  double centred(double value, Index j) const { return (value - means[j]) * scales[j]; }
};

inline double dot(const double* a, const double* b, Index size) {
  double sums[8] = {};
  Index i = 0;
  for (; i + 8 <= size; i += 8) {
    for (Index lane = 0; lane < 8; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < size; ++i) sums[0] += a[i] * b[i];
  return std::accumulate(sums, sums + 8, 0.0);
}

// The weights of the scaled columns, which must be about 1 in size. A column that earlier ones
// span, to within the rounding of their values, gets a weight of zero.
std::vector<double> solve_by_qr(const Centred& z, double alpha, int threads);

}  // namespace basalt::core
