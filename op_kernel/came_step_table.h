// The table that the host's planner writes once and the step's kernel reads at every step, and the
// small arrays beside it. Both sides compile this file. An address is an absolute one in global
// memory, and a place counts bytes from the start of the table.
#ifndef CAME_STEP_TABLE_H
#define CAME_STEP_TABLE_H

#include <cstdint>

namespace came {

// The parts of a step, in their order. The end of a launch is the only barrier between cores. A
// sweep streams whole matrices; the stages between the sweeps work on rows' and columns' values.
enum class Stage : int32_t {
  // Phase kGradientSums
  TO_CONTIGUOUS,
  GRADIENT_SWEEP,
  ADD_GRADIENT_SUMS,
  // Phase kUpdateNorm
  SECOND_GRADIENT_SWEEP,
  COLUMN_NORMS,
  VECTOR_NORMS,
  STACK_NORMS,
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
  STACK_STEP,
  WHOLE_VECTOR,  // These two take all four phases of a tensor that is a single unit of work.
  WHOLE_STACK,
  TO_CHANNELS_LAST,
};

// These sizes count elements. None depends on the number of cores, so no order of a sum does.
constexpr int32_t MAX_PANEL_COLS = 4096;   // A sweep cuts wider matrices into panels.
constexpr int32_t FACTOR_CHUNK = 2048;     // The rows or columns in one unit of work.
constexpr int32_t VECTOR_CHUNK = 4096;     // The elements of a vector in one unit of work.
constexpr int32_t TRANSPOSE_CHUNK = 8192;  // The most that change their order at once.
constexpr int32_t NORM_TERM_FLOATS = 8;    // One block, which starts with a part of the norm.
constexpr int32_t SCALE_COLS = 256;        // The run of a row that shares one scale of int8 codes.
constexpr int32_t MAX_TILE_ROWS = 1024;
// Up to this pitch, calls take the rows of a tile 8 at a time, so its buffer has room for that.
constexpr int32_t MAX_NARROW_PITCH = 32;
// What a Stack's buffers may take: the 184 KiB of A2/A3, less the buffers of a fixed size.
constexpr int32_t STACK_FLOATS = 42752;

enum class Dtype : int32_t { FLOAT32, FLOAT16, BFLOAT16, INT8 };

// A parameter, its gradient or its momentum.
struct Array {
  uint64_t address;
  uint64_t scales;  // of int8 codes: (batch, rows, runs)
  Dtype dtype;
  int16_t roundsRandomly;
  int16_t bypassesCache;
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
  // Over all shards: its own length, and the other side's, which is the number of terms in a sum.
  float globalLength;
  float terms;
};

constexpr int32_t IN_ORDER = -1;

// Where two lists of byte offsets for Gather start among a Stack's. A list that would change no
// value's position is left out, and given as IN_ORDER.
struct Grouping {
  int32_t members;  // The first member of every group, then the second, each list padded to 8.
  int32_t owners;   // For each value that takes a factor from a group, that group.
};

// Whole matrices that lie in the buffer together, as one unit of work.
struct Stack {
  int32_t matrices;
  int32_t tileFloats;  // The size of each of three buffers for their elements,
  int32_t sideFloats;  // and of four for the values of their rows, columns and means.
  int32_t offsetCount;
  int64_t offsets;         // a place
  int32_t hasStridedRows;  // Whether its pitch is one that a Tile may have.
  // In CPU debug mode, the vendor's Gather for A2/A3 wants a block of its source for each repeat.
  // So the buffer of the scales, from which it reads, is this much longer.
  int32_t spareFloats;
  Grouping byRow;     // of elements, unless the rows are strided
  Grouping byCol;     // of elements, unless there is just one matrix
  Grouping byMatrix;  // Its members are rows, and columns take its factors.
};

// Weights or gradients of the shape (outputs, channels, positions) that lie in memory as (outputs,
// positions, channels). Their Array is a contiguous copy in the workspace.
struct ChannelsLast {
  uint64_t param;  // 0 if the weights are contiguous
  int64_t channels;
  int32_t positions;
  // A unit of work is several whole outputs, or some channels of one.
  int32_t unitOutputs;
  int64_t unitChannels;
  // The places of a unit's indices for Gather, in each direction.
  int64_t toContiguous;
  int64_t toChannelsLast;
};

// One parameter's part in every step.
struct Job {
  Array param;
  Array grad;  // Its address is 0, unless it is a copy.
  Array momentum;
  int64_t batch;
  Side rows;
  Side cols;
  // A sweep's unit of work is a block of one matrix.
  int64_t blockRows;
  int64_t panelCols;
  Stack stack;
  ChannelsLast channelsLast;

