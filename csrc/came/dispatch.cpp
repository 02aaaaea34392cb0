#include "dispatch.h"

#include "common/host.h"

namespace basalt {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

const Kernels& active_kernels() {
  switch (instruction_set()) {
#if defined(__x86_64__)
    case InstructionSet::kAvx2:
      return avx2::kKernels;
    case InstructionSet::kAvx512:
      return avx512::kKernels;
#elif defined(__aarch64__)
    case InstructionSet::kNeon:
      return neon::kKernels;
#endif
    default:
      return baseline::kKernels;
  }
}

}  // namespace basalt
