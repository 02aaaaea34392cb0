#include "chip.h"

#include <stdexcept>

namespace emu {
namespace {

constexpr Timing TIMING_950{1.65e9, 128 << 20, 128, 48, 1.629e12, 39.4, 539, 9.98, 0.59};
constexpr Timing TIMING_A2{1.85e9, 192 << 20, 512, 64, 1.4e12, 20.9, 436, 11.31, 0.135};

}  // namespace

Chip ChipNamed(const std::string& name) {
  if (name == "950") {
    return {Soc::ASCEND_950, 64, 253952, TIMING_950};
  }
  // The vendor's own calls use what lies above 184 KiB.
  if (name == "a2") {
    return {Soc::ASCEND_A2, 48, 184 << 10, TIMING_A2};
  }
  throw std::invalid_argument("soc must be '950' or 'a2', got '" + name + "'");
}

}  // namespace emu
