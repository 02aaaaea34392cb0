#include "came_step_plan.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

#include "came_step_work.h"

namespace came {
namespace {

// Groups take turns with the workspace, so this bounds it, to about 1% of these bytes.
constexpr int64_t MAX_GROUP_BYTES = int64_t{4} << 30;
// A group larger than this is gone from the L2 cache before the next sweep comes back to it.
constexpr int64_t CACHED_BYTES = int64_t{96} << 20;

// A union of ranges of addresses.
class Ranges {
 public:
  bool Meets(uint64_t begin, uint64_t bytes) const {
    const auto first = begins_.upper_bound(begin);
    return bytes != 0 && first != begins_.end() && first->second < begin + bytes;
  }

  void Add(uint64_t begin, uint64_t bytes) {
    uint64_t end = begin + bytes;
    while (Meets(begin, end - begin)) {
      const auto met = begins_.upper_bound(begin);
      begin = std::min(begin, met->second);
      end = std::max(end, met->first);
      begins_.erase(met);
    }
    if (bytes != 0) {
      begins_[end] = begin;
    }
  }

 private:
  std::map<uint64_t, uint64_t> begins_;  // by the ranges' ends
};

Phase PhaseOf(Stage stage) {
  return stage <= Stage::ADD_GRADIENT_SUMS   ? Phase::kGradientSums
         : stage <= Stage::ADD_NORMS         ? Phase::kUpdateNorm
         : stage <= Stage::ADD_RESIDUAL_SUMS ? Phase::kMomentum
                                             : Phase::kParameter;
}

}  // namespace

StepPlan::StepPlan(std::vector<StepTensor> tensors, uint32_t cores) : tensors_(std::move(tensors)) {
  if (cores == 0) {
    throw std::invalid_argument("cores must be positive, got 0");
  }
  for (const StepTensor& tensor : tensors_) {
    CheckShape(tensor.shape);
    hasShards_ |= tensor.IsShard();
  }
  FormGroups();
  const std::vector<Job> jobs = MakeJobs(0, workspaceBytes_);
  for (const Group& group : groups_) {
    for (int32_t stage = 0; stage <= static_cast<int32_t>(Stage::WHOLE_VECTOR); ++stage) {
      AddLaunch(static_cast<Stage>(stage), group, jobs, cores);
    }
  }
  if (hasShards_) {
    std::stable_sort(launches_.begin(), launches_.end(),
                     [](const StepLaunch& a, const StepLaunch& b) { return a.phase < b.phase; });
  }
}

// A tensor that shares memory with an earlier one's weights must step after it.
void StepPlan::FormGroups() {
  Ranges params, grads;
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const TensorShape& shape = tensors_[index].shape;
    const TensorAddresses& at = tensors_[index].at;
    const int64_t paramBytes = shape.Size() * BytesOf(shape.param);
    const int64_t gradBytes = shape.Size() * BytesOf(shape.grad);
    const int64_t bytes = paramBytes + gradBytes + shape.Size() * BytesOf(shape.momentum);
    if (groups_.empty() || (!hasShards_ && groups_.back().bytes + bytes > MAX_GROUP_BYTES) ||
        params.Meets(at.param, paramBytes) || params.Meets(at.grad, gradBytes) ||
        grads.Meets(at.param, paramBytes)) {
      groups_.push_back({index, index, 0});
      params = grads = Ranges();
    }
    params.Add(at.param, paramBytes);
    grads.Add(at.grad, gradBytes);
    groups_.back().end = index + 1;
    groups_.back().bytes += bytes;
  }
}

std::vector<Job> StepPlan::MakeJobs(uint64_t workspace, uint64_t& end) const {
  Workspace memory(workspace);
  const uint64_t clips = memory.Floats(tensors_.size() * sizeof(Clip) / sizeof(float));
  const Workspace afterClips = memory;
  end = memory.End();
  std::vector<Job> jobs;
  jobs.reserve(tensors_.size());
  for (const Group& group : groups_) {
    // The groups of a sharded step take each phase in turn, so they need their sums all at once.
    if (!hasShards_) {
      memory = afterClips;
    }
    for (size_t index = group.begin; index < group.end; ++index) {
      Job job = MakeJob(tensors_[index], memory);
      job.clip = clips + index * sizeof(Clip);
      job.param.bypassesCache = job.grad.bypassesCache = job.momentum.bypassesCache =
          group.bytes > CACHED_BYTES || FitsOneCore(tensors_[index]);
      jobs.push_back(job);
    }
    end = std::max(end, memory.End());
  }
  return jobs;
}

void StepPlan::AddLaunch(Stage stage, const Group& group, const std::vector<Job>& jobs,
                         uint32_t cores) {
  std::vector<Work> work;
  for (size_t index = group.begin; index < group.end; ++index) {
    ListWork(stage, tensors_[index], jobs[index], index * sizeof(Job), work);
  }
  const std::vector<std::vector<WorkItem>> shares = ShareWork(work, cores);
  if (shares.empty()) {
    return;
  }
  const auto offsetOf = [&](size_t item) {
    return static_cast<int64_t>(jobs.size() * sizeof(Job) + item * sizeof(WorkItem));
  };
  // The cores' first items lie side by side, where each finds its own by its index.
  const size_t firsts = items_.size();
  launches_.push_back(
      {stage, static_cast<uint32_t>(shares.size()), offsetOf(firsts), PhaseOf(stage)});
  for (const std::vector<WorkItem>& share : shares) {
    items_.push_back(share.front());
  }
  for (size_t core = 0; core < shares.size(); ++core) {
    size_t last = firsts + core;
    for (size_t i = 1; i < shares[core].size(); ++i) {
      items_[last].next = offsetOf(items_.size());
      last = items_.size();
      items_.push_back(shares[core][i]);
    }
  }
}

std::vector<int64_t> StepPlan::Table(uint64_t workspace) const {
  uint64_t end = 0;
  const std::vector<Job> jobs = MakeJobs(workspace, end);
  std::vector<int64_t> table;
  const auto append = [&table](const auto& records) {
    const size_t start = table.size();
    const size_t bytes = records.size() * sizeof(records[0]);
    table.resize(start + bytes / sizeof(int64_t));
    if (bytes != 0) {
      std::memcpy(&table[start], records.data(), bytes);
    }
  };
  append(jobs);
  append(items_);
  return table;
}

}  // namespace came
