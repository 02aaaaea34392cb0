#include "ridge.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

#include "parallel.h"

namespace basalt::core {
namespace {

// One task multiplies two bands of columns, a block of rows at a time. Both packed blocks together
// take 128 KiB, which any second-level cache holds.
constexpr Index kBand = 16 * kPanel;
constexpr Index kBlock = 64;

// The columns of [X y], padded with zeros to whole panels.
Index padded_width(const Centred& z) { return (z.x.columns / kPanel + 1) * kPanel; }

void pack(const Centred& z, Index first_row, Index rows, Index begin, Index end,
          double* __restrict out) {
  const Index last = z.x.columns;
  for (Index i = 0; i < rows; ++i) {
    const double* row = z.x.row(first_row + i);
    for (Index left = begin; left < end; left += kPanel) {
      double* to = out + (left - begin) * kBlock + i * kPanel;
      if (left + kPanel <= last) {
        for (Index j = 0; j < kPanel; ++j) to[j] = z.centred(row[left + j], left + j);
      } else {
        for (Index j = left; j < last; ++j) to[j - left] = z.centred(row[j], j);
        to[last - left] = z.centred(z.y[first_row + i], last);
      }
    }
  }
}

std::vector<double> column_means(Table<double> x, Span<double> y, int threads) {
  std::vector<double> means =
      parallel_sum(x.rows, x.columns, x.columns + 1, threads, [&](Index at, Index end, double* to) {
        loops().add_rows(x.row(at), end - at, x.columns, nullptr, to);
        to[x.columns] = std::accumulate(y.data + at, y.data + end, 0.0);
      });
  for (double& mean : means) mean /= static_cast<double>(x.rows);
  return means;
}

// Adds the products of the bands that start at columns `top` and `left`, over some rows.
void add_bands(const Centred& z, Index begin, Index end, Index top, Index left, double* gram) {
  const Index width = padded_width(z);
  const Index bottom = std::min(top + kBand, width);
  const Index right = std::min(left + kBand, width);
  std::vector<double> tall((bottom - top) * kBlock);
  std::vector<double> wide(top == left ? 0 : (right - left) * kBlock);
  const double* across = top == left ? tall.data() : wide.data();
  const auto add_product = loops().add_product;
  for (Index at = begin; at < end; at += kBlock) {
    const Index rows = std::min(kBlock, end - at);
    pack(z, at, rows, top, bottom, tall.data());
    if (top != left) pack(z, at, rows, left, right, wide.data());
    for (Index i = top; i < bottom; i += kPanel) {
      for (Index j = left; j < right && j <= i; j += kPanel) {
        add_product(&tall[(i - top) * kBlock], across + (j - left) * kBlock, rows,
                    gram + i * width + j, width);
      }
    }
  }
}

// The lower triangle of ZᵀZ: that of XᵀX, with Xᵀy as the next row.
std::vector<double> gram_matrix(const Centred& z, int threads) {
  const Index width = padded_width(z);
  if (width > Index{1} << 24) throw std::bad_alloc();  // Keeps width² from overflowing.
  const Index bands = (width + kBand - 1) / kBand;
  const Parts parts(z.x.rows, width * width / kBlock + width, width * width);
  std::vector<std::vector<double>> sums(parts.count);
  for (auto& sum : sums) sum.resize(width * width);
  parallel_for(parts.count * bands * bands, threads, [&](Index task) {
    const Index part = task / (bands * bands), top = task / bands % bands, left = task % bands;
    if (left > top) return;
    add_bands(z, parts.begin(part), parts.begin(part + 1), top * kBand, left * kBand,
              sums[part].data());
  });
  return add_in_order(std::move(sums));
}

// The columns whose sum of squares cannot be trusted: it is near the ends of float64's range, or so
// small beside the mean that the mean's rounding error may be most of it.
std::vector<Index> doubtful_columns(const Centred& z, const std::vector<double>& gram) {
  std::vector<Index> columns;
  for (Index j = 0; j <= z.x.columns; ++j) {
    const double variance = gram[j * padded_width(z) + j] / static_cast<double>(z.x.rows);
    const double least = std::max(0x1p-600, 0x1p-40 * z.means[j] * z.means[j]);
    if (!(variance > least && variance < 0x1p600)) columns.push_back(j);
  }
  return columns;
}

// Takes the means of these columns again, more exactly, and scales the columns to about 1. Returns
// whether that changes ZᵀZ, which it does not for columns that were centred to exact zeros.
bool rescale(Centred& z, const std::vector<Index>& columns, double alpha, bool fit_intercept) {
  struct Column {
    double origin, mean_offset = 0, spread = 0, excess = 0;
  };
  std::vector<Column> found;
  for (Index j : columns) found.push_back({fit_intercept ? z.raw(0, j) : 0});
  const double share = 1 / static_cast<double>(z.x.rows);
  for (Index i = 0; i < z.x.rows; ++i) {
    for (std::size_t k = 0; k < columns.size(); ++k) {
      const double offset = z.raw(i, columns[k]) - found[k].origin;
      // Kahan's sum: a plain one's error would pass for a column that the others do not span.
      const double term = offset * share - found[k].excess, sum = found[k].mean_offset + term;
      found[k].excess = (sum - found[k].mean_offset) - term;
      found[k].mean_offset = sum;
      found[k].spread = std::max(found[k].spread, std::abs(offset));
    }
  }

  bool changed = false;
  for (std::size_t k = 0; k < columns.size(); ++k) {
    const auto [origin, mean_offset, spread, excess] = found[k];
    const Index j = columns[k];
    if (spread == 0 && z.means[j] == origin) continue;
    changed = true;
    if (fit_intercept) z.means[j] = origin + mean_offset;
    // A penalty is scaled with its column, and must not overflow either.
    const bool target = j == z.x.columns;
    const double size =
        std::clamp(std::max(spread, target ? 0 : std::sqrt(alpha)), 0x1p-1000, 0x1p1000);
    const bool constant = !target && spread <= 16 * kEpsilon * std::abs(origin);
    z.scales[j] = constant ? 0 : std::ldexp(1.0, -std::ilogb(size));
  }
  return changed;
}

// Solves the normal equations by Cholesky, in place, or gives up if they are ill conditioned. The
// right-hand side, being row `size`, gets its forward substitution on the way.
std::optional<std::vector<double>> solve_by_cholesky(double* a, Index size, Index stride,
                                                     int threads) {
  for (Index j = 0; j < size; ++j) {
    double* pivot_row = a + j * stride;
    const double pivot = pivot_row[j] - dot(pivot_row, pivot_row, j);
    // A pivot that is this small beside its column has lost 20 bits, and the weights would too.
    if (pivot < 0x1p-20 * pivot_row[j]) return std::nullopt;
    // An infinite root gives a column of zeros a weight of zero.
    pivot_row[j] = pivot == 0 ? std::numeric_limits<double>::infinity() : std::sqrt(pivot);
    parallel_ranges(size - j, j, threads, [&](Index begin, Index end) {
      for (Index i = j + 1 + begin; i < j + 1 + end; ++i) {
        double* row = a + i * stride;
        row[j] = (row[j] - dot(row, pivot_row, j)) / pivot_row[j];
      }
    });
  }
  std::vector<double> solution(&a[size * stride], &a[size * stride + size]);
  for (Index j = size - 1; j >= 0; --j) {
    solution[j] /= a[j * stride + j];
    for (Index i = 0; i < j; ++i) solution[i] -= a[j * stride + i] * solution[j];
  }
  return solution;
}

}  // namespace

std::vector<double> ridge_fit(Table<double> x, Span<double> y, double alpha, bool fit_intercept,
                              int threads) {
  require(y.size == x.rows, "y needs one entry per row of X");
  const Index size = x.columns;
  Centred z = {x, y, fit_intercept ? column_means(x, y, threads) : std::vector<double>(size + 1),
               std::vector<double>(size + 1, 1.0)};
  const Index stride = padded_width(z);
  std::vector<double> a = gram_matrix(z, threads);
  // Ordinary data need no scaling, and so no second pass.
  const std::vector<Index> doubtful = doubtful_columns(z, a);
  if (!doubtful.empty() && rescale(z, doubtful, alpha, fit_intercept)) a = gram_matrix(z, threads);
  for (Index j = 0; j < size; ++j) {
    a[j * stride + j] += alpha * z.scales[j] * z.scales[j];
    if (!std::isfinite(a[j * stride + j])) return std::vector<double>(size + 1, std::nan(""));
  }
  auto weights = solve_by_cholesky(a.data(), size, stride, threads);
  if (!weights) {
    std::vector<Index> all(size + 1);
    std::iota(all.begin(), all.end(), Index{0});
    rescale(z, all, alpha, fit_intercept);
    weights = solve_by_qr(z, alpha, threads);
  }

  std::vector<double> solution = std::move(*weights);
  for (Index j = 0; j < size; ++j) solution[j] = solution[j] * z.scales[j] / z.scales[size];
  solution.push_back(z.means[size] - dot(z.means.data(), solution.data(), size));
  return solution;
}

}  // namespace basalt::core
