#include "common/host.h"

#include <algorithm>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>
#endif

namespace basalt {
namespace {

const char* name_of(InstructionSet set) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "neon"};
  return kNames[int(set)];
}

std::vector<InstructionSet> runnable_sets() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      return {InstructionSet::kAvx512, InstructionSet::kAvx2, InstructionSet::kBaseline};
    }
    return {InstructionSet::kAvx2, InstructionSet::kBaseline};
  }
#elif defined(__aarch64__)
  return {InstructionSet::kNeon, InstructionSet::kBaseline};
#endif
  return {InstructionSet::kBaseline};
}

HostSettings own_settings{runnable_sets().front(), true};

}  // namespace

HostSettings* host_settings = &own_settings;

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (InstructionSet set : runnable_sets()) names.push_back(name_of(set));
  return names;
}

InstructionSet instruction_set() { return host_settings->instruction_set; }

std::string instruction_set_name() { return name_of(instruction_set()); }

bool use_instruction_set(const std::string& name) {
  for (InstructionSet set : runnable_sets()) {
    if (name == name_of(set)) {
      host_settings->instruction_set = set;
      return true;
    }
  }
  return false;
}

#ifdef _OPENMP

int usable_threads(int requested) {
  // OpenMP ends the process when it cannot start a thread, so a wild request is cut down.
  const int most = host_settings->threads_can_start ? std::max(64, omp_get_max_threads()) : 1;
  return std::clamp(requested, 1, most);
}

// GNU OpenMP keeps idle threads for the next parallel region, and a forked child would wait for
// them for ever, whether torch started them or we did. So they are released before each fork, and
// parent and child each start new ones when they need them. If that fails, the child works alone.
void install_fork_guard() {
  static thread_local bool released;
  const auto before_fork = [] { released = omp_pause_resource_all(omp_pause_soft) == 0; };
  const auto in_child = [] {
    if (!released) host_settings->threads_can_start = false;
  };
  pthread_atfork(before_fork, nullptr, in_child);
}

#else

int usable_threads(int) { return 1; }
void install_fork_guard() {}

#endif

}  // namespace basalt
