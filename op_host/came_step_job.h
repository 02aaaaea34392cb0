// One parameter as the planner is told of it, and its record in the kernel's table.
#ifndef CAME_STEP_JOB_H
#define CAME_STEP_JOB_H

#include "../op_kernel/came_step_table.h"

namespace came {

// The sizes are this shard's. A vector is 1 matrix of 1 row that is not factored.
struct TensorShape {
  bool factored;
  int64_t batch, rows, cols;
  int64_t globalRows, globalCols, globalSize;
  Dtype param, grad, momentum;

  int64_t Size() const { return batch * rows * cols; }
};

struct StepOptions {
  double lr, weightDecay, clipThreshold;
  double beta1, beta2, beta3;
  double gradEps, residualEps;
  bool maximize, stochasticRounding, skipNonfinite;
};

// A vector has its exp_avg_sq in sqCol.
struct TensorAddresses {
  uint64_t param, grad, momentum;
  uint64_t sqRow, sqCol, resRow, resCol;
};

// What shards add up between phases, as `Sums` in csrc/came/job.h. Only a shard has `norm`. A sum
// whose address is 0 is this device's alone, and goes in the workspace.
struct SumAddresses {
  uint64_t norm, gradRows, gradCols, gradMean, resRows, resCols, resTotal, resRowTotal;
};

struct StepTensor {
  TensorShape shape;
  StepOptions options;
  TensorAddresses at;
  SumAddresses sums;
  uint64_t noiseKey;
  int64_t stepsTaken;

  bool IsShard() const { return sums.norm != 0; }
};

// Hands out the workspace from an address on.
class Workspace {
 public:
  explicit Workspace(uint64_t start) : next_(start) {}

  uint64_t Floats(int64_t count);
  uint64_t End() const { return next_; }

 private:
  uint64_t next_;
};

inline int64_t CeilDivide(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

inline int64_t BytesOf(Dtype dtype) { return dtype == Dtype::FLOAT32 ? 4 : 2; }

// Throws std::invalid_argument for sizes or dtypes that the kernel cannot take.
void CheckShape(const TensorShape& shape);

// Whether one core takes the whole step in its buffer. Shards cannot: they stop between phases.
bool FitsOneCore(const StepTensor& tensor);

// Fills in all but `clip` and the arrays' `bypassesCache`. How the work is cut, and so the order of
// every sum, follows from the shape alone.
Job MakeJob(const StepTensor& tensor, Workspace& workspace);

}  // namespace came

#endif  // CAME_STEP_JOB_H
