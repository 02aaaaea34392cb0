# basalt_came: the kernels for each instruction set and their scheduling, free of Python.

set(here ${CMAKE_CURRENT_LIST_DIR})
add_library(basalt_came STATIC
  ${here}/dispatch.cpp ${here}/part4.cpp ${here}/schedule.cpp ${here}/step.cpp)
target_include_directories(basalt_came PUBLIC ${here})
target_link_libraries(basalt_came PUBLIC basalt_common)

foreach(name IN LISTS BASALT_INSTRUCTION_SETS)
  basalt_add_for_instruction_set(basalt_came ${name} ${here}/kernels/kernels.cpp)
endforeach()
