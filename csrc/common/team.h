// How the threads of a parallel region divide work and wait for each other.
#pragma once

#include "common/ranges.h"

namespace basalt {

// How many pieces of one thread's share have been taken.
struct alignas(kLineBytes) Taken {
  int64_t count = 0;
};

// The threads that work on one tensor. All of them run the same code; a team of one never waits.
struct Team {
  int rank = 0, size = 1;
  bool* flag = nullptr;    // shared by the team, and false between calls of any()
  Taken* taken = nullptr;  // one for each thread, and zero between calls of for_each()

  // This thread's share of [0, count), cut at multiples of `grain`.
  BASALT_INLINE Range share(int64_t count, int64_t grain = 1) const {
    if (size == 1) return {0, count};
    const int64_t grains = ceil_div(count, grain);
    return {smaller(grains * rank / size * grain, count),
            smaller(grains * (rank + 1) / size * grain, count)};
  }

  BASALT_INLINE void barrier() const {
    if (size > 1) {
#pragma omp barrier
    }
  }

  // Calls body(piece) once for each of `count` pieces, then waits for the team. A thread takes its
  // own share first, which is in its cache, then what its neighbours have not begun. Another
  // barrier must come before the next call.
  template <class Body>
  BASALT_INLINE void for_each(int64_t count, bool backwards, Body body) const {
    constexpr int kMostShares = 4;  // a large team would spend longer looking than it gains
    int64_t alone = 0;
    for (int turn = 0; turn < smaller(size, kMostShares); ++turn) {
      const int owner = (rank + turn) % size;
      const Range pieces = Team{owner, size}.share(count);
      const auto take = [&] {
        return size == 1 ? alone++ : __atomic_fetch_add(&taken[owner].count, 1, __ATOMIC_RELAXED);
      };
      for (int64_t at; (at = take()) < pieces.size();) {
        body(backwards ? pieces.end - 1 - at : pieces.begin + at);
      }
    }
    barrier();
    if (size > 1) taken[rank].count = 0;
  }

  // A barrier that also tells whether any thread passed true. Another barrier must come before
  // the next call.
  BASALT_INLINE bool any(bool mine) const {
    if (size == 1) return mine;
    if (mine) __atomic_store_n(flag, true, __ATOMIC_RELAXED);
    barrier();
    if (!*flag) return false;
    barrier();
    if (rank == 0) *flag = false;
    return true;
  }
};

}  // namespace basalt
