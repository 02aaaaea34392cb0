// basalt_sim._planner, which basalt_sim/planner.py wraps. Records cross as NumPy structured arrays.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "../../op_host/came_step_plan.h"

namespace py = pybind11;
using namespace py::literals;

namespace came {
namespace {

template <typename Record>
py::array_t<Record> ToArray(const std::vector<Record>& records) {
  return py::array_t<Record>(records.size(), records.data());
}

StepPlan MakePlan(const py::array_t<StepTensor, py::array::c_style>& tensors, uint32_t cores,
                  int64_t cachedBytes) {
  return StepPlan({tensors.data(), tensors.data() + tensors.size()}, cores, cachedBytes);
}

py::array_t<int64_t> Table(const StepPlan& plan, uint64_t workspace, uint64_t gradients,
                           uint64_t numbers, uint64_t steps, uint64_t skips) {
  return ToArray(plan.Table(workspace, StepArrays{gradients, numbers, steps, skips}));
}

void RegisterDtypes() {
  PYBIND11_NUMPY_DTYPE_EX(
      StepTensor, batch, "batch", rows, "rows", cols, "cols", globalRows, "global_rows", globalCols,
      "global_cols", globalSize, "global_size", channels, "channels", positions, "positions", group,
      "group", paramDtype, "param_dtype", gradDtype, "grad_dtype", momentumDtype, "momentum_dtype",
      factored, "factored", stochasticRounding, "stochastic_rounding", skipsNonfinite,
      "skips_nonfinite", paramChannelsLast, "param_channels_last", gradChannelsLast,
      "grad_channels_last", noiseKey, "noise_key", param, "param", momentum, "exp_avg",
      momentumScales, "exp_avg_scale", sqRow, "exp_avg_sq_row", sqCol, "exp_avg_sq_col", resRow,
      "exp_avg_res_row", resCol, "exp_avg_res_col", norm, "norm", gradRows, "grad_rows", gradCols,
      "grad_cols", gradMean, "grad_mean", resRows, "res_rows", resCols, "res_cols", resTotal,
      "res_total", resRowTotal, "res_row_total");
  PYBIND11_NUMPY_DTYPE(StepLaunch, work, lists, phase);
  PYBIND11_NUMPY_DTYPE(WorkItem, job, group, stage, units, first, count, next);
}

void Bind(py::module_& module) {
  RegisterDtypes();
  module.attr("TENSOR") = py::dtype::of<StepTensor>();
  module.attr("DTYPE_CODES") = py::dict("float32"_a = static_cast<int>(Dtype::FLOAT32),
                                        "float16"_a = static_cast<int>(Dtype::FLOAT16),
                                        "bfloat16"_a = static_cast<int>(Dtype::BFLOAT16),
                                        "int8"_a = static_cast<int>(Dtype::INT8));
  module.attr("CACHED_BYTES") = CACHED_BYTES;
  module.attr("MAX_COLS") = MAX_COLS;
  module.attr("MAX_POSITIONS") = MAX_POSITIONS;
  py::class_<StepPlan>(module, "StepPlan")
      .def(py::init(&MakePlan), "tensors"_a.noconvert(), "cores"_a, "cached_bytes"_a)
      .def("workspace_bytes", &StepPlan::WorkspaceBytes)
      .def("launches", [](const StepPlan& plan) { return ToArray(plan.Launches()); })
      .def("items", [](const StepPlan& plan) { return ToArray(plan.Items()); })
      .def("table", Table, "workspace"_a, "gradients"_a, "numbers"_a, "steps"_a, "skips"_a);
}

}  // namespace
}  // namespace came

PYBIND11_MODULE(_planner, module) { came::Bind(module); }
