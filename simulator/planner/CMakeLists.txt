# The planner of the whole step on Ascend. A real job loads it without the emulator.
set(op_host ${PROJECT_SOURCE_DIR}/op_host)
basalt_add_extension(basalt_planner basalt_sim._planner
  module.cpp
  ${op_host}/came_step_constants.cpp
  ${op_host}/came_step_job.cpp
  ${op_host}/came_step_plan.cpp
  ${op_host}/came_step_tensor.cpp
  ${op_host}/came_step_work.cpp)
# A plan is made once, so the build's time counts for more than the planner's.
target_compile_options(basalt_planner PRIVATE -O1)
