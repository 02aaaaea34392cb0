#include "came_step_job.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <stdexcept>
#include <string>

namespace came {
namespace {

// Cores that touch the same 512 bytes of global memory wait for each other.
constexpr int64_t LINE_FLOATS = 128;
// A block writes and later reads some 32 bytes for each of its columns, whatever its height.
constexpr int64_t MIN_BLOCK_ROWS = 48;
// Between these sizes, blocks are chosen so that one tensor alone can occupy a chip.
constexpr int64_t MIN_BLOCK_ELEMENTS = 1 << 14;
constexpr int64_t MAX_BLOCK_ELEMENTS = 1 << 17;
constexpr int64_t WANTED_BLOCKS = 64;
// On A2/A3 the gap between two rows of a copy is below 2^32 bytes.
constexpr int64_t MAX_COLS = (int64_t{1} << 30) - 1;
constexpr int64_t MAX_ELEMENTS = int64_t{1} << 40;
// How many steps pass between two that clear subnormal momentum.
constexpr int64_t FLUSH_PERIOD = 64;

int64_t RoundUp(int64_t value, int64_t unit) { return CeilDivide(value, unit) * unit; }

void CutIntoBlocks(Job& job, const TensorShape& shape) {
  const int64_t panels = std::max<int64_t>(CeilDivide(shape.cols, MAX_PANEL_COLS), 1);
  job.panelCols = RoundUp(std::max<int64_t>(CeilDivide(shape.cols, panels), 1), LINE_FLOATS);
  job.rows.parts = CeilDivide(shape.cols, job.panelCols);

  const int64_t elements =
      std::clamp(shape.Size() / WANTED_BLOCKS, MIN_BLOCK_ELEMENTS, MAX_BLOCK_ELEMENTS);
  const int64_t width = std::clamp<int64_t>(shape.cols, NARROW_PITCH_UNIT, job.panelCols);
  const int64_t bands =
      std::max<int64_t>(shape.rows / std::max(elements / width, MIN_BLOCK_ROWS), 1);
  job.blockRows = RoundUp(std::max<int64_t>(CeilDivide(shape.rows, bands), 1), 8);
  job.cols.parts = CeilDivide(shape.rows, job.blockRows);
  job.readsGradientTwice = job.rows.parts > 1 || shape.cols != shape.globalCols;
}

uint64_t GivenOrNew(uint64_t address, int64_t floats, Workspace& workspace) {
  return address != 0 ? address : workspace.Floats(floats);
}

void PlaceSide(Side& side, int64_t batch, uint64_t gradSums, uint64_t resSums,
               Workspace& workspace) {
  const int64_t entries = batch * side.length;
  side.gradSums = GivenOrNew(gradSums, entries, workspace);
  side.resSums = GivenOrNew(resSums, entries, workspace);
  side.scales = workspace.Floats(entries);
  // A single part is the sum itself.
  side.gradParts = side.parts == 1 ? side.gradSums : workspace.Floats(entries * side.parts);
  side.resParts = side.parts == 1 ? side.resSums : side.gradParts;
}

void PlaceSums(Job& job, const StepTensor& tensor, Workspace& workspace) {
  const SumAddresses& given = tensor.sums;
  job.normTermCount =
      job.batch * CeilDivide(job.cols.length, tensor.shape.factored ? FACTOR_CHUNK : VECTOR_CHUNK);
  job.normTerms = workspace.Floats(job.normTermCount * NORM_TERM_FLOATS);
  job.norm = GivenOrNew(given.norm, 2, workspace);
  if (tensor.shape.factored) {
    PlaceSide(job.rows, job.batch, given.gradRows, given.resRows, workspace);
    PlaceSide(job.cols, job.batch, given.gradCols, given.resCols, workspace);
    job.colWeights = workspace.Floats(job.batch * job.cols.parts * job.cols.length);
    job.gradMean = GivenOrNew(given.gradMean, job.batch, workspace);
    job.resTotal = GivenOrNew(given.resTotal, job.batch, workspace);
    job.resRowTotal = GivenOrNew(given.resRowTotal, job.batch, workspace);
  }
}

// ApplyCamePart4's own scalars are worked out in float32, as it does; the others in float64.
void SetCoefficients(Job& job, const TensorShape& shape, const StepOptions& o) {
  const double rows = shape.factored ? std::max<int64_t>(shape.globalRows, 1) : 1;
  const double cols = shape.factored ? std::max<int64_t>(shape.globalCols, 1) : 1;
  job.beta1 = o.beta1;
  job.momentumGain = 1 - o.beta1;
  job.beta2 = o.beta2;
  job.momentFloor = (1 - o.beta2) * o.gradEps;
  job.beta3 = o.beta3;
  job.instabilityGain = 1.0F - job.beta3;
  job.resCorrection = (1 - o.beta3) / job.instabilityGain;
  job.resTotalFloor = rows * cols * o.residualEps;
  job.lr = o.lr;
  job.decay = 1.0F - job.lr * static_cast<float>(o.weightDecay);
  job.direction = o.maximize ? -1 : 1;
  const double size = std::max<int64_t>(shape.globalSize, 1);
  job.clipGain = std::min<double>(1 / (o.clipThreshold * std::sqrt(size)), FLT_MAX);

  const auto setSide = [&](Side& side, double length, double terms) {
    side.momentGain = (1 - o.beta2) / terms;
    side.resGain = job.instabilityGain / static_cast<float>(terms);
    side.resFloor = terms * o.residualEps;
    side.globalLength = length;
  };
  setSide(job.rows, rows, cols);
  setSide(job.cols, cols, rows);

  // g^2 / R is at most cols / (1 - beta2), but it still counts at 1e-60 in a column that is
  // otherwise zero. This scale puts the top of a column's weight at 2^124.
  job.weightScale = 0x1p62 * std::sqrt((1 - o.beta2) / (rows * cols));
  job.inverseWeightScale = 1.0 / job.weightScale;
  const double share = shape.cols / cols;
  job.oldRowsGain = o.beta2 * share;
  job.meanFloor = (1 - o.beta2) * o.gradEps * shape.rows * share;
  job.inverseRows = 1 / rows;
}

}  // namespace

uint64_t Workspace::Floats(int64_t count) {
  const uint64_t address = next_;
  next_ += RoundUp(count, LINE_FLOATS) * sizeof(float);
  return address;
}

void CheckShape(const TensorShape& shape) {
  const auto refuse = [&](const std::string& rule) {
    throw std::invalid_argument(rule + ", got " + std::to_string(shape.batch) + " of " +
                                std::to_string(shape.rows) + " x " + std::to_string(shape.cols));
  };
  if (std::min({shape.batch, shape.rows, shape.cols}) < 0) {
    refuse("sizes must not be negative");
  }
  const auto atLeastOne = [](int64_t size) { return std::max<double>(size, 1); };
  if (atLeastOne(shape.batch) * atLeastOne(shape.rows) * atLeastOne(shape.cols) > MAX_ELEMENTS) {
    refuse("a tensor must have at most 2^40 elements");
  }
  if (shape.factored ? shape.cols > MAX_COLS : shape.batch != 1 || shape.rows != 1) {
    refuse(shape.factored ? "a matrix must have fewer than 2^30 columns"
                          : "a vector must be 1 of 1 x n");
  }
  if (shape.momentum == Dtype::FLOAT16) {
    throw std::invalid_argument("the momentum must be float32 or bfloat16, got float16");
  }
}

bool FitsOneCore(const StepTensor& tensor) {
  const TensorShape& shape = tensor.shape;
  if (tensor.IsShard() || shape.batch != 1 || shape.Size() == 0) {
    return false;
  }
  if (!shape.factored) {
    return shape.cols <= VECTOR_CHUNK;
  }
  return std::max(shape.rows, shape.cols) <= FACTOR_CHUNK &&
         shape.rows * RoundUp(shape.cols, shape.cols <= WIDE_PITCH_UNIT ? NARROW_PITCH_UNIT
                                                                        : WIDE_PITCH_UNIT) <=
             WHOLE_ELEMENTS;
}

Job MakeJob(const StepTensor& tensor, Workspace& workspace) {
  const TensorShape& shape = tensor.shape;
  const TensorAddresses& at = tensor.at;
  const bool roundsParam = tensor.options.stochasticRounding && shape.param != Dtype::FLOAT32;
  Job job{};
  // The kernel hashes the keys, so different ones are enough for independent noise.
  job.param = Array{at.param, shape.param, roundsParam, 0, 2 * tensor.noiseKey};
  job.grad = Array{at.grad, shape.grad, 0, 0, 0};
  job.momentum = Array{at.momentum, shape.momentum, shape.momentum != Dtype::FLOAT32, 0,
                       2 * tensor.noiseKey + 1};
  job.batch = shape.batch;
  job.rows.length = shape.rows;
  job.rows.moment = at.sqRow;
  job.rows.instability = at.resRow;
  job.cols.length = shape.cols;
  job.cols.moment = at.sqCol;
  job.cols.instability = at.resCol;
  job.skipsNonfinite = tensor.options.skipNonfinite;
  job.flushesMomentum = tensor.stepsTaken % FLUSH_PERIOD == FLUSH_PERIOD - 1;
  SetCoefficients(job, shape, tensor.options);
  if (!FitsOneCore(tensor)) {
    if (shape.factored) {
      CutIntoBlocks(job, shape);
    }
    PlaceSums(job, tensor, workspace);
  }
  return job;
}

}  // namespace came
