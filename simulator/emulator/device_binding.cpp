// _emulator.Device, which launches kernels that were compiled after the module.
#include <pybind11/stl.h>

#include <map>

#include "binding.h"

namespace py = pybind11;
using namespace py::literals;

namespace emu {
namespace {

// The constants that benchmarks/emulator_timing.py fits.
const std::map<std::string, double Timing::*> FITTED = {
    {"hbmBytesPerSecond", &Timing::hbmBytesPerSecond},
    {"copyIntervalCycles", &Timing::copyIntervalCycles},
    {"copyLatencyCycles", &Timing::copyLatencyCycles},
    {"scalarAccessCycles", &Timing::scalarAccessCycles},
    {"stallShare", &Timing::stallShare}};

py::dict DescribeChip(const std::string& soc) {
  const Chip chip = ChipNamed(soc);
  py::dict fitted;
  for (const auto& [name, member] : FITTED) {
    fitted[name.c_str()] = chip.timing.*member;
  }
  return py::dict("cores"_a = chip.cores, "ub_bytes"_a = chip.ubBytes, "fitted"_a = fitted);
}

std::unique_ptr<Device> NewDevice(const std::string& soc, uint32_t cores, uint32_t ubBytes,
                                  bool computes, const std::map<std::string, double>& fitted) {
  Chip chip = ChipNamed(soc);
  chip.cores = cores;
  chip.ubBytes = ubBytes;
  for (const auto& [name, value] : fitted) {
    chip.timing.*FITTED.at(name) = value;
  }
  return std::make_unique<Device>(chip, computes ? Mode::RUN : Mode::COUNT, CheckSignals);
}

void Add(Device& device, const std::string& name, uintptr_t address, uint64_t bytes,
         const std::string& use) {
  static const std::map<std::string, Use> USES = {{"input", Use::INPUT},
                                                  {"table", Use::TABLE},
                                                  {"in place", Use::IN_PLACE},
                                                  {"output", Use::OUTPUT},
                                                  {"workspace", Use::WORKSPACE}};
  device.Add({name, address, bytes, USES.at(use)});
}

// `entry` is the address of a function that takes the bytes of the kernel's arguments.
void Launch(Device& device, uint32_t cores, uintptr_t entry, const std::string& arguments) {
  device.Launch(cores, [&] { reinterpret_cast<void (*)(const char*)>(entry)(arguments.data()); });
}

}  // namespace

void BindDevice(py::module_& module) {
  module.def("chip", DescribeChip, "soc"_a);
  py::class_<Device>(module, "Device")
      .def(py::init(&NewDevice), "soc"_a, "cores"_a, "ub_bytes"_a, "computes"_a = true,
           "fitted"_a = py::dict())
      .def("add", Add, "name"_a, "address"_a, "bytes"_a, "use"_a)
      .def("launch", Launch, "cores"_a, "entry"_a, "arguments"_a,
           py::call_guard<py::gil_scoped_release>())
      .def("stats", [](const Device& device) { return ToDict(device.stats()); });
}

}  // namespace emu
