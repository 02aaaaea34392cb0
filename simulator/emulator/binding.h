// What the bindings of all kernels share.
#pragma once

#include <pybind11/pybind11.h>

#include "device/device.h"

namespace emu {

void BindDevice(pybind11::module_& module);
void BindStep(pybind11::module_& module);

// The keyword arguments of basalt_sim.emulator.Stats.
inline pybind11::dict ToDict(const Stats& stats) {
  using namespace pybind11::literals;
  return pybind11::dict(
      "gm_bytes_read"_a = stats.gmBytesRead, "gm_bytes_written"_a = stats.gmBytesWritten,
      "copies"_a = stats.copies, "vector_calls"_a = stats.vectorCalls,
      "cores_used"_a = stats.coresUsed, "ub_bytes_used"_a = stats.ubBytesUsed,
      "launches"_a = stats.launches, "estimated_seconds"_a = stats.estimatedSeconds,
      "core_seconds"_a = stats.coreSeconds, "vector_seconds"_a = stats.vectorSeconds,
      "memory_seconds"_a = stats.memorySeconds);
}

// A device's `poll`: it lets Ctrl-C end a launch. The caller need not hold the GIL.
inline void CheckSignals() {
  const pybind11::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) {
    throw pybind11::error_already_set();
  }
}

}  // namespace emu
