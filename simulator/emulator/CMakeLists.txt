# The operator's own sources, unchanged, on the stand-ins for CANN's headers in include/.
set(op_host ${PROJECT_SOURCE_DIR}/op_host)
add_library(basalt_emulated OBJECT
  runtime.cpp
  device/buffer_access.cpp
  device/chip.cpp
  device/copies.cpp
  device/core.cpp
  device/device.cpp
  device/elementwise.cpp
  device/fills_and_sums.cpp
  device/global_memory.cpp
  device/pipes.cpp
  device/traffic.cpp
  device/unified_buffer.cpp
  device/vector_call.cpp
  ${op_host}/apply_came_part4_callbacks.cpp
  ${op_host}/apply_came_part4_check.cpp
  ${op_host}/apply_came_part4_def.cpp
  ${op_host}/apply_came_part4_tiling.cpp)
target_include_directories(basalt_emulated PUBLIC include)
target_link_libraries(basalt_emulated PRIVATE basalt_flags)

basalt_add_extension(basalt_emulator basalt_sim._emulator device_binding.cpp module.cpp
  step_binding.cpp)
target_link_libraries(basalt_emulator PRIVATE basalt_emulated)
# No time is spent in the binding, but most of the build's would be. It parses pybind11 once.
target_compile_options(basalt_emulator PRIVATE -O1)
set_target_properties(basalt_emulator PROPERTIES UNITY_BUILD ON)

# What basalt_sim.emulator.Kernel needs to compile a user's kernel.
file(GLOB kernel_headers include/kernel_*.h)
install(FILES ${kernel_headers} DESTINATION basalt_sim/_headers/include)
install(FILES device/calls.h DESTINATION basalt_sim/_headers/device)
install(FILES entry.cpp DESTINATION basalt_sim/_headers)

# basalt_add_kernel_object(<name> <source> <__NPU_ARCH__> <definitions>...)
# Links a kernel into the module. Its namespace is renamed, so that it can be there for both chips.
function(basalt_add_kernel_object name source architecture)
  add_library(${name} OBJECT ${source})
  target_compile_definitions(${name} PRIVATE
    __NPU_ARCH__=${architecture} came=came_${architecture} ${ARGN})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/include)
  target_link_libraries(${name} PRIVATE basalt_flags)
  target_link_libraries(basalt_emulator PRIVATE ${name})
endfunction()

function(basalt_add_kernel_variant param m factor)
  set(name apply_came_part4_${param}_${m}_${factor})
  basalt_add_kernel_object(${name} variant.cpp 3510
    apply_came_part4=${name} DTYPE_PARAM_IN=${param} DTYPE_M=${m} DTYPE_R_IN=${factor})
endfunction()

basalt_add_kernel_variant(float float float)
foreach(narrow half bfloat16_t)
  foreach(m ${narrow} float)
    foreach(factor ${narrow} float)
      basalt_add_kernel_variant(${narrow} ${m} ${factor})
    endforeach()
  endforeach()
endforeach()

foreach(architecture 3510 2201)
  set(name came_step_${architecture})
  basalt_add_kernel_object(${name} ${PROJECT_SOURCE_DIR}/op_kernel/came_step.cpp ${architecture}
    came_step=${name})
  # The time goes in the model's calls, not in the kernel's own code.
  target_compile_options(${name} PRIVATE -O1)
endforeach()
