// Ridge for nearly dependent columns. The normal equations square the condition number, and so lose
// a difference of 1e-8 between two columns. Householder QR keeps one of 1e-15.
#include <algorithm>
#include <cmath>

#include "parallel.h"
#include "ridge.h"

namespace basalt::core {
namespace {

constexpr Index kBlock = 64;

// The factor R of all rows added so far. Its diagonal is not negative.
class Triangle {
 public:
  explicit Triangle(Index size) : size_(size), r_(size * size) {}

  double* row(Index i) { return &r_[i * size_]; }
  const double* row(Index i) const { return &r_[i * size_]; }

  // Adds rows that are given column by column and are zero before column `first`. Overwrites them.
  void add(double* columns, Index rows, Index first = 0) {
    for (Index j = first; j < size_; ++j) {
      const double* v = columns + j * rows;
      const double square = dot(v, v, rows);
      if (square < 0x1p-600) continue;  // Nothing beside a column of size 1, and near underflow.
      double* top = row(j);
      const double norm = std::sqrt(top[j] * top[j] + square), head = top[j] + norm;
      // The reflection along (head, v), with the sign of its first row changed.
      for (Index k = j + 1; k < size_; ++k) {
        double* column = columns + k * rows;
        const double share = (head * top[k] + dot(v, column, rows)) / (norm * head);
        top[k] = share * head - top[k];
        for (Index i = 0; i < rows; ++i) column[i] -= share * v[i];
      }
      top[j] = norm;
    }
  }

  void add(const Triangle& other) {
    std::vector<double> columns(size_ * size_);
    for (Index i = 0; i < size_; ++i) {
      for (Index j = i; j < size_; ++j) columns[j * size_ + i] = other.row(i)[j];
    }
    add(columns.data(), size_);
  }

  // Leaves column j out of later fits. Its row holds parts of later columns, which move down.
  void drop(Index j) {
    std::vector<double> rest(row(j), row(j) + size_);
    std::fill_n(row(j), size_, 0.0);
    add(rest.data(), 1, j + 1);
  }

  // The weights of the columns before j that come closest to column j.
  std::vector<double> fit(Index j) const {
    std::vector<double> weights(j);
    for (Index i = j - 1; i >= 0; --i) {
      if (row(i)[i] == 0) continue;
      const double later = dot(row(i) + i + 1, weights.data() + i + 1, j - i - 1);
      weights[i] = (row(i)[j] - later) / row(i)[i];
    }
    return weights;
  }

  double column_norm(Index j) const {
    double square = 0;
    for (Index i = 0; i <= j; ++i) square += row(i)[j] * row(i)[j];
    return std::sqrt(square);
  }

 private:
  Index size_;
  std::vector<double> r_;
};

// R of the data, below one row for each weight's penalty.
Triangle factor(const Centred& z, double alpha, int threads) {
  const Index size = z.x.columns + 1;
  const Parts parts(z.x.rows, size * size / kBlock + size, size * size);
  std::vector<Triangle> factors(parts.count, Triangle(size));
  for (Index j = 0; j < z.x.columns; ++j) factors[0].row(j)[j] = std::sqrt(alpha) * z.scales[j];
  parallel_for(parts.count, threads, [&](Index part) {
    std::vector<double> block(size * kBlock);
    for (Index at = parts.begin(part), end = parts.begin(part + 1); at < end; at += kBlock) {
      const Index rows = std::min(kBlock, end - at);
      for (Index i = 0; i < rows; ++i) {
        for (Index j = 0; j < size; ++j) block[j * rows + i] = z.centred(z.raw(at + i, j), j);
      }
      factors[part].add(block.data(), rows);
    }
  });
  for (Index part = 1; part < parts.count; ++part) factors[0].add(factors[part]);
  return std::move(factors[0]);
}

}  // namespace

std::vector<double> solve_by_qr(const Centred& z, double alpha, int threads) {
  Triangle r = factor(z, alpha, threads);
  const double root = std::sqrt(static_cast<double>(z.x.rows));
  // The norm of each column's rounding errors: in its values, its mean and the reflections.
  std::vector<double> noise(z.x.columns);
  for (Index j = 0; j < z.x.columns; ++j) {
    const double offset = std::abs(z.means[j] * z.scales[j]);
    noise[j] = kEpsilon * (2 * root * offset + (8 + root) * r.column_norm(j));
  }
  for (Index j = 0; j < z.x.columns; ++j) {
    // The diagonal is what earlier columns leave of this one. Their noise is part of it too.
    const std::vector<double> weights = r.fit(j);
    double limit = noise[j];
    for (Index i = 0; i < j; ++i) limit += std::abs(weights[i]) * noise[i];
    if (r.row(j)[j] <= limit) r.drop(j);
  }
  return r.fit(z.x.columns);
}

}  // namespace basalt::core
