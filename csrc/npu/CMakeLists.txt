# The bindings must match the user's torch and torch_npu, and the kernels the user's chip and CANN.
# So the wheel carries their sources, and they are compiled on first use.
install(FILES operator_binding.cpp step_binding.cpp step_launch.asc step_launch.h
        DESTINATION basalt_npu/_npu_sources)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/op_kernel/ DESTINATION basalt_npu/_npu_sources)