  uint64_t scaledColSums;  // (batch, cols.parts, cols): sums of (g * NormScale)^2 / row moment
  uint64_t gradMean;       // (batch): the mean of the new row moments
  uint64_t resTotal;       // (batch): ApplyCamePart4's sum_u_rc
  uint64_t resRowTotal;    // (batch): ApplyCamePart4's sum_r
  uint64_t normTerms;      // (normTermCount, NORM_TERM_FLOATS)
  int64_t normTermCount;
  uint64_t norm;  // A shard's squared norm of the update, as it is and times 2^-128; or 0.
  uint64_t noiseKey;

  int32_t pitch;  // From one row to the next in the buffer.
  int16_t isFactored;
  int16_t readsGradientTwice;  // No block holds whole rows, so sweep 1 cannot know their moments.
  int32_t skipsNonfinite;
  float inverseRootSize;  // 1 / sqrt(the elements of all shards)
  float ownRows;          // This shard's rows,
  float colShare;         // and its share of the columns.
};

// A group's numbers for one step: a row of COLUMNS in optim/engines/_step_arrays.py.
struct Numbers {
  float lr, weightDecay, clipThreshold;
  float beta1, beta2, beta3;
  float gain1, gain2, gain3;  // 1 - beta, worked out in float64
  float gradEps, residualEps;
  float logBeta1, logBeta3;
  float biasCorrection;  // 0 or 1
  float direction;       // -1 to maximize, else 1
  float unused;
};

// What follows from a parameter's norm and count. The later stages read this, and not the count,
// which has been raised by then.
struct Decision {
  float clipScale;  // of the update
  float rate;       // lr, with bias correction
  int32_t skips;    // Whether the parameter and its state are left alone.
  int32_t flushesMomentum;
  uint64_t noiseKey;
};

// The addresses of the arrays that change from step to step.
struct StepArrays {
  uint64_t gradients;  // For each job, its gradient's address, or 0 if it does not step.
  uint64_t numbers;    // Numbers for each group
  uint64_t steps;      // For each job, an int64 that the kernel raises if it steps,
  uint64_t skips;      // and one that it raises if it is skipped.
};

// The table starts with this. A Job for each parameter follows.
struct Header {
  StepArrays arrays;
  uint64_t decisions;     // A Decision for each job, in the workspace
  int64_t roundingWords;  // the place of a RoundingWords
};

constexpr int32_t NOISE_WORDS = 3072;

// The constants of random rounding.
struct RoundingWords {
  uint32_t bfloat16Bits[8];     // 0xFFFF0000
  uint32_t signAndExponent[8];  // 0xFF800000
  uint32_t noise[NOISE_WORDS];  // Different odd numbers below 2^16, in no order.
};

// What the units of a work item are.
enum class Units : int32_t {
  TENSORS,   // There is just one.
  MATRICES,  // of a batch
  STACKS,
  BLOCKS,  // numbered by matrix, then by rows, then by panel
  ROWS,    // chunks of them, numbered by matrix first
  COLS,    // likewise; or chunks of a vector
  PARAM,   // parts of channels-last weights
  GRAD,    // or of such a gradient
};

// A range of units of one stage of one job. The items of a core form a list.
struct WorkItem {
  int32_t job;
  int32_t group;
  Stage stage;
  Units units;
  int64_t first;
  int64_t count;
  int64_t next;  // a place; 0 after the last
};

}  // namespace came

#endif  // CAME_STEP_TABLE_H
