#include "came_step_work.h"

#include <algorithm>
#include <cmath>

namespace came {
namespace {

// What starting a unit costs: about as long as a core takes to move this many elements.
constexpr double UNIT_COST = 4096;
// What a row costs beside its elements, which tells for narrow matrices.
constexpr int64_t ROW_COST = 24;

}  // namespace

void ListWork(Stage stage, const StepTensor& tensor, const Job& job, int64_t jobOffset,
              std::vector<Work>& work) {
  const auto add = [&](Units units, int64_t count, int64_t elements) {
    if (count > 0) {
      work.push_back({jobOffset, units, count, UNIT_COST + static_cast<double>(elements) / count});
    }
  };
  const int64_t size = tensor.shape.Size();
  const int64_t sweep = size + job.batch * job.rows.length * ROW_COST;
  if (FitsOneCore(tensor)) {
    if (stage == (tensor.shape.factored ? Stage::WHOLE_MATRIX : Stage::WHOLE_VECTOR)) {
      add(Units::TENSORS, 1, sweep);
    }
    return;
  }
  if (stage == Stage::ADD_NORMS || stage == Stage::CLIP) {
    return add(Units::TENSORS, 1, 0);
  }
  if (!tensor.shape.factored) {
    if (stage == Stage::VECTOR_NORMS || stage == Stage::VECTOR_STEP) {
      add(Units::COLS, CeilDivide(size, VECTOR_CHUNK), size);
    }
    return;
  }

  // Each of a side's entries is read `times` times.
  const auto addChunks = [&](Units units, int64_t times) {
    const int64_t length = (units == Units::ROWS ? job.rows : job.cols).length;
    add(units, job.batch * CeilDivide(length, FACTOR_CHUNK), job.batch * length * times);
  };
  switch (stage) {
    case Stage::SECOND_GRADIENT_SWEEP:
      if (job.readsGradientTwice == 0) {
        break;
      }
      [[fallthrough]];
    case Stage::GRADIENT_SWEEP:
    case Stage::MOMENTUM_SWEEP:
    case Stage::PARAMETER_SWEEP:
      add(Units::BLOCKS, job.batch * job.rows.parts * job.cols.parts, sweep);
      break;
    case Stage::ADD_GRADIENT_SUMS:
    case Stage::ADD_RESIDUAL_SUMS:
      add(Units::MATRICES, job.batch, job.batch * job.rows.length * (job.rows.parts + 1));
      if (job.rows.parts != 1) {
        addChunks(Units::ROWS, job.rows.parts);
      }
      if (job.cols.parts != 1) {
        addChunks(Units::COLS, job.cols.parts);
      }
      break;
    case Stage::COLUMN_NORMS:
      addChunks(Units::COLS, job.cols.parts + 2);
      break;
    case Stage::SECOND_MOMENTS:
    case Stage::INSTABILITY:
      addChunks(Units::ROWS, 4);
      addChunks(Units::COLS, 4);
      break;
    default:
      break;
  }
}

std::vector<std::vector<WorkItem>> ShareWork(const std::vector<Work>& work, uint32_t cores) {
  double total = 0;
  for (const Work& each : work) {
    total += each.cost * each.count;
  }
  // A unit goes to the core in whose part of the total cost its middle lies.
  std::vector<std::vector<WorkItem>> shares(cores);
  double before = 0;
  uint32_t core = 0;
  for (const Work& each : work) {
    for (int64_t first = 0; first < each.count;) {
      const double room = total * (core + 1) / cores - before;
      const int64_t end = core + 1 == cores
                              ? each.count
                              : std::min<int64_t>(std::llround(room / each.cost), each.count);
      if (end > first) {
        shares[core].push_back({each.job, each.units, first, end - first, 0});
        first = end;
      }
      core += first < each.count;
    }
    before += each.cost * each.count;
  }
  shares.erase(std::remove_if(shares.begin(), shares.end(),
                              [](const std::vector<WorkItem>& share) { return share.empty(); }),
               shares.end());
  return shares;
}

}  // namespace came
