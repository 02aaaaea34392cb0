// The table that the host's planner writes and the step's kernel reads. Both sides compile this
// file. Every address in it is an absolute one in global memory.
#ifndef CAME_STEP_TABLE_H
#define CAME_STEP_TABLE_H

#include <cstdint>

namespace came {

// What one launch does, in the order of a step. The end of a launch is the only barrier between
// cores. A sweep streams whole matrices; the stages between the sweeps work on rows' and columns'
// values alone.
enum class Stage : int32_t {
  // Phase kGradientSums
  GRADIENT_SWEEP,
  ADD_GRADIENT_SUMS,
  // Phase kUpdateNorm
  SECOND_GRADIENT_SWEEP,
  COLUMN_NORMS,
  VECTOR_NORMS,
  ADD_NORMS,
  // Phase kMomentum
  CLIP,
  SECOND_MOMENTS,
  MOMENTUM_SWEEP,
  ADD_RESIDUAL_SUMS,
  // Phase kParameter
  INSTABILITY,
  PARAMETER_SWEEP,
  VECTOR_STEP,
  // All four phases of a tensor that fits one core's buffer
  WHOLE_MATRIX,
  WHOLE_VECTOR,
};

// These sizes count elements. None depends on the number of cores, so no order of a sum does.
constexpr int32_t MAX_PANEL_COLS = 4096;   // A sweep cuts wider matrices into panels.
constexpr int32_t FACTOR_CHUNK = 1024;     // The rows or columns in one unit of work.
constexpr int32_t VECTOR_CHUNK = 4096;     // The elements of a vector in one unit of work.
constexpr int32_t WHOLE_ELEMENTS = 12288;  // A matrix that fits the buffer, with its padding.
constexpr int32_t NORM_TERM_FLOATS = 8;    // One block, which starts with a part of the norm.

// In the buffer, rows of up to 64 elements are padded to the first of these, others to the second.
constexpr int32_t NARROW_PITCH_UNIT = 16;
constexpr int32_t WIDE_PITCH_UNIT = 64;

enum class Dtype : int32_t { FLOAT32, FLOAT16, BFLOAT16 };

// A parameter, its gradient or its momentum.
struct Array {
  uint64_t address;
  Dtype dtype;
  int16_t roundsRandomly;
  int16_t bypassesCache;
  uint64_t noiseKey;
};

// What is kept for each row, or for each column, of every matrix. A vector uses `cols` alone.
struct Side {
  int64_t length;
  int64_t parts;         // How many blocks of a sweep contribute to one entry's sum.
  uint64_t moment;       // exp_avg_sq_row, exp_avg_sq_col or exp_avg_sq
  uint64_t instability;  // exp_avg_res_row or exp_avg_res_col
  uint64_t gradSums;     // (batch, length): the sums of the squared gradient
  uint64_t resSums;      // (batch, length): the sums of the squared residual
  uint64_t gradParts;    // (batch, parts, length): the blocks' parts of gradSums
  uint64_t resParts;     // (batch, parts, length): the blocks' parts of resSums
  uint64_t scales;       // (batch, length): what the next sweep multiplies by
  // Each sum has as many terms as the other side is long, over all shards.
  float momentGain;  // (1 - beta2) / terms
  float resGain;     // (1 - beta3) / terms
  float resFloor;    // terms * eps[1]
  float globalLength;
};

// One parameter's part in the step.
struct Job {
  Array param;
  Array grad;
  Array momentum;
  int64_t batch;
  Side rows;
  Side cols;
  // A sweep's unit of work is a block of one matrix.
  int64_t blockRows;
  int64_t panelCols;

  uint64_t colWeights;   // (batch, cols.parts, cols): sums of (g * weightScale)^2 / row moment
  uint64_t gradMean;     // (batch): the mean of the new row moments
  uint64_t resTotal;     // (batch): ApplyCamePart4's sum_u_rc
  uint64_t resRowTotal;  // (batch): ApplyCamePart4's sum_r
  uint64_t normTerms;    // (normTermCount, NORM_TERM_FLOATS)
  int64_t normTermCount;
  uint64_t norm;  // The update's squared norm, as it is and times 2^-128.
  uint64_t clip;  // A Clip

  int32_t readsGradientTwice;  // No block holds whole rows, so sweep 1 cannot know their moments.
  int32_t skipsNonfinite;
  int32_t flushesMomentum;
  float beta1;
  float momentumGain;  // 1 - beta1
  float beta2;
  float momentFloor;  // (1 - beta2) * eps[0]
  float beta3;
  float instabilityGain;  // 1 - beta3, as ApplyCamePart4 rounds it
  float resCorrection;    // What makes up for that rounding.
  float resTotalFloor;    // rows * cols * eps[1]
  float lr;
  float decay;      // 1 - lr * weight_decay
  float direction;  // -1 to maximize, else 1
  float clipGain;   // 1 / (clip_threshold * sqrt(elements))
  float weightScale;
  float inverseWeightScale;
  // This shard's share of gradMean is (oldRowsGain * old moments + new terms + meanFloor) / rows.
  float oldRowsGain;
  float meanFloor;
  float inverseRows;
};

// What the norm decides for a parameter.
struct Clip {
  float scale;       // of the update
  uint32_t skipped;  // Not zero if the parameter and its state are left alone.
};

// What the units of a work item are.
enum class Units : int64_t {
  TENSORS,   // There is just one.
  MATRICES,  // of a batch
  BLOCKS,    // numbered by matrix, then by rows, then by panel
  ROWS,      // chunks of them, numbered by matrix first
  COLS,      // likewise; or chunks of a vector
};

// A range of units of one job. The items of a core form a list.
struct WorkItem {
  int64_t job;  // in bytes from the start of the table
  Units units;
  int64_t first;
  int64_t count;
  int64_t next;  // in bytes from the start of the table; 0 after the last
};

}  // namespace came

#endif  // CAME_STEP_TABLE_H
