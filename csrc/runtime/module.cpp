// basalt_npu.runtime._native: initial weights and dropout masks from basalt's generator.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <string>

#include "common/extension.h"
#include "xorshift.h"

namespace py = pybind11;

namespace {

using Floats = py::array_t<float, py::array::c_style>;

template <class Value>
void fill(Floats& out, uint64_t seed, int threads, Value value) {
  if (threads < 1) {
    throw py::value_error("threads must be at least 1, got " + std::to_string(threads));
  }
  float* data = out.mutable_data();
  const int64_t count = out.size();
  py::gil_scoped_release release;
  basalt::xorshift::fill(seed, data, count, threads, value);
}

void uniform(Floats out, uint64_t seed, float scale, int threads) {
  fill(out, seed, threads, [scale](float u) { return (2.0f * u - 1.0f) * scale; });
}

void dropout_mask(Floats out, uint64_t seed, float probability, int threads) {
  const float kept = 1.0f / (1.0f - probability);
  fill(out, seed, threads, [=](float u) { return u >= probability ? kept : 0.0f; });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  basalt::import_host_settings();
  module.def("uniform", &uniform, py::arg("out").noconvert(), py::arg("seed"), py::arg("scale"),
             py::arg("threads"));
  module.def("dropout_mask", &dropout_mask, py::arg("out").noconvert(), py::arg("seed"),
             py::arg("probability"), py::arg("threads"));
}
