// One parameter's record in the kernel's table.
#ifndef CAME_STEP_JOB_H
#define CAME_STEP_JOB_H

#include "came_step_constants.h"

namespace came {

// Hands out the workspace from an address on.
class Workspace {
 public:
  explicit Workspace(uint64_t start) : next_(start) {}

  uint64_t Bytes(int64_t count);
  uint64_t Floats(int64_t count) { return Bytes(count * sizeof(float)); }
  uint64_t End() const { return next_; }

 private:
  uint64_t next_;
};

// A job without its addresses in the workspace, and without the arrays' `bypassesCache`. How its
// work is cut, and so the order of every sum, follows from the shape and from whether the momentum
// is int8.
Job MakeJob(const StepTensor& tensor, TableConstants& constants);

// Whether the tensor is a single unit of work, which a core takes through all phases in its buffer.
// A shard never is, since it stops between phases.
bool IsWhole(const StepTensor& tensor, const Job& job);

void PlaceInWorkspace(Job& job, const StepTensor& tensor, Workspace& workspace);

}  // namespace came

#endif  // CAME_STEP_JOB_H
