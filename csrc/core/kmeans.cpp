#include <cmath>
#include <limits>
#include <numeric>

#include "centers.h"
#include "parallel.h"

namespace basalt::core {
namespace {

constexpr Index kBlock = Centers::kBlock;

Assignment room_for(Index rows) {
  return {std::vector<std::int32_t>(rows), std::vector<double>(rows)};
}

std::uint64_t xorshift(std::uint64_t& state) {
  state ^= state << 13;
  state ^= state >> 7;
  state ^= state << 17;
  return state;
}

constexpr double kEpsilon = std::numeric_limits<double>::epsilon();
constexpr double kUnavailable = -1;  // In place of a distance: no empty cluster may take this row.

// The mean of equal rows can differ from them by its rounding error. An empty cluster that took one
// of them would win them all and empty their old cluster, which would do the same, without end.
void exclude_rows_at_their_mean(Table<double> x, Table<double> means, Assignment& rows) {
  const double error = static_cast<double>(x.rows) * kEpsilon;
  const auto close = [error](double value, double mean) {
    return std::abs(value - mean) <= error * std::abs(mean);
  };
  for (Index i = 0; i < x.rows; ++i) {
    if (std::equal(x.row(i), x.row(i + 1), means.row(rows.labels[i]), close)) {
      rows.distances[i] = kUnavailable;
    }
  }
}

// Gives each empty cluster the available row that lies farthest from its centre, unless that would
// empty the row's own cluster.
void fill_empty_clusters(Table<double> x, Index clusters, Assignment rows, double* sums,
                         double* counts) {
  for (Index c = 0; c < clusters; ++c) {
    if (counts[c] > 0) continue;
    const Index far =
        std::max_element(rows.distances.begin(), rows.distances.end()) - rows.distances.begin();
    const Index donor = rows.labels[far];
    if (rows.distances[far] == kUnavailable || counts[donor] < 2) return;
    rows.distances[far] = kUnavailable;
    counts[donor] -= 1;
    counts[c] = 1;
    for (Index j = 0; j < x.columns; ++j) {
      sums[donor * x.columns + j] -= x.row(far)[j];
      sums[c * x.columns + j] = x.row(far)[j];
    }
  }
}

// Lloyd's iteration, which searches again only for the rows whose centre may have changed
// (Hamerly, 2010). A row's lead is how much nearer its centre is than any other, and the centres'
// moves wear it down. Leads are rounded down and moves up by more than a distance's rounding
// error, so the labels are exactly those of a full search.
class Lloyd {
 public:
  Lloyd(Table<double> x, Table<double> start, int threads)
      : x_(x),
        clusters_(start.rows),
        threads_(threads),
        error_(2 * static_cast<double>(x.columns + 8) * kEpsilon),
        centers_(start.data, start.row(start.rows)),
        labels_(x.rows),
        leads_(x.rows),
        wear_(start.rows),
        norms_(x.rows) {
    parallel_ranges(x.rows, x.columns, threads, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) norms_[i] = squared_norm(x, i);
    });
  }

  Table<double> centers() const { return {centers_.data(), clusters_, x_.columns}; }

  // Moves each centre to the mean of its rows, and returns the summed squared movement.
  double round() {
    const Centers packed(x_, centers());
    const Index cells = clusters_ * x_.columns;
    const auto add_rows = [&](Index at, Index end, double* sum) {
      for (; at < end; at += kBlock) {
        const Index stop = std::min(at + kBlock, end);
        relabel(packed, at, stop);
        loops().add_rows(x_.row(at), stop - at, x_.columns, &labels_[at], sum);
        for (Index i = at; i < stop; ++i) sum[cells + labels_[i]] += 1;
      }
    };
    std::vector<double> sums = parallel_sum(x_.rows, cells, cells + clusters_, threads_, add_rows);
    double* counts = sums.data() + cells;
    if (std::count(counts, counts + clusters_, 0.0) > 0) {
      Assignment rows = kmeans_assign(x_, centers(), threads_);
      if (centers_are_means_) exclude_rows_at_their_mean(x_, centers(), rows);
      fill_empty_clusters(x_, clusters_, std::move(rows), sums.data(), counts);
    }
    centers_are_means_ = true;
    return move_centers(sums.data(), counts);
  }

 private:
  // A distance from its square. The constant stands for the error of squares that underflow.
  double at_most(double square) const { return std::sqrt(square) * (1 + error_) + 1e-150; }
  double at_least(double square) const {
    return std::sqrt(std::min(square, std::numeric_limits<double>::max())) * (1 - error_) - 1e-150;
  }

  bool in_doubt(Index row) const { return !(leads_[row] > 0); }  // A NaN too.

