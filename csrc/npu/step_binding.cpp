// Launches the kernel of the whole CAME step through torch_npu's task queue. This is apart from
// operator_binding.cpp because it needs far less of torch_npu, and so suits more of its versions.
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstdint>
#include <vector>

#include "step_launch.h"
#include "torch_npu/csrc/core/npu/NPUFormat.h"
#include "torch_npu/csrc/core/npu/NPUStream.h"
#include "torch_npu/csrc/framework/OpCommand.h"

namespace {

using at::Tensor;

// `function` is the address of launch_came_step. Launch number i runs stages[i] with work[i] on
// cores[i] cores. `tensors` are all that the table points at.
void Launch(int64_t function, const Tensor& table, std::vector<int64_t> stages,
            std::vector<int64_t> cores, std::vector<int64_t> work, at::TensorList tensors) {
  TORCH_CHECK(stages.size() == cores.size() && stages.size() == work.size(),
              "stages, cores and work must have one entry for each launch");
  const c10::DeviceGuard guard(table.device());
  // `false` leaves the queue running, so the launches must join it to stay behind earlier
  // operators.
  void* const stream = c10_npu::getCurrentNPUStream().stream(false);
  const auto launch = reinterpret_cast<decltype(&launch_came_step)>(function);
  const auto address = static_cast<uint8_t*>(table.data_ptr());
  // The queue's thread runs the launches later. Until then, these references keep the memory alive;
  // from then on, the allocator's stream order does, as for any operator. A tensor would not do: it
  // can be given other memory meanwhile, and to let go of it the thread would need Python's lock.
  std::vector<c10::Storage> memory{table.storage()};
  for (const Tensor& tensor : tensors) memory.push_back(tensor.storage());
  at_npu::native::OpCommand::RunOpApiV2("CameStep", [=, memory = std::move(memory)] {
    for (size_t i = 0; i < stages.size(); ++i) {
      launch(static_cast<uint32_t>(cores[i]), stream, address, static_cast<int32_t>(stages[i]),
             work[i]);
    }
    return 0;
  });
}

// The positions of the tensors that torch_npu stores in a blocked format such as FRACTAL_NZ. They
// call themselves contiguous, but their memory is not in row-major order.
std::vector<int64_t> FindBlocked(at::TensorList tensors) {
  std::vector<int64_t> positions;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const int64_t format = at_npu::native::get_npu_format(tensors[i]);
    if (format != ACL_FORMAT_ND && format != ACL_FORMAT_NCHW && format != ACL_FORMAT_NCDHW) {
      positions.push_back(static_cast<int64_t>(i));
    }
  }
  return positions;
}

}  // namespace

TORCH_LIBRARY(basalt_npu_step_binding, library) {
  library.def("launch", torch::dispatch(c10::DispatchKey::PrivateUse1, &Launch));
  library.def("find_blocked", torch::dispatch(c10::DispatchKey::PrivateUse1, &FindBlocked));
}
