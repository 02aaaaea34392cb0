// _emulator.step_entry, which gives the whole step's kernel as it is compiled for a chip.
#include <cstring>

#include "binding.h"

extern "C" void came_step_3510(uint8_t* table, int64_t work, int64_t lists);
extern "C" void came_step_2201(uint8_t* table, int64_t work, int64_t lists);

namespace emu {
namespace {

// The kernel in the form that _emulator.Device launches: its arguments are three 64-bit words.
template <auto KERNEL>
void StepEntry(const char* arguments) {
  int64_t words[3];
  std::memcpy(words, arguments, sizeof words);
  KERNEL(reinterpret_cast<uint8_t*>(words[0]), words[1], words[2]);
}

uintptr_t StepEntryFor(const std::string& soc) {
  const bool is950 = ChipNamed(soc).soc == Soc::ASCEND_950;
  return reinterpret_cast<uintptr_t>(is950 ? &StepEntry<came_step_3510>
                                           : &StepEntry<came_step_2201>);
}

}  // namespace

void BindStep(pybind11::module_& module) {
  module.def("step_entry", StepEntryFor, pybind11::arg("soc"));
}

}  // namespace emu
