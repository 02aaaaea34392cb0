// The planner of the whole CAME step. It is pure: it looks at sizes and addresses, never at memory.
#ifndef CAME_STEP_PLAN_H
#define CAME_STEP_PLAN_H

#include <cstddef>
#include <vector>

#include "came_step_job.h"

namespace came {

// Shards add up their sums after each of the first three.
enum class Phase : int32_t { kGradientSums, kUpdateNorm, kMomentum, kParameter };

// came_step<<<cores>>>(table, stage, work)
struct StepLaunch {
  Stage stage;
  uint32_t cores;
  int64_t work;
  Phase phase;
};

class StepPlan {
 public:
  // Throws std::invalid_argument for a tensor that the kernel cannot take.
  StepPlan(std::vector<StepTensor> tensors, uint32_t cores);

  // In the order in which they must run. If there is a shard, that is also the order of phases.
  const std::vector<StepLaunch>& Launches() const { return launches_; }

  // The workspace needs no initial values. It starts with one Clip for each tensor.
  uint64_t WorkspaceBytes() const { return workspaceBytes_; }

  // The kernel's table, for a workspace at this address: a Job for each tensor, then the work.
  std::vector<int64_t> Table(uint64_t workspace) const;

 private:
  // Tensors that step side by side. A group starts when the one before it has finished.
  struct Group {
    size_t begin;
    size_t end;
    int64_t bytes;  // of gradients, momenta and weights
  };

  void FormGroups();
  std::vector<Job> MakeJobs(uint64_t workspace, uint64_t& end) const;
  void AddLaunch(Stage stage, const Group& group, const std::vector<Job>& jobs, uint32_t cores);

  std::vector<StepTensor> tensors_;
  bool hasShards_ = false;
  std::vector<Group> groups_;
  std::vector<WorkItem> items_;
  std::vector<StepLaunch> launches_;
  uint64_t workspaceBytes_ = 0;
};

}  // namespace came

#endif  // CAME_STEP_PLAN_H
