# The binding must match the user's torch and torch_npu, so the wheel carries its source.
install(FILES binding.cpp DESTINATION basalt_npu/ops/backends/npu)
