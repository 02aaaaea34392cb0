// basalt_npu._cpu: the operator and the optimizer's sweeps.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/extension.h"

namespace py = pybind11;

namespace basalt {
void bind_operator(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_signals(py::module_& module);
void bind_signature(py::module_& module);
}  // namespace basalt

PYBIND11_MODULE(_cpu, module) {
  basalt::bind_operator(module);
  basalt::bind_optimizer(module);
  basalt::bind_signals(module);
  basalt::bind_signature(module);
  basalt::export_host_settings(module);
  module.def("instruction_sets", basalt::instruction_set_names);
  module.def("instruction_set", basalt::instruction_set_name);
  module.def("use_instruction_set", basalt::use_instruction_set);
#ifdef _OPENMP
  module.attr("HAS_OPENMP") = true;
#else
  module.attr("HAS_OPENMP") = false;
#endif
}
