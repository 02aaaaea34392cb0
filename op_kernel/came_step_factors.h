// The stages between the sweeps. They add up the blocks' sums, and turn those into the new state of
// rows and columns and into the scales for the next sweep.
#ifndef CAME_STEP_FACTORS_H
#define CAME_STEP_FACTORS_H

#include "came_step_formula.h"
#include "came_step_memory.h"

namespace came {

class FactorStages {
 public:
  __aicore__ inline explicit FactorStages(Stage stage) : stage_(stage) {
    InitQueue(parts_, 2, PART_FLOATS);
    InitQueue(in_, 3, FACTOR_CHUNK);
    InitQueue(out_, 2, FACTOR_CHUNK);
    x_ = NewFloats(FACTOR_CHUNK);
    y_ = NewFloats(FACTOR_CHUNK);
    scratch_ = NewFloats(SCRATCH_FLOATS);
  }

  __aicore__ inline void Run(const Job& job, const Clip& clip, Units units, int64_t unit) {
    const bool isRows = units == Units::ROWS;
    const Side& side = isRows ? job.rows : job.cols;
    if (stage_ == Stage::ADD_GRADIENT_SUMS && units == Units::MATRICES) {
      GradientMean(job, unit);
    } else if (stage_ == Stage::ADD_GRADIENT_SUMS) {
      AddSums(side.gradSums, side.gradParts, ChunkOf(side, unit));
    } else if (stage_ == Stage::COLUMN_NORMS) {
      ColumnNorms(job, ChunkOf(side, unit), unit);
    } else if (stage_ == Stage::ADD_NORMS) {
      AddNorms(job);
    } else if (stage_ == Stage::CLIP) {
      StoreDecision(job);
    } else if (stage_ == Stage::SECOND_MOMENTS) {
      SecondMoments(job, ChunkOf(side, unit), isRows, clip.scale);
    } else if (stage_ == Stage::ADD_RESIDUAL_SUMS && units == Units::MATRICES) {
      ResidualTotals(job, unit);
    } else if (stage_ == Stage::ADD_RESIDUAL_SUMS) {
      AddSums(side.resSums, side.resParts, ChunkOf(side, unit));
    } else {
      Instability(job, ChunkOf(side, unit), isRows);
    }
  }

 private:
  static constexpr int32_t PART_FLOATS = 16384;

  // Some rows or columns of one matrix.
  struct Chunk {
    const Side& side;
    int64_t matrix;
    int64_t start;
    int64_t index;  // of the first, among those of all matrices
    int32_t count;
  };

  __aicore__ inline static Chunk ChunkOf(const Side& side, int64_t unit) {
    const int64_t chunks = CeilDiv(side.length, FACTOR_CHUNK);
    const int64_t matrix = unit / chunks;
    const int64_t start = unit % chunks * FACTOR_CHUNK;
    return Chunk{side, matrix, start, matrix * side.length + start,
                 StepLength(start, side.length, FACTOR_CHUNK)};
  }

  // dst = the sum of `parts` rows of `count` floats, which lie `stride` apart from `offset` on.
  __aicore__ inline void AddParts(const Floats& dst, uint64_t address, int64_t offset,
                                  int64_t parts, int64_t stride, int32_t count) {
    const Array array{address, Dtype::FLOAT32, 0, 0, 0};
    const int32_t pitch = CeilDiv(count, BLOCK_FLOATS) * BLOCK_FLOATS;
    const int32_t most = PART_FLOATS / pitch;
    ordered::Duplicate(dst, 0.0F, count);
    for (int64_t part = 0; part < parts; part += most) {
      const Tile tile{StepLength(part, parts, most), count, pitch};
      FetchTile(parts_, array, Window{tile, offset + part * stride, stride});
      Floats rows = parts_.DeQue<float>();
      AddCols(dst, rows, tile);
      parts_.FreeTensor(rows);
    }
  }

  __aicore__ inline void AddParts(const Floats& dst, uint64_t address, const Chunk& chunk) {
    const Side& side = chunk.side;
    AddParts(dst, address, chunk.matrix * side.parts * side.length + chunk.start, side.parts,
             side.length, chunk.count);
  }

  __aicore__ inline void AddSums(uint64_t sums, uint64_t parts, const Chunk& chunk) {
    const Floats out = out_.AllocTensor<float>();
    AddParts(out, parts, chunk);
    SendFloats(out_, out, sums, chunk.index, chunk.count);
  }

  // Adds gain times each of a matrix's `count` floats to total[0].
  __aicore__ inline void AddAll(const Floats& total, uint64_t address, int64_t matrix,
                                int64_t count, float gain) {
    for (int64_t start = 0; start < count; start += MAX_PANEL_COLS) {
      const int32_t length = StepLength(start, count, MAX_PANEL_COLS);
      Floats values = TakeFloats(parts_, address, matrix * count + start, length);
      ordered::Muls(values, values, gain, length);
      Sum(x_, values, length, scratch_);
      parts_.FreeTensor(values);
      ordered::Add(total, total, x_, 1);
    }
  }

