// The stages between the sweeps. They add up the blocks' sums, and turn those into the new state of
// rows and columns and into the scales for the next sweep.
#ifndef CAME_STEP_FACTORS_H
#define CAME_STEP_FACTORS_H

#include "came_step_decision.h"
#include "came_step_formula.h"

namespace came {

class FactorStages {
 public:
  __aicore__ inline FactorStages(Task& task, const WorkItem& item)
      : task_(task),
        job_(task.job),
        numbers_(task.numbers),
        stage_(item.stage),
        units_(item.units),
        side_(units_ == Units::ROWS ? job_.rows : job_.cols) {
    InitQueue(parts_, 2, PART_FLOATS);
    InitQueue(in_, 3, FACTOR_CHUNK);
    InitQueue(out_, 2, FACTOR_CHUNK);
    x_ = NewStaggeredFloats(FACTOR_CHUNK);
    y_ = NewFloats(FACTOR_CHUNK);
    scratch_ = NewFloats(SCRATCH_FLOATS);
  }

  __aicore__ inline void Run(int64_t unit) {
    const bool isGradient = stage_ == Stage::ADD_GRADIENT_SUMS;
    if (stage_ == Stage::ADD_NORMS || stage_ == Stage::CLIP) {
      FindNorm();
    } else if (units_ == Units::MATRICES) {
      isGradient ? GradientMean(unit) : ResidualTotals(unit);
    } else if (stage_ == Stage::COLUMN_NORMS) {
      ColumnNorms(ChunkOf(unit), unit);
    } else if (stage_ == Stage::SECOND_MOMENTS) {
      SecondMoments(ChunkOf(unit));
    } else if (stage_ == Stage::INSTABILITY) {
      StepInstability(ChunkOf(unit));
    } else {
      AddSums(isGradient ? side_.gradSums : side_.resSums,
              isGradient ? side_.gradParts : side_.resParts, ChunkOf(unit));
    }
  }

 private:
  static constexpr int32_t PART_FLOATS = 12288;

  // Some rows or columns of one matrix.
  struct Chunk {
    int64_t matrix;
    int64_t start;
    int64_t index;  // of the first, among those of all matrices
    int32_t count;
  };

  __aicore__ inline Chunk ChunkOf(int64_t unit) const {
    const int64_t chunks = CeilDiv(side_.length, FACTOR_CHUNK);
    const int64_t matrix = unit / chunks;
    const int64_t start = unit % chunks * FACTOR_CHUNK;
    return Chunk{matrix, start, matrix * side_.length + start,
                 StepLength(start, side_.length, FACTOR_CHUNK)};
  }

  // dst = the sum of `parts` rows of `count` floats, which lie `stride` apart from `offset` on.
  __aicore__ inline void AddParts(const Floats& dst, uint64_t address, int64_t offset,
                                  int64_t parts, int64_t stride, int32_t count) {
    const Array array{address, 0, Dtype::FLOAT32, 0, 0};
    const int32_t pitch = RoundUp(count, BLOCK_FLOATS);
    const int32_t most = PART_FLOATS / pitch;
    ordered::Duplicate(dst, 0.0F, count);
    for (int64_t part = 0; part < parts; part += most) {
      const Tile tile{StepLength(part, parts, most), count, pitch};
      FetchTile(parts_, array, Window{tile, offset + part * stride, stride});
      Floats rows = parts_.DeQue<float>();
      FoldRows(rows, tile);
      ordered::Add(dst, dst, rows, count);
      parts_.FreeTensor(rows);
    }
  }

  __aicore__ inline void AddParts(const Floats& dst, uint64_t address, const Chunk& chunk) {
    AddParts(dst, address, chunk.matrix * side_.parts * side_.length + chunk.start, side_.parts,
             side_.length, chunk.count);
  }

  __aicore__ inline void AddSums(uint64_t sums, uint64_t parts, const Chunk& chunk) {
    const Floats out = out_.AllocTensor<float>();
    AddParts(out, parts, chunk);
    SendFloats(out_, out, sums, chunk.index, chunk.count);
  }