  // Settles each row by the cheapest means that leaves no doubt: its old lead, an estimate, or a
  // full search.
  void relabel(const Centers& packed, Index begin, Index end) {
    Index rows[kBlock] = {};
    Nearest found[kBlock];
    Index count = 0;
    for (Index i = begin; i < end; ++i) {
      leads_[i] = leads_[i] * (1 - error_) - wear_[labels_[i]];
      rows[count] = i;
      count += in_doubt(i);
    }

    packed.estimate(rows, count, found);
    Index close_calls = 0;
    for (Index k = 0; k < count; ++k) {
      const Index i = rows[k];
      // Infinite wherever the estimate could have overflowed.
      const double slack = error_ * (4 * (norms_[i] + packed.largest_norm()));
      labels_[i] = found[k].center;
      leads_[i] = at_least(norms_[i] + found[k].second - slack) -
                  at_most(norms_[i] + found[k].distance + slack);
      if (in_doubt(i)) rows[close_calls++] = i;
    }

    packed.search(rows, close_calls, found);
    for (Index k = 0; k < close_calls; ++k) {
      labels_[rows[k]] = found[k].center;
      leads_[rows[k]] = at_least(found[k].second) - at_most(found[k].distance);
    }
  }

  double move_centers(const double* sums, const double* counts) {
    std::vector<double> moves(clusters_);
    double farthest = 0, next_farthest = 0;
    for (Index c = 0; c < clusters_; ++c) {
      if (counts[c] == 0) continue;
      for (Index i = c * x_.columns; i < (c + 1) * x_.columns; ++i) {
        const double mean = sums[i] / counts[c];
        moves[c] += (mean - centers_[i]) * (mean - centers_[i]);
        centers_[i] = mean;
      }
      next_farthest = std::max(next_farthest, std::min(farthest, moves[c]));
      farthest = std::max(farthest, moves[c]);
    }
    // At worst a row's own centre has moved straight away, and some other one straight at it.
    for (Index c = 0; c < clusters_; ++c) {
      wear_[c] = at_most(moves[c]) + at_most(moves[c] == farthest ? next_farthest : farthest);
    }
    return std::accumulate(moves.begin(), moves.end(), 0.0);
  }

  Table<double> x_;
  Index clusters_;
  int threads_;
  double error_;
  std::vector<double> centers_;
  std::vector<std::int32_t> labels_;
  std::vector<double> leads_;
  std::vector<double> wear_;
  std::vector<double> norms_;
  bool centers_are_means_ = false;  // Until the first round, they are the starts.
};

}  // namespace

Assignment kmeans_assign(Table<double> x, Table<double> centers, int threads) {
  const Centers packed(x, centers);
  Assignment rows = room_for(x.rows);
  parallel_ranges(x.rows, centers.rows * x.columns, threads,
                  [&](Index begin, Index end) { packed.assign(begin, end, rows); });
  return rows;
}

std::vector<Index> kmeans_seed(Table<double> x, Index clusters, std::uint64_t seed, int threads,
                               const std::function<void()>& poll) {
  require(clusters >= 1 && clusters <= x.rows, "clusters must be between 1 and the rows of X");
  std::uint64_t state = seed | 1;
  std::vector<Index> chosen = {static_cast<Index>(xorshift(state) % x.rows)};
  std::vector<double> closest(x.rows, kInfinity);
  std::vector<double> running(x.rows);
  Assignment latest = room_for(x.rows);
  for (Index c = 1; c < clusters; ++c) {
    poll();
    const Centers packed(x, {x.row(chosen.back()), 1, x.columns});
    parallel_ranges(x.rows, x.columns, threads, [&](Index begin, Index end) {
      packed.assign(begin, end, latest);
      for (Index i = begin; i < end; ++i) closest[i] = std::min(closest[i], latest.distances[i]);
    });
    std::partial_sum(closest.begin(), closest.end(), running.begin());
    if (running.back() == 0) {
      chosen.push_back(c);
      continue;
    }
    const double target = static_cast<double>(xorshift(state) >> 11) * 0x1p-53 * running.back();
    chosen.push_back(std::lower_bound(running.begin(), running.end() - 1, target) -
                     running.begin());
  }
  return chosen;
}

Clustering kmeans_lloyd(Table<double> x, Table<double> start, Index max_iterations,
                        double tolerance, int threads, const std::function<void()>& poll) {
  require(start.columns == x.columns, "init needs as many columns as X");
  Lloyd lloyd(x, start, threads);
  Index iterations = 0;
  while (iterations < max_iterations) {
    poll();
    ++iterations;
    // Written so that a NaN, which would never settle, ends the fit too.
    if (!(lloyd.round() > tolerance * tolerance)) break;
  }
  const Table<double> centers = lloyd.centers();
  const std::vector<double> distances = kmeans_assign(x, centers, threads).distances;
  return {{centers.data, centers.row(centers.rows)},
          std::accumulate(distances.begin(), distances.end(), 0.0),
          iterations};
}

}  // namespace basalt::core
