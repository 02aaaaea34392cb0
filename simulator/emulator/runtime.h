// Does for the operator what CANN's runtime would: inference, tiling and the launch.
#pragma once

#include <optional>
#include <vector>

#include "device/device.h"
#include "register/op_def_registry.h"

namespace emu {

// One entry for each input of the OpDef.
using Inputs = std::vector<std::optional<gert::NodeTensor>>;
using Outputs = std::vector<gert::NodeTensor>;

struct Tiled {
  uint32_t cores;
  std::vector<uint8_t> data;
  std::vector<size_t> workspaces;
};

// These two turn GRAPH_FAILED into std::invalid_argument, with what the callback logged. They
// borrow std::cerr for that, so only one thread may be in them.
Outputs Infer(const Inputs& inputs);
Tiled Tile(const Inputs& inputs, const Outputs& outputs, fe::PlatFormInfos platform);

uint64_t SizeInBytes(const gert::NodeTensor& tensor);

// `addresses` has the inputs, then the outputs. An absent input's is not looked at.
void Run(Device& device, const Inputs& inputs, const Outputs& outputs,
         const std::vector<uintptr_t>& addresses, Tiled tiled);

}  // namespace emu