  // Adds gain times each of a matrix's `count` floats to total[0].
  __aicore__ inline void AddAll(const Floats& total, uint64_t address, int64_t matrix,
                                int64_t count, float gain) {
    for (int64_t start = 0; start < count; start += PART_FLOATS) {
      const int32_t length = StepLength(start, count, PART_FLOATS);
      Floats values = TakeFloats(parts_, address, matrix * count + start, length);
      ordered::Muls(values, values, gain, length);
      Sum(x_, values, length, scratch_);
      parts_.FreeTensor(values);
      ordered::Add(total, total, x_, 1);
    }
  }

  // This shard's share of the mean of the new row moments. It is linear in the rows' sums, so the
  // shares add up.
  __aicore__ inline void GradientMean(int64_t matrix) {
    const Side& rows = job_.rows;
    const Floats mean = out_.AllocTensor<float>();
    const float floor = numbers_.gain2 * numbers_.gradEps;
    ordered::Duplicate(mean, floor * job_.ownRows * job_.colShare, 1);
    AddAll(mean, rows.moment, matrix, rows.length, numbers_.beta2 * job_.colShare);
    AddAll(mean, rows.gradParts, matrix, rows.parts * rows.length, numbers_.gain2 / rows.terms);
    if (job_.skipsNonfinite != 0) {
      // These add 0, or NaN if a loaded state has a factor that is not finite.
      AddAll(mean, rows.instability, matrix, rows.length, 0.0F);
      AddAll(mean, job_.cols.instability, matrix, job_.cols.length, 0.0F);
    }
    ordered::Muls(mean, mean, 1 / rows.globalLength, 1);
    SendFloats(out_, mean, job_.gradMean, matrix, 1);
  }

  __aicore__ inline void ResidualTotals(int64_t matrix) {
    const Side& rows = job_.rows;
    const Floats total = AllocZeros(out_, 1);
    AddAll(total, rows.resParts, matrix, rows.parts * rows.length, 1.0F);
    SendFloats(out_, total, job_.resTotal, matrix, 1);
    const Floats rowTotal = AllocZeros(out_, 1);
    AddAll(rowTotal, rows.instability, matrix, rows.length, 1.0F);
    SendFloats(out_, rowTotal, job_.resRowTotal, matrix, 1);
  }

  // Gives a chunk's new second moments. `scales` gets what the gradient is multiplied by:
  // 1 / sqrt(R) for rows, and sqrt(mean(R) / C) for columns.
  __aicore__ inline void FindMoments(const Floats& moments, const Floats& scales,
                                     const Chunk& chunk) {
    Floats sums = TakeFloats(in_, side_.gradSums, chunk.index, chunk.count);
    Floats old = TakeFloats(in_, side_.moment, chunk.index, chunk.count);
    float numerator = 1.0F;
    if (units_ == Units::COLS) {
      Floats mean = TakeFloats(in_, job_.gradMean, chunk.matrix, 1);
      RootOfAnySize(mean, scratch_, 1);
      numerator = ReadResult(mean);
      Sync<HardEvent::S_MTE2>();
      in_.FreeTensor(mean);
    }
    BlendMoment(moments, sums, old, numbers_, side_, chunk.count);
    in_.FreeTensor(sums);
    in_.FreeTensor(old);
    InverseRoot(scales, numerator, moments, scratch_, chunk.count);
  }

  __aicore__ inline void ColumnNorms(const Chunk& chunk, int64_t unit) {
    const Floats lengths = out_.AllocTensor<float>();  // of the columns of the unclipped update
    AddParts(lengths, job_.scaledColSums, chunk);
    FindMoments(y_, x_, chunk);
    Root(lengths, lengths, chunk.count);
    ordered::Muls(lengths, lengths, 1 / NormScale(task_), chunk.count);
    ordered::Mul(x_, x_, lengths, chunk.count);
    MarkNonfinite(x_, y_, chunk.count);
    const Floats terms = lengths;
    ordered::Duplicate(terms, 0.0F, NORM_TERM_FLOATS);
    SquaredNorm(terms, x_, OneRow(chunk.count), y_, scratch_);
    SendFloats(out_, terms, job_.normTerms, unit * NORM_TERM_FLOATS, NORM_TERM_FLOATS);
  }

