#include "came_step_job.h"

#include <algorithm>
#include <cmath>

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

// The pitch of a tile with rows of this length. It is whole blocks of floats, and whole repeats if
// it is longer than one. Padded rows are copied one by one, so must start on a block in any dtype.
int64_t PitchOf(const StepTensor& tensor, int64_t cols) {
  if (cols > 64) {
    return RoundUp(cols,
                   tensor.momentumDtype == Dtype::INT8 && cols > SCALE_COLS ? SCALE_COLS : 64);
  }
  const int64_t unit = cols % 8 == 0 ? 8 : tensor.momentumDtype == Dtype::INT8 ? 32 : 16;
  return RoundUp(std::max<int64_t>(cols, 1), unit);
}

// The stack in which a tensor's matrices go. It has none if they are too large, or not all here.
StackShape StackShapeOf(const StepTensor& tensor) {
  const bool hasCodes = tensor.momentumDtype == Dtype::INT8;
  const int64_t pitch = PitchOf(tensor, tensor.cols);
  StackShape single{1, tensor.rows, tensor.cols, pitch, true, hasCodes};
  if (tensor.SharesMatrices() || tensor.Size() == 0) {
    return StackShape{};
  }
  // Several matrices need Gather anyway, so their rows get no padding. Only codes must have it.
  StackShape several = single;
  several.hasStridedRows = hasCodes || pitch == tensor.cols;
  several.pitch = several.hasStridedRows ? pitch : tensor.cols;
  for (int64_t more = 1 << 14; more > 0; more /= 2) {
    several.matrices += more;
    if (several.matrices > tensor.batch || !several.Fits()) {
      several.matrices -= more;
    }
  }
  if (several.matrices == 1) {
    return single.Fits() ? single : StackShape{};
  }
  // The stacks of a tensor are about as large as each other.
  several.matrices = CeilDivide(tensor.batch, CeilDivide(tensor.batch, several.matrices));
  return several;
}

void CutIntoBlocks(Job& job, const StepTensor& tensor) {
  const int64_t panels = std::max<int64_t>(CeilDivide(tensor.cols, MAX_PANEL_COLS), 1);
  job.panelCols = RoundUp(std::max<int64_t>(CeilDivide(tensor.cols, panels), 1), SCALE_COLS);
  job.rows.parts = CeilDivide(tensor.cols, job.panelCols);
  job.pitch = PitchOf(tensor, std::min(tensor.cols, job.panelCols));

  const int64_t elements =
      std::clamp(tensor.Size() / WANTED_BLOCKS, MIN_BLOCK_ELEMENTS, MAX_BLOCK_ELEMENTS);
  const int64_t parts =
      std::max<int64_t>(tensor.rows / std::max(elements / job.pitch, MIN_BLOCK_ROWS), 1);
  job.blockRows = RoundUp(std::max<int64_t>(CeilDivide(tensor.rows, parts), 1), 8);
  job.cols.parts = CeilDivide(tensor.rows, job.blockRows);
  job.readsGradientTwice = job.rows.parts > 1 || tensor.cols != tensor.globalCols;
}

void CutIntoUnits(Job& job, const StepTensor& tensor, TableConstants& constants) {
  if (!tensor.factored) {
    job.normTermCount = CeilDivide(tensor.cols, VECTOR_CHUNK);
  } else if (const StackShape stack = StackShapeOf(tensor); stack.matrices != 0) {
    job.stack = constants.StackOf(stack);
    job.pitch = stack.pitch;
    job.normTermCount = CeilDivide(tensor.batch, stack.matrices);
  } else {
    CutIntoBlocks(job, tensor);
    job.normTermCount = tensor.batch * CeilDivide(tensor.cols, FACTOR_CHUNK);
  }
}

void SetSizes(Job& job, const StepTensor& tensor) {
  const double rows = tensor.factored ? std::max<int64_t>(tensor.globalRows, 1) : 1;
  const double cols = tensor.factored ? std::max<int64_t>(tensor.globalCols, 1) : 1;
  job.batch = tensor.batch;
  job.rows.length = tensor.rows;
  job.cols.length = tensor.cols;
  job.rows.globalLength = job.cols.terms = rows;
  job.cols.globalLength = job.rows.terms = cols;
  job.inverseRootSize = 1 / std::sqrt(std::max<double>(tensor.globalSize, 1));
  job.ownRows = tensor.rows;
  job.colShare = tensor.cols / cols;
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

}  // namespace

uint64_t Workspace::Bytes(int64_t count) {
  const uint64_t address = next_;
  next_ += RoundUp(count, LINE_FLOATS * sizeof(float));
  return address;
}

Job MakeJob(const StepTensor& tensor, TableConstants& constants) {
  const bool roundsParam = tensor.stochasticRounding && tensor.paramDtype != Dtype::FLOAT32;
  Job job{};
  job.param = Array{tensor.param, 0, tensor.paramDtype, roundsParam, 0};
  job.grad = Array{0, 0, tensor.gradDtype, 0, 0};
  job.momentum = Array{tensor.momentum, tensor.momentumScales, tensor.momentumDtype,
                       tensor.momentumDtype != Dtype::FLOAT32, 0};
  job.rows.moment = tensor.sqRow;
  job.rows.instability = tensor.resRow;
  job.cols.moment = tensor.sqCol;
  job.cols.instability = tensor.resCol;
  job.norm = tensor.norm;
  job.noiseKey = tensor.noiseKey;
  job.isFactored = tensor.factored;
  job.skipsNonfinite = tensor.skipsNonfinite;
  SetSizes(job, tensor);
  CutIntoUnits(job, tensor, constants);
  if (tensor.paramChannelsLast || tensor.gradChannelsLast) {
    job.channelsLast = constants.ChannelsLastOf(tensor);
  }
  return job;
}

bool IsWhole(const StepTensor& tensor, const Job& job) {
  return !tensor.IsShard() && job.normTermCount == 1 &&
         (!tensor.factored || job.stack.matrices != 0);
}

void PlaceInWorkspace(Job& job, const StepTensor& tensor, Workspace& workspace) {
  if (tensor.paramChannelsLast) {
    job.channelsLast.param = tensor.param;
    job.param.address = workspace.Bytes(tensor.Size() * BytesOf(tensor.paramDtype));
  }
  if (tensor.gradChannelsLast) {
    job.grad.address = workspace.Bytes(tensor.Size() * BytesOf(tensor.gradDtype));
  }
  if (IsWhole(tensor, job)) {
    return;
  }
  job.normTerms = workspace.Floats(job.normTermCount * NORM_TERM_FLOATS);
  if (tensor.factored && job.stack.matrices == 0) {
    PlaceSide(job.rows, job.batch, tensor.gradRows, tensor.resRows, workspace);
    PlaceSide(job.cols, job.batch, tensor.gradCols, tensor.resCols, workspace);
    job.scaledColSums = workspace.Floats(job.batch * job.cols.parts * job.cols.length);
    job.gradMean = GivenOrNew(tensor.gradMean, job.batch, workspace);
    job.resTotal = GivenOrNew(tensor.resTotal, job.batch, workspace);
    job.resRowTotal = GivenOrNew(tensor.resRowTotal, job.batch, workspace);
  }
}

}  // namespace came
