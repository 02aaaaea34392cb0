// Threading whose results do not depend on the threads: work is cut by its size alone, and the
// parts' sums are added in order.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "common/threads.h"
#include "loops.h"

namespace basalt::core {

// A range of items, cut into nearly equal parts.
struct Parts {
  // `cost` is the arithmetic for one item, and `width` the doubles in one part's private sums.
  Parts(Index item_count, Index cost, Index width = 0) : items(item_count) {
    constexpr Index kMostParts = 64;
    constexpr Index kLeastWork = 1 << 15;    // Less does not pay for waking a thread.
    constexpr Index kMostDoubles = 1 << 23;  // 64 MiB of private sums.
    const double work = static_cast<double>(items) * static_cast<double>(cost);
    const auto least_work = static_cast<double>(std::max(kLeastWork, 8 * width));
    const Index most = std::min({kMostParts, items, kMostDoubles / std::max<Index>(width, 1)});
    while (2 * count <= most && static_cast<double>(2 * count) * least_work <= work) count *= 2;
  }

  Index begin(Index part) const { return items * part / count; }

  Index items;
  Index count = 1;
};

// Calls body(begin, end) on ranges that cover all items.
template <class Body>
void parallel_ranges(Index items, Index cost, int threads, const Body& body) {
  const Parts parts(items, cost);
  parallel_for(parts.count, threads,
               [&](Index part) { body(parts.begin(part), parts.begin(part + 1)); });
}

inline std::vector<double> add_in_order(std::vector<std::vector<double>> sums) {
  std::vector<double> total = std::move(sums[0]);
  for (std::size_t part = 1; part < sums.size(); ++part) {
    for (std::size_t i = 0; i < total.size(); ++i) total[i] += sums[part][i];
  }
  return total;
}

// Calls body(begin, end, sums), each with `width` zeros to add to, and returns the total.
template <class Body>
std::vector<double> parallel_sum(Index items, Index cost, Index width, int threads,
                                 const Body& body) {
  const Parts parts(items, cost, width);
  std::vector<std::vector<double>> sums(parts.count);
  parallel_for(parts.count, threads, [&](Index part) {
    sums[part].resize(width);
    body(parts.begin(part), parts.begin(part + 1), sums[part].data());
  });
  return add_in_order(std::move(sums));
}

}  // namespace basalt::core
