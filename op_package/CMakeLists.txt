# The vendor package for the Ascend 950. scripts/package.sh builds this, and adds the SoC guard.
cmake_minimum_required(VERSION 3.16)
project(basalt_npu_package)

# find_package reads these two. In the cache, its defaults cannot replace them.
set(ASCEND_COMPUTE_UNIT ascend950 CACHE STRING "" FORCE)
set(vendor_name basalt_npu CACHE STRING "" FORCE)
find_package(ASC REQUIRED HINTS ${ASCEND_CANN_PACKAGE_PATH}/compiler/tikcpp/ascendc_kernel_cmake)

get_filename_component(root ${PROJECT_SOURCE_DIR} DIRECTORY)
# CANN compiles these as C++11.
file(GLOB host_sources ${root}/op_host/apply_came_part4_*.cpp)

npu_op_package(${vendor_name} TYPE RUN CONFIG INSTALL_PATH ${CMAKE_BINARY_DIR})
npu_op_code_gen(SRC ${host_sources} PACKAGE ${vendor_name} OUT_DIR ${ASCEND_AUTOGEN_PATH})

file(GLOB aclnn_sources ${ASCEND_AUTOGEN_PATH}/aclnn_*.cpp)
file(GLOB fallback_sources ${ASCEND_AUTOGEN_PATH}/fallback_*.cpp)
npu_op_library(cust_opapi ACLNN ${aclnn_sources})
npu_op_library(cust_op_proto GRAPH ${host_sources} ${ASCEND_AUTOGEN_PATH}/op_proto.cc)
npu_op_library(cust_optiling TILING ${host_sources} ${fallback_sources})

# A fused multiply-add would round once where the simulator rounds twice.
npu_op_kernel_options(ascendc_kernels ALL OPTIONS -ffp-contract=off)
# Without KERNEL_DIR, the entry would be copied into the build without its headers.
npu_op_kernel_sources(ascendc_kernels
  OP_TYPE ApplyCamePart4 KERNEL_DIR . KERNEL_FILE apply_came_part4.cpp)
npu_op_kernel_library(ascendc_kernels SRC_BASE ${root}/op_kernel TILING_LIBRARY cust_optiling)

npu_op_package_add(${vendor_name} LIBRARY cust_opapi cust_op_proto cust_optiling ascendc_kernels)
