// One core during a launch, and the hardware that the cores share.
#pragma once

#include <utility>

#include "fault.h"
#include "global_memory.h"
#include "unified_buffer.h"

namespace emu {

struct Hardware {
  const Chip chip;
  const bool computes;
  const std::function<void()> poll;
  GlobalMemory gm;
  Traffic traffic;
  Stats stats{};
  BufferStorage storage{};  // The cores use it in turn.
  uint32_t calls = 0;
};

// While it lives, it is the core that the thread is running.
struct Core {
  Core(Hardware& shared, int64_t number, int64_t launched);
  Core(const Core&) = delete;
  ~Core();

  bool IsA2() const { return hardware.chip.soc == Soc::ASCEND_A2; }
  // Starts a call on a pipe.
  Issued Issue(Call call, Pipe pipe, Cost cost);
  void CheckEnd() const;

  Hardware& hardware;
  const int64_t index;
  const int64_t count;
  const bool computes;
  Pipes pipes;
  UnifiedBuffer ub;
  bool saturates = true;  // The documented state of CTRL bit 48 after a reset.
  void* openPipe = nullptr;
  // The region, and the line in it, that the scalar unit read last from global memory.
  std::pair<size_t, uint64_t> cachedLine{SIZE_MAX, 0};
};

Core& ThisCore();

}  // namespace emu