  // This shard's share of the mean of the new row moments. It is linear in the rows' sums, so the
  // shares add up.
  __aicore__ inline void GradientMean(const Job& job, int64_t matrix) {
    const Side& rows = job.rows;
    const Floats mean = out_.AllocTensor<float>();
    ordered::Duplicate(mean, job.meanFloor, 1);
    AddAll(mean, rows.moment, matrix, rows.length, job.oldRowsGain);
    AddAll(mean, rows.gradParts, matrix, rows.parts * rows.length, rows.momentGain);
    if (job.skipsNonfinite != 0) {
      // These add 0, or NaN if a loaded state has a factor that is not finite.
      AddAll(mean, rows.instability, matrix, rows.length, 0.0F);
      AddAll(mean, job.cols.instability, matrix, job.cols.length, 0.0F);
    }
    ordered::Muls(mean, mean, job.inverseRows, 1);
    SendFloats(out_, mean, job.gradMean, matrix, 1);
  }

  __aicore__ inline void ResidualTotals(const Job& job, int64_t matrix) {
    const Side& rows = job.rows;
    const Floats total = AllocZeros(out_, 1);
    AddAll(total, rows.resParts, matrix, rows.parts * rows.length, 1.0F);
    SendFloats(out_, total, job.resTotal, matrix, 1);
    const Floats rowTotal = AllocZeros(out_, 1);
    AddAll(rowTotal, rows.instability, matrix, rows.length, 1.0F);
    SendFloats(out_, rowTotal, job.resRowTotal, matrix, 1);
  }

  // Gives a chunk's new second moments, in a tensor that the caller must free. x_ gets what the
  // gradient is multiplied by: 1 / sqrt(R) for rows, sqrt(mean(R) / C) for columns.
  __aicore__ inline Floats MomentsAndScales(const Job& job, const Chunk& chunk, bool isRows) {
    const Floats moments = TakeFloats(in_, chunk.side.gradSums, chunk.index, chunk.count);
    Floats old = TakeFloats(in_, chunk.side.moment, chunk.index, chunk.count);
    float numerator = 1.0F;
    if (!isRows) {
      Floats mean = TakeFloats(in_, job.gradMean, chunk.matrix, 1);
      Root(x_, mean, 1);
      in_.FreeTensor(mean);
      numerator = ReadResult(x_);
    }
    BlendMoment(moments, old, job, chunk.side, chunk.count);
    in_.FreeTensor(old);
    InverseRoot(x_, numerator, moments, scratch_, chunk.count);
    return moments;
  }

  __aicore__ inline void ColumnNorms(const Job& job, const Chunk& chunk, int64_t unit) {
    const Floats lengths = y_;  // of the columns of the unclipped update
    AddParts(lengths, job.colWeights, chunk);
    Root(lengths, lengths, chunk.count);
    ordered::Muls(lengths, lengths, job.inverseWeightScale, chunk.count);
    Floats moments = MomentsAndScales(job, chunk, false);
    ordered::Mul(lengths, lengths, x_, chunk.count);
    MarkOverflow(lengths, moments, x_, chunk.count);
    in_.FreeTensor(moments);
    const Floats terms = AllocZeros(out_, NORM_TERM_FLOATS);
    SquaredNorm(terms, lengths, x_, scratch_, chunk.count);
    SendFloats(out_, terms, job.normTerms, unit * NORM_TERM_FLOATS, NORM_TERM_FLOATS);
  }

  __aicore__ inline void AddNorms(const Job& job) {
    const Floats norm = out_.AllocTensor<float>();
    AddParts(norm, job.normTerms, 0, job.normTermCount, NORM_TERM_FLOATS, NORM_TERM_FLOATS);
    SendFloats(out_, norm, job.norm, 0, 2);
  }

  __aicore__ inline void StoreDecision(const Job& job) {
    Floats norm = TakeFloats(in_, job.norm, 0, 2);
    ordered::Muls(x_, norm, 1.0F, 2);
    in_.FreeTensor(norm);
    StoreClip(out_, DecideClip(x_, job, scratch_), job);
  }

  __aicore__ inline void SecondMoments(const Job& job, const Chunk& chunk, bool isRows,
                                       float clipScale) {
    Floats moments = MomentsAndScales(job, chunk, isRows);
    StoreFloats(out_, moments, chunk.side.moment, chunk.index, chunk.count);
    in_.FreeTensor(moments);
    const Floats scales = out_.AllocTensor<float>();
    ordered::Muls(scales, x_, isRows ? 1.0F : clipScale, chunk.count);
    SendFloats(out_, scales, chunk.side.scales, chunk.index, chunk.count);
  }

  __aicore__ inline void Instability(const Job& job, const Chunk& chunk, bool isRows) {
    const Side& side = chunk.side;
    Floats factors = TakeFloats(in_, side.instability, chunk.index, chunk.count);
    Floats sums = TakeFloats(in_, side.resSums, chunk.index, chunk.count);
    BlendInstability(factors, sums, job, side, chunk.count);
    in_.FreeTensor(sums);
    StoreFloats(out_, factors, side.instability, chunk.index, chunk.count);
    if (isRows) {
      Floats oldRowTotal = TakeFloats(in_, job.resRowTotal, chunk.matrix, 1);
      Floats total = TakeFloats(in_, job.resTotal, chunk.matrix, 1);
      const float mean = InstabilityMean(oldRowTotal, total, job, scratch_);
      in_.FreeTensor(oldRowTotal);
      in_.FreeTensor(total);
      RowSteps(factors, mean, job, scratch_, chunk.count);
    } else {
      DivideByRoot(factors, 1.0F, scratch_, chunk.count);
    }
    StoreFloats(out_, factors, side.scales, chunk.index, chunk.count);
    in_.FreeTensor(factors);
  }

  const Stage stage_;
  InQueue parts_, in_;
  OutQueue out_;
  Floats x_, y_, scratch_;
};

}  // namespace came

#endif  // CAME_STEP_FACTORS_H
