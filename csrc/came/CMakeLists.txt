include(kernels.cmake)

basalt_add_extension(basalt_cpu basalt_npu._cpu
  bindings/module.cpp bindings/operator.cpp bindings/optimizer.cpp bindings/signals.cpp
  bindings/signature.cpp bindings/tensor.cpp bindings/view.cpp)
target_link_libraries(basalt_cpu PRIVATE basalt_came)
set_target_properties(basalt_cpu PROPERTIES UNITY_BUILD ON)  # parse pybind11 once
