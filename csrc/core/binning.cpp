#include <array>
#include <cstring>
#include <limits>
#include <numeric>

#include "kernels.h"
#include "parallel.h"

namespace basalt::core {
namespace {

// A double's bits, changed so that integer order is numeric order. Unlike doubles, keys have a
// total order whatever they hold.
using Key = std::uint64_t;
constexpr Key kSign = Key{1} << 63;

Key to_key(double value) {
  value += 0.0;  // -0 and +0 are one value.
  Key bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits ^ ((0 - (bits >> 63)) | kSign);
}

double from_key(Key key) {
  const Key bits = key & kSign ? key ^ kSign : ~key;
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Puts the right key at each of the ascending positions [rank, last_rank), with no larger key
// before it and no smaller one after. This is a radix sort that skips the buckets nobody asks
// about.
void select(Key* keys, Key* spare, Index begin, Index end, const Index* rank,
            const Index* last_rank) {
  if (end - begin <= 32) return std::sort(keys + begin, keys + end);
  Key low = keys[begin], high = low;
  for (Index i = begin; i < end; ++i) {
    low = std::min(low, keys[i]);
    high = std::max(high, keys[i]);
  }
  if (low == high) return;
  int shift = 0;
  while ((high - low) >> shift >= static_cast<Key>(std::min<Index>(end - begin, 2048))) ++shift;

  std::vector<Index> next(((high - low) >> shift) + 2);
  next[0] = begin;
  for (Index i = begin; i < end; ++i) ++next[((keys[i] - low) >> shift) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (Index i = begin; i < end; ++i) spare[next[(keys[i] - low) >> shift]++] = keys[i];
  std::copy(spare + begin, spare + end, keys + begin);

  // Each entry of `next` has now reached the end of its bucket.
  while (rank != last_rank) {
    const auto bucket = std::upper_bound(next.begin(), next.end(), *rank);
    const Index* beyond = std::lower_bound(rank, last_rank, *bucket);
    select(keys, spare, bucket == next.begin() ? begin : bucket[-1], *bucket, rank, beyond);
    rank = beyond;
  }
}

// Appends the threshold between two neighbouring values, unless they are equal or it is a repeat.
void cut(Key below, Key above, std::vector<double>& thresholds) {
  if (below == above) return;
  const double a = from_key(below), z = from_key(above);
  const double middle = a / 2 + z / 2;
  const double threshold = a <= middle && middle < z ? middle : a;
  if (thresholds.empty() || threshold > thresholds.back()) thresholds.push_back(threshold);
}

// `positions` are the quantiles' places in sorted order; each is cut from its right neighbour.
std::vector<double> find_thresholds(const std::vector<Key>& keys,
                                    const std::vector<Index>& positions, bool split_ties) {
  std::vector<double> thresholds;
  for (std::size_t b = 0; b < positions.size(); ++b) {
    const Key value = keys[positions[b]];
    Key above = keys[positions[b] + 1];
    if (split_ties && above == value) {
      // If this run of equal values goes on past the next quantile, that one cuts it.
      const bool last = b + 1 == positions.size();
      const Index end = last ? static_cast<Index>(keys.size()) : positions[b + 1] + 1;
      for (Index i = positions[b]; i < end; ++i) {
        if (keys[i] > value && (above == value || keys[i] < above)) above = keys[i];
      }
      if (last && above == value) {
        // The run holds the largest value, so only its start can be cut.
        Key below = value;
        for (const Key key : keys) {
          if (key < value && (below == value || key > below)) below = key;
        }
        cut(below, value, thresholds);
      }
    }
    cut(value, above, thresholds);
  }
  return thresholds;
}

std::vector<std::uint8_t> find_bins(Table<double> x,
                                    const std::vector<std::vector<double>>& thresholds,
                                    Index max_bins, int threads) {
  // Tables of one size, padded with infinity, make a binary search with no branch to mispredict.
  Index size = 2;
  while (size < max_bins) size *= 2;
  std::vector<double> tables(x.columns * size, std::numeric_limits<double>::infinity());
  for (Index j = 0; j < x.columns; ++j) {
    std::copy(thresholds[j].begin(), thresholds[j].end(), &tables[j * size]);
  }
  std::vector<std::uint8_t> bins(x.rows * x.columns);
  parallel_ranges(x.rows, 8 * x.columns, threads, [&](Index begin, Index end) {
    constexpr Index kInterleaved = 8;  // Searches in flight, to hide the latency of their loads.
    for (Index i = begin; i < end; i += kInterleaved) {
      const Index rows = std::min(kInterleaved, end - i);
      for (Index j = 0; j < x.columns; ++j) {
        const double* table = &tables[j * size];
        std::array<double, kInterleaved> value = {};
        std::array<Index, kInterleaved> bin = {};
        for (Index r = 0; r < rows; ++r) value[r] = x.row(i + r)[j];
        for (Index step = size / 2; step > 0; step /= 2) {
          for (Index r = 0; r < kInterleaved; ++r) {
            bin[r] += step & -static_cast<Index>(table[bin[r] + step - 1] < value[r]);
          }
        }
        for (Index r = 0; r < rows; ++r) {
          bins[(i + r) * x.columns + j] = static_cast<std::uint8_t>(bin[r]);
        }
      }
    }
  });
  return bins;
}

}  // namespace

Binning bin_features(Table<double> x, Index max_bins, bool split_ties, int threads) {
  require(x.rows >= 2, "X needs at least two rows");
  require(max_bins >= 2 && max_bins <= 255, "max_bins must be between 2 and 255");
  std::vector<Index> positions, ranks;
  for (Index b = 1; b < max_bins; ++b) {
    positions.push_back(std::clamp<Index>(x.rows * b / max_bins - 1, 0, x.rows - 2));
    ranks.insert(ranks.end(), {positions.back(), positions.back() + 1});
  }
  std::sort(ranks.begin(), ranks.end());

  Binning binning;
  binning.thresholds.resize(x.columns);
  parallel_ranges(x.columns, 16 * x.rows, threads, [&](Index begin, Index end) {
    std::vector<Key> keys(x.rows), spare(x.rows);
    for (Index j = begin; j < end; ++j) {
      for (Index i = 0; i < x.rows; ++i) keys[i] = to_key(x.row(i)[j]);
      select(keys.data(), spare.data(), 0, x.rows, ranks.data(), ranks.data() + ranks.size());
      binning.thresholds[j] = find_thresholds(keys, positions, split_ties);
    }
  });
  binning.bins = find_bins(x, binning.thresholds, max_bins, threads);
  return binning;
}

}  // namespace basalt::core
