// The chips that the emulator models.
#pragma once

#include <cstdint>
#include <string>

namespace emu {

enum class Soc { ASCEND_950, ASCEND_A2 };

// What the time estimate needs to know of a chip.
struct Timing {
  // From the vendor's platform files and tuning guides, for the 950PR and the 910B1.
  double cyclesPerSecond;
  uint64_t l2Bytes;
  uint64_t rowAlignment;  // Global memory is read in pieces of this many bytes.
  uint64_t storeBytesPerCycle;
  // Fitted by benchmarks/emulator_timing.py.
  double hbmBytesPerSecond;
  double copyIntervalCycles;  // The least time between the starts of two copies on one pipe.
  double copyLatencyCycles;
  double scalarAccessCycles;  // One GetValue or SetValue.
  double stallShare;  // The part of a core's stalls during which the shared memory idles too.
};

struct Chip {
  Soc soc;
  uint32_t cores;
  uint32_t ubBytes;
  Timing timing;
};

// "950" or "a2". Any other name throws std::invalid_argument.
Chip ChipNamed(const std::string& name);

}  // namespace emu
