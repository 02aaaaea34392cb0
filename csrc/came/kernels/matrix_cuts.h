// How a team divides a sweep over one matrix, and puts the parts' sums together in a fixed order.
#pragma once

#include "kernels/matrix_sweeps.h"

namespace basalt::BASALT_ISA {

// Blocks of whole rows. Each has two rows of scratch for its column sums.
class RowBlocks {
 public:
  RowBlocks(const Job& job, float* scratch, Team team)
      : job_(job), scratch_(scratch), team_(team) {}

  // Calls body(block, index) for each block, and waits for the team.
  template <class Body>
  void sweep(bool backwards, float* row_sums, Body body) const {
    team_.for_each(job_.blocks, backwards, [&](int64_t index) {
      const Range rows = piece(index, job_.block_size, job_.rows);
      body(Block{rows, job_.cols, job_.cols, cleared_col_sums(index, 0), row_sums, false}, index);
    });
  }

  float* cleared_col_sums(int64_t block, int which) const {
    return cleared(col_sums(block, which), job_.pitch);
  }

  // Adds this thread's columns of all blocks' sums, in the order of the blocks.
  void add_col_sums(int which, float factor, float* out) const {
    const int64_t blocks = job_.blocks, stride = 2 * job_.pitch;
    const float* first = col_sums(0, which);
    const auto add = [&](int64_t count) BASALT_LAMBDA {
      for_vectors(team_.share(job_.cols, kLineFloats), [&](int64_t j, auto lanes) BASALT_LAMBDA {
        Floats sum = zeros();
        for (int64_t block = 0; block < count; ++block)
          sum = sum + splat(factor) * load(first + block * stride + j);
        store(out + j, sum, lanes);
      });
    };
    // A matrix of few rows would spend longer starting the inner loop than in it.
    blocks == 1 ? add(1) : add(blocks);
  }

  // Two more rows of scratch, for values that all blocks read.
  float* shared_row(int which) const { return col_sums(job_.blocks, which); }

 private:
  float* col_sums(int64_t block, int which) const {
    return scratch_ + (2 * block + which) * job_.pitch;
  }

  const Job& job_;
  float* const scratch_;
  const Team team_;
};

// A matrix of one block but many columns goes segment by segment, so that threads can share it and
// what is kept for each column stays in the cache. The sums are those of the one block.
class ColumnSegments {
 public:
  ColumnSegments(const Job& job, float* scratch, Team team)
      : job_(job), scratch_(scratch), team_(team) {}

  // Calls body(block, first column) for each segment, and waits for the team. row_sums may be null.
  template <class Body>
  void sweep(float* row_sums, float* col_sums, Body body) const {
    team_.for_each(job_.segments, /*backwards=*/false, [&](int64_t index) {
      const Range cols = piece(index, kSegmentCols, job_.cols);
      alignas(kLineBytes) float sums[kSegmentCols] = {};
      body(Block{{0, job_.rows},
                 cols.size(),
                 job_.cols,
                 sums,
                 row_sums ? octets(index) : nullptr,
                 true},
           cols.begin);
      __builtin_memcpy(col_sums + cols.begin, sums, size_t(cols.size()) * sizeof(float));
    });
    const Range rows = team_.share(row_sums ? job_.rows : 0);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      Octet sum{};
      for (int64_t index = 0; index < job_.segments; ++index)
        sum = sum + read<Octet>(octets(index) + row * kOctet);
      row_sums[row] = total<float>(sum);
    }
    team_.barrier();
  }

 private:
  float* octets(int64_t segment) const { return scratch_ + segment * job_.rows * kOctet; }

  const Job& job_;
  float* const scratch_;
  const Team team_;
};

}  // namespace basalt::BASALT_ISA
