// Binds ApplyCamePart4. Python has checked the contract; this checks what memory safety needs.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <utility>

#include "bindings/view.h"
#include "common/threads.h"
#include "part4.h"

namespace py = pybind11;

namespace basalt {
namespace {

void apply(py::handle param_in, py::handle m, py::handle r_in, py::handle c_in, double weight_decay,
           double lr, double beta3, py::handle sum_u_r, py::handle sum_u_c, double sum_u_rc,
           std::optional<double> sum_r, std::optional<std::pair<int64_t, int64_t>> global_shape,
           py::handle param_out, py::handle r_out, py::handle c_out, int threads) {
  const IeeeMode mode;  // for the scalars' rounding to float32
  Views views;
  const View param = views.any(param_in, "param_in", false);
  if (param.rank != 2) throw py::value_error("param_in must be 2-D");

  Part4 call;
  call.rows = param.shape[0], call.cols = param.shape[1];
  call.global_rows = global_shape ? global_shape->first : call.rows;
  call.global_cols = global_shape ? global_shape->second : call.cols;
  call.param_in = param.data;
  call.m = views.sized(m, "m", false, param.size);
  call.r_in = views.sized(r_in, "r_in", false, call.rows);
  call.c_in = views.sized(c_in, "c_in", false, call.cols);
  call.sum_u_r = views.unaligned_floats(sum_u_r, "sum_u_r", call.rows);
  call.sum_u_c = views.unaligned_floats(sum_u_c, "sum_u_c", call.cols);
  call.param_out = views.sized(param_out, "param_out", true, param.size);
  call.r_out = views.sized(r_out, "r_out", true, call.rows);
  call.c_out = views.sized(c_out, "c_out", true, call.cols);
  if (call.param_out.dtype != call.param_in.dtype || call.c_in.dtype != call.r_in.dtype ||
      call.r_out.dtype != call.r_in.dtype || call.c_out.dtype != call.r_in.dtype) {
    throw py::type_error("each output must have its input's dtype, and c_in that of r_in");
  }
  call.weight_decay = float(weight_decay), call.lr = float(lr), call.beta3 = float(beta3);
  call.sum_u_rc = float(sum_u_rc);
  call.has_sum_r = sum_r.has_value(), call.sum_r = float(sum_r.value_or(0));

  const py::gil_scoped_release release;
  apply_came_part4(call, threads);
}

}  // namespace

void bind_operator(py::module_& module) { module.def("apply_came_part4", apply); }

}  // namespace basalt
