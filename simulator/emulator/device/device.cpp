#include "device.h"

#include <algorithm>
#include <cfenv>
#include <cmath>

#include "core.h"

namespace emu {
namespace {

// To schedule a kernel, start it and report its end.
constexpr double LAUNCH_SECONDS = 2e-6;

// The device keeps subnormals, even if the caller's thread has been told to flush them.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// The cores and the memory work at the same time, but hold each other up when they are about as
// busy. The exponent follows from two published runs of GELU that differ only in their vector time.
double Overlapped(double coreSeconds, double memorySeconds) {
  constexpr double EXPONENT = 4;
  return std::pow(std::pow(coreSeconds, EXPONENT) + std::pow(memorySeconds, EXPONENT),
                  1 / EXPONENT);
}

}  // namespace

Device::Device(const Chip& chip, Mode mode, std::function<void()> poll)
    : hardware_(new Hardware{chip, mode == Mode::RUN, std::move(poll), GlobalMemory(mode),
                             Traffic(chip.timing)}) {}

Device::~Device() = default;

void Device::Add(Region region) { hardware_->gm.Add(std::move(region)); }

const Stats& Device::stats() const { return hardware_->stats; }

void Device::Launch(uint32_t cores, const std::function<void()>& kernel) {
  Hardware& hardware = *hardware_;
  if (cores == 0 || cores > hardware.chip.cores) {
    throw std::invalid_argument("a launch needs 1 to " + Str(hardware.chip.cores) + " cores, got " +
                                Str(cores));
  }
  const DefaultArithmetic arithmetic;
  Stats& stats = hardware.stats;
  uint64_t coresUsed = 0;
  double coreCycles = 0;
  double vectorCycles = 0;
  double stallCycles = 0;
  hardware.gm.BeginLaunch();
  for (uint32_t index = 0; index < cores; ++index) {
    Core core(hardware, index, cores);
    const uint64_t writtenBefore = stats.gmBytesWritten;
    hardware.traffic.BeginCore(cores);
    kernel();
    core.CheckEnd();
    coresUsed += stats.gmBytesWritten > writtenBefore;
    stats.ubBytesUsed = std::max(stats.ubBytesUsed, core.ub.Used());
    coreCycles = std::max(coreCycles, core.pipes.EndTime());
    vectorCycles = std::max(vectorCycles, core.pipes.BusyTime(V));
    stallCycles += core.pipes.StallTime() / cores;
  }
  hardware.gm.EndLaunch();

  const Timing& timing = hardware.chip.timing;
  const double coreSeconds = coreCycles / timing.cyclesPerSecond;
  const double memorySeconds = hardware.traffic.EndLaunch();
  const double idleMemorySeconds = timing.stallShare * stallCycles / timing.cyclesPerSecond;
  ++stats.launches;
  stats.coresUsed = std::max(stats.coresUsed, coresUsed);
  stats.coreSeconds += coreSeconds;
  stats.vectorSeconds += vectorCycles / timing.cyclesPerSecond;
  stats.memorySeconds += memorySeconds;
  stats.estimatedSeconds +=
      LAUNCH_SECONDS + Overlapped(coreSeconds, memorySeconds + idleMemorySeconds);
}

}  // namespace emu
