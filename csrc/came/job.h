// One parameter's part in a CAME step: its tensors, its options and how its work is cut.
#pragma once

#include "part4.h"
#include "types.h"

namespace basalt {

struct Options {
  double lr, weight_decay, clip_threshold;
  double beta1, beta2, beta3;
  double grad_eps, residual_eps;
  bool maximize, stochastic_rounding;
  bool skip_nonfinite;  // leave a parameter untouched if its step would not be finite
};

// A step in the pieces between which shards must add up their sums. The first two change nothing
// but the sums, so a step can still be called off after them.
enum class Phase {
  kGradientSums,  // sweep 1: row and column sums of the squared gradient
  kUpdateNorm,    // the squared norm of the unclipped update
  kMomentum,      // sweep 2: second moments, momentum, and the sums of the squared residual
  kParameter,     // sweep 3: ApplyCamePart4
};

constexpr Phase kPhases[] = {Phase::kGradientSums, Phase::kUpdateNorm, Phase::kMomentum,
                             Phase::kParameter};

enum class Kind {
  kVector,   // not factored; held as one row
  kLines,    // a batch of short matrices with one row or one column, swept flat
  kFilters,  // a batch of tiny matrices, one to a lane
  kSmall,    // a batch of small matrices, several to a chunk, swept along their rows
  kThin,     // a batch of matrices with one column or a few rows, swept along the long side
  kMatrix,   // a batch of matrices, each swept along its rows
};

// The most elements, and the longest side, of a matrix that takes only one lane.
constexpr int kMaxFilterSize = 400, kMaxFilterSide = 128;

// The most elements of a small matrix, and the most columns of any matrix that goes in chunks.
constexpr int kMaxSmallSize = 4096, kMaxChunkCols = 512;

// The most elements of a chunk.
constexpr int kMaxChunkSize = kLineFloats * kMaxFilterSize;
static_assert(kMaxChunkSize >= kMaxSmallSize);

// The most rows of a thin matrix that is not one column.
constexpr int kMaxThinRows = 3;

// A long row is summed in segments of this many columns, to keep the rounding error small.
constexpr int64_t kSegmentCols = 4096;
static_assert(kSegmentCols % kScaleCols == 0);

// What shards add up between phases. Only matrices have more than the norm.
struct Sums {
  // The squared norm can pass float32's range, which is all that some devices can send. So it
  // travels twice: as it is, and scaled by 2^-128.
  float* norm;
  float *grad_rows, *grad_cols;
  float* grad_mean;  // for each matrix: the mean of its new exp_avg_sq_row
  float *res_rows, *res_cols;
  float *res_total, *res_row_total;  // for each matrix: the operator's sum_u_rc and sum_r
};

struct Job {
  Options options;
  uint64_t noise_key;  // tells the shards of one parameter apart; 0 for a whole tensor
  int64_t steps_taken;
  int64_t batch, rows, cols;  // of this shard
  int64_t global_rows, global_cols, global_size;
  bool shares_matrices;  // other shards hold other rows or columns of the same matrices
  Data param, grad, exp_avg;
  // A tensor of shape (outputs, channels, positions) is channels-last if it lies in memory as
  // (outputs, positions, channels). The state never is.
  bool param_channels_last, grad_channels_last;
  int64_t channels, positions;
  float* exp_avg_scale;                        // for int8 momentum: (batch, rows, scales_per_row())
  float *sq_row, *sq_col, *res_row, *res_col;  // a vector has its exp_avg_sq in sq_col

  // The plan. It follows from the shape alone, so that threads cannot change the order of a sum.
  Kind kind;
  int64_t blocks;      // of one matrix; or of the whole tensor, if it goes in chunks
  int64_t block_size;  // in rows, records or positions along a thin matrix
  int64_t chunk_size;  // in records: the elements of a vector, or the matrices of a batch
  int64_t segments;    // more than one if a short, wide matrix is cut by columns instead
  int64_t pitch;       // cols, padded to whole cache lines

  Data next_grad;  // of the job that this thread takes next, if that is known

  // Memory that lasts through the step.
  Sums sums;
  float* scaled_col_sums;  // for each column: the mean over blocks of (g * row scale)^2, scaled up
  double* norms;           // one term for each matrix, or for each block of chunks
  void *staged_param, *staged_grad;  // room for contiguous copies, or null where none is needed

  BASALT_INLINE int64_t size() const { return batch * rows * cols; }
  BASALT_INLINE int64_t record_size() const { return kind == Kind::kVector ? 1 : rows * cols; }
  BASALT_INLINE int64_t scales_per_row() const { return ceil_div(cols, kScaleCols); }
  BASALT_INLINE int64_t thin_lines() const { return cols == 1 ? 1 : rows; }
  BASALT_INLINE bool goes_by_matrix() const { return kind == Kind::kMatrix || kind == Kind::kThin; }
  BASALT_INLINE int64_t norm_terms() const { return goes_by_matrix() ? batch : blocks; }
  BASALT_INLINE bool skipped() const {
    if (!options.skip_nonfinite) return false;
    // Below this bound on the clipped update's squared norm, the residual's sums cannot overflow.
    constexpr double kBound = 0x1p120;
    const double norm = double(sums.norm[1]) * 0x1p128;
    const double clipped = options.clip_threshold * options.clip_threshold * double(global_size);
    return !__builtin_isfinite(norm) || !(norm < kBound || clipped < kBound);
  }

  // Where no other shard has part of a matrix, only the norm is needed from outside. Then two
  // passes do, each with two phases for one matrix or chunk after the other, while that is in the
  // cache.
  BASALT_INLINE bool pairs_phases() const {
    return kind != Kind::kMatrix || (batch > 1 && !shares_matrices);
  }

  // The phase in which the work of another is done.
  BASALT_INLINE Phase runs_in(Phase phase) const {
    if (!pairs_phases()) return phase;
    return phase <= Phase::kUpdateNorm ? Phase::kUpdateNorm : Phase::kMomentum;
  }

  // A team splits a long batch by matrices, and each matrix of a short one by rows.
  BASALT_INLINE bool splits_by_matrix(int threads) const { return batch >= 4 * threads; }

  // Floats that the work on one matrix needs within a phase.
  BASALT_INLINE int64_t matrix_scratch() const {
    if (kind == Kind::kThin) return blocks * kLineFloats;
    const int64_t sweeps = segments > 1 ? segments * rows * kOctet : (2 * blocks + 2) * pitch;
    return larger(round_up(sweeps, kLineFloats), Part4Tables::floats(rows, cols));
  }

  // Floats that each thread needs for itself: a narrow matrix keeps a block's squares there.
  BASALT_INLINE int64_t thread_scratch() const {
    return kind == Kind::kMatrix && cols < kNarrowCols
               ? round_up(block_size, kLineFloats) * cols + kLineFloats
               : 0;
  }
};

}  // namespace basalt
