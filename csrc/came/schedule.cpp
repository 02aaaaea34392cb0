#include "schedule.h"

#include <algorithm>
#include <utility>

namespace basalt {
namespace {

// From this size on, a tensor is worth the barriers of sharing it among all threads. They then
// hold one tensor in the cache between its sweeps, not one each.
constexpr int64_t kSharedElements = 1 << 20;

// A thread takes small jobs in bundles, so that it can fetch for each one during the one before.
constexpr int64_t kBundleElements = 1 << 18;

int64_t total_size(const std::vector<Job>& jobs) {
  int64_t total = 0;
  for (const Job& job : jobs) total += job.size();
  return total;
}

}  // namespace

Schedule::Schedule(const std::vector<Job>& jobs, int thread_limit)
    : threads_(threads_for(total_size(jobs), thread_limit)) {
  const int64_t total = total_size(jobs);
  for (size_t index = 0; index < jobs.size(); ++index) {
    const Job& job = jobs[index];
    const int64_t pieces = job.blocks * (job.goes_by_matrix() ? job.batch * job.segments : 1);
    const bool large = job.size() >= kSharedElements && pieces >= threads();
    const bool would_lag = job.size() * threads() > total;
    (large || would_lag ? shared_ : whole_).push_back(index);
  }
  std::stable_sort(whole_.begin(), whole_.end(),
                   [&](size_t a, size_t b) { return jobs[a].size() > jobs[b].size(); });

  // Bundles shrink with the work that is left, so that the threads finish together.
  int64_t left = 0;
  for (size_t index : whole_) left += jobs[index].size();
  for (size_t end = 0; end < whole_.size();) {
    const size_t begin = end;
    const int64_t goal = left - smaller(left / (4 * threads()), kBundleElements);
    do left -= jobs[whole_[end++]].size();
    while (end < whole_.size() && left > goal);
    bundles_.emplace_back(begin, end);
  }
}

}  // namespace basalt
