# A program on the CPU kernels alone, without Python, so that it can be cross-compiled.
cmake_minimum_required(VERSION 3.20)
project(basalt_fingerprint LANGUAGES CXX)

include(../../cmake/Flags.cmake)
include(../../csrc/common/common.cmake)
include(../../csrc/came/kernels.cmake)

add_executable(fingerprint fingerprint.cpp)
target_link_libraries(fingerprint PRIVATE basalt_came)
