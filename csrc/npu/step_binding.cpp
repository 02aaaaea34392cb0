// Launches the kernel of the whole CAME step through torch_npu's task queue. This is apart from
// operator_binding.cpp because it needs far less of torch_npu, and so suits more of its versions.
#include <c10/core/DeviceGuard.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "step_launch.h"
#include "torch_npu/csrc/core/npu/NPUFormat.h"
#include "torch_npu/csrc/core/npu/NPUStream.h"
#include "torch_npu/csrc/framework/OpCommand.h"

namespace {

using at::Tensor;

// Whether torch_npu stores a tensor in a blocked format such as FRACTAL_NZ. It then calls itself
// contiguous, but its memory is not in row-major order.
bool IsBlocked(const Tensor& tensor) {
  if (tensor.numel() == 0) {
    return false;
  }
  const int64_t format = at_npu::native::get_npu_format(tensor);
  return format != ACL_FORMAT_ND && format != ACL_FORMAT_NCHW && format != ACL_FORMAT_NCDHW;
}

// Queues the launches of one table, step after step.
//
// The queue's thread runs them later. Until then, references to storages keep the memory alive;
// from then on, the allocator's stream order does, as for any operator. A tensor would not do: it
// can be given other memory meanwhile, and to let go of it the thread would need Python's lock.
class Launcher : public torch::CustomClassHolder {
 public:
  // `function` is the address of launch_came_step. `tensors` are all that the table points at.
  // Between steps they are not kept alive, since a trainer may offload them.
  Launcher(int64_t function, int64_t cores, Tensor table, at::TensorList tensors)
      : function_(reinterpret_cast<decltype(function_)>(function)),
        cores_(static_cast<uint32_t>(cores)),
        table_(std::move(table)) {
    for (const Tensor& tensor : tensors) {
      storages_.push_back(tensor.storage().getWeakStorageImpl());
    }
  }

  // Keeps a step's gradients until its last launch. Gives the positions of those that are blocked.
  std::vector<int64_t> Hold(const c10::List<std::optional<Tensor>>& gradients) {
    std::vector<int64_t> blocked;
    gradients_.clear();
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (const std::optional<Tensor> gradient = gradients.get(i)) {
        gradients_.push_back(gradient->storage());
        if (IsBlocked(*gradient)) {
          blocked.push_back(static_cast<int64_t>(i));
        }
      }
    }
    return blocked;
  }

  // If a launch fails, the later ones are not made, and torch_npu raises an error.
  void Launch(std::vector<int64_t> work, std::vector<int64_t> lists, bool endsStep) {
    TORCH_CHECK(work.size() == lists.size(), "work and lists must have one entry for each launch");
    std::vector<c10::Storage> memory = endsStep ? std::exchange(gradients_, {}) : gradients_;
    memory.reserve(memory.size() + storages_.size() + 1);
    memory.push_back(table_.storage());
    for (const auto& storage : storages_) {
      memory.emplace_back(storage.lock());
    }
    const c10::DeviceGuard guard(table_.device());
    // `false` leaves the queue running, so the launches must join it to stay behind earlier
    // operators.
    void* const stream = c10_npu::getCurrentNPUStream().stream(false);
    const auto table = static_cast<uint8_t*>(table_.data_ptr());
    at_npu::native::OpCommand::RunOpApiV2(
        "CameStep", [function = function_, cores = cores_, stream, table, work = std::move(work),
                     lists = std::move(lists), memory = std::move(memory)] {
          return function(stream, cores, table, static_cast<int64_t>(work.size()), work.data(),
                          lists.data());
        });
  }

 private:
  decltype(&launch_came_step) function_;
  uint32_t cores_;
  Tensor table_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  std::vector<c10::Storage> gradients_;
};

c10::intrusive_ptr<Launcher> NewLauncher(int64_t function, int64_t cores, const Tensor& table,
                                         at::TensorList tensors) {
  return c10::make_intrusive<Launcher>(function, cores, table, tensors);
}

}  // namespace

TORCH_LIBRARY(basalt_npu_step_binding, library) {
  library.class_<Launcher>("Launcher")
      .def("hold", &Launcher::Hold)
      .def("launch", &Launcher::Launch);
  library.def("new_launcher", &NewLauncher);
  library.def("is_blocked", &IsBlocked);
}
