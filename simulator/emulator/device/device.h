// A modelled device: tensors in global memory, and launches that run one core after the other.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "chip.h"

namespace emu {

// The first fault of a launch. The text is "<kind>: core <n>, <call> at <file>:<line>: <detail>".
class Report : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class Use {
  INPUT,      // Read-only.
  TABLE,      // Read-only, and really read even in the modes without data.
  IN_PLACE,   // Read and written.
  OUTPUT,     // Starts unwritten, and the next launch must write every byte.
  WORKSPACE,  // Starts unwritten, and may be given unwritten data, such as padding.
};

// A tensor in global memory. A kernel may use any address inside it.
struct Region {
  std::string name;
  uintptr_t address;
  uint64_t bytes;
  Use use;
};

enum class Mode {
  RUN,    // Computes, with every check.
  TRACE,  // Reads only tables, and any computed value is 0. Checks who would touch which bytes.
  COUNT,  // As TRACE, less the checks that need a record of every copy.
};

// Totals over all launches. The times are estimates.
struct Stats {
  uint64_t launches = 0;
  uint64_t gmBytesRead = 0;
  uint64_t gmBytesWritten = 0;
  uint64_t copies = 0;
  uint64_t vectorCalls = 0;
  uint64_t coresUsed = 0;    // The most that wrote to global memory in one launch.
  uint64_t ubBytesUsed = 0;  // By the core that used most.
  double estimatedSeconds = 0;
  double coreSeconds = 0;    // Of each launch's slowest core, if it had the memory to itself.
  double vectorSeconds = 0;  // Of each launch's busiest vector unit.
  double memorySeconds = 0;  // For the traffic of all cores, at the shared bandwidth.
};

struct Hardware;

class Device {
 public:
  // `poll` is called a few times a second during a launch, and may throw to end it.
  explicit Device(const Chip& chip, Mode mode = Mode::RUN, std::function<void()> poll = {});
  ~Device();

  // The region stays for all later launches. Regions may overlap, as views of one array do.
  void Add(Region region);
  // Calls `kernel` once for each core. Races are looked for within this launch only. After an
  // exception the device must not be used again.
  void Launch(uint32_t cores, const std::function<void()>& kernel);
  const Stats& stats() const;

 private:
  std::unique_ptr<Hardware> hardware_;
};

}  // namespace emu
