// Reads NumPy arrays and torch tensors in place, without linking to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <vector>

#include "types.h"

namespace basalt {

enum class Order { kContiguous, kChannelsLast, kOther };

// A host array of one of our dtypes. `shape` lives as long as the Views it came from.
struct View {
  Data data;
  int rank;
  const int64_t* shape;
  int64_t size;
  Order order;
};

// Keeps the memory of every view that it has made alive, also while the GIL is released.
class Views {
 public:
  // Gives nothing unless the object is a tensor whose values lie in the host's memory.
  std::optional<View> of_tensor(pybind11::handle tensor);

  // These take contiguous floating-point arrays and tensors. For anything else they throw
  // TypeError or ValueError, naming the argument.
  View any(pybind11::handle array, const char* name, bool writable);
  Data sized(pybind11::handle array, const char* name, bool writable, int64_t size);
  const float* unaligned_floats(pybind11::handle array, const char* name, int64_t size);

 private:
  std::vector<pybind11::object> owners_;
};

}  // namespace basalt
