// Starts a team of threads that all compute in IEEE's default mode.
#pragma once

#include <cstddef>
#include <new>
#include <vector>

#include "types.h"

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace basalt {

// Keeps subnormals and rounds to nearest while it lives. torch.set_flush_denormal reaches only the
// thread that calls it, so without this a result would depend on which thread took which rows.
class IeeeMode {
 public:
#ifdef __x86_64__
  IeeeMode() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~IeeeMode() { _mm_setcsr(saved_); }
#else
  IeeeMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~IeeeMode() { std::fesetenv(&saved_); }
#endif
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;

 private:
#ifdef __x86_64__
  unsigned saved_;
#else
  std::fenv_t saved_;
#endif
};

// Waking a thread costs about as much as sweeping this many elements.
constexpr int64_t kElementsPerThread = 1 << 15;

inline int threads_for(int64_t elements, int limit) {
  return int(larger(1, smaller(limit, elements / kElementsPerThread)));
}

#ifdef _OPENMP
// GNU OpenMP hangs in a child that was forked after a team had run, so such a child works alone.
inline bool can_start_team() {
  static bool forked = false;
  static const bool watching = pthread_atfork(nullptr, nullptr, [] { forked = true; }) == 0;
  return watching && !forked;
}
#endif

// OpenMP, because torch's threads are OpenMP's: a pool of our own would compete with them while
// they spin. The team may be smaller than was asked. The body must not throw.
class Threads {
 public:
  explicit Threads(int count) : taken_(size_t(count)) {}

  int count() const { return int(taken_.size()); }

  // Calls body(team) on each thread, and allocates nothing.
  template <class Body>
  void run(Body body) {
#ifdef _OPENMP
    if (count() > 1 && can_start_team()) {
      bool flag = false;
#pragma omp parallel num_threads(count())
      {
        const IeeeMode mode;
        body(Team{omp_get_thread_num(), omp_get_num_threads(), &flag, taken_.data()});
      }
      return;
    }
#endif
    const IeeeMode mode;
    body(Team{});
  }

 private:
  std::vector<Taken> taken_;
};

// Uninitialised memory on a cache-line boundary, taken before any thread starts.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(static_cast<T*>(::operator new(size_t(count) * sizeof(T), kAlignment))) {}
  ~Scratch() { ::operator delete(data_, kAlignment); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  T* get() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{kLineBytes};
  T* data_;
};

}  // namespace basalt
