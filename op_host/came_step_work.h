// The units of work that each stage has for a parameter, and how the cores share them.
#ifndef CAME_STEP_WORK_H
#define CAME_STEP_WORK_H

#include <vector>

#include "came_step_job.h"

namespace came {

// All units of one kind of one job.
struct Work {
  int64_t job;  // in bytes from the start of the table
  Units units;
  int64_t count;
  double cost;  // of each, in elements moved
};

// Appends the work that a stage has for a tensor.
void ListWork(Stage stage, const StepTensor& tensor, const Job& job, int64_t jobOffset,
              std::vector<Work>& work);

// Cuts the units, in their order, into at most `cores` shares of about equal cost. None is empty.
std::vector<std::vector<WorkItem>> ShareWork(const std::vector<Work>& work, uint32_t cores);

}  // namespace came

#endif  // CAME_STEP_WORK_H
