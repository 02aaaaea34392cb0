// Sums and products along the rows and columns of all matrices of a Stack at once.
//
// The matrices lie one below the other, as a single tile. Their sides are one array: a value for
// each row, then for each column, then for each matrix. Strided calls serve whatever starts on
// blocks. For the rest, Gather brings the terms of each sum below each other, or gives each element
// its factor.
#ifndef CAME_STEP_STACK_AXES_H
#define CAME_STEP_STACK_AXES_H

#include "came_step_task.h"

namespace came {

class StackAxes {
 public:
  __aicore__ inline StackAxes(const Task& task, const Floats& scratch)
      : stack_(task.job.stack),
        offsets_(task.table + stack_.offsets, stack_.offsetCount),
        scratch_(scratch),
        rows_(task.job.rows.length),
        cols_(task.job.cols.length),
        tile_{stack_.matrices * rows_, cols_, task.job.pitch} {}

  // Where the columns' and the matrices' values start in the sides, and where they end.
  __aicore__ inline int32_t ColsAt() const { return RoundUp(tile_.rows, BLOCK_FLOATS); }
  __aicore__ inline int32_t MeansAt() const {
    return ColsAt() + RoundUp(stack_.matrices * cols_, BLOCK_FLOATS);
  }
  __aicore__ inline int32_t End() const { return MeansAt() + stack_.matrices; }

  // Gives each row and each column the gain times its mean of x^2.
  __aicore__ inline void MeanSquares(const Floats& sides, float gain, const Floats& x,
                                     const Job& job, const Floats& work) const {
    if (RowsAreStrided()) {
      ordered::Mul(work, x, x, tile_.Count());
      SumRows(sides, work, tile_, scratch_);
      ordered::Muls(sides, sides, gain / job.rows.terms, tile_.rows);
    } else {
      SumSquares(sides, gain / job.rows.terms, x, stack_.byRow, cols_, tile_.rows, work);
    }
    if (IsSingle()) {
      SumCols(sides[ColsAt()], gain / job.cols.terms, work, tile_);
    } else {
      SumSquares(sides[ColsAt()], gain / job.cols.terms, x, stack_.byCol, rows_,
                 stack_.matrices * cols_, work);
    }
  }

  // Gives each matrix the mean of its rows' values.
  __aicore__ inline void AverageRows(const Floats& sides, const Job& job,
                                     const Floats& work) const {
    const float gain = 1 / job.rows.globalLength;
    if (IsSingle()) {
      ordered::Muls(work, sides, gain, rows_);
      Sum(sides[MeansAt()], work, rows_, scratch_);
    } else {
      const Tile members = MembersOf(rows_, stack_.matrices);
      const Floats terms = Pick(work, sides, stack_.byMatrix.members, members.Count());
      ordered::Muls(work, terms, gain, members.Count());
      SumCols(sides[MeansAt()], 1.0F, work, members);
    }
  }

  // Multiplies each element by its row's value, and then by its column's and its matrix's.
  __aicore__ inline void Scale(const Floats& x, const Floats& sides, const Floats& work) const {
    const int32_t count = tile_.Count();
    if (RowsAreStrided()) {
      ScaleRows(x, x, tile_.pitch, sides, tile_, scratch_);
    } else {
      ordered::Mul(x, x, Pick(work, sides, stack_.byRow.owners, count), count);
    }
    const Floats cols = sides[ColsAt()];
    if (IsSingle()) {
      ordered::Muls(cols, cols, ReadResult(sides[MeansAt()]), cols_);
      ScaleCols(x, cols, tile_);
    } else {
      const int32_t colCount = stack_.matrices * cols_;
      ordered::Mul(cols, cols, Pick(work, sides[MeansAt()], stack_.byMatrix.owners, colCount),
                   colCount);
      ordered::Mul(x, x, Pick(work, cols, stack_.byCol.owners, count), count);
    }
  }

 private:
  __aicore__ inline bool IsSingle() const { return stack_.matrices == 1; }
  __aicore__ inline bool RowsAreStrided() const { return stack_.hasStridedRows != 0; }

  // A tile with a row for each member of some groups, and a column for each group.
  __aicore__ inline static Tile MembersOf(int32_t members, int32_t groups) {
    return Tile{members, groups, RoundUp(groups, BLOCK_FLOATS)};
  }

  // Gives the values of x that a list of offsets names: in `room`, unless they are in order.
  __aicore__ inline Floats Pick(const Floats& room, const Floats& x, int32_t list,
                                int32_t count) const {
    if (list == IN_ORDER) {
      return x;
    }
    ordered::Gather(room, x, offsets_.From<uint32_t>(list), 0U, static_cast<uint32_t>(count));
    return room;
  }

  __aicore__ inline void SumSquares(const Floats& dst, float gain, const Floats& x,
                                    const Grouping& grouping, int32_t members, int32_t groups,
                                    const Floats& work) const {
    const Tile tile = MembersOf(members, groups);
    const Floats terms = Pick(work, x, grouping.members, tile.Count());
    ordered::Mul(work, terms, terms, tile.Count());
    SumCols(dst, gain, work, tile);
  }

  const Stack& stack_;
  Constants offsets_;
  const Floats scratch_;
  const int32_t rows_, cols_;
  const Tile tile_;
};

}  // namespace came

#endif  // CAME_STEP_STACK_AXES_H
