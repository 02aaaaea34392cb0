// The units of work that a parameter has in each stage, and how the cores share them.
#ifndef CAME_STEP_WORK_H
#define CAME_STEP_WORK_H

#include <vector>

#include "came_step_job.h"

namespace came {

// All units of one kind in one stage of one job.
struct Work {
  WorkItem item;
  double cost;  // of all of them, in elements moved
};

using WorkLists = std::vector<std::vector<WorkItem>>;

// The whole step of the job with this index, in its order.
std::vector<Work> ListWork(const StepTensor& tensor, const Job& job, int32_t index);

double CostOf(const std::vector<Work>& work);

// These make at most `cores` lists of about equal cost, none of them empty.
// Cuts units that do not depend on each other, keeping their order.
WorkLists ShareUnits(const std::vector<Work>& work, uint32_t cores);
// Gives each of some steps whole to one core. The costliest must come first.
WorkLists ShareSteps(const std::vector<std::vector<Work>>& steps, uint32_t cores);

}  // namespace came

#endif  // CAME_STEP_WORK_H
