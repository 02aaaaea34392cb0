// One parameter, or one shard, as the planner is told of it.
#ifndef CAME_STEP_TENSOR_H
#define CAME_STEP_TENSOR_H

#include "../op_kernel/came_step_table.h"

namespace came {

// On A2/A3 the gap between two rows of a copy is below 2^32 bytes.
constexpr int64_t MAX_COLS = (int64_t{1} << 30) - 1;
// A unit of channels-last work has all positions of at least 16 channels.
constexpr int64_t MAX_POSITIONS = TRANSPOSE_CHUNK / 16;

struct StepTensor {
  // The sizes are this shard's. A vector is 1 matrix of 1 row that is not factored.
  int64_t batch, rows, cols;
  int64_t globalRows, globalCols, globalSize;
  int64_t channels, positions;  // See ChannelsLast. They count only beside one of its two flags.
  int32_t group;                // Its row in the step's numbers
  Dtype paramDtype, gradDtype, momentumDtype;
  bool factored, stochasticRounding, skipsNonfinite, paramChannelsLast, gradChannelsLast;
  uint64_t noiseKey;
  // A vector has its exp_avg_sq in sqCol.
  uint64_t param, momentum, momentumScales, sqRow, sqCol, resRow, resCol;
  // What shards add up between phases, as `Sums` in csrc/came/job.h. Only a shard has `norm`. A sum
  // whose address is 0 is this device's alone, and goes in the workspace.
  uint64_t norm, gradRows, gradCols, gradMean, resRows, resCols, resTotal, resRowTotal;

  int64_t Size() const { return batch * rows * cols; }
  bool IsShard() const { return norm != 0; }
  // Whether other shards hold other rows or columns of its matrices.
  bool SharesMatrices() const { return gradMean != 0; }
};

inline int64_t CeilDivide(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

inline int64_t RoundUp(int64_t value, int64_t unit) { return CeilDivide(value, unit) * unit; }

inline int64_t BytesOf(Dtype dtype) {
  return dtype == Dtype::FLOAT32 ? 4 : dtype == Dtype::INT8 ? 1 : 2;
}

// Throws std::invalid_argument for sizes or dtypes that the kernel cannot take.
void CheckTensor(const StepTensor& tensor);

}  // namespace came

#endif  // CAME_STEP_TENSOR_H
