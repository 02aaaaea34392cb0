// The one place where native code starts threads. They all compute in IEEE's default mode.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <vector>

#include "common/host.h"
#include "common/team.h"

#ifdef _OPENMP
#include <omp.h>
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

// OpenMP, because torch's threads are OpenMP's: a pool of our own would compete with them while
// they spin. The team may be smaller than was asked. The body must not throw.
class Threads {
 public:
  explicit Threads(int count) : taken_(size_t(usable_threads(count))) {}

  int count() const { return int(taken_.size()); }

  // Calls body(team) on each thread, and allocates nothing.
  template <class Body>
  void run(Body body) {
#ifdef _OPENMP
    if (count() > 1) {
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

// Calls body(task) for each task. If some throw, the error of the first of them is rethrown.
template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
  std::atomic<int64_t> next{0};
  std::mutex mutex;
  std::exception_ptr error;
  int64_t failed = tasks;
  Threads(tasks > 1 ? threads : 1).run([&](Team) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      try {
        body(task);
      } catch (...) {
        next = tasks;
        const std::lock_guard<std::mutex> lock(mutex);
        if (task < failed) failed = task, error = std::current_exception();
      }
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace basalt
