# The whole step: its planner, and its kernel once for each chip.
target_sources(basalt_emulator PRIVATE binding.cpp)
target_sources(basalt_emulated PRIVATE
  ${op_host}/came_step_job.cpp
  ${op_host}/came_step_plan.cpp
  ${op_host}/came_step_work.cpp)

foreach(architecture 3510 2201)
  set(name came_step_${architecture})
  basalt_add_kernel_object(${name} ${PROJECT_SOURCE_DIR}/op_kernel/came_step.cpp ${architecture}
    came_step=${name})
  # The time goes in the model's calls, not in the kernel's own code.
  target_compile_options(${name} PRIVATE -O1)
endforeach()
