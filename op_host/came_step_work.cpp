#include "came_step_work.h"

#include <algorithm>
#include <cmath>
#include <queue>

namespace came {
namespace {

// What starting a unit costs: about as long as a core takes to move this many elements.
constexpr double UNIT_COST = 4096;
// What the values of a row cost in a sweep, and those of a row or a column in a stack.
constexpr int64_t ROW_COST = 8;
constexpr int64_t STACK_SIDE_COST = 2;

// Collects the work of one job.
class Lister {
 public:
  Lister(const StepTensor& tensor, const Job& job, int32_t index)
      : tensor_(tensor), job_(job), index_(index) {}

  std::vector<Work> List() {
    AddTransposes(Stage::TO_CONTIGUOUS, Units::GRAD, tensor_.gradChannelsLast);
    AddTransposes(Stage::TO_CONTIGUOUS, Units::PARAM, tensor_.paramChannelsLast);
    if (!tensor_.factored) {
      AddPasses(Stage::WHOLE_VECTOR, Stage::VECTOR_NORMS, Stage::VECTOR_STEP, Units::COLS,
                tensor_.Size());
    } else if (job_.stack.matrices != 0) {
      AddPasses(Stage::WHOLE_STACK, Stage::STACK_NORMS, Stage::STACK_STEP, Units::STACKS,
                tensor_.Size() + job_.batch * (tensor_.rows + tensor_.cols) * STACK_SIDE_COST);
    } else {
      AddSweeps();
    }
    AddTransposes(Stage::TO_CHANNELS_LAST, Units::PARAM, tensor_.paramChannelsLast);
    return std::move(work_);
  }

 private:
  void Add(Stage stage, Units units, int64_t count, int64_t elements) {
    if (count > 0) {
      work_.push_back(
          {{index_, tensor_.group, stage, units, 0, count, 0}, count * UNIT_COST + elements});
    }
  }

  void AddTransposes(Stage stage, Units units, bool isNeeded) {
    if (isNeeded) {
      const ChannelsLast& shape = job_.channelsLast;
      const int64_t outputs = tensor_.Size() / shape.channels / shape.positions;
      Add(stage, units,
          CeilDivide(outputs, shape.unitOutputs) * CeilDivide(shape.channels, shape.unitChannels),
          tensor_.Size());
    }
  }

  void AddDecision() {
    Add(Stage::ADD_NORMS, Units::TENSORS, tensor_.IsShard(), 0);
    Add(Stage::CLIP, Units::TENSORS, 1, 0);
  }

  // For a tensor whose units share only the norm.
  void AddPasses(Stage whole, Stage norms, Stage step, Units units, int64_t elements) {
    if (IsWhole(tensor_, job_)) {
      return Add(whole, units, 1, 3 * elements);
    }
    Add(norms, units, job_.normTermCount, elements);
    AddDecision();
    Add(step, units, job_.normTermCount, 3 * elements);
  }

  // Each of a side's entries is read `times` times.
  void AddChunks(Stage stage, Units units, int64_t times) {
    const int64_t length = (units == Units::ROWS ? job_.rows : job_.cols).length;
    Add(stage, units, job_.batch * CeilDivide(length, FACTOR_CHUNK), job_.batch * length * times);
  }

  void AddSweep(Stage stage) {
    Add(stage, Units::BLOCKS, job_.batch * job_.rows.parts * job_.cols.parts,
        job_.batch * tensor_.rows * job_.rows.parts * (job_.pitch + ROW_COST));
  }

  void AddSums(Stage stage) {
    Add(stage, Units::MATRICES, job_.batch, job_.batch * tensor_.rows * (job_.rows.parts + 1));
    if (job_.rows.parts != 1) {
      AddChunks(stage, Units::ROWS, job_.rows.parts);
    }
    if (job_.cols.parts != 1) {
      AddChunks(stage, Units::COLS, job_.cols.parts);
    }
  }

  void AddFactors(Stage stage) {
    AddChunks(stage, Units::ROWS, 4);
    AddChunks(stage, Units::COLS, 4);
  }

  void AddSweeps() {
    AddSweep(Stage::GRADIENT_SWEEP);
    AddSums(Stage::ADD_GRADIENT_SUMS);
    if (job_.readsGradientTwice != 0) {
      AddSweep(Stage::SECOND_GRADIENT_SWEEP);
    }
    AddChunks(Stage::COLUMN_NORMS, Units::COLS, job_.cols.parts + 2);
    AddDecision();
    AddFactors(Stage::SECOND_MOMENTS);
    AddSweep(Stage::MOMENTUM_SWEEP);
    AddSums(Stage::ADD_RESIDUAL_SUMS);
    AddFactors(Stage::INSTABILITY);
    AddSweep(Stage::PARAMETER_SWEEP);
  }

  const StepTensor& tensor_;
  const Job& job_;
  const int32_t index_;
  std::vector<Work> work_;
};

WorkLists WithoutEmpty(WorkLists lists) {
  lists.erase(std::remove_if(lists.begin(), lists.end(),
                             [](const std::vector<WorkItem>& list) { return list.empty(); }),
              lists.end());
  return lists;
}

}  // namespace

std::vector<Work> ListWork(const StepTensor& tensor, const Job& job, int32_t index) {
  return Lister(tensor, job, index).List();
}

double CostOf(const std::vector<Work>& work) {
  double total = 0;
  for (const Work& each : work) {
    total += each.cost;
  }
  return total;
}

WorkLists ShareUnits(const std::vector<Work>& work, uint32_t cores) {
  // A unit goes to the core in whose part of the total cost its middle lies.
  const double total = CostOf(work);
  WorkLists lists(cores);
  double before = 0;
  uint32_t core = 0;
  for (const Work& each : work) {
    const int64_t count = each.item.count;
    for (int64_t first = 0; first < count;) {
      const double room = total * (core + 1) / cores - before;
      const int64_t end = core + 1 == cores
                              ? count
                              : std::min<int64_t>(std::llround(room / each.cost * count), count);
      if (end > first) {
        WorkItem& item = lists[core].emplace_back(each.item);
        item.first = first;
        item.count = end - first;
        first = end;
      }
      core += first < count;
    }
    before += each.cost;
  }
  return WithoutEmpty(std::move(lists));
}

WorkLists ShareSteps(const std::vector<std::vector<Work>>& steps, uint32_t cores) {
  using Load = std::pair<double, uint32_t>;  // of a core
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (uint32_t core = 0; core < cores; ++core) {
    loads.push({0, core});
  }
  WorkLists lists(cores);
  for (const std::vector<Work>& step : steps) {
    const auto [load, core] = loads.top();
    loads.pop();
    loads.push({load + CostOf(step), core});
    for (const Work& each : step) {
      lists[core].push_back(each.item);
    }
  }
  return WithoutEmpty(std::move(lists));
}

}  // namespace came
