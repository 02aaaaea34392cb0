// The settings that all native code obeys: the instruction set, and whether threads may start.
#pragma once

#include <atomic>
#include <string>
#include <vector>

namespace basalt {

enum class InstructionSet { kBaseline, kAvx2, kAvx512, kNeon };

// The names of the sets that this processor runs, best first. The best is in use at first.
std::vector<std::string> instruction_set_names();

InstructionSet instruction_set();
std::string instruction_set_name();

// Returns false, and changes nothing, if this processor runs no set of that name.
bool use_instruction_set(const std::string& name);

// How many of the requested threads may start.
int usable_threads(int requested);

// Makes it safe to start threads in the children that this process forks from now on.
void install_fork_guard();

// Each extension links its own copy of this file. They share one HostSettings: see extension.h.
struct HostSettings {
  std::atomic<InstructionSet> instruction_set;
  std::atomic<bool> threads_can_start;
};
extern HostSettings* host_settings;

}  // namespace basalt
