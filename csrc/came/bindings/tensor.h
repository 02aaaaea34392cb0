// What a torch tensor on any device says about itself, read without linking to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include "bindings/dlpack.h"

namespace basalt {

// Whether the object is a tensor whose class has no operators of its own.
bool has_plain_type(pybind11::handle object);

// Whether torch has noted a negation of the tensor that it has yet to carry out.
bool is_negated(pybind11::handle tensor);

// Fills `out`, and returns the object that keeps what it points to alive. Returns null for a tensor
// that DLPack cannot describe, such as a sparse one.
pybind11::object describe(pybind11::handle tensor, dlpack::Tensor& out);

// Whether a tensor that has elements has no memory for them.
bool is_freed(pybind11::handle tensor, const dlpack::Tensor& described);

}  // namespace basalt