  // Only shards store the norm, to add it up with each other's before they decide.
  __aicore__ inline void FindNorm() {
    if (stage_ == Stage::CLIP && job_.norm != 0) {
      AddParts(x_, job_.norm, 0, 1, 2, 2);
    } else {
      AddParts(x_, job_.normTerms, 0, job_.normTermCount, NORM_TERM_FLOATS, NORM_TERM_FLOATS);
    }
    if (stage_ == Stage::CLIP) {
      Decide(task_, x_, scratch_);
    } else {
      SendCopy(out_, x_, job_.norm, 0, 2);
    }
  }

  __aicore__ inline void SecondMoments(const Chunk& chunk) {
    const Floats moments = out_.AllocTensor<float>();
    const Floats scales = out_.AllocTensor<float>();
    FindMoments(moments, scales, chunk);
    SendFloats(out_, moments, side_.moment, chunk.index, chunk.count);
    if (units_ == Units::COLS) {
      ordered::Muls(scales, scales, task_.decision.clipScale, chunk.count);
    }
    SendFloats(out_, scales, side_.scales, chunk.index, chunk.count);
  }

  // From here on these are ApplyCamePart4's own routines. It works out 1 - beta3 from a float32
  // beta3, which is off by 1.7e-4 at 0.9999.
  __aicore__ inline float OperatorGain() const { return 1.0F - numbers_.beta3; }

  // Turns sums of `terms` squared residuals into those that the operator takes, which make up for
  // its gain.
  __aicore__ inline void FinishResidualSums(const Floats& sums, float terms, int32_t count) const {
    ordered::Adds(sums, sums, terms * numbers_.residualEps, count);
    ordered::Muls(sums, sums, numbers_.gain3 / OperatorGain(), count);
  }

  // The operator's denominator, which is the mean of the rows' new instabilities.
  __aicore__ inline float InstabilityMean(int64_t matrix) {
    const Side& rows = job_.rows;
    Floats oldRowTotal = TakeFloats(parts_, job_.resRowTotal, matrix, 1);
    Floats total = TakeFloats(parts_, job_.resTotal, matrix, 1);
    FinishResidualSums(total, rows.globalLength * rows.terms, 1);
    Denominator(scratch_, oldRowTotal, total, numbers_.beta3, OperatorGain(), rows.globalLength,
                rows.terms, scratch_[BLOCK_FLOATS]);
    parts_.FreeTensor(oldRowTotal);
    parts_.FreeTensor(total);
    return ReadResult(scratch_);
  }

  // Stores the operator's r_out or c_out. The step's scales are lr / sqrt(r_out / mean) for rows,
  // and 1 / sqrt(c_out) for columns.
  __aicore__ inline void StepInstability(const Chunk& chunk) {
    const bool isRows = units_ == Units::ROWS;
    const int32_t count = chunk.count;
    Floats old = TakeFloats(in_, side_.instability, chunk.index, count);
    Floats sums = TakeFloats(in_, side_.resSums, chunk.index, count);
    const float mean = isRows ? InstabilityMean(chunk.matrix) : 1.0F;
    const Floats scales = out_.AllocTensor<float>();
    FinishResidualSums(sums, side_.terms, count);
    BlendFactor(scales, old, sums, numbers_.beta3, OperatorGain() / side_.terms, sums, count);
    in_.FreeTensor(old);
    in_.FreeTensor(sums);
    SendCopy(out_, scales, side_.instability, chunk.index, count);
    if (isRows) {
      ordered::Duplicate(scratch_, mean, count);
      Divide(scales, scales, scratch_, count);
    }
    DivideByRoot(scales, isRows ? task_.decision.rate : 1.0F, scratch_, count);
    SendFloats(out_, scales, side_.scales, chunk.index, count);
  }

  Task& task_;
  const Job& job_;
  const Numbers& numbers_;
  const Stage stage_;
  const Units units_;
  const Side& side_;
  InQueue parts_, in_;
  OutQueue out_;
  Floats x_, y_, scratch_;
};

}  // namespace came

#endif  // CAME_STEP_FACTORS_H
