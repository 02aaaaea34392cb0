// The kernels, once for each instruction set, and the choice between them.
#pragma once

#include "job.h"
#include "part4.h"

namespace basalt {

// Every thread of the team makes the same call, with the same scratch.
struct Kernels {
  void (*part4)(const Part4& call, float* scratch, Team team);
  void (*phase)(const Job& job, Phase phase, float* scratch, Team team);
};

// The kernels for the instruction set in use.
const Kernels& active_kernels();

}  // namespace basalt
