// The planner of the whole CAME step. It is pure: it looks at sizes and addresses, never at memory.
// A plan holds no gradient, count or rate, so it serves any number of steps.
#ifndef CAME_STEP_PLAN_H
#define CAME_STEP_PLAN_H

#include <cstddef>
#include <vector>

#include "came_step_work.h"

namespace came {

// Shards add up their sums after each of the first three.
enum class Phase : int64_t { kGradientSums, kUpdateNorm, kMomentum, kParameter };

// came_step<<<at most `lists` cores>>>(table, work, lists)
struct StepLaunch {
  int64_t work;
  int64_t lists;
  Phase phase;
};

// Tensors of more bytes than this are gone from the L2 cache before the next sweep comes back.
constexpr int64_t CACHED_BYTES = int64_t{96} << 20;

class StepPlan {
 public:
  // The tensors must not overlap. Neither `cores` nor `cachedBytes` changes a bit of the results.
  // Throws std::invalid_argument for a tensor that the kernel cannot take.
  StepPlan(std::vector<StepTensor> tensors, uint32_t cores, int64_t cachedBytes);

  // In the order in which they must run. If there is a shard, that is also the order of phases.
  const std::vector<StepLaunch>& Launches() const { return launches_; }
  const std::vector<WorkItem>& Items() const { return items_; }

  // The workspace needs no initial values, and holds nothing from one step to the next.
  uint64_t WorkspaceBytes() const { return workspaceBytes_; }

  // The kernel's table: a Header, a Job for each tensor, the constants and the work.
  std::vector<int64_t> Table(uint64_t workspace, const StepArrays& arrays) const;

 private:
  // Tensors that step side by side. A round starts when the one before it has finished.
  struct Round {
    size_t begin;
    size_t end;
    int64_t bytes;  // of gradients, momenta and weights
  };

  void FormRounds();
  void PlanRound(const Round& round, uint32_t cores, int64_t cachedBytes);
  void AddLaunch(const WorkLists& lists, Phase phase);
  std::vector<Job> PlacedJobs(Workspace& workspace) const;
  int64_t ConstantsPlace() const;

  std::vector<StepTensor> tensors_;
  TableConstants constants_;
  std::vector<Job> jobs_;
  bool hasShards_ = false;
  std::vector<Round> rounds_;
  std::vector<WorkItem> items_;
  std::vector<StepLaunch> launches_;
  uint64_t workspaceBytes_ = 0;
};

}  // namespace came

#endif  // CAME_STEP_PLAN_H
