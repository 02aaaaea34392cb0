// The part of the kernel's table that is not records: the lists for Gather, and the words of random
// rounding. Tensors of one shape share their lists.
#ifndef CAME_STEP_CONSTANTS_H
#define CAME_STEP_CONSTANTS_H

#include <array>
#include <map>
#include <vector>

#include "came_step_tensor.h"

namespace came {

// Matrices that lie one below the other in the buffer.
struct StackShape {
  int64_t matrices, rows, cols, pitch;
  bool hasStridedRows;
  bool hasCodes;

  // Whether the buffers of the kernel's StackStages have room for them.
  bool Fits() const;
};

class TableConstants {
 public:
  // The constants start at this place in the table, with a RoundingWords.
  explicit TableConstants(int64_t place);

  Stack StackOf(const StackShape& shape);
  // All but its `param`.
  ChannelsLast ChannelsLastOf(const StepTensor& tensor);

  const std::vector<uint32_t>& Words() const { return words_; }

 private:
  // Gives the place of the words.
  int64_t Append(const std::vector<uint32_t>& words);

  int64_t place_;
  std::vector<uint32_t> words_;
  std::map<std::array<int64_t, 4>, Stack> stacks_;
  std::map<std::array<int64_t, 3>, std::array<int64_t, 2>> transposes_;
};

}  // namespace came

#endif  // CAME_STEP_CONSTANTS_H
