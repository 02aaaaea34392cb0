// Cluster centres, laid out for the vector loops that search them.
#pragma once

#include <algorithm>
#include <limits>
#include <numeric>

#include "kernels.h"
#include "loops.h"

namespace basalt::core {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline double squared_norm(Table<double> x, Index i) {
  return std::inner_product(x.row(i), x.row(i + 1), x.row(i), 0.0);
}

class Centers {
 public:
  // The most rows in one search: few enough that a second look finds them in the cache.
  static constexpr Index kBlock = 64;

  Centers(Table<double> x, Table<double> centers)
      : x_(x), loops_(loops()), vectors_((centers.rows + loops_.lanes - 1) / loops_.lanes) {
    require(centers.columns == x.columns, "centers needs as many columns as X");
    require(centers.rows <= std::numeric_limits<std::int32_t>::max(), "too many centers");
    const Index lanes = loops_.lanes;
    plain_.assign(vectors_ * x.columns * lanes, kInfinity);
    expanded_.resize(vectors_ * (x.columns + 1) * lanes);
    for (Index c = 0; c < vectors_ * lanes; ++c) {
      double* plain = &plain_[c / lanes * x.columns * lanes + c % lanes];
      double* expanded = &expanded_[c / lanes * (x.columns + 1) * lanes + c % lanes];
      double& norm = expanded[x.columns * lanes];
      norm = kInfinity;
      if (c >= centers.rows) continue;
      for (Index j = 0; j < x.columns; ++j) {
        plain[j * lanes] = centers.row(c)[j];
        expanded[j * lanes] = -2 * centers.row(c)[j];
      }
      norm = squared_norm(centers, c);
      largest_norm_ = std::max(largest_norm_, norm);
    }
  }

  // The largest |c|².
  double largest_norm() const { return largest_norm_; }

  // Loops::nearest and Loops::estimate, for the listed rows of X.
  void search(const Index* rows, Index count, Nearest* out) const {
    run(loops_.nearest, plain_, rows, count, out);
  }
  void estimate(const Index* rows, Index count, Nearest* out) const {
    run(loops_.estimate, expanded_, rows, count, out);
  }

  void assign(Index begin, Index end, Assignment& out) const {
    Index rows[kBlock];
    Nearest found[kBlock];
    for (; begin < end; begin += kBlock) {
      const Index count = std::min(kBlock, end - begin);
      std::iota(rows, rows + kBlock, begin);
      search(rows, count, found);
      for (Index i = 0; i < count; ++i) {
        out.labels[begin + i] = found[i].center;
        out.distances[begin + i] = found[i].distance;
      }
    }
  }

 private:
  void run(decltype(Loops::nearest) loop, const std::vector<double>& layout, const Index* rows,
           Index count, Nearest* out) const {
    if (count == 0) return;
    const double* starts[kBlock] = {};
    for (Index i = 0; i < count; ++i) starts[i] = x_.row(rows[i]);
    loop(starts, count, x_.columns, layout.data(), vectors_, out);
  }

  Table<double> x_;
  const Loops& loops_;
  Index vectors_;
  std::vector<double> plain_;
  std::vector<double> expanded_;
  double largest_norm_ = 0;
};

}  // namespace basalt::core
