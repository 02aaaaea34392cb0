#include "common/host.h"
#include "loops.h"

namespace basalt::core {

const Loops& loops() {
#ifdef __x86_64__
  if (instruction_set() != InstructionSet::kBaseline) return avx2::kLoops;
#endif
  return baseline::kLoops;
}

}  // namespace basalt::core
