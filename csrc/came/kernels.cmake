# basalt_came: the kernels for each instruction set and their scheduling, free of Python.

add_library(basalt_came STATIC
  ${CMAKE_CURRENT_LIST_DIR}/isa.cpp ${CMAKE_CURRENT_LIST_DIR}/part4.cpp
  ${CMAKE_CURRENT_LIST_DIR}/schedule.cpp ${CMAKE_CURRENT_LIST_DIR}/step.cpp)
target_include_directories(basalt_came PUBLIC ${CMAKE_CURRENT_LIST_DIR})
target_link_libraries(basalt_came PUBLIC basalt_flags)

function(basalt_add_instruction_set name)
  string(TOUPPER ${name} upper)
  add_library(basalt_came_${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels/kernels.cpp)
  target_include_directories(basalt_came_${name} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  target_link_libraries(basalt_came_${name} PRIVATE basalt_flags)
  target_compile_options(basalt_came_${name} PRIVATE ${ARGN})
  target_compile_definitions(basalt_came_${name} PRIVATE
    BASALT_ISA=${name} BASALT_ISA_NAME="${name}" BASALT_${upper})
  target_sources(basalt_came PRIVATE $<TARGET_OBJECTS:basalt_came_${name}>)
  target_compile_definitions(basalt_came PRIVATE BASALT_HAS_${upper})
endfunction()

basalt_add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  basalt_add_instruction_set(avx2 -mavx2 -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  basalt_add_instruction_set(neon)
endif()
