#include "runtime.h"

#include <algorithm>
#include <iostream>
#include <sstream>

#include "variants.h"

namespace emu {
namespace {

class CapturedLog {
 public:
  CapturedLog() : saved_(std::cerr.rdbuf(text_.rdbuf())) {}
  ~CapturedLog() { std::cerr.rdbuf(saved_); }
  std::string FirstLine() const { return text_.str().substr(0, text_.str().find('\n')); }

 private:
  std::ostringstream text_;
  std::streambuf* saved_;
};

template <typename Context>
void Invoke(ops::Callback<Context> callback, Context& context) {
  const CapturedLog log;
  const ge::graphStatus status = callback(&context);
  if (status != ge::GRAPH_SUCCESS) {
    throw std::invalid_argument((status == ge::GRAPH_FAILED ? "GRAPH_FAILED: " : "") +
                                log.FirstLine());
  }
}

}  // namespace

Outputs Infer(const Inputs& inputs) {
  const ops::OpDef& op = ops::Registered();
  gert::InferShapeContext shapes(inputs, Outputs(op.outputs.size()));
  Invoke(op.inferShape, shapes);
  gert::InferDataTypeContext dtypes(inputs, shapes.outputs);
  Invoke(op.inferDataType, dtypes);
  return dtypes.outputs;
}

Tiled Tile(const Inputs& inputs, const Outputs& outputs, fe::PlatFormInfos platform) {
  gert::TilingContext context(inputs, outputs);
  context.platform = &platform;
  Invoke(ops::Registered().aiCore.tiling, context);
  if (context.blockDim == 0 || context.blockDim > platform.cores) {
    throw Report("the tiling asks for " + std::to_string(context.blockDim) + " cores, of " +
                 std::to_string(platform.cores));
  }
  return {context.blockDim, context.tilingData, context.workspaces};
}

uint64_t SizeInBytes(const gert::NodeTensor& tensor) {
  const ge::DataType dtype = tensor.desc.dtype;
  uint64_t bytes = dtype == ge::DT_FLOAT16 || dtype == ge::DT_BF16   ? 2
                   : dtype == ge::DT_DOUBLE || dtype == ge::DT_INT64 ? 8
                                                                     : 4;
  for (const int64_t size : tensor.storage.shape.dims) {
    bytes *= size;
  }
  return bytes;
}

void Run(Device& device, const Inputs& inputs, const Outputs& outputs,
         const std::vector<uintptr_t>& addresses, Tiled tiled) {
  const ops::OpDef& op = ops::Registered();
  Arguments arguments{};
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (inputs.at(i)) {
      arguments[i] = reinterpret_cast<uint8_t*>(addresses.at(i));
      device.Add({op.inputs[i].name, addresses[i], SizeInBytes(*inputs[i]), Use::INPUT});
    }
  }
  // The specification leaves the outputs for an empty parameter unwritten.
  const bool empty = SizeInBytes(outputs.at(0)) == 0;
  const auto inputsEnd = arguments.begin() + op.inputs.size();
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    const uintptr_t address = addresses.at(op.inputs.size() + i);
    inputsEnd[i] = reinterpret_cast<uint8_t*>(address);
    const bool inPlace = std::find(arguments.begin(), inputsEnd, inputsEnd[i]) != inputsEnd;
    const Use use = empty ? Use::INPUT : inPlace ? Use::IN_PLACE : Use::OUTPUT;
    device.Add({op.outputs[i].name, address, SizeInBytes(outputs.at(i)), use});
  }
  arguments.back() = tiled.data.data();
  device.Add({"the tiling data", reinterpret_cast<uintptr_t>(arguments.back()), tiled.data.size(),
              Use::TABLE});

  const auto kernel =
      Variants().at({inputs[0]->desc.dtype, inputs[1]->desc.dtype, inputs[2]->desc.dtype});
  device.Launch(tiled.cores, [&] { kernel(arguments); });
}

}  // namespace emu
