// Launches ApplyCamePart4 through torch_npu. The Python side has checked the operands and
// chosen the route: torch_npu drops the status of a refused tiling, so nothing would report it.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "npu_cpp_extension.h"

namespace {

using at::Tensor;

// Ascend 950: the aclnn functions of our vendor package, which torch_npu finds at run time.
std::tuple<Tensor, Tensor, Tensor> RunPackage(const Tensor& param_in, const Tensor& m,
                                              const Tensor& r_in, const Tensor& c_in,
                                              const Tensor& weight_decay, const Tensor& lr,
                                              const Tensor& beta3, const Tensor& sum_u_r,
                                              const Tensor& sum_u_c, const Tensor& sum_u_rc,
                                              const std::optional<Tensor>& sum_r,
                                              const std::optional<Tensor>& global_shape) {
  const c10::DeviceGuard guard(param_in.device());
  Tensor param_out = at::empty(param_in.sizes(), param_in.options());
  Tensor r_out = at::empty(r_in.sizes(), r_in.options());
  Tensor c_out = at::empty(c_in.sizes(), c_in.options());
  EXEC_NPU_CMD_EXT(aclnnApplyCamePart4, param_in, m, r_in, c_in, weight_decay, lr, beta3, sum_u_r,
                   sum_u_c, sum_u_rc, sum_r, global_shape, param_out, r_out, c_out);
  return {param_out, r_out, c_out};
}

// Atlas A2 and A3: CANN's own operator. `inputs` are in its order, and hold the three outputs too.
void RunBuiltin(const c10::List<std::optional<Tensor>>& inputs, Tensor& param, Tensor& r,
                Tensor& c) {
  const c10::DeviceGuard guard(param.device());
  at_npu::native::OpCommand command;
  command.Name("ApplyCamePart4");
  for (const std::optional<Tensor>& input : inputs.vec()) {
    if (input.has_value()) {
      command.Input(*input);
    } else {
      command.Input();
    }
  }
  command.Output(param).Output(r).Output(c).Run();
}

}  // namespace

TORCH_LIBRARY(basalt_npu_operator_binding, library) {
  library.def("run_package", torch::dispatch(c10::DispatchKey::PrivateUse1, &RunPackage));
  library.def("run_builtin(Tensor?[] inputs, Tensor(a!) param, Tensor(b!) r, Tensor(c!) c) -> ()",
              torch::dispatch(c10::DispatchKey::PrivateUse1, &RunBuiltin));
}
