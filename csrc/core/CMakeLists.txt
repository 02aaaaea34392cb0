basalt_add_extension(basalt_core basalt_npu.core._native
  binning.cpp dispatch.cpp forest.cpp histogram.cpp kmeans.cpp module.cpp naive_bayes.cpp ridge.cpp
  ridge_qr.cpp)
target_link_libraries(basalt_core PRIVATE basalt_common)

basalt_add_for_instruction_set(basalt_core baseline loops.cpp BASALT_LANES=2)
if(avx2 IN_LIST BASALT_INSTRUCTION_SETS)
  basalt_add_for_instruction_set(basalt_core avx2 loops.cpp BASALT_LANES=4)
endif()
