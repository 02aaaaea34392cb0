// The order in which a sweep takes the rows of a matrix.
//
// One stream through memory gets about two thirds of the bandwidth that four get, because a
// prefetcher runs only so far ahead in each. So a range of rows is cut into parts, which are
// swept side by side. They then also share each load and store of what is kept for a column.
#pragma once

#include "types.h"

namespace basalt::BASALT_ISA {

// kCount strips of `depth` adjacent rows, `gap` rows apart.
template <int kCount>
struct Strips {
  static constexpr int count = kCount;
  int64_t first, gap, depth;

  BASALT_INLINE int64_t top(int strip) const { return first + strip * gap; }
};

// Calls body(strips), with strips of at most `depth` rows, until it has covered the range.
template <int kCount, class Body>
BASALT_INLINE void for_strips(Range rows, int64_t depth, Body body) {
  const int64_t gap = rows.size() / kCount;
  for (int64_t at = 0; at < gap; at += depth) {
    body(Strips<kCount>{rows.begin + at, gap, smaller(depth, gap - at)});
  }
  for (int64_t at = rows.begin + kCount * gap; at < rows.end; at += depth) {
    body(Strips<1>{at, 0, smaller(depth, rows.end - at)});
  }
}

}  // namespace basalt::BASALT_ISA
