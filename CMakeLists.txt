cmake_minimum_required(VERSION 3.20)
project(basalt_npu LANGUAGES CXX)

set(BASALT_PARTS csrc/came csrc/core csrc/runtime csrc/npu simulator/emulator simulator/planner
    CACHE STRING "Folders of the extensions to build")

include(cmake/Extension.cmake)
include(csrc/common/common.cmake)
foreach(part IN LISTS BASALT_PARTS)
  add_subdirectory(${part})
endforeach()
