# basalt_common: the choice of instruction set, the threads and the fork guard, free of Python.

add_library(basalt_common STATIC ${CMAKE_CURRENT_LIST_DIR}/host.cpp)
target_include_directories(basalt_common PUBLIC ${CMAKE_CURRENT_LIST_DIR}/..)
target_link_libraries(basalt_common PUBLIC basalt_flags)

# The instruction sets of host.h that this build has, and the compiler flags of each.
set(BASALT_INSTRUCTION_SETS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND BASALT_INSTRUCTION_SETS avx2 avx512)
  set(BASALT_FLAGS_avx2 -mavx2 -mf16c -mfma)
  set(BASALT_FLAGS_avx512 ${BASALT_FLAGS_avx2} -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND BASALT_INSTRUCTION_SETS neon)
endif()

# Compiles a source into a target for one instruction set, in the namespace that BASALT_ISA names.
function(basalt_add_for_instruction_set target name source)
  string(TOUPPER ${name} upper)
  add_library(${target}_${name} OBJECT ${source})
  target_include_directories(${target}_${name} PRIVATE
    $<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>)
  target_link_libraries(${target}_${name} PRIVATE basalt_common)
  target_compile_options(${target}_${name} PRIVATE ${BASALT_FLAGS_${name}})
  target_compile_definitions(${target}_${name} PRIVATE BASALT_ISA=${name} BASALT_${upper} ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${name}>)
endfunction()
