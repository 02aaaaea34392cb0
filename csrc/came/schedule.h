// Shares the jobs of a step out among threads, and lends them working memory.
#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "common/threads.h"
#include "job.h"
#include "scratch.h"

namespace basalt {

// All threads share each large job, one after the other. Then each thread takes small jobs whole.
class Schedule {
 public:
  static constexpr int kSharedSlot = -1;
  static constexpr size_t kUnknown = ~size_t{0};

  Schedule(const std::vector<Job>& jobs, int thread_limit);

  int threads() const { return threads_.count(); }
  const std::vector<size_t>& shared_jobs() const { return shared_; }
  const std::vector<size_t>& whole_jobs() const { return whole_; }

  // Calls body(job index, team, pool slot, index of this thread's next job or kUnknown) on each
  // thread that works on a job.
  template <class Body>
  void run(Body body) {
    std::atomic<size_t> next{0};
    threads_.run([&](Team team) {
      for (size_t index : shared_) {
        body(index, team, kSharedSlot, kUnknown);
        team.barrier();
      }
      for (size_t at; (at = next.fetch_add(1, std::memory_order_relaxed)) < bundles_.size();) {
        for (auto [place, end] = bundles_[at]; place < end; ++place) {
          body(whole_[place], Team{}, team.rank, place + 1 < end ? whole_[place + 1] : kUnknown);
        }
      }
    });
  }

 private:
  Threads threads_;
  std::vector<size_t> shared_, whole_;
  std::vector<std::pair<size_t, size_t>> bundles_;  // ranges of whole_ that a thread takes at once
};

// Memory that is lent from job to job: one piece for the team, and one for each thread.
template <class T>
class Pool {
 public:
  // need(job, threads) is the number of elements that a job needs when that many threads share it.
  template <class Need>
  Pool(const Schedule& schedule, const std::vector<Job>& jobs, Need need)
      : shared_(most(schedule.shared_jobs(), jobs, need, schedule.threads())),
        each_(most(schedule.whole_jobs(), jobs, need, 1)),
        memory_(shared_ + each_ * schedule.threads()) {}

  T* of(int slot) const {
    return memory_.get() + (slot == Schedule::kSharedSlot ? 0 : shared_ + each_ * slot);
  }

 private:
  template <class Need>
  static int64_t most(const std::vector<size_t>& indices, const std::vector<Job>& jobs, Need need,
                      int threads) {
    int64_t count = 0;
    for (size_t index : indices) count = larger(count, need(jobs[index], threads));
    return round_up(count, kLineFloats);
  }

  int64_t shared_, each_;
  Scratch<T> memory_;
};

}  // namespace basalt
