// Sweeps the rows of a narrow matrix as one flat array, so that no lane is idle.
#pragma once

#include "simd/vector.h"

namespace basalt::BASALT_ISA {

// A value for each column, repeated so that a vector may start at any column.
class RepeatedCols {
 public:
  // `values` must be padded to whole vectors. Each copy overwrites the padding of the one before.
  RepeatedCols(const float* values, int cols) {
    for (int at = 0; at < cols + kLanes; at += cols) {
      for (int col = 0; col < cols; col += kLanes) store(values_ + at + col, load(values + col));
    }
  }

  BASALT_INLINE Floats from(int col) const { return load(values_ + col); }

 private:
  float values_[2 * kNarrowCols + kLanes];
};

class NarrowRows {
 public:
  explicit NarrowRows(int cols)
      : cols_(cols),
        col_step_(kLanes % cols),
        first_rows_(lane_numbers() * splat_word(inverse(cols))),
        row_step_(splat_word(kLanes * inverse(cols))) {}

  int cols() const { return cols_; }

  // Calls body(index, row of each lane, column of the first lane, lanes) for each vector of a group
  // of at most kLanes rows. Indices and rows count from the group's start.
  template <class Body>
  BASALT_INLINE void for_group(int rows, Body body) const {
    Words lane_rows = first_rows_;
    int col = 0;
    for_vectors({0, rows * cols_}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
      body(at, lane_rows >> 16, col, lanes);
      lane_rows = lane_rows + row_step_;
      col += col + col_step_ < cols_ ? col_step_ : col_step_ - cols_;
    });
  }

 private:
  // 2^16 / cols, rounded up: enough to divide the indices of one group exactly.
  static uint32_t inverse(int cols) { return (0xffff + uint32_t(cols)) / uint32_t(cols); }

  int cols_, col_step_;
  Words first_rows_, row_step_;
};

}  // namespace basalt::BASALT_ISA
