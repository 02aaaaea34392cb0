// basalt_sim._emulator. A tensor is described as (dtype's name, shape), and an absent one as None.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>

#include "../../op_kernel/apply_came_part4_tiling_data.h"
#include "binding.h"
#include "runtime.h"

namespace py = pybind11;
using namespace py::literals;

namespace {

using Spec = std::pair<std::string, std::vector<int64_t>>;
using Specs = std::vector<std::optional<Spec>>;

// In the order of ge::DataType.
constexpr const char* DTYPE_NAMES[] = {"float32", "float16", "bfloat16", "float64",
                                       "int32",   "int64",   "undefined"};

gert::NodeTensor ToTensor(const Spec& spec) {
  int dtype = 0;
  while (dtype < ge::DT_UNDEFINED && spec.first != DTYPE_NAMES[dtype]) {
    ++dtype;
  }
  return {{{spec.second}}, {static_cast<ge::DataType>(dtype)}};
}

emu::Inputs ToInputs(const Specs& specs) {
  if (specs.size() != ops::Registered().inputs.size()) {
    throw py::value_error("the operator has 12 inputs, got " + std::to_string(specs.size()));
  }
  emu::Inputs inputs;
  for (const auto& spec : specs) {
    inputs.push_back(spec ? std::optional(ToTensor(*spec)) : std::nullopt);
  }
  return inputs;
}

py::list Describe(const std::deque<ops::OpParamDef>& tensors) {
  py::list described;
  for (const ops::OpParamDef& tensor : tensors) {
    if (tensor.formats.size() != tensor.dtypes.size() ||
        tensor.unknownShapeFormats.size() != tensor.dtypes.size()) {
      throw emu::Report(tensor.name + " needs one format for each dtype");
    }
    py::list dtypes;
    for (const ge::DataType dtype : tensor.dtypes) {
      dtypes.append(DTYPE_NAMES[dtype]);
    }
    described.append(py::make_tuple(tensor.name, tensor.option == ops::OPTIONAL, dtypes));
  }
  return described;
}

py::dict Definition() {
  const ops::OpDef& op = ops::Registered();
  return py::dict("type"_a = op.type, "inputs"_a = Describe(op.inputs),
                  "outputs"_a = Describe(op.outputs), "socs"_a = op.aiCore.socs,
                  "precision_reduce"_a = op.aiCore.precisionReduce);
}

std::vector<Spec> Infer(const Specs& specs) {
  std::vector<Spec> outputs;
  for (const gert::NodeTensor& output : emu::Infer(ToInputs(specs))) {
    outputs.emplace_back(DTYPE_NAMES[output.desc.dtype], output.storage.shape.dims);
  }
  return outputs;
}

py::dict Tile(const Specs& inputSpecs, const std::vector<Spec>& outputSpecs, uint32_t cores,
              uint32_t ubBytes, bool ascend950) {
  emu::Outputs outputs;
  for (const Spec& spec : outputSpecs) {
    outputs.push_back(ToTensor(spec));
  }
  const emu::Tiled tiled = emu::Tile(ToInputs(inputSpecs), outputs, {cores, ubBytes, ascend950});
  ApplyCamePart4TilingData t;
  std::memcpy(&t, tiled.data.data(), sizeof t);
  return py::dict("cores"_a = tiled.cores, "col_parts"_a = t.colParts, "core_rows"_a = t.coreRows,
                  "core_cols"_a = t.coreCols, "tile_rows"_a = t.tileRows,
                  "tile_cols"_a = t.tileCols, "batch"_a = t.batch,
                  "workspace_bytes"_a = tiled.workspaces.at(0),
                  "data"_a = py::bytes(reinterpret_cast<const char*>(&t), sizeof t));
}

py::dict Launch(const emu::Inputs& inputs, const emu::Outputs& outputs,
                const std::vector<uintptr_t>& addresses, uint32_t cores, uint32_t ubBytes,
                emu::Mode mode) {
  const emu::Tiled tiled = emu::Tile(inputs, outputs, {cores, ubBytes, true});
  emu::Chip chip = emu::ChipNamed("950");
  chip.cores = cores;
  chip.ubBytes = ubBytes;
  emu::Device device(chip, mode, emu::CheckSignals);
  {
    const py::gil_scoped_release release;
    emu::Run(device, inputs, outputs, addresses, tiled);
  }
  return emu::ToDict(device.stats());
}

// The tensors exist only as addresses, too far apart to meet.
py::dict Count(const Specs& specs, uint32_t cores, uint32_t ubBytes, bool trace) {
  const emu::Inputs inputs = ToInputs(specs);
  const emu::Outputs outputs = emu::Infer(inputs);
  std::vector<uintptr_t> addresses;
  for (uintptr_t i = 1; i <= inputs.size() + outputs.size(); ++i) {
    addresses.push_back(i << 56);
  }
  return Launch(inputs, outputs, addresses, cores, ubBytes,
                trace ? emu::Mode::TRACE : emu::Mode::COUNT);
}

gert::NodeTensor ToTensor(const py::array& array) {
  const Spec spec{py::str(array.dtype()), {array.shape(), array.shape() + array.ndim()}};
  if (!(array.flags() & py::array::c_style)) {
    throw py::value_error("the emulator needs C-contiguous arrays");
  }
  return ToTensor(spec);
}

// The tiling checks all shapes and dtypes, so a tensor's size in bytes is its array's.
py::dict Run(const std::vector<std::optional<py::array>>& inputArrays,
             std::vector<py::array> outputArrays, uint32_t cores, uint32_t ubBytes) {
  const ops::OpDef& op = ops::Registered();
  if (inputArrays.size() != op.inputs.size() || outputArrays.size() != op.outputs.size()) {
    throw py::value_error("the operator has 12 inputs and 3 outputs");
  }
  emu::Inputs inputs;
  emu::Outputs outputs;
  std::vector<uintptr_t> addresses;
  for (const auto& array : inputArrays) {
    inputs.push_back(array ? std::optional(ToTensor(*array)) : std::nullopt);
    addresses.push_back(array ? reinterpret_cast<uintptr_t>(array->data()) : 0);
  }
  for (py::array& array : outputArrays) {
    outputs.push_back(ToTensor(array));
    addresses.push_back(reinterpret_cast<uintptr_t>(array.mutable_data()));
  }
  return Launch(inputs, outputs, addresses, cores, ubBytes, emu::Mode::RUN);
}

}  // namespace

PYBIND11_MODULE(_emulator, module) {
  auto& error = py::register_exception<emu::Report>(module, "KernelError", PyExc_RuntimeError);
  error.doc() = "A fault of the kernel. The message names its kind, the core and the call.";
  emu::BindDevice(module);
  module.def("definition", Definition);
  module.def("infer", Infer, "inputs"_a);
  module.def("tile", Tile, "inputs"_a, "outputs"_a, "cores"_a, "ub_bytes"_a, "ascend950"_a = true);
  module.def("count", Count, "inputs"_a, "cores"_a, "ub_bytes"_a, "trace"_a = false);
  module.def("run", Run, "inputs"_a, "outputs"_a, "cores"_a, "ub_bytes"_a);
  emu::BindStep(module);
}
