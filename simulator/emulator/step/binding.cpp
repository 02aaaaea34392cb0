#include "binding.h"

#include <pybind11/numpy.h>

#include <cstring>

#include "../../../op_host/came_step_plan.h"
#include "../device/chip.h"

// op_kernel/came_step.cpp, as compiled for each chip.
extern "C" void came_step_3510(uint8_t* table, int32_t stage, int64_t work);
extern "C" void came_step_2201(uint8_t* table, int32_t stage, int64_t work);

namespace emu {
namespace {

namespace py = pybind11;
using namespace py::literals;

// Reads the fields of a named tuple in their order.
class Fields {
 public:
  explicit Fields(py::handle tuple) : tuple_(tuple.cast<py::tuple>()) {}

  py::object Next() { return tuple_[index_++]; }

  template <typename... T>
  void Read(T&... values) {
    (Convert(Next(), values), ...);
  }

 private:
  template <typename T>
  static void Convert(py::handle field, T& value) {
    value = field.cast<T>();
  }

  static void Convert(py::handle field, came::Dtype& dtype) {
    const auto name = field.cast<std::string>();
    if (name != "float32" && name != "float16" && name != "bfloat16") {
      throw py::value_error("a dtype must be float32, float16 or bfloat16, got " + name);
    }
    dtype = name == "float32"   ? came::Dtype::FLOAT32
            : name == "float16" ? came::Dtype::FLOAT16
                                : came::Dtype::BFLOAT16;
  }

  py::tuple tuple_;
  size_t index_ = 0;
};

came::StepTensor ToTensor(py::handle described) {
  came::StepTensor tensor{};
  Fields fields(described);
  came::TensorShape& s = tensor.shape;
  Fields(fields.Next())
      .Read(s.factored, s.batch, s.rows, s.cols, s.globalRows, s.globalCols, s.globalSize, s.param,
            s.grad, s.momentum);
  came::StepOptions& o = tensor.options;
  Fields(fields.Next())
      .Read(o.lr, o.weightDecay, o.clipThreshold, o.beta1, o.beta2, o.beta3, o.gradEps,
            o.residualEps, o.maximize, o.stochasticRounding, o.skipNonfinite);
  came::TensorAddresses& at = tensor.at;
  Fields(fields.Next())
      .Read(at.param, at.grad, at.momentum, at.sqRow, at.sqCol, at.resRow, at.resCol);
  came::SumAddresses& sums = tensor.sums;
  Fields(fields.Next())
      .Read(sums.norm, sums.gradRows, sums.gradCols, sums.gradMean, sums.resRows, sums.resCols,
            sums.resTotal, sums.resRowTotal);
  fields.Read(tensor.noiseKey, tensor.stepsTaken);
  return tensor;
}

came::StepPlan MakePlan(const py::list& described, uint32_t cores) {
  std::vector<came::StepTensor> tensors;
  for (const py::handle each : described) {
    tensors.push_back(ToTensor(each));
  }
  return came::StepPlan(std::move(tensors), cores);
}

py::list Launches(const came::StepPlan& plan) {
  py::list launches;
  for (const came::StepLaunch& launch : plan.Launches()) {
    launches.append(py::make_tuple(static_cast<int>(launch.stage), launch.cores, launch.work,
                                   static_cast<int>(launch.phase)));
  }
  return launches;
}

py::array_t<int64_t> Table(const came::StepPlan& plan, uint64_t workspace) {
  const std::vector<int64_t> table = plan.Table(workspace);
  return py::array_t<int64_t>(table.size(), table.data());
}

// The kernel in the form that _emulator.Device launches: its arguments are three 64-bit words.
template <auto KERNEL>
void Entry(const char* arguments) {
  int64_t words[3];
  std::memcpy(words, arguments, sizeof words);
  KERNEL(reinterpret_cast<uint8_t*>(words[0]), static_cast<int32_t>(words[1]), words[2]);
}

uintptr_t EntryFor(const std::string& soc) {
  const bool is950 = ChipNamed(soc).soc == Soc::ASCEND_950;
  return reinterpret_cast<uintptr_t>(is950 ? &Entry<came_step_3510> : &Entry<came_step_2201>);
}

}  // namespace

void BindStep(py::module_& module) {
  module.def("step_entry", EntryFor, "soc"_a);
  py::class_<came::StepPlan>(module, "StepPlan")
      .def(py::init(&MakePlan), "tensors"_a, "cores"_a)
      .def_property_readonly("workspace_bytes", &came::StepPlan::WorkspaceBytes)
      .def("launches", Launches)
      .def("table", Table, "workspace"_a);
}

}  // namespace emu
