#include "came_step_plan.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

namespace came {
namespace {

// Rounds take turns with the workspace, so this bounds it: to about 1% of these bytes, and a copy
// of whatever is channels-last.
constexpr int64_t MAX_ROUND_BYTES = int64_t{4} << 30;
// About as many as the cores of a chip, each of which keeps a tensor of its own in the cache.
constexpr int64_t CACHED_TENSORS = 64;

Phase PhaseOf(Stage stage) {
  return stage <= Stage::ADD_GRADIENT_SUMS   ? Phase::kGradientSums
         : stage <= Stage::ADD_NORMS         ? Phase::kUpdateNorm
         : stage <= Stage::ADD_RESIDUAL_SUMS ? Phase::kMomentum
                                             : Phase::kParameter;
}

int64_t StreamedBytes(const StepTensor& tensor) {
  return tensor.Size() *
         (BytesOf(tensor.paramDtype) + BytesOf(tensor.gradDtype) + BytesOf(tensor.momentumDtype));
}

bool StaysInCache(const StepTensor& tensor, int64_t cachedBytes) {
  return StreamedBytes(tensor) <= cachedBytes / CACHED_TENSORS;
}

// Where rows and columns have many values, the memory idles through the launches between sweeps.
// So such a tensor gains from a core of its own even if it is too large for the cache.
bool MayStepAlone(const StepTensor& tensor, int64_t cachedBytes) {
  const bool isThin = std::min(tensor.rows, tensor.cols) <= 32;
  return !tensor.IsShard() && StaysInCache(tensor, (isThin ? 4 : 1) * cachedBytes);
}

}  // namespace

StepPlan::StepPlan(std::vector<StepTensor> tensors, uint32_t cores, int64_t cachedBytes)
    : tensors_(std::move(tensors)), constants_(ConstantsPlace()) {
  if (cores == 0) {
    throw std::invalid_argument("cores must be positive, got 0");
  }
  for (const StepTensor& tensor : tensors_) {
    CheckTensor(tensor);
    hasShards_ |= tensor.IsShard();
    jobs_.push_back(MakeJob(tensor, constants_));
  }
  FormRounds();
  for (const Round& round : rounds_) {
    PlanRound(round, cores, cachedBytes);
  }
  Workspace workspace(0);
  PlacedJobs(workspace);
  workspaceBytes_ = workspace.End();
}

int64_t StepPlan::ConstantsPlace() const { return sizeof(Header) + tensors_.size() * sizeof(Job); }

// Shards take each phase together, so they are one round.
void StepPlan::FormRounds() {
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const int64_t bytes = StreamedBytes(tensors_[index]);
    if (rounds_.empty() || (!hasShards_ && rounds_.back().bytes + bytes > MAX_ROUND_BYTES)) {
      rounds_.push_back({index, index, 0});
    }
    rounds_.back().end = index + 1;
    rounds_.back().bytes += bytes;
  }
}

// A tensor's work is either spread over all cores, with a launch for each stage, or all given to
// one core. That core reads its record once and finds its arrays in the cache from sweep to sweep,
// so it is the better way wherever there are enough small tensors to keep the cores busy.
void StepPlan::PlanRound(const Round& round, uint32_t cores, int64_t cachedBytes) {
  std::vector<std::vector<Work>> small, alone;
  std::map<Stage, std::vector<Work>> stages;
  const auto spread = [&](const std::vector<Work>& step) {
    for (const Work& each : step) {
      stages[each.item.stage].push_back(each);
    }
    Job& job = jobs_[step.front().item.job];
    job.param.bypassesCache = job.grad.bypassesCache = job.momentum.bypassesCache =
        round.bytes > cachedBytes;
  };
  double smallCost = 0;
  for (size_t index = round.begin; index < round.end; ++index) {
    const StepTensor& tensor = tensors_[index];
    std::vector<Work> step = ListWork(tensor, jobs_[index], index);
    if (IsWhole(tensor, jobs_[index]) || MayStepAlone(tensor, cachedBytes)) {
      smallCost += CostOf(step);
      small.push_back(std::move(step));
    } else {
      spread(step);
    }
  }
  std::stable_sort(small.begin(), small.end(),
                   [](const auto& a, const auto& b) { return CostOf(a) > CostOf(b); });
  for (std::vector<Work>& step : small) {
    Job& job = jobs_[step.front().item.job];
    const StepTensor& tensor = tensors_[step.front().item.job];
    const bool isWhole = IsWhole(tensor, job);
    const bool isCached = !isWhole && StaysInCache(tensor, cachedBytes);
    // Alone, it would leave too much of the chip idle.
    if (!isWhole && alone.empty() && CostOf(step) * cores > (isCached ? 2 : 1) * smallCost) {
      smallCost -= CostOf(step);
      spread(step);
    } else {
      job.param.bypassesCache = 1;  // The weights are read just once.
      job.grad.bypassesCache = job.momentum.bypassesCache = !isCached;
      alone.push_back(std::move(step));
    }
  }
  for (const auto& [stage, work] : stages) {
    AddLaunch(ShareUnits(work, cores), PhaseOf(stage));
  }
  AddLaunch(ShareSteps(alone, cores), Phase::kParameter);
}

void StepPlan::AddLaunch(const WorkLists& lists, Phase phase) {
  if (lists.empty()) {
    return;
  }
  const int64_t start = ConstantsPlace() + constants_.Words().size() * sizeof(uint32_t);
  const auto placeOf = [start](size_t item) {
    return static_cast<int64_t>(start + item * sizeof(WorkItem));
  };
  // The lists' first items lie side by side, where each core finds its own by its index.
  const size_t firsts = items_.size();
  launches_.push_back({placeOf(firsts), static_cast<int64_t>(lists.size()), phase});
  for (const std::vector<WorkItem>& list : lists) {
    items_.push_back(list.front());
  }
  for (size_t list = 0; list < lists.size(); ++list) {
    size_t last = firsts + list;
    for (size_t i = 1; i < lists[list].size(); ++i) {
      items_[last].next = placeOf(items_.size());
      last = items_.size();
      items_.push_back(lists[list][i]);
    }
  }
}

// The workspace starts with the decisions. It is left at the end of what the largest round needs.
std::vector<Job> StepPlan::PlacedJobs(Workspace& workspace) const {
  workspace.Bytes(tensors_.size() * sizeof(Decision));
  const Workspace afterDecisions = workspace;
  std::vector<Job> jobs = jobs_;
  for (const Round& round : rounds_) {
    Workspace shared = afterDecisions;
    for (size_t index = round.begin; index < round.end; ++index) {
      PlaceInWorkspace(jobs[index], tensors_[index], shared);
    }
    workspace = Workspace(std::max(workspace.End(), shared.End()));
  }
  return jobs;
}

std::vector<int64_t> StepPlan::Table(uint64_t workspace, const StepArrays& arrays) const {
  std::vector<int64_t> table;
  const auto append = [&table](const auto& records) {
    const size_t start = table.size();
    const size_t bytes = records.size() * sizeof(records[0]);
    table.resize(start + bytes / sizeof(int64_t));
    if (bytes != 0) {
      std::memcpy(&table[start], records.data(), bytes);
    }
  };
  Workspace memory(workspace);
  append(std::array{Header{arrays, workspace, ConstantsPlace()}});
  append(PlacedJobs(memory));
  append(constants_.Words());
  append(items_);
  return table;
}

}  // namespace came
