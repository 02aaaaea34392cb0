#pragma once

#include <string>

#include "calls.h"

namespace emu {

enum class Fault {
  OVERFLOWN,
  MISALIGNED,
  COPY_RANGE,
  OUTSIDE,
  UNWRITTEN_DATA,
  QUEUE,
  SYNC,
  RACE,
  UNWRITTEN_OUTPUT,
  INVALID_CALL,
};

// What is checked after the kernel has returned has no place in its source.
constexpr Call KERNEL_END{"the kernel's end", {nullptr, 0}};
constexpr int64_t NO_CORE = -1;

std::string Describe(Call call);
[[noreturn]] void Raise(Fault fault, int64_t core, Call call, const std::string& detail);
// For the core that the thread is running.
[[noreturn]] void Raise(Fault fault, Call call, const std::string& detail);

template <typename T>
std::string Str(T number) {
  return std::to_string(number);
}

inline void CheckRange(Fault fault, Call call, const char* name, int64_t value, int64_t low,
                       int64_t high) {
  if (value < low || value > high) {
    Raise(fault, call,
          std::string(name) + " must be " + Str(low) + " to " + Str(high) + ", got " + Str(value));
  }
}

}  // namespace emu
